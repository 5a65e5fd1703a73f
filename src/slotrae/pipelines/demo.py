"""`demo`: segmentation, reconstruction and editing of a few images, as one contact sheet."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from slotrae.data.images.reader import read_image
from slotrae.data.images.writer import write_image
from slotrae.data.output_names import DEMO_FILE
from slotrae.data.photos import find_photos, read_images
from slotrae.drawing import sheet
from slotrae.editing.selection import Selection
from slotrae.errors import DataError, SettingsError
from slotrae.model import SlotRAE
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.runtime.files import PathArgument
from slotrae.runtime.manifest import Manifest
from slotrae.runtime.output_policy import check_output_path
from slotrae.scene import Scene

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "samples"
MAX_IMAGE_COUNT = 32
_TITLES = ("image", "slots", "reconstruction", "object removed", "object inserted")
_MAX_SIDE = 640  # twice the sheet's column width


def demo(
    photos: PathArgument | Sequence[PathArgument] = (),
    out: PathArgument = "demo",
    model: ModelArgument = None,
    seed: int = 0,
    *,
    overwrite: bool = False,
) -> Path:
    """Write a contact sheet with each image's slots, its reconstruction, a removal and an insertion.

    Each row inserts an object from the next row.

    Args:
        photos: Up to 32 images, as files or directories. If empty, the bundled samples are used.
        out: The output directory.
        model: A `SlotRAE`, a model directory or a hub id. None is the starter model.
        seed: The seed of the initial slots and of the sampler's noise.
        overwrite: Also replace a `demo.png` that slotrae did not write, or that was modified since.

    Returns:
        The path of `out/demo.png`.

    Raises:
        SlotRAEError: If no image can be read, there are more than 32, or `demo.png` may not be replaced.
    """
    samples = find_photos([SAMPLE_DIRECTORY])
    paths = find_photos(photos) if photos else samples
    if len(paths) > MAX_IMAGE_COUNT:
        raise SettingsError(f"photos has {len(paths)} images; expected at most {MAX_IMAGE_COUNT}")
    output_path, manifest = check_output_path(Path(out) / DEMO_FILE, paths), Manifest(Path(out), overwrite)
    kept_error = DataError(
        f"kept {output_path}: it was modified, or slotrae did not write it; pass --overwrite or another --out"
    )
    if os.path.lexists(output_path) and not (overwrite or manifest.is_own_file(output_path)):
        raise kept_error
    images = [image for _, image in read_images(paths, {}, _MAX_SIDE)]
    row_count = len(images)
    if row_count == 1:
        images.append(read_image(samples[0]))
    for image in images:
        image.thumbnail((_MAX_SIDE, _MAX_SIDE))

    loaded_model = load_model(model)
    encoded = loaded_model.encode(images, seed=seed)
    selections = [select_subject(loaded_model, scene) for scene in encoded]
    scenes, others = encoded[:row_count], (selections[1:] + selections[:1])[:row_count]
    # In an image without a background, the subject is the only slot, and cannot be removed.
    removed = [each.scene.remove([each.slot] if len(each.scene) > 1 else []) for each in selections[:row_count]]
    added = [scene.add(other.scene, other.slot) for scene, other in zip(scenes, others, strict=True)]
    columns = [
        [scene.photo for scene in scenes],
        [scene.overlay() for scene in scenes],
        *(loaded_model.render(column, seed=seed) for column in (scenes, removed, added)),
    ]
    contact_sheet = sheet(list(zip(*columns, strict=True)), _TITLES, _MAX_SIDE // 2)
    if manifest.publish_file(DEMO_FILE, partial(write_image, contact_sheet)).kept:
        raise kept_error
    return output_path


def select_subject(model: SlotRAE, scene: Scene) -> Selection:
    """Select the instance with the highest score or, in an image without any, the object at the centre."""
    if instances := model.find_instances(scene, min_score=0):
        return model.select(scene, mask=instances[0].mask)
    return model.select(scene, [(scene.photo.width // 2, scene.photo.height // 2)])
