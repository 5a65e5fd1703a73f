"""Assigning the pixels of a mask to one slot of a scene, without changing the scene's image."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.config import MAX_SLOTS
from slotrae.data.types import Box
from slotrae.errors import SettingsError
from slotrae.scene.layers import Layer
from slotrae.scene.regions import NO_SLOT, Region, crop_to_box, intersect_boxes, list_slot_numbers
from slotrae.scene.scene import Scene
from slotrae.segmentation.geometry import compute_bounding_box, compute_cell_coverage, isin, resize_labels


def assign_slot(scene: Scene, mask: Tensor) -> tuple[Scene, int]:
    """Return a scene in which `mask` (H, W), which has no vacated pixel, is one slot, and that slot's number.

    A new slot's vector is zero. If the pixels are one slot already, `scene` itself is returned.
    """
    if not mask.numpy().any():
        raise SettingsError("the selection is empty, or its pixels were removed or moved; select another region")
    window = compute_bounding_box(mask)
    labels = scene.crop_labels(window)
    selected = crop_to_box(mask, window).clone()
    touched = list_slot_numbers(labels.masked_fill(~selected, NO_SLOT))
    covered = [number for number in touched if not _is_visible_elsewhere(scene, number, labels, selected, window)]
    if len(touched) == len(covered) == 1:
        return scene, touched[0]
    del labels

    number, layers = scene.allocate_slot_numbers(1)[0], list(scene.layers)
    for index, layer in reversed(list(enumerate(layers))):  # from the front, since a layer takes the pixels it hides
        layer = layer.renumber(dict.fromkeys(covered, number))  # with the parts that are hidden or outside the frame
        if overlap := intersect_boxes(layer.box, window):
            remaining = crop_to_box(selected, overlap, window)
            outline = layer.rasterize_labels(scene.photo.size, scene.photo.size[::-1], overlap)
            if (partial := remaining & (outline != NO_SLOT) & (outline != number)).any():
                layer = _assign_layer_pixels(layer, partial, overlap, number)
            remaining &= outline == NO_SLOT
        layers[index] = layer
    regions = list(scene.regions)
    if added := Region.from_mask(number, selected, window[:2]):
        regions = [*filter(None, (region.subtract(added) for region in regions)), added]
    changed = replace(scene, layers=tuple(layers), regions=tuple(regions), cached_layout=scene.encoded_layout)

    # A covered slot remains if a layer hides some of its pixels of the image, which would otherwise be vacated.
    placed, unmoved = {each for layer in layers for each in layer.numbers}, set(scene.unmoved_numbers)
    remaining_numbers = placed | unmoved.intersection(list_slot_numbers(changed.source_layout))
    emptied = {
        each
        for each in set(touched) - remaining_numbers
        if not (each in unmoved and changed.crop_source_outline([each]))  # `source_layout` can miss a thin remainder
    }
    return _append_row(changed, number, emptied), number


def exclude_slots(scene: Scene, mask: Tensor, numbers: Collection[int]) -> Tensor:
    """Clear the pixels of `mask` (H, W) that have one of `numbers` in `scene.labels`, in place, and return it."""
    if numbers and mask.numpy().any():
        box = compute_bounding_box(mask)
        crop_to_box(mask, box).logical_and_(isin(scene.crop_labels(box), numbers).logical_not_())
    return mask


def _is_visible_elsewhere(scene: Scene, number: int, labels: Tensor, selected: Tensor, window: Box) -> bool:
    """Return whether slot `number` has a visible pixel that is not `selected`. Both tensors span `window`."""
    if ((labels == number) & ~selected).numpy().any():
        return True
    box = scene.compute_slot_box(number)
    if box is None or intersect_boxes(box, window) == box:
        return False
    left, top, right, bottom = box
    middle_top, middle_bottom = max(top, window[1]), min(bottom, window[3])
    borders = [
        (left, top, right, middle_top),
        (left, middle_bottom, right, bottom),
        (left, middle_top, window[0], middle_bottom),
        (window[2], middle_top, right, middle_bottom),
    ]
    parts = filter(None, (intersect_boxes(border, box) for border in borders))
    return any((scene.crop_labels(part) == number).numpy().any() for part in parts)


def _assign_layer_pixels(layer: Layer, mask: Tensor, window: Box, number: int) -> Layer:
    """Return `layer` with `number` in its outline under `mask`, which spans `window` of the target image."""
    outline, padded = resize_labels(layer.outline, layer.pixels.size).clone(), F.pad(mask, (1, 1, 1, 1))
    for dimension, axis in enumerate((1, 0)):
        start, end, length = layer.box[axis], layer.box[axis + 2], layer.pixels.size[axis]
        positions = start + (torch.arange(length).double() + 0.5) * ((end - start) / length) - window[axis]
        padded = padded.index_select(dimension, (positions + 1).clamp(0, mask.shape[dimension] + 1).long())
    return replace(layer, outline=outline.masked_fill_(padded & (outline != NO_SLOT), number))


def _append_row(scene: Scene, number: int, emptied: set[int]) -> Scene:
    """Return `scene`, whose outlines already have `number`, with a row for it and without the `emptied` slots."""
    if not any(number in layer.numbers for layer in scene.layers) and number not in scene.unmoved_numbers:
        raise SettingsError("the mask covers less than one pixel of the enlarged object; select a larger region")
    is_kept = torch.from_numpy(~np.isin(scene.numbers, list(emptied)))
    if (count := int(is_kept.sum()) + 1) > MAX_SLOTS:
        raise SettingsError(f"the scene would hold {count} slots; expected at most {MAX_SLOTS}")
    coverage = compute_cell_coverage(scene.layout == number, scene.masks.shape[1:])
    kept = scene.masks[is_kept]
    kept = kept + scene.masks[~is_kept].sum(0) * F.normalize(kept + 1e-6, p=1, dim=0)  # preserves the sum
    numbers = tuple(each for each in scene.numbers if each not in emptied)
    groups = (tuple(each for each in group if each not in emptied) for group in scene.groups)
    return replace(
        scene,
        slots=torch.cat([scene.slots[is_kept], torch.zeros_like(scene.slots[:1])]),
        masks=torch.cat([kept * (1 - coverage), coverage[None]]),
        numbers=(*numbers, number),
        added_slot_count=scene.added_slot_count + 1,
        groups=(*filter(None, groups), (number,)),
    )
