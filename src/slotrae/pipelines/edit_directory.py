"""`edit_directory`: images and their masks, to the images without the masked objects."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from slotrae.data.images.writer import write_image
from slotrae.data.object_masks import MaskOrientation, check_mask_orientation, pair_masks, read_object_mask
from slotrae.data.output_names import EDIT_JOB, EDITED_SUFFIX
from slotrae.data.photos import find_photos
from slotrae.editing.compositing import apply_to_source
from slotrae.errors import DataError, ImageError
from slotrae.model import SlotRAE
from slotrae.pipelines.batch_runner import BatchItem, BatchJob, BatchResult, BatchRunner, ItemResult
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.pipelines.output_formats import choose_source_suffix
from slotrae.runtime.files import PathArgument
from slotrae.runtime.manifest import Manifest, ResultFiles
from slotrae.runtime.output_policy import fold_case

log = logging.getLogger(__name__)


def edit_directory(
    photos: PathArgument,
    out: PathArgument,
    remove_mask: PathArgument,
    model: ModelArgument = None,
    slots: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    local: bool = True,
    *,
    mask_orientation: MaskOrientation | None = None,
    overwrite: bool = False,
) -> BatchResult:
    """Remove the masked object from each image, as `edit` does. The same call resumes an interrupted job.

    An image gets `STEM.edited.jpg`, `.tif` or `.webp` if that is its format, and otherwise `STEM.edited.png`.

    Args:
        photos: A directory to search recursively for images.
        out: The output directory.
        remove_mask: A directory with a mask for each image, under the image's stem. White is the object.
        model: A `SlotRAE`, a model directory or a hub id. None is the starter model.
        slots: The slot count per image. None lets the model choose.
        steps: The number of sampler steps. None is the model's default.
        seed: The seed of the initial slots and of the sampler's noise.
        local: If true, pixels outside the edited region are unchanged. If false, the whole image is regenerated.
        mask_orientation: As for `edit`.
        overwrite: Also replace files in `out` that slotrae did not write, or that were modified since.

    Returns:
        The files that were written or kept, and the images that were reused, or skipped.

    Raises:
        SlotRAEError: If a directory does not exist, no image has a valid mask, an output would overwrite an input,
            `out` is not writable, or a parameter is invalid.
    """
    check_mask_orientation(mask_orientation)
    settings = _RemovalSettings(slots, steps, seed, local, mask_orientation)
    runner = BatchRunner([_RemovalJob(Path(photos), Path(remove_mask), settings)], out, overwrite)
    return runner.run_jobs(load_model(model), vars(settings))


@dataclass(frozen=True)
class _RemovalSettings:
    slots: int | None
    steps: int | None
    seed: int
    local: bool
    mask_orientation: MaskOrientation | None


class _RemovalJob(BatchJob):
    """Processes one image at a time, since each is edited at its full size."""

    name, source_error_type = EDIT_JOB, ImageError

    def __init__(self, root: Path, mask_directory: Path, settings: _RemovalSettings) -> None:
        for name, directory in (("photos", root), ("remove_mask", mask_directory)):
            if not directory.is_dir():
                raise DataError(
                    f"{name}={directory} is not a directory; expected a directory of images and one of masks"
                )
        if root.samefile(mask_directory):
            raise DataError(f"remove_mask={mask_directory} is the image directory; expected a separate directory")
        self._settings, excluded = settings, dict[Path, str]()
        images = [path for path in find_photos(root, excluded) if not _is_recorded_output(path)]
        if (real_directory := mask_directory.resolve()).is_relative_to(root.resolve()):
            images = [path for path in images if not path.parent.resolve().is_relative_to(real_directory)]
        self._masks, unpaired = pair_masks(images, root, mask_directory)
        if not self._masks:
            raise DataError(f"no image in {root} has a mask: {next(iter(unpaired.values()), 'it holds only masks')}")
        for reason in unpaired.values():
            log.warning("skipped: %s", reason)
        self.sources, self.excluded = list(self._masks), excluded | unpaired

    def list_extra_inputs(self, source: Path) -> list[Path]:
        return [self._masks[source]]

    def list_existing_outputs(self, output_directory: Path, stems: Iterable[str]) -> Iterator[Path]:
        names = {fold_case(stem + EDITED_SUFFIX) for stem in stems}
        return (path for path in output_directory.glob("*") if fold_case(path.stem) in names)

    def process_items(self, model: SlotRAE, items: Iterable[BatchItem], manifest: Manifest) -> Iterator[ItemResult]:
        return ((item.source, self.capture_error(self._remove_object, model, item)) for item in items)

    def _remove_object(self, model: SlotRAE, item: BatchItem) -> ResultFiles:
        settings = self._settings
        mask = read_object_mask(self._masks[item.source], item.source, settings.mask_orientation)
        selection = model.select(model.encode(item.source, settings.slots, settings.seed), mask=mask)
        scene = selection.scene.remove(selection.slot)
        del mask, selection
        rendered = model.render(scene, settings.steps, settings.seed, settings.local)
        name = item.stem + EDITED_SUFFIX + choose_source_suffix(scene.source, scene.photo.size)
        source_image = apply_to_source(scene, rendered, settings.local, in_place=True)
        del scene  # frees the image before the encoder allocates its buffers

        def write_files(directory: Path) -> list[str]:
            write_image(rendered, directory / name, source_image)
            return [name]

        return item.publish(write_files, {})


def _is_recorded_output(path: Path) -> bool:
    """Other commands read these outputs as inputs, so `find_photos` does not omit them."""
    stem = path.stem.removesuffix(EDITED_SUFFIX)
    return stem != path.stem and Manifest(path.parent).read_entry(f"{stem}.{EDIT_JOB}") is not None
