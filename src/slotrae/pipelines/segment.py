"""`segment`: images or videos to label maps and overlays."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from slotrae.data.output_names import SEGMENT_JOB
from slotrae.data.photos import is_video, to_paths
from slotrae.errors import SettingsError
from slotrae.model import SlotRAE
from slotrae.pipelines.batch_runner import BatchJob, BatchResult, BatchRunner
from slotrae.pipelines.image_job import ImageJob
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.pipelines.output_formats import SEGMENT_FORMATS, create_coco_image_directory
from slotrae.pipelines.predictions import (
    Prediction,
    SlotPrediction,
    predict_instances,
    predict_slots,
    resolve_min_score,
)
from slotrae.pipelines.video_job import VideoJob
from slotrae.runtime.files import PathArgument

log = logging.getLogger(__name__)


def segment(
    paths: PathArgument | Sequence[PathArgument],
    out: PathArgument,
    model: ModelArgument = None,
    slots: int | None = None,
    seed: int = 0,
    *,
    fast: bool = False,
    coco: bool = False,
    cutouts: bool = False,
    vectors: bool = False,
    instances: bool = False,
    min_score: float | None = None,
    overwrite: bool = False,
) -> BatchResult:
    """Segment images and videos into slots. The same call resumes an interrupted job.

    An image gets `STEM.labels.png` and `STEM.overlay.jpg`. A video gets `STEM.overlay.mp4`, and one label map per
    frame in the directory `STEM.frames`.

    Args:
        paths: Image files, directories to search recursively for images, and video files.
        out: The output directory.
        model: A `SlotRAE`, a model directory or a hub id. None is the starter model.
        slots: The slot count per image. None lets the model choose.
        seed: The seed of the initial slots.
        fast: Skip the second backbone pass at `slots.zoom` times the resolution, which gives coarser masks.
        coco: Also write `annotations/instances_default.json`, with each slot's polygons and score. Images only.
        cutouts: Also write each slot as an RGBA image, `STEM.SLOT.cutout.png`. Images only.
        vectors: Also write `slots.npz`, with each slot's vector, score, bounding box and area. Images only.
        instances: Make `coco`, `cutouts` and `vectors` hold instances, which are connected objects, instead of slots.
        min_score: With `instances`, the lowest score to export, from 0 to 1. None is the default of `find_instances`.
        overwrite: Also replace files in `out` that slotrae did not write, or that were modified since.

    Returns:
        The files that were written or kept, and the inputs that were reused or skipped.

    Raises:
        SlotRAEError: If a path does not exist, no input can be read, an output would overwrite an input, `out` is not
            writable, or a parameter is invalid.
    """
    flags = [flag for flag, is_set in {"coco": coco, "cutouts": cutouts, "vectors": vectors}.items() if is_set]
    settings: dict[str, Any] = {"slots": slots, "seed": seed, "fast": fast}
    paths = to_paths(paths)
    video_paths, image_paths = (
        [path for path in paths if is_video(path)],
        [path for path in paths if not is_video(path)],
    )
    if video_paths and (image_flags := flags + ["instances"] * instances):
        raise SettingsError(f"--{image_flags[0]} is for images, and {video_paths[0]} is a video; remove one of them")
    if min_score is not None and not instances:
        raise SettingsError(f"min_score={min_score} applies only to instances; add --instances, or omit it")
    if instances and not flags:
        log.warning("--instances has no effect without --coco, --cutouts or --vectors; label maps always hold slots")
    instance_settings = {"min_score": resolve_min_score(min_score)} if instances else {}

    def predict(model: SlotRAE, images: list[Image.Image], flags: set[str]) -> Sequence[Prediction]:
        scenes = model.encode(images, **settings, masks_only=instances or "vectors" not in flags)
        if not flags:
            return [SlotPrediction(scene, {}) for scene in scenes]
        return predict_instances(model, scenes, **instance_settings) if instances else predict_slots(model, scenes)

    jobs: list[BatchJob] = []
    if image_paths or not video_paths:
        jobs.append(ImageJob(SEGMENT_JOB, image_paths, predict, SEGMENT_FORMATS, flags))
    if video_paths:
        jobs.append(VideoJob(video_paths, settings))
    result = BatchRunner(jobs, out, overwrite).run_jobs(load_model(model), settings | instance_settings)
    if coco:
        create_coco_image_directory(Path(out))
    return result
