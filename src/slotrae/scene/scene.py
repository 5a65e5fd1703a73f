"""An image split into slots, and the edits that return new scenes."""

import io
import math
import operator
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotrae import drawing
from slotrae.config import MAX_SLOTS
from slotrae.data.images.raster import SourceImage, extract_region
from slotrae.data.types import Box, Grid, Point, Size
from slotrae.errors import SettingsError
from slotrae.nn.glimpse import POSE_CENTRE, POSE_LAYER, POSE_SCALE
from slotrae.runtime.files import PathArgument
from slotrae.scene import scene_file
from slotrae.scene.layers import Layer
from slotrae.scene.matting import get_band_width
from slotrae.scene.regions import NO_SLOT, Region, crop_to_box, intersect_boxes, resample_outline, unite_boxes
from slotrae.segmentation.geometry import (
    compute_bounding_box,
    compute_cell_coverage,
    compute_patch_distance,
    get_box_size,
    get_size,
    isin,
    resize_labels,
    scale_box,
)
from slotrae.segmentation.objects import group_slots
from slotrae.segmentation.refinement import compute_label_map

SlotNumbers = int | Iterable[int]

_LAYER_STEP = 0.01  # only the order matters, and the denoiser is trained on layer 0 alone
_PREVIEW_SIDE = 640
_MIN_MARGIN = 3  # around an extracted outline, for its feather; in cells of the layout


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """An image and its slots, from `SlotRAE.encode`. It is immutable: each edit returns a new scene.

    Slots keep their numbers through edits. Points are (x, y) in pixels of the image, from its top left.
    A notebook displays a scene as its `overlay`.
    """

    photo: Image.Image
    """The image, as upright 8-bit sRGB."""
    features: Tensor
    """(h, w, C) tokens of the image, which a local render keeps outside the edits."""
    slots: Tensor
    """(K, D) slot vectors."""
    masks: Tensor
    """(K, h, w) soft masks, on the token grid or a finer one. That of a placed slot is its transformed outline."""
    numbers: tuple[int, ...]
    """The slot number of each row of `slots` and `masks`: 0 to K - 1 until the scene is edited."""
    encoded_slot_count: int
    """How many slots the image was split into. Added and selected slots are numbered from here."""
    model_id: str
    """Identifies the model whose slots these are."""
    has_pose: bool
    """Whether each slot begins with its position, scale and layer."""
    added_slot_count: int = 0
    """How many slots were added or selected since, including those that were removed again."""
    edited: bool = False
    """Whether this scene is the result of an edit."""
    layers: tuple[Layer, ...] = ()
    """The objects that were moved, resized or added, from back to front."""
    cached_layout: Tensor | None = None
    """`encoded_layout`, passed on to edited scenes once it is computed."""
    source: SourceImage = field(default_factory=SourceImage)
    """The file's own samples and metadata, of which `photo` is the 8-bit sRGB rendition."""
    regions: tuple[Region, ...] = ()
    """The parts of the image that `SlotRAE.select` assigned to slots, at full resolution."""
    groups: tuple[tuple[int, ...], ...] = ()
    """The slot numbers of each object that was selected or placed."""
    seed: int = 0
    """The default `seed` of `SlotRAE.render`. Edits and scene files keep it."""
    zoomed_features: Tensor | None = None
    """(z h, z w, C) float16 tokens of the second backbone pass, if there was one, which `SlotRAE.select` reuses."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __repr__(self) -> str:
        return f"Scene(size={self.photo.size}, slot_count={len(self)}, edited={self.edited})"

    def _repr_png_(self) -> bytes:
        """IPython's display hook. The preview's size is bounded, since the notebook file stores it."""
        image = self.photo
        if max(image.size) > _PREVIEW_SIDE:
            (image := image.copy()).thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
        drawing.draw_overlay(image, self.layout).save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    @classmethod
    def load(cls, path: PathArgument) -> Scene:
        """Read a scene that `save` wrote. Rendering it needs the model that encoded it.

        Args:
            path: The scene file.

        Returns:
            The scene, with its edits.

        Raises:
            DataError: The file is missing or corrupt, or has a newer format.
        """
        return cls(**scene_file.read_scene_fields(Path(path)))

    def save(self, path: PathArgument) -> None:
        """Write the image, its slots, the edits and the seed to one file.

        Args:
            path: The output file, by convention ending in `.scene`.

        Raises:
            DataError: The images hold too many pixels.
            OutputError: `path` cannot be written.
        """
        fields = scene_file.SceneFields._make(getattr(self, name) for name in scene_file.SceneFields._fields)
        scene_file.write_scene(Path(path), fields)

    @property
    def grid(self) -> Grid:
        """The (h, w) of `features`."""
        return self.features.shape[0], self.features.shape[1]

    @cached_property
    def encoded_layout(self) -> Tensor:
        """`layout` before any selection or edit."""
        return compute_label_map(self.masks, self.photo) if self.cached_layout is None else self.cached_layout

    @cached_property
    def source_layout(self) -> Tensor:
        """`layout` before any edit. A selected slot has every cell that it touches."""
        return self._rasterize_source(get_size(self.encoded_layout))

    @cached_property
    def unmoved_numbers(self) -> list[int]:
        """The slots that have pixels of the image at their original position."""
        placed = {number for layer in self.layers for number in layer.numbers}
        encoded = [number for number in self.numbers if number < self.encoded_slot_count and number not in placed]
        return encoded + [region.number for region in self.regions if not region.is_vacated]

    @cached_property
    def vacated_mask(self) -> Tensor:
        """Booleans at the size of `layout`: where the image shows a slot that was removed or moved."""
        return isin(self.source_layout, self._vacated_numbers)

    @cached_property
    def layout(self) -> Tensor:
        """`labels` at a bounded resolution, (h, w)."""
        resolution = get_size(self.encoded_layout)
        return self._paint_layers(self._rasterize_source(resolution, vacate=True), resolution)

    @cached_property
    def labels(self) -> Tensor:
        """(H, W) slot numbers at the image's size; -1 where a slot was removed or moved away."""
        return self.crop_labels((0, 0, *self.photo.size)).long()

    def crop_labels(self, box: Box) -> Tensor:
        """Return the part of `labels` in `box`, as 16-bit integers, without computing the rest."""
        return self._paint_layers(self._rasterize_source(self.photo.size, box, vacate=True), self.photo.size, box)

    @cached_property
    def placed_mask(self) -> Tensor:
        """Booleans at the size of `layout`: where a slot was moved or added."""
        return self._paint_layers(torch.full_like(self.layout, NO_SLOT), get_size(self.layout)) != NO_SLOT

    def crop_placed_mask(self, box: Box) -> Tensor:
        """Return the part of `placed_mask` in `box`, at the image's resolution."""
        labels = torch.full(get_box_size(box)[::-1], NO_SLOT, dtype=torch.int16)
        return self._paint_layers(labels, self.photo.size, box) != NO_SLOT

    @cached_property
    def edited_layout(self) -> Tensor:
        """`edited_region` at the size of `layout`."""
        return compute_patch_distance(self.vacated_mask | self.placed_mask, self.grid, self.photo.size) <= 1

    @property
    def edited_region(self) -> Tensor:
        """(H, W) booleans: what the edits vacate or cover, widened by one patch. A local render changes no more."""
        return resize_labels(self.edited_layout, self.photo.size)

    def crop_edited_region(self, box: Box) -> Tensor:
        """Return the part of `edited_region` in `box`, without computing the rest."""
        return resize_labels(self.edited_layout, self.photo.size, box)

    @cached_property
    def objects(self) -> tuple[tuple[int, ...], ...]:
        """The slot numbers, grouped into objects. An object that was selected or placed keeps its grouping."""
        ungrouped = sorted(set(self.numbers).difference(*self.groups))
        return (*(group_slots(self.source_layout, self.features, ungrouped) if ungrouped else ()), *self.groups)

    def with_seed(self, seed: int) -> Scene:
        """Choose another render of this scene.

        Args:
            seed: The new `seed`.

        Returns:
            The scene with that seed.
        """
        return replace(self, seed=operator.index(seed), cached_layout=self.encoded_layout)

    def overlay(self) -> Image.Image:
        """Return the image with a colour for each slot, at the image's size."""
        return drawing.draw_overlay(self.photo, self.layout)

    def at(self, x: float, y: float) -> int:
        """Find the slot at a pixel.

        Args:
            x: The column, from the left.
            y: The row, from the top.

        Returns:
            The slot number.

        Raises:
            SettingsError: The point is outside the image, or its slot was removed or moved.
        """
        width, height = self.photo.size
        if not (0 <= x < width and 0 <= y < height):
            raise SettingsError(
                f"the point {x},{y} is outside the image; expected 0 <= x < {width} and 0 <= y < {height}"
            )
        number = int(self.crop_labels((int(x), int(y), int(x) + 1, int(y) + 1)))
        if number == NO_SLOT:
            raise SettingsError(f"the slot at {x},{y} was removed or moved; choose another point")
        return number

    def object_at(self, x: float, y: float) -> tuple[int, ...]:
        """Find the object at a pixel, which may span several slots.

        Args:
            x: The column, from the left.
            y: The row, from the top.

        Returns:
            The object's slot numbers.

        Raises:
            SettingsError: As for `at`.
        """
        number = self.at(x, y)
        return next(group for group in self.objects if number in group)

    def centre(self, slots: SlotNumbers) -> Point:
        """Compute the centre of mass of slots, including parts that are occluded or outside the image.

        Args:
            slots: A slot number, or several.

        Returns:
            The point (x, y).

        Raises:
            SettingsError: A slot number is not in the scene, or the slots cover no pixel.
        """
        return _compute_centre(self._extract_layers(self._resolve_selection(slots)))

    def cut_out(self, slots: SlotNumbers) -> Image.Image:
        """Extract the pixels of slots, at their current scale.

        Args:
            slots: A slot number, or several.

        Returns:
            An RGBA image, cropped to the slots.

        Raises:
            SettingsError: A slot number is not in the scene, or the slots cover no pixel.
        """
        layers = self._extract_layers(self._resolve_selection(slots))
        left, top, right, bottom = unite_boxes([layer.box for layer in layers])
        width, height = self.photo.size  # an object can be enlarged far beyond the frame
        window = max(left, -width), max(top, -height), min(right, 2 * width), min(bottom, 2 * height)
        cutout = Image.new("RGBA", get_box_size(window))
        for layer in layers:
            cutout.alpha_composite(layer.render_rgba(window))
        return extract_region(cutout, cutout.getbbox() or (0, 0, *cutout.size))

    def remove(self, slots: SlotNumbers, *more: int) -> Scene:
        """Remove slots.

        Args:
            slots: A slot number, or several.
            *more: Further slot numbers.

        Returns:
            The edited scene.

        Raises:
            SettingsError: A slot number is not in the scene, or no slot would remain.
        """
        removed = self._resolve_selection(slots, *more)
        if len(removed) == len(self):
            raise SettingsError(f"removing slots={removed} would remove every slot; expected at least one to remain")
        return self._remove_slots(removed)

    def keep(self, slots: SlotNumbers, *more: int) -> Scene:
        """Remove all other slots.

        Args:
            slots: A slot number, or several.
            *more: Further slot numbers.

        Returns:
            The edited scene.

        Raises:
            SettingsError: A slot number is not in the scene, or no slot would remain.
        """
        return self.remove(set(self.numbers) - set(self._resolve_selection(slots, *more)))

    def move(self, slots: SlotNumbers, to: Point, *, own_pixels: bool | None = None) -> Scene:
        """Move slots, and bring them to the front.

        Args:
            slots: A slot number, or several.
            to: The point (x, y) for their centre.
            own_pixels: True shows the object's own pixels, and False generates it from its slots.
                By default True, unless an earlier edit chose False.

        Returns:
            The edited scene.

        Raises:
            SettingsError: A slot number is not in the scene, or the object would be invisible.
        """
        selected = self._resolve_selection(slots)
        return self._remove_slots(selected)._place_slots(self, selected, selected, to, 1.0, own_pixels)

    def resize(self, slots: SlotNumbers, factor: float, *, own_pixels: bool | None = None) -> Scene:
        """Scale slots about their centre, and bring them to the front.

        Args:
            slots: A slot number, or several.
            factor: The scale factor, above 0.
            own_pixels: As for `move`.

        Returns:
            The edited scene.

        Raises:
            SettingsError: A slot number is not in the scene, or `factor` is out of range.
        """
        selected = self._resolve_selection(slots)
        return self._remove_slots(selected)._place_slots(self, selected, selected, None, factor, own_pixels)

    def add(
        self,
        other: Scene,
        slots: SlotNumbers,
        *more: int,
        at: Point | None = None,
        scale: float = 1.0,
        own_pixels: bool = True,
    ) -> Scene:
        """Add slots of another scene at the front, under new slot numbers.

        Args:
            other: A scene from the same model.
            slots: A slot number of `other`, or several.
            *more: Further slot numbers.
            at: The point (x, y) for their centre; by default their relative position in `other`.
            scale: At 1, they cover the same fraction of this image as of `other`.
            own_pixels: True shows the object's own pixels, and False generates it from its slots.

        Returns:
            The edited scene.

        Raises:
            SettingsError: A slot number is not in `other`, the models differ, or the object would be invisible.
        """
        selected = other._resolve_selection(slots, *more)
        scene = self._place_slots(other, selected, self.allocate_slot_numbers(len(selected)), at, scale, own_pixels)
        return replace(scene, added_slot_count=self.added_slot_count + len(selected))

    def swap(self, slots: SlotNumbers, other: Scene, other_slots: SlotNumbers, *, own_pixels: bool = True) -> Scene:
        """Replace slots with slots of another scene, centred at the same point.

        Args:
            slots: The slot number to remove, or several.
            other: A scene from the same model.
            other_slots: The slot number of `other` to add, or several.
            own_pixels: As for `add`.

        Returns:
            The edited scene.

        Raises:
            SettingsError: As for `add`.
        """
        removed = self._resolve_selection(slots)
        at = self.centre(removed) if removed and (own_pixels or self.has_pose) else None
        return self._remove_slots(removed).add(other, other_slots, at=at, own_pixels=own_pixels)

    @staticmethod
    def compose(first: tuple[Scene, SlotNumbers], *others: tuple[Scene, SlotNumbers], own_pixels: bool = True) -> Scene:
        """Combine slots of several scenes, from back to front.

        Args:
            first: A `(scene, slots)` pair, whose image is the frame.
            *others: Further pairs, from the same model.
            own_pixels: As for `add`.

        Returns:
            The composed scene.

        Raises:
            SettingsError: As for `keep` and `add`.
        """
        scene = first[0].keep(first[1])
        for other, slots in others:
            scene = scene.add(other, slots, own_pixels=own_pixels)
        return scene

    def allocate_slot_numbers(self, count: int) -> list[int]:
        """Return the numbers of the next `count` new slots, or raise a `SettingsError` if none are left."""
        first = self.encoded_slot_count + self.added_slot_count
        if first + count > scene_file.MAX_SLOT_NUMBER:
            raise SettingsError(
                f"the scene has used all {scene_file.MAX_SLOT_NUMBER} slot numbers; render it, and encode the result"
            )
        return list(range(first, first + count))

    def compute_slot_box(self, number: int) -> Box | None:
        """Return a box in the image that contains all the pixels of a slot, or None if it has none."""
        boxes = [layer.box for layer in self.layers if number in layer.numbers]
        if number in self.unmoved_numbers and (cells := self._find_source_cells([number], 1)):
            boxes.append(scale_box(cells, get_size(self.encoded_layout), self.photo.size))
        return intersect_boxes(unite_boxes(boxes), (0, 0, *self.photo.size)) if boxes else None

    def crop_source_outline(self, numbers: Collection[int], margin: int = 1) -> tuple[Box, Tensor] | None:
        """Return a box around the slots `numbers` before any edit, and their labels over it; None without pixels.

        The box has a `margin` in cells of `layout`. The labels are at full resolution if a selection overlaps it.
        """
        if not (cells := self._find_source_cells(numbers, margin)):
            return None
        box = scale_box(cells, resolution := get_size(self.encoded_layout), self.photo.size)
        is_exact = any(intersect_boxes(region.box, box) for region in self.regions)
        labels = self._rasterize_source(*((self.photo.size, box) if is_exact else (resolution, cells)))
        selected = isin(labels, numbers)
        return (box, labels.masked_fill(~selected, NO_SLOT)) if selected.numpy().any() else None

    @cached_property
    def _vacated_numbers(self) -> set[int]:
        numbers = {*range(self.encoded_slot_count), *(region.number for region in self.regions)}
        return numbers.difference(self.unmoved_numbers)

    def _find_source_cells(self, numbers: Collection[int], margin: int) -> Box | None:
        """Return the box in `layout` around `numbers` before any edit. It ignores that selections may cover them."""
        labels, resolution = self.encoded_layout.clone(), get_size(self.encoded_layout)
        for region in self.regions:
            if region.number in numbers:
                region.paint(labels, region.number, (0, 0, *resolution), resolution, self.photo.size)
        return compute_bounding_box(cells, margin) if (cells := isin(labels, numbers)).any() else None

    def _rasterize_source(self, resolution: Size, window: Box | None = None, vacate: bool = False) -> Tensor:
        """Return the image's own labels on a map of `resolution`, cropped to `window`; with `vacate`, -1 if vacated."""
        base = self.encoded_layout
        vacated_numbers = self._vacated_numbers if vacate else ()
        labels = resize_labels(base.masked_fill(isin(base, vacated_numbers), NO_SLOT), resolution, window)
        # Vacated regions come last, so that a cell which they share with another region is inpainted.
        for region in sorted(self.regions, key=operator.attrgetter("is_vacated")):
            label = NO_SLOT if region.number in vacated_numbers else region.number
            region.paint(labels, label, window or (0, 0, *resolution), resolution, self.photo.size)
        return labels

    def _paint_layers(self, labels: Tensor, resolution: Size, window: Box | None = None) -> Tensor:
        """Write the layers into `labels`, the `window` of a map of `resolution`, and return it."""
        window = window or (0, 0, *resolution)
        for layer in self.layers:
            outline, box = resample_outline(layer.outline, layer.box, resolution, self.photo.size, window)
            if outline.numel():
                np.copyto(crop_to_box(labels, box, window).numpy(), outline.numpy(), where=outline.numpy() != NO_SLOT)
        return labels

    def _resolve_selection(self, slots: SlotNumbers, *more: int) -> list[int]:
        is_single = not isinstance(slots, Iterable) or getattr(slots, "ndim", 1) == 0
        selected: list[Any] = [*([slots] if is_single else slots), *more]  # type: ignore[misc]
        if any(torch.as_tensor(number).dtype == torch.bool for number in selected):
            raise SettingsError(f"slots={slots!r:.60} holds booleans; expected slot numbers from `numbers`")
        requested = set(map(operator.index, selected))
        if missing := requested - set(self.numbers):
            raise SettingsError(f"this scene has no slot {min(missing)}; expected one of {list(self.numbers)}")
        return sorted(requested)

    def _extract_layers(self, selected: list[int]) -> list[Layer]:
        """Return the slots in `selected` as layers, at their current positions."""
        if not selected:
            raise SettingsError("slots is empty; expected at least one slot number")
        margin = math.ceil(2 * get_band_width(self.photo.size) * self.encoded_layout.shape[1] / self.photo.width)
        cropped = self.crop_source_outline(set(selected) & set(self.unmoved_numbers), max(margin, _MIN_MARGIN))
        unmoved = cropped and Layer.extract(self.photo, *cropped, self.source.raster)
        if layers := list(filter(None, [unmoved, *(layer.keep_slots(selected) for layer in self.layers)])):
            return layers
        raise SettingsError(f"slot {selected[0]} covers no pixel; choose one with `at` or `object_at`")

    def _remove_slots(self, removed: list[int]) -> Scene:
        rows = [row for row, number in enumerate(self.numbers) if number not in removed]
        numbers = tuple(self.numbers[row] for row in rows)
        return replace(
            self,
            slots=self.slots[rows],
            masks=self.masks[rows],
            numbers=numbers,
            edited=True,
            layers=tuple(filter(None, (layer.keep_slots(numbers) for layer in self.layers))),
            regions=tuple(replace(each, is_vacated=True) if each.number in removed else each for each in self.regions),
            groups=_renumber_groups(self.groups, dict(zip(numbers, numbers, strict=True))),
            cached_layout=self.encoded_layout,
        )

    def _place_slots(
        self,
        other: Scene,
        selected: list[int],
        numbers: list[int],
        at: Point | None,
        scale: float,
        own_pixels: bool | None,
    ) -> Scene:
        """Return a scene with the `selected` slots of `other` in front, under new `numbers`."""
        self._check_placement(other, len(selected), at, scale, own_pixels)
        source_layers = other._extract_layers(selected)
        source_size, target_size = (torch.tensor(scene.photo.size).double() for scene in (other, self))
        source_centre = _compute_centre(source_layers)
        x, y = (
            (torch.tensor(source_centre).double() * target_size / source_size).tolist()
            if at is None
            else map(float, at)
        )
        zoom = float(scale) * math.sqrt(target_size.prod() / source_size.prod())
        renumbering = dict(zip(selected, numbers, strict=True))
        layers = [
            replace(layer, own_pixels=layer.own_pixels if own_pixels is None else bool(own_pixels))
            .renumber(renumbering)
            .transform(source_centre, (x, y), zoom)
            for layer in source_layers
        ]
        labels = torch.stack(
            [layer.rasterize_labels(self.photo.size, self.source_layout.shape) for layer in layers]
        ).amax(0)
        if (at is not None or scale != 1) and (labels == NO_SLOT).all():
            width, height = self.photo.size
            raise SettingsError(
                f"the object is invisible at the point {x:g},{y:g} with scale={scale}; "
                f"expected it to cover a pixel of the {width}x{height} image"
            )
        masks = torch.stack([compute_cell_coverage(labels == number, self.masks.shape[1:]) for number in numbers])

        slots = other.slots[[other.numbers.index(number) for number in selected]]
        if self.has_pose:  # a pose runs from -1 to 1 over its frame, whatever the frame's shape
            centres = (slots[:, POSE_CENTRE] + 1) / 2 * source_size
            slots[:, POSE_CENTRE] = (
                2 * (torch.tensor([x, y]) + (centres - torch.tensor(source_centre)) * zoom) / target_size - 1
            )
            slots[:, POSE_SCALE] *= zoom * source_size / target_size
            slots[:, POSE_LAYER] += (
                max(self.slots[:, POSE_LAYER].flatten().tolist(), default=0) - slots[:, POSE_LAYER].min()
            )
            slots[:, POSE_LAYER] += _LAYER_STEP
        all_numbers = (*self.numbers, *numbers)
        order = sorted(range(len(all_numbers)), key=all_numbers.__getitem__)
        return replace(
            self,
            slots=torch.cat([self.slots, slots])[order],
            masks=torch.cat([self.masks, masks])[order],
            numbers=tuple(sorted(all_numbers)),
            edited=True,
            layers=(*self.layers, *layers),
            groups=(*self.groups, *_renumber_groups(other.objects, renumbering)),
            model_id=self.model_id if other.model_id == self.model_id else f"{get_grouper_id(self.model_id)}-mixed",
            cached_layout=self.encoded_layout,
        )

    def _check_placement(
        self, other: Scene, count: int, at: Point | None, scale: float, own_pixels: bool | None
    ) -> None:
        if get_grouper_id(other.model_id) != get_grouper_id(self.model_id):
            raise SettingsError(
                f"the scenes come from different models (model_id={other.model_id}, expected {self.model_id}); "
                "encode both images with one"
            )
        if len(self) + count > MAX_SLOTS:
            raise SettingsError(f"the scene would hold {len(self) + count} slots; expected at most {MAX_SLOTS}")
        if not 0 < scale < math.inf:
            raise SettingsError(f"scale={scale} is invalid; expected a finite factor above 0, such as 0.5 or 2")
        if at is not None and not (len(at) == 2 and all(map(math.isfinite, at))):
            raise SettingsError(f"{at} is not a point; expected finite (x, y) in pixels")
        if own_pixels is False and not self.has_pose and (at is not None or scale != 1):
            raise SettingsError("own_pixels=False is invalid, as this model's slots hold no position; expected True")


def get_grouper_id(model_id: str) -> str:
    """Return the part of `model_id` that identifies Slot Attention. The rest identifies the glimpse."""
    return model_id.partition("-")[0]


def _renumber_groups(groups: Iterable[Iterable[int]], numbers: Mapping[int, int]) -> tuple[tuple[int, ...], ...]:
    """Return `groups` with the values of `numbers` for its keys, and without any other slot."""
    return tuple(filter(None, (tuple(numbers[each] for each in group if each in numbers) for group in groups)))


def _compute_centre(layers: list[Layer]) -> Point:
    areas_and_centres = [layer.compute_area_and_centre() for layer in layers]
    x, y = torch.stack([area * centre for area, centre in areas_and_centres]).sum(0) / sum(
        area for area, _ in areas_and_centres
    )
    return float(x), float(y)
