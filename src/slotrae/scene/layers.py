"""Objects that an edit placed. Each keeps its source pixels and a transform, so repeated edits are lossless."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotrae.data.images.raster import Raster, extract_region
from slotrae.data.types import Box, Point, Size
from slotrae.errors import SettingsError
from slotrae.scene.matting import feather_outline, get_band_width, remove_background
from slotrae.scene.regions import NO_SLOT, intersect_boxes, list_slot_numbers, pad_to_window, resample_outline
from slotrae.segmentation.geometry import get_box_size, get_size, isin

_MAX_EXTENT = 1e6


@dataclass(frozen=True, eq=False)
class Layer:
    """Slots that were extracted from one image together."""

    pixels: Image.Image
    """A full-resolution RGBA crop of their image, with a soft edge. It is zero wherever it is transparent."""
    outline: Tensor
    """(h, w) slot numbers over that crop, and -1 around them. For a selected slot it has the crop's resolution."""
    corner: Point
    """The position of the crop's top left, in pixels of the target image."""
    zoom: float = 1.0
    own_pixels: bool = True

    def __post_init__(self) -> None:
        if not (0 < self.zoom * max(self.pixels.size) < _MAX_EXTENT and math.hypot(*self.corner) < _MAX_EXTENT):
            raise SettingsError(
                f"the object is far too large or far outside the image (zoom={self.zoom:g}, corner={self.corner}); "
                f"expected a size and offset below {_MAX_EXTENT:.0f} pixels"
            )

    @classmethod
    def extract(cls, image: Image.Image, box: Box, outline: Tensor, raster: Raster | None = None) -> Layer:
        """Return the pixels of `image` under `outline` (h, w), which spans `box`, at their own position.

        `raster` holds the image's own samples, and supplies the transparency.
        """
        if raster and raster.has_alpha:
            pixels = raster.crop(box).to_srgb(keep_alpha=True)
        else:
            (pixels := extract_region(image, box)).putalpha(255)
        inside = outline != NO_SLOT
        remove_background(pixels, inside, get_band_width(image.size))
        feather_outline(pixels, inside)
        return cls(pixels, outline, box[:2])

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return list_slot_numbers(self.outline)

    @property
    def box(self) -> Box:
        """The crop's box in the target image. It is rounded, so that a plain move resamples nothing."""
        left, top = (round(value) for value in self.corner)
        width, height = (max(1, round(side * self.zoom)) for side in self.pixels.size)
        return left, top, left + width, top + height

    def compute_area_and_centre(self) -> tuple[float, Tensor]:
        """Return the area in pixels and the centre (x, y), parts outside the frame included."""
        cell = torch.tensor(self.pixels.size).double() * self.zoom / torch.tensor(get_size(self.outline))
        count, centre = compute_mask_moments(self.outline != NO_SLOT)
        return count * float(cell.prod()), torch.tensor(self.corner, dtype=torch.float64) + centre * cell

    def keep_slots(self, numbers: Collection[int]) -> Layer | None:
        kept = [number for number in self.numbers if number in numbers]
        if len(kept) in (0, len(self.numbers)):
            return self if kept else None
        selected = isin(self.outline, kept)
        feather_outline(pixels := self.pixels.copy(), selected)
        return replace(self, pixels=pixels, outline=self.outline.masked_fill(~selected, NO_SLOT))

    def renumber(self, numbers: Mapping[int, int]) -> Layer:
        if not (changes := {old: new for old, new in numbers.items() if old != new and old in self.numbers}):
            return self
        outline = self.outline.clone()
        for old, new in changes.items():
            outline.masked_fill_(self.outline == old, new)
        return replace(self, outline=outline)

    def transform(self, source: Point, target: Point, zoom: float) -> Layer:
        """Scale by `zoom` about the point `source`, and move that point to `target`."""
        x, y = (end + (value - start) * zoom for value, start, end in zip(self.corner, source, target, strict=True))
        return replace(self, corner=(x, y), zoom=self.zoom * zoom)

    def rasterize_labels(self, size: Size, shape: tuple[int, ...], window: Box | None = None) -> Tensor:
        """Return the outline on a label map of `shape` (h, w) that spans an image of `size`, cropped to `window`."""
        window = window or (0, 0, shape[1], shape[0])
        return pad_to_window(*resample_outline(self.outline, self.box, (shape[1], shape[0]), size, window), window)

    def render_rgba(self, window: Box) -> Image.Image:
        """Return the part of the layer inside `window` of the target image, as RGBA."""
        canvas = Image.new("RGBA", get_box_size(window))
        if overlap := intersect_boxes(box := self.box, window):
            canvas.paste(self._resample(overlap, box), (overlap[0] - window[0], overlap[1] - window[1]))
        return canvas

    def _resample(self, part: Box, box: Box) -> Image.Image:
        """Return `part` of the target image, which lies inside the layer's `box`."""
        scale = np.tile(np.divide(self.pixels.size, get_box_size(box)), 2)
        source = np.subtract(part, box[:2] * 2) * scale
        if self.pixels.size == get_box_size(box):
            return extract_region(self.pixels, tuple(source.astype(int).tolist()))
        # Cropped first, since Pillow premultiplies the whole image before it resizes any part.
        support = np.ceil(2 * scale.clip(1) + 1) * (-1, -1, 1, 1)
        crop = (source + support).clip(0, self.pixels.size * 2).astype(int)
        pixels = extract_region(self.pixels, tuple(crop.tolist()))
        source = (source - np.tile(crop[:2], 2)).clip(0, pixels.size * 2)
        return pixels.resize(get_box_size(part), Image.Resampling.BICUBIC, tuple(source.tolist()))


def compute_mask_moments(mask: Tensor) -> tuple[int, Tensor]:
    """Return the number of cells in a non-empty `mask` (h, w), and their centre (x, y) in cells."""
    columns, rows = (np.count_nonzero(mask.numpy(), axis) for axis in (0, 1))
    centre = [np.average(np.arange(len(counts)) + 0.5, weights=counts) for counts in (columns, rows)]
    return int(rows.sum()), torch.tensor(centre, dtype=torch.float64)
