"""From a prompt on a scene to a `Selection`, in whose scene the selected region is one slot."""

import math
import threading
from collections.abc import Collection
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from slotrae.data.images.raster import SourceImage
from slotrae.data.types import Box
from slotrae.editing.regrouping import migrate_scene, seed_selected_slot
from slotrae.inference import check_model_id, check_scene_type
from slotrae.network import SlotNetwork
from slotrae.scene import Scene
from slotrae.scene.assignment import assign_slot, exclude_slots
from slotrae.scene.regions import NO_SLOT, crop_to_box
from slotrae.segmentation.geometry import clip_box, compute_bounding_box, get_box_size, get_size, isin, scale_box
from slotrae.segmentation.prompts import Prompt
from slotrae.segmentation.selector import Selector
from slotrae.segmentation.selector_factory import check_selector_name, create_selector

_MIN_ENCLOSED_FRACTION = 0.8  # of a placed object's visible pixels, for a box to select it
_MIN_BOX_FRACTION = 0.4  # of a box that their bounding box must cover; otherwise it is meant for a larger object
_CACHED_IMAGE_COUNT = 4

# The scenes that edits derive from one image share its `source`, so an entry is freed with the last of them.
_selectors: WeakKeyDictionary[SourceImage, tuple[object, Selector]] = WeakKeyDictionary()
_selectors_lock = threading.Lock()


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The result of `SlotRAE.select`.

    Attributes:
        mask: (H, W) booleans at the image's size, equal to `scene.labels == slot`.
        scene: The scene in which the mask is one slot. The other pixels keep their slots, and the edits remain.
        slot: That slot's number, for the edits of `scene`.
        candidates: Masks (H, W) for the prompt, best first, such as the object, a part and a group. The first is
            `mask`; pass another as `mask` to `select` to make it a slot.
    """

    mask: Tensor
    scene: Scene
    slot: int
    candidates: tuple[Tensor, ...]

    def __repr__(self) -> str:
        box = compute_bounding_box(self.mask)
        return f"Selection(slot={self.slot}, box={box}, candidate_count={len(self.candidates)})"


def select_region(model: SlotNetwork, scene: Scene, prompt: Prompt, selector: str | None, fast: bool) -> Selection:
    check_scene_type(scene)
    scene = migrate_scene(model, scene)
    check_model_id(model, [scene])
    mask, *alternatives = predict_candidates(model, scene, prompt, selector, fast)
    assigned, slot = assign_slot(scene, mask)
    if assigned is not scene:
        assigned = seed_selected_slot(model, scene, assigned, slot)
    elif (slot,) not in scene.groups:  # so that `objects` does not merge it with its neighbours
        groups = (tuple(number for number in group if number != slot) for group in scene.groups)
        assigned = replace(scene, groups=(*filter(None, groups), (slot,)), cached_layout=scene.encoded_layout)
    if any(layer.zoom != 1 for layer in scene.layers):  # a resized object cannot follow the mask exactly
        mask = _rasterize_slots(assigned, [slot])
    return Selection(mask, assigned, slot, (mask, *alternatives))


def predict_candidates(
    model: SlotNetwork,
    scene: Scene,
    prompt: Prompt,
    selector: str | None = None,
    fast: bool = False,
    limit: int | None = None,
) -> list[Tensor]:
    """Return 1 to `limit` masks (H, W) for `prompt` on the edited `scene`, best first, without vacated pixels.

    The selector sees only the unedited image. A point or a box on a placed object selects that object.
    """
    check_selector_name(selector)
    prompt.check_bounds(scene.photo.size)
    if prompt.mask is not None and not (prompt.points or prompt.negative_points or prompt.box):
        return [exclude_slots(scene, prompt.mask.clone(), [NO_SLOT] if scene.edited else [])]
    if not scene.edited:
        return _get_selector(model, scene, selector).predict_masks(prompt, fast, limit)

    is_placed = scene.crop_placed_mask((0, 0, *scene.photo.size))
    placed, prompt_on_image = _resolve_placed_objects(scene, prompt, is_placed)
    masks = _get_selector(model, scene, selector).predict_masks(prompt_on_image, fast, limit) if prompt_on_image else []
    candidates: list[Tensor] = []
    for mask in masks:
        exclude_slots(scene, mask.logical_and_(~is_placed), [NO_SLOT]).logical_or_(placed)
        if mask.numpy().any() and not any(torch.equal(mask, other) for other in candidates):
            candidates.append(mask)
    return candidates or [placed]


def _resolve_placed_objects(scene: Scene, prompt: Prompt, is_placed: Tensor) -> tuple[Tensor, Prompt | None]:
    """Return the placed pixels (H, W) that `prompt` selects, and the rest of it, which is for the unedited image."""
    selected = torch.zeros_like(is_placed) if prompt.mask is None else prompt.mask & is_placed
    box, enclosed = prompt.box, _find_enclosed_slots(scene, prompt.box) if prompt.box else []
    if enclosed:
        selected, box = selected | _rasterize_slots(scene, enclosed), None
    for x, y in prompt.negative_points:
        if is_placed[y, x]:
            selected &= ~_rasterize_slots(scene, scene.object_at(x, y))
    for x, y in prompt.points:
        scene.at(x, y)  # raises for a vacated pixel
        if is_placed[y, x]:
            selected |= _rasterize_slots(scene, scene.object_at(x, y))
    points, negative_points = (
        [(x, y) for x, y in each if not is_placed[y, x]] for each in (prompt.points, prompt.negative_points)
    )
    mask = None if prompt.mask is None else prompt.mask & ~is_placed
    mask = mask if mask is not None and mask.numpy().any() else None
    if not (points or box or mask is not None):
        return selected, None
    return selected, Prompt(points, negative_points, box, mask)


def _find_enclosed_slots(scene: Scene, box: Box) -> list[int]:
    """Return the slots of the placed objects that `box` was drawn around, judged at the resolution of `layout`."""
    layout, numbers = scene.layout, list[int]()
    cells = scale_box(clip_box(box, scene.photo.size), scene.photo.size, get_size(layout))
    placed = {number for layer in scene.layers for number in layer.numbers}
    for group in filter(placed.intersection, scene.groups):
        inside = int(crop_to_box(mask := isin(layout, group), cells).count_nonzero())
        if inside and inside >= _MIN_ENCLOSED_FRACTION * int(mask.count_nonzero()):
            numbers += group
    if not numbers:
        return []
    area, box_area = (math.prod(get_box_size(each)) for each in (compute_bounding_box(isin(layout, numbers)), cells))
    return numbers if area >= _MIN_BOX_FRACTION * box_area else []


def _rasterize_slots(scene: Scene, numbers: Collection[int]) -> Tensor:
    """Return the visible pixels (H, W) of slots, computing only the labels in their boxes."""
    mask = torch.zeros(scene.photo.size[::-1], dtype=torch.bool)
    for box in dict.fromkeys(filter(None, map(scene.compute_slot_box, numbers))):
        crop_to_box(mask, box).copy_(isin(scene.crop_labels(box), numbers))
    return mask


def _get_selector(model: SlotNetwork, scene: Scene, name: str | None) -> Selector:
    """Return a selector for the scene's image, with the features that it cached for earlier prompts."""
    key = (name, id(model), model.device, model.model_id, id(scene.photo))  # the selector keeps both objects alive
    with _selectors_lock:
        cached_key, selector = _selectors.pop(scene.source, (None, None))
    if selector is None or cached_key != key:
        tokens = scene.features if scene.zoomed_features is None else scene.zoomed_features
        selector = create_selector(name, model, scene.photo, tokens.float())
    with _selectors_lock:
        _selectors[scene.source] = key, selector
        for source in list(_selectors)[:-_CACHED_IMAGE_COUNT]:
            del _selectors[source]
    return selector
