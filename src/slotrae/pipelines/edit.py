"""`edit`: an image or a scene file, and points, boxes or masks in it, to an edited image."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image

from slotrae.data.images.decoder import read_side_lengths
from slotrae.data.images.reader import ImageSource
from slotrae.data.images.writer import check_image_format, write_image
from slotrae.data.object_masks import MaskOrientation, check_mask_orientation, read_object_mask
from slotrae.data.types import Point
from slotrae.editing.compositing import apply_to_source
from slotrae.editing.regrouping import migrate_scene
from slotrae.editing.selection import predict_candidates
from slotrae.errors import SettingsError
from slotrae.inference import check_model_id
from slotrae.model import SlotRAE
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.runtime.files import PathArgument, atomic_write
from slotrae.runtime.output_policy import check_output_path
from slotrae.scene import Scene
from slotrae.scene.assignment import exclude_slots
from slotrae.scene.scene_file import SCENE_SUFFIX
from slotrae.segmentation.prompts import Prompt
from slotrae.segmentation.selector_factory import check_selector_name

Addition = tuple[PathArgument, Point] | tuple[PathArgument, Point, Point | None]


def edit(
    photo: PathArgument,
    out: PathArgument,
    remove: Sequence[Point] = (),
    add: Sequence[Addition] = (),
    model: ModelArgument = None,
    slots: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    local: bool = True,
    *,
    swap: Sequence[tuple[Point, PathArgument, Point]] = (),
    move: Sequence[tuple[Point, Point]] = (),
    resize: Sequence[tuple[Point, float]] = (),
    own_pixels: bool | None = None,
    save: PathArgument | None = None,
    remove_box: Sequence[Sequence[float]] = (),
    remove_mask: ImageSource | Sequence[ImageSource] = (),
    selector: str | None = None,
    mask_orientation: MaskOrientation | None = None,
) -> Path:
    """Edit the objects at some pixels, in boxes or under masks, and write the result.

    A point is `(x, y)` in pixels from the top left, and selects from the image as it was before these edits,
    through `SlotRAE.select`. `edit_directory` removes masked objects from many images.

    Args:
        photo: An image, or a `.scene` file to edit further. The other images may be scene files too.
        out: The image file to write. It keeps the source's alpha, bit depth, color profile and metadata, as far as the
            format of its suffix can store them.
        remove: The points of the objects to remove.
        add: `(other image, point in it)`, or `(other image, point in it, target center)`.
        model: A `SlotRAE`, a model directory or a hub id. None is the starter model.
        slots: The slot count per image. None lets the model choose.
        steps: The number of sampler steps. None is the model's default.
        seed: The seed of the initial slots and of the sampler's noise. None is 0, or a scene file's own seed.
        local: If true, pixels outside the edited region are unchanged. If false, the whole image is regenerated.
        swap: `(point, other image, point in it)`.
        move: `(point, target center)`.
        resize: `(point, scale factor)`.
        own_pixels: False renders placed objects from their slots. By default they keep their source's pixels.
        save: A `.scene` file to write as well.
        remove_box: A `(left, top, right, bottom)` around each object to remove.
        remove_mask: A mask of the image's size, or a list of them, as files, PIL images or arrays. What is white or
            opaque is removed.
        selector: As for `SlotRAE.select`.
        mask_orientation: Whether mask files were drawn on the "upright" image, or on its pixels as "stored" before
            their EXIF rotation. It is needed only if the two have the same size.

    Returns:
        `out`, as a `Path`.

    Raises:
        SlotRAEError: If there is no edit, a point is outside its image or selects a removed object, an input cannot
            be read, a mask does not fit the image, or an output is not writable or would overwrite an input.
    """
    path, out = Path(photo), Path(out)
    if path.is_dir():
        raise SettingsError(f"photo={path} is a directory; expected a file, or call edit_directory")
    check_selector_name(selector)
    check_mask_orientation(mask_orientation)
    box_prompts = [Prompt(box=box) for box in remove_box]
    mask_sources: list[Any] = list(remove_mask) if isinstance(remove_mask, list | tuple) else [remove_mask]
    remove, swap, move, resize = list(remove), list(swap), list(move), list(resize)
    additions: defaultdict[tuple[Path, Point | None], list[Point]] = defaultdict(list)  # grouped by source and target
    for other, point, *rest in add:
        at = rest[0] if rest else None
        additions[Path(other), None if at is None else (at[0], at[1])].append(point)
    if not (remove or box_prompts or mask_sources or additions or swap or move or resize or save or _is_scene(path)):
        raise SettingsError(
            "there is nothing to do; expected remove, remove_box, remove_mask, add, swap, move, resize or save"
        )
    inputs = list(dict.fromkeys([path, *(other for other, _ in additions), *(Path(other) for _, other, _ in swap)]))
    input_files = [*inputs, *(Path(each) for each in mask_sources if isinstance(each, str | PathLike))]
    check_output_path(out, input_files)
    check_image_format(out)
    if save is not None:
        _check_scene_output(Path(save), input_files)

    scenes = {input_path: Scene.load(input_path) for input_path in inputs if _is_scene(input_path)}
    side_lengths = {
        input_path: scenes[input_path].photo.size if input_path in scenes else read_side_lengths(input_path)
        for input_path in inputs
    }
    check_image_format(out, max(side_lengths[path]))
    image = scenes[path].photo.size if path in scenes else path
    prompts = [Prompt(mask=read_object_mask(each, image, mask_orientation)) for each in mask_sources] + box_prompts
    loaded_model = load_model(model)
    image_paths = [input_path for input_path in inputs if input_path not in scenes]
    scenes.update(zip(image_paths, loaded_model.encode(image_paths, slots, seed or 0), strict=True))
    targets = {each: _EditTargets(loaded_model, scenes.pop(each), selector) for each in inputs}

    # Everything is selected before the first edit, so that the points refer to the image as it was opened.
    while prompts:
        targets[path].select_region(prompts.pop(0))  # frees each mask
    removed = {*targets[path].slots, *map(targets[path].select_point, remove)}

    def select_remaining(point: Point) -> int:
        if (slot := targets[path].select_point(point)) in removed:
            raise SettingsError(f"the object at {point[0]:g},{point[1]:g} is removed by another edit; omit one")
        return slot

    swaps = []
    for point, other, other_point in swap:
        swaps.append((select_remaining(point), Path(other), targets[Path(other)].select_point(other_point)))
        removed.add(swaps[-1][0])
    resizes = [(select_remaining(point), factor) for point, factor in resize]
    moves = [(select_remaining(point), target) for point, target in move]
    added = {key: set(map(targets[key[0]].select_point, points)) for key, points in additions.items()}

    scene, uses_own_pixels = targets[path].scene, own_pixels is not False
    if removed := removed.difference(slot for slot, _, _ in swaps):
        scene = scene.remove(removed)
    for slot, other, other_slot in swaps:
        scene = scene.swap(slot, targets[other].scene, other_slot, own_pixels=uses_own_pixels)
    for slot, factor in resizes:
        scene = scene.resize(slot, factor, own_pixels=own_pixels)
    for slot, target in moves:
        scene = scene.move(slot, target, own_pixels=own_pixels)
    for (other, at), other_slots in added.items():
        scene = scene.add(targets[other].scene, other_slots, at=at, own_pixels=uses_own_pixels)
    scene = scene if seed is None else scene.with_seed(seed)

    targets.clear()  # frees the other images
    if save is not None:
        scene.save(save)  # before rendering, so that its buffers and the rendered image are not held together
    rendered = loaded_model.render(scene, steps, local=local)
    source_image = apply_to_source(scene, rendered, local, in_place=True)
    del scene  # frees the image before the encoder allocates its buffers
    with atomic_write(out) as temporary_path:
        write_image(rendered, temporary_path, source_image)
    return out


def reencode_scene(model: SlotRAE, scene: Scene, rendered: Image.Image, slots: int | None) -> Scene:
    """Encode `rendered`, the image of `scene`, into a new scene that keeps the source's samples and metadata.

    Slots of two encodings do not correspond, so the edits of `scene` become part of the new scene's image.
    """
    source = apply_to_source(scene, rendered)
    return replace(model.encode(rendered, slots), photo=rendered, source=source)  # shares `rendered`; `encode` copies


class _EditTargets:
    """Selects objects of one scene in turn. An earlier selection keeps all its pixels, so that its slot stays valid."""

    def __init__(self, model: SlotRAE, scene: Scene, selector: str | None) -> None:
        self.scene, self._model, self._selector = scene, model, selector
        self.slots: list[int] = []

    def select_point(self, point: Point) -> int:
        """Return the slot of the object at `point`, which is an earlier selection if one contains it."""
        if self.scene.at(*point) not in self.slots:
            self.select_region(Prompt([point]))
        return self.scene.at(*point)

    def select_region(self, prompt: Prompt) -> None:
        """Add the region of `prompt` to `slots`, unless earlier selections cover it."""
        self.scene = migrate_scene(self._model, self.scene)
        check_model_id(self._model, [self.scene])  # before the selector reads another model's tokens
        mask = predict_candidates(self._model, self.scene, prompt, self._selector, limit=1)[0]
        if self.scene.edited and not mask.any():
            name = f"remove_box={prompt.box}" if prompt.box else "remove_mask"
            raise SettingsError(f"{name} selects only pixels that were removed or moved; choose another region")
        if exclude_slots(self.scene, mask, self.slots).any() or not self.slots:
            selection = self._model.select(self.scene, mask=mask)
            self.scene = selection.scene
            self.slots.append(selection.slot)


def _is_scene(path: Path) -> bool:
    return path.suffix.lower() == SCENE_SUFFIX


def _check_scene_output(path: Path, inputs: Sequence[Path]) -> None:
    if not _is_scene(path):
        raise SettingsError(f"save={path} is invalid; expected a name that ends in {SCENE_SUFFIX}")
    check_output_path(path, inputs)
