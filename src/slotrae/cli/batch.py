"""`slotrae segment` and `slotrae reconstruct`."""

from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import slotrae
from slotrae.cli.flags import (
    Decoder,
    Device,
    Fast,
    ImagePaths,
    MinScore,
    Model,
    Overwrite,
    Seed,
    Slots,
    Steps,
    defer_model,
)


def segment(
    paths: Annotated[tuple[Path, ...], arg(metavar="PATH ...", help="Image files, directories or video files.")],
    /,
    out: Path,
    model: Model = None,
    slots: Slots = None,
    seed: Seed = 0,
    device: Device = None,
    fast: Fast = False,
    coco: bool = False,
    cutouts: bool = False,
    vectors: bool = False,
    instances: bool = False,
    min_score: MinScore = None,
    overwrite: Overwrite = False,
) -> None:
    """Segment images: STEM.labels.png has one slot number per pixel, and STEM.overlay.jpg shows the slots.

    A video gets STEM.overlay.mp4 and a directory STEM.frames of label maps, with consistent slot numbers.

    Args:
        out: The output directory. The same command resumes an interrupted job.
        coco: Also write annotations/instances_default.json, with polygons and scores. Images only.
        cutouts: Also write each slot as an RGBA image, STEM.SLOT.cutout.png. Images only.
        vectors: Also write slots.npz, with each slot's vector, score, bounding box and area. Images only.
        instances: Make --coco, --cutouts and --vectors hold instances, which are connected objects, instead of slots.
    """
    formats = {"coco": coco, "cutouts": cutouts, "vectors": vectors, "instances": instances}
    loader = defer_model(model, device)
    result = slotrae.segment(
        paths, out, loader, slots, seed, fast=fast, min_score=min_score, overwrite=overwrite, **formats
    )
    for path in result.written:
        print(path)


def reconstruct(
    paths: ImagePaths,
    /,
    out: Path,
    model: Model = None,
    slots: Slots = None,
    steps: Steps = None,
    seed: Seed = 0,
    decoder: Decoder = None,
    device: Device = None,
    fast: Fast = False,
    overwrite: Overwrite = False,
) -> None:
    """Reconstruct images from their slots alone, as STEM.reconstruction.png.

    Args:
        out: The output directory. The same command resumes an interrupted job.
    """
    loader = defer_model(model, device, decoder)
    for path in slotrae.reconstruct(paths, out, loader, slots, steps, seed, fast=fast, overwrite=overwrite).written:
        print(path)
