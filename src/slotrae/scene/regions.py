"""Selected regions of a scene's own image, kept at full resolution, and their conversion to label maps."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.data.types import Box, Size
from slotrae.segmentation.geometry import compute_bounding_box, get_box_size

NO_SLOT = -1  # the label of pixels that belong to no slot


@dataclass(frozen=True, eq=False)
class Region:
    """The pixels of the image that a selection assigned to one slot. The regions of a scene do not overlap."""

    number: int
    mask: Tensor
    """(h, w) booleans at the image's resolution, over `box`."""
    corner: tuple[int, int]
    is_vacated: bool = False
    """Whether the slot was removed or moved since."""

    @property
    def box(self) -> Box:
        left, top = self.corner
        return left, top, left + self.mask.shape[1], top + self.mask.shape[0]

    @classmethod
    def from_mask(cls, number: int, mask: Tensor, corner: tuple[int, int]) -> Region | None:
        """Return `mask` (h, w), whose top left is at `corner`, cropped to its bounding box; None if it is empty."""
        if not mask.numpy().any():
            return None
        left, top, right, bottom = compute_bounding_box(mask)
        return cls(number, mask[top:bottom, left:right].clone(), (corner[0] + left, corner[1] + top))

    def subtract(self, other: Region) -> Region | None:
        """Return this region without the pixels of `other`, or None if none remain."""
        if not (overlap := intersect_boxes(self.box, other.box)):
            return self
        mask = self.mask.clone()
        crop_to_box(mask, overlap, self.box).logical_and_(~crop_to_box(other.mask, overlap, other.box))
        remainder = Region.from_mask(self.number, mask, self.corner)
        return remainder and replace(remainder, is_vacated=self.is_vacated)

    def paint(self, labels: Tensor, label: int, window: Box, resolution: Size, image_size: Size) -> None:
        """Write `label` into `labels`, which is the `window` of a label map of `resolution` over the image."""
        if resolution != image_size:  # cached, since each edited scene paints its own layout
            if resolution not in self._footprints:
                self._footprints[resolution] = resample_outline(self.mask, self.box, resolution, image_size)
            mask, box = self._footprints[resolution]
        else:
            mask, box = self.mask, self.box
        if overlap := intersect_boxes(box, window):
            np.copyto(
                crop_to_box(labels, overlap, window).numpy(), label, where=crop_to_box(mask, overlap, box).numpy()
            )

    @cached_property
    def _footprints(self) -> dict[Size, tuple[Tensor, Box]]:
        return {}


def resample_outline(
    outline: Tensor, box: Box, resolution: Size, image_size: Size, window: Box | None = None
) -> tuple[Tensor, Box]:
    """Resample `outline` (h, w), which spans `box` of the image, to a map of `resolution` over the whole image.

    Downsampling takes the maximum, so that no thin part is lost. Returns the cells inside `window`, and their box.
    """
    window, ranges = window or (0, 0, *resolution), []
    for axis in (1, 0):  # y, then x: selecting rows is the cheaper step
        dimension, scale = 1 - axis, resolution[axis] / image_size[axis]
        length, start, end = outline.shape[dimension], box[axis] * scale, box[axis + 2] * scale
        cells = torch.arange(window[axis], window[axis + 2])
        step = length / (end - start)  # outline cells per output cell
        edges = (cells.double() - start) * step
        if step > 1.001:  # the outline cells whose centres lie in each output cell
            first, last = (edges - 0.5).ceil().long(), (edges + step - 0.5).ceil().long() - 1
        else:
            first = last = (edges + step / 2).floor().long()
        is_inside = (last >= 0) & (first < length)
        cells, first, last = cells[is_inside], first[is_inside].clamp(min=0), last[is_inside].clamp(max=length - 1)
        if not len(cells):
            return outline[:0, :0], (0, 0, 0, 0)
        pooled = outline.index_select(dimension, first)
        for offset in range(1, int((last - first).max()) + 1):
            torch.maximum(pooled, outline.index_select(dimension, last.minimum(first + offset)), out=pooled)
        outline = pooled
        ranges.append((int(cells[0]), int(cells[-1]) + 1))
    (top, bottom), (left, right) = ranges
    return outline, (left, top, right, bottom)


def pad_to_window(labels: Tensor, box: Box, window: Box) -> Tensor:
    """Return `labels`, which span `box` inside `window`, padded to `window` with `NO_SLOT`."""
    if not labels.numel():
        return labels.new_full(get_box_size(window)[::-1], NO_SLOT)
    padding = (box[0] - window[0], window[2] - box[2], box[1] - window[1], window[3] - box[3])
    return F.pad(labels, padding, value=NO_SLOT)


def crop_to_box(cells: Tensor, box: Box, extent: Box = (0, 0, 0, 0)) -> Tensor:
    """Return a view of the part `box` of `cells` (h, w), whose top left is that of `extent`."""
    return cells[box[1] - extent[1] : box[3] - extent[1], box[0] - extent[0] : box[2] - extent[0]]


def intersect_boxes(first: Box, second: Box) -> Box | None:
    box = max(first[0], second[0]), max(first[1], second[1]), min(first[2], second[2]), min(first[3], second[3])
    return box if min(get_box_size(box)) > 0 else None


def unite_boxes(boxes: list[Box]) -> Box:
    left, top, right, bottom = zip(*boxes, strict=True)
    return min(left), min(top), max(right), max(bottom)


def list_slot_numbers(labels: Tensor) -> tuple[int, ...]:
    """Return the sorted slot numbers in `labels`. Only the runs are sorted, as there may be 100 million labels."""
    return tuple(number for number in labels.unique_consecutive().unique().tolist() if number != NO_SLOT)
