"""Flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import slotrae
from slotrae.errors import SettingsError

Model = Annotated[str | None, arg(metavar="MODEL", help="A model or run directory, or a hub id. Default: the starter.")]
Slots = Annotated[int | None, arg(metavar="K", help="The slot count per image. Default: the model chooses.")]
Steps = Annotated[int | None, arg(metavar="N", help="The number of sampler steps. Default: the model's setting.")]
Seed = Annotated[int, arg(help="The random seed. The same seed gives the same result.")]
Fast = Annotated[bool, arg(help="Skip the second backbone pass at higher resolution: faster, with coarser masks.")]
Device = Annotated[str | None, arg(metavar="DEVICE", help="cpu, cuda or mps. Default: the fastest available.")]
Decoder = Annotated[str | None, arg(metavar="NAME", help="A published pixel decoder to use, such as rae-dinov2-small.")]
MinScore = Annotated[float | None, arg(metavar="S", help="The lowest score of an exported instance, from 0 to 1.")]
Overwrite = Annotated[bool, arg(help="Also replace files in --out that were modified or that slotrae did not write.")]
ImagePaths = Annotated[tuple[Path, ...], arg(metavar="PATH ...", help="Image files or directories.")]


def defer_model(model: str | None, device: str | None, decoder: str | None = None) -> Callable[[], slotrae.SlotRAE]:
    """Return a loader for these flags, which the library calls once it has checked the paths."""
    return lambda: slotrae.SlotRAE.from_pretrained(model, device, decoder)


def parse_point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise SettingsError(f"{text!r} is not a point; expected X,Y in pixels, such as 210,140") from None
    return x, y


def parse_image_point(text: str) -> tuple[Path, tuple[float, float]]:
    path, _, point = text.rpartition(":")
    if not path:
        raise SettingsError(f"{text} has no image path; expected IMAGE:X,Y, such as garden.jpg:90,300")
    return Path(path), parse_point(point)
