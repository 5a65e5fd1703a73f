"""`reconstruct`: images to their reconstructions from slots."""

from collections.abc import Sequence

from PIL import Image

from slotrae.data.output_names import RECONSTRUCT_JOB
from slotrae.model import SlotRAE
from slotrae.pipelines.batch_runner import BatchResult, BatchRunner
from slotrae.pipelines.image_job import ImageJob
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.pipelines.output_formats import RECONSTRUCT_FORMATS
from slotrae.runtime.files import PathArgument


def reconstruct(
    paths: PathArgument | Sequence[PathArgument],
    out: PathArgument,
    model: ModelArgument = None,
    slots: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    fast: bool = False,
    overwrite: bool = False,
) -> BatchResult:
    """Render each image from its slots alone, as `STEM.reconstruction.png`. The same call resumes an interrupted job.

    Args:
        paths: Image files, and directories to search recursively for images.
        out: The output directory.
        model: A `SlotRAE`, a model directory or a hub id. None is the starter model.
        slots: The slot count per image. None lets the model choose.
        steps: The number of sampler steps. None is the model's default.
        seed: The seed of the initial slots and of the sampler's noise.
        fast: Skip the second backbone pass at `slots.zoom` times the resolution.
        overwrite: Also replace files in `out` that slotrae did not write, or that were modified since.

    Returns:
        The files that were written or kept, and the inputs that were reused or skipped.

    Raises:
        SlotRAEError: If a path does not exist, no input can be read, an output would overwrite an input, `out` is not
            writable, or a parameter is invalid.
    """

    def reconstruct_images(model: SlotRAE, images: list[Image.Image], flags: set[str]) -> list[Image.Image]:
        return model.render(model.encode(images, slots=slots, seed=seed, fast=fast), steps, seed)

    runner = BatchRunner([ImageJob(RECONSTRUCT_JOB, paths, reconstruct_images, RECONSTRUCT_FORMATS)], out, overwrite)
    return runner.run_jobs(load_model(model), {"slots": slots, "seed": seed, "fast": fast, "steps": steps})
