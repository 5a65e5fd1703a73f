"""The pasted-object test: an object is pasted on another image's background, so that the true fill is known."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import binary_erosion

from slotrae.data.annotations import Annotations
from slotrae.data.types import Box
from slotrae.errors import ImageError
from slotrae.evaluation.edit_cases import hash_item_name
from slotrae.evaluation.items import EvaluationItem
from slotrae.segmentation.geometry import compute_bounding_box

MIN_AREA_FRACTION, MAX_AREA_FRACTION = 0.03, 0.12
EROSION_PIXELS = 3  # real masks fall short of the object's edge
CROP_MARGIN_PIXELS = 32
_POSITION_ATTEMPTS = 100


@dataclass(frozen=True)
class PastedCase:
    """One object on the background of `item`."""

    item: EvaluationItem
    original: Image.Image
    pasted: Image.Image
    mask: NDArray[np.bool_]
    """(H, W): the object's eroded mask, which is all that a method is given."""
    box: Box
    """The crop that is scored."""


def iter_pasted_cases(items: Sequence[EvaluationItem]) -> Iterator[PastedCase]:
    """Yield at most one case per image. Its object is from the nearest earlier image, by name hash, that has one."""
    cutout = None
    for item in sorted(items, key=hash_item_name):
        with suppress(ImageError):  # `choose_cases` reports unreadable images
            image, annotations = item.read_annotated_image(np.asarray)
            generator = np.random.default_rng(hash_item_name(item))
            if cutout and (case := _paste_object(item, image, annotations.masks.any(0), *cutout, generator)):
                yield case
            cutout = _cut_out_object(image, annotations, generator) or cutout


def _cut_out_object(
    image: Image.Image, annotations: Annotations, generator: np.random.Generator
) -> tuple[Image.Image, int] | None:
    """Return an RGBA crop of one object, and the pixel count of its image."""
    fractions = annotations.masks.mean((1, 2))
    is_sized = (fractions >= MIN_AREA_FRACTION) & (fractions <= MAX_AREA_FRACTION)
    if not len(candidates := np.flatnonzero(is_sized & ~annotations.crowd)):
        return None
    mask = annotations.masks[generator.choice(candidates)]
    rgba = Image.fromarray(np.dstack([np.asarray(image), mask * np.uint8(255)]))
    return rgba.crop(compute_bounding_box(torch.from_numpy(mask))), mask.size


def _paste_object(
    item: EvaluationItem,
    image: Image.Image,
    annotated: NDArray[np.bool_],
    rgba: Image.Image,
    source_pixel_count: int,
    generator: np.random.Generator,
) -> PastedCase | None:
    """Paste `rgba` at its area fraction where it covers no `annotated` (H, W) pixel, if such a position is found."""
    width, height = (max(1, round(side * math.sqrt(annotated.size / source_pixel_count))) for side in rgba.size)
    if width > image.width or height > image.height:
        return None
    rgba = rgba.resize((width, height), Image.Resampling.BILINEAR)
    outline = np.asarray(rgba)[..., 3] > 127
    for left, top in generator.integers(
        (image.width - width + 1, image.height - height + 1), size=(_POSITION_ATTEMPTS, 2)
    ):
        window = np.s_[top : top + height, left : left + width]
        if not annotated[window][outline].any():
            pasted, mask = image.copy(), np.zeros_like(annotated)
            pasted.paste(rgba, (int(left), int(top)), rgba)
            mask[window] = outline
            box = compute_bounding_box(torch.from_numpy(mask), CROP_MARGIN_PIXELS)
            mask = binary_erosion(mask, iterations=EROSION_PIXELS)
            return PastedCase(item, image, pasted, mask, box) if mask.any() else None
    return None
