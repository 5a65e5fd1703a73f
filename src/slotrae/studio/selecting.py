"""An image's active selection: how clicks, boxes and strokes change it, and how it becomes slots."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage
from torch import Tensor

from slotrae.data.types import Box, Size
from slotrae.editing.selection import predict_candidates
from slotrae.errors import SettingsError
from slotrae.model import SlotRAE
from slotrae.scene import Scene
from slotrae.scene.regions import NO_SLOT
from slotrae.segmentation.geometry import get_size, isin
from slotrae.segmentation.prompts import Pixel, Prompt
from slotrae.segmentation.sam_selector import load_sam
from slotrae.segmentation.selector_factory import SAM
from slotrae.studio.changes import Click, Cycle, Deselect, Point, SelectBox, SelectionChange, Stroke


@dataclass(frozen=True, eq=False)
class PackedMask:
    """A full-resolution mask at one bit per pixel, since the undo history holds many."""

    bits: NDArray[np.uint8]
    size: Size

    @classmethod
    def from_tensor(cls, mask: Tensor) -> PackedMask:
        return cls(np.packbits(mask.numpy(), axis=1), get_size(mask))

    def to_tensor(self) -> Tensor:
        return torch.from_numpy(np.unpackbits(self.bits, axis=1, count=self.size[0]).view(bool))


@dataclass(frozen=True, eq=False)
class ActiveSelection:
    candidates: tuple[PackedMask, ...]
    index: int = 0
    slots: tuple[int, ...] = ()
    """Set if the selection consists of whole slots of the scene."""
    points: tuple[Pixel, ...] = ()
    negative_points: tuple[Pixel, ...] = ()
    box: Box | None = None
    base: PackedMask | None = None
    """The earlier selection that the prompt adds to or subtracts from."""
    operator: Callable[[Tensor, Tensor], Tensor] | None = None
    """Combines a prediction with `base`, if the prompt describes all of `base`. If None, `base` is its mask."""
    is_refined: bool = True
    """False if the candidates come from `fast=True`."""

    @property
    def mask(self) -> PackedMask:
        return self.candidates[self.index]

    @classmethod
    def from_mask(cls, mask: Tensor, slots: tuple[int, ...] = ()) -> ActiveSelection | None:
        return cls((PackedMask.from_tensor(mask),), slots=slots) if mask.numpy().any() else None

    @classmethod
    def from_slots(cls, scene: Scene, slots: set[int]) -> ActiveSelection | None:
        return cls.from_mask(_get_slot_mask(scene, slots), tuple(sorted(slots)))


class SelectionEditor:
    def __init__(self, model: SlotRAE, selector: str | None) -> None:
        self._model, self._selector = model, selector
        if selector == SAM:
            load_sam(model.device, **(model.features.access or {}))  # reports a missing extra at startup

    def apply_change(
        self, scene: Scene, current: ActiveSelection | None, change: SelectionChange
    ) -> ActiveSelection | None:
        """Return the next selection. That of a prompt is not refined yet."""
        match change:
            case Click(unit="prompt"):
                return self._apply_click(scene, current, change)
            case Click():
                slots = {scene.at(*change.point)} if change.unit == "part" else set(scene.object_at(*change.point))
                if current and not current.slots:
                    return _combine_masks(current, _get_slot_mask(scene, slots), change.mode)
                selected = set(current.slots if current else ())
                return ActiveSelection.from_slots(
                    scene, selected - slots if change.mode == "subtract" else selected | slots
                )
            case SelectBox(mode="subtract"):
                left, top, right, bottom = (max(0, round(value)) for value in change.box)
                (mask := torch.zeros(scene.photo.size[::-1], dtype=torch.bool))[top:bottom, left:right] = True
                return _combine_masks(current, mask, "subtract")
            case SelectBox():
                prompt = ActiveSelection((), box=Prompt(box=change.box).box, base=current.mask if current else None)
                return self._predict_candidates(scene, prompt, fast=True)
            case Stroke():
                return _combine_masks(current, _draw_stroke(change, scene.photo.size), change.mode)
            case Cycle() if current:
                return replace(current, index=(current.index + change.offset) % len(current.candidates))
            case Deselect(point=point) if current and point:
                x, y = _get_pixel(scene, point)
                components, _ = ndimage.label(current.mask.to_tensor().numpy(), np.ones((3, 3)))
                return _combine_masks(current, torch.from_numpy(components == components[y, x]), "subtract")
        return None

    def refine_selection(self, scene: Scene, selection: ActiveSelection) -> ActiveSelection | None:
        return self._predict_candidates(scene, selection, fast=False)

    def prepare_image(self, scene: Scene) -> None:
        """Have the selector compute and cache its features of the image, so that the first click is quick."""
        center = scene.photo.width // 2, scene.photo.height // 2
        with suppress(SettingsError):  # in a scene file, that pixel may be inpainted
            predict_candidates(self._model, scene, Prompt([center]), self._selector, fast=True)

    def assign_slots(self, scene: Scene, selection: ActiveSelection) -> tuple[Scene, list[int]]:
        """Return a scene in which `selection` consists of slots, and their numbers."""
        if selection.slots:
            return scene, list(selection.slots)
        slots = []
        for mask in _split_by_clicks(selection):
            result = self._model.select(scene, mask=mask)
            scene = result.scene
            slots.append(result.slot)
        return scene, slots

    def _apply_click(self, scene: Scene, current: ActiveSelection | None, click: Click) -> ActiveSelection | None:
        pixel, is_negative = _get_pixel(scene, click.point), click.mode == "subtract"
        if not is_negative and scene.crop_labels((*pixel, pixel[0] + 1, pixel[1] + 1)) == NO_SLOT:
            raise SettingsError(f"the pixel at {pixel[0]},{pixel[1]} is inpainted; select it with the brush")
        if current is None:
            return None if is_negative else self._predict_candidates(scene, ActiveSelection((), points=(pixel,)), True)
        points = tuple(point for point in current.points if point != pixel)
        negative_points = tuple(point for point in current.negative_points if point != pixel)
        pending = ActiveSelection(
            (),
            points=points if is_negative else (*points, pixel),
            negative_points=(*negative_points, pixel) if is_negative else negative_points,
            base=current.mask,
        )
        # One prompt of all clicks gives better outlines than a correction of the mask. The operator then ensures that
        # a positive click only adds, and a negative one only subtracts.
        left, top, right, bottom = current.box or (0, 0, *scene.photo.size)
        is_in_box = left <= pixel[0] < right and top <= pixel[1] < bottom
        if (current.base is None or current.operator) and is_in_box and (points or current.box):
            pending = replace(pending, box=current.box, operator=torch.logical_and if is_negative else torch.logical_or)
        return self._predict_candidates(scene, pending, fast=True)

    def _predict_candidates(self, scene: Scene, pending: ActiveSelection, fast: bool) -> ActiveSelection | None:
        base = pending.base.to_tensor() if pending.base else None
        prompt = Prompt(pending.points, pending.negative_points, pending.box, None if pending.operator else base)
        masks = predict_candidates(self._model, scene, prompt, self._selector, fast)
        if pending.operator and base is not None:
            masks = [pending.operator(base, mask) for mask in masks]
        packed = [PackedMask.from_tensor(mask) for mask in masks if mask.numpy().any()]
        candidates = tuple({mask.bits.tobytes(): mask for mask in packed}.values())
        return replace(pending, candidates=candidates, is_refined=not fast) if candidates else None


def _get_pixel(scene: Scene, point: Point) -> Pixel:
    (x, y), (width, height) = point, scene.photo.size
    if not (0 <= x < width and 0 <= y < height):
        raise SettingsError(f"point={point} is outside the {width}x{height} image")
    return int(x), int(y)


def _get_slot_mask(scene: Scene, slots: set[int]) -> Tensor:
    return isin(scene.crop_labels((0, 0, *scene.photo.size)), slots)


def _combine_masks(current: ActiveSelection | None, mask: Tensor, mode: str) -> ActiveSelection | None:
    base = current.mask.to_tensor() if current else torch.zeros_like(mask)
    return ActiveSelection.from_mask(base & ~mask if mode == "subtract" else base | mask)


def _draw_stroke(stroke: Stroke, size: Size) -> Tensor:
    """Return (H, W) booleans: a polyline with round caps and joints."""
    canvas, radius = Image.new("1", size), min(stroke.radius, max(size))
    draw, centers = ImageDraw.Draw(canvas), [(int(x), int(y)) for x, y in stroke.points]
    draw.line(centers, 1, max(1, round(2 * radius)))
    for center in centers:
        draw.circle(center, int(radius), 1)
    return torch.from_numpy(np.asarray(canvas).view(np.uint8) > 0)


def _split_by_clicks(selection: ActiveSelection) -> list[Tensor]:
    """Give each clicked connected component its own mask, so that objects which move together remain separate."""
    mask = selection.mask.to_tensor()
    if len(selection.points) < 2:
        return [mask]
    components, _ = ndimage.label(mask.numpy(), np.ones((3, 3)))
    clicked = list(dict.fromkeys(components[y, x] for x, y in selection.points if components[y, x]))
    others = [torch.from_numpy(components == component) for component in clicked[1:]]
    return [mask & torch.from_numpy(~np.isin(components, clicked[1:])), *others]
