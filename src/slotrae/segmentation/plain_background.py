"""Pixel-exact masks for objects on a background of one color."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageChops
from torch import Tensor

from slotrae.data.images.raster import extract_region
from slotrae.data.types import Box
from slotrae.segmentation.geometry import compute_bounding_box, filter_maximum, get_box_size
from slotrae.segmentation.prompts import Pixel

_TOLERANCE = 4  # the largest difference of a background pixel from the background color, of 255
_MIN_PLAIN_FRACTION = 0.7  # of the ring around the mask
_MIN_OVERLAP = 0.5  # a component that the mask covers this much is selected completely
_MIN_RETAINED_FRACTION = 0.4  # if less of the mask remains, the object itself has the background's color
_SAMPLE_SIDE = 96
_STRIP_ROWS = 64  # bounds the memory for a large image
_FILTER_RADIUS = 4  # the extent of JPEG ringing


def snap_to_plain_background(mask: Tensor, image: Image.Image, negative_points: Sequence[Pixel] = ()) -> None:
    """If one color surrounds `mask` (H, W), move its edge, in place, to where `image` differs from that color."""
    from scipy.ndimage import label  # slow to import, and `encode` does not need it

    if not mask.any():
        return
    box = compute_bounding_box(mask, max(get_box_size(compute_bounding_box(mask))) // 2 + 4)
    left, top, right, bottom = box
    region = mask.numpy()[top:bottom, left:right]
    if (color := _find_background_color(region, image, box)) is None:
        return
    is_foreground = np.empty_like(region)
    for start in range(top, bottom, _STRIP_ROWS):
        strip_top, end = max(top, start - _FILTER_RADIUS), min(bottom, start + _STRIP_ROWS)
        strip = extract_region(image, (left, strip_top, right, min(bottom, end + _FILTER_RADIUS)))
        is_foreground[start - top : end - top] = _find_foreground(strip, color)[start - strip_top : end - strip_top]

    components, count = label(is_foreground, np.ones((3, 3)))
    overlap = _compute_overlap(components, count, region)
    is_complete = overlap >= _MIN_OVERLAP
    for edge, is_cropped in (
        (components[:, 0], left > 0),
        (components[0], top > 0),
        (components[:, -1], right < image.width),
        (components[-1], bottom < image.height),
    ):
        is_complete[edge] &= not is_cropped  # the component continues outside the crop
    for x, y in negative_points:
        if left <= x < right and top <= y < bottom:
            is_complete[components[y - top, x - left]] = False
    is_complete[0] = False
    snapped = is_complete[components] | (region & is_foreground)

    # An enclosed area of the background's color is a gap, or part of the object: only the features can tell.
    count = label(~snapped, output=components)
    is_filled = _compute_overlap(components, count, region) >= 0.9
    is_filled[np.concatenate([components[0], components[-1], components[:, 0], components[:, -1]])] = False
    snapped |= is_filled[components]
    if np.count_nonzero(snapped & region) >= _MIN_RETAINED_FRACTION * np.count_nonzero(region):
        mask[top:bottom, left:right] = torch.from_numpy(snapped)


def _find_background_color(region: NDArray[np.bool_], image: Image.Image, box: Box) -> tuple[int, ...] | None:
    """Return the color of the ring around `region`, which covers `box` of `image`, or None if it has several."""
    stride = max(1, max(region.shape) // _SAMPLE_SIDE)
    inside = region[::stride, ::stride]
    ring = filter_maximum(inside, 6) & ~filter_maximum(inside, 1)
    if not ring.any():
        return None
    colors = np.asarray(image.resize(inside.shape[::-1], Image.Resampling.NEAREST, box))[ring]  # (M, 3)
    color = np.median(colors, 0).round()
    is_plain = np.mean(np.abs(colors - color).max(1) <= _TOLERANCE) >= _MIN_PLAIN_FRACTION
    return tuple(map(int, color)) if is_plain else None


def _find_foreground(crop: Image.Image, color: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return the pixels that differ from `color`, without antialiasing below half coverage and JPEG ringing."""
    red, green, blue = crop.point([abs(value - channel) for channel in color for value in range(256)]).split()
    difference = np.asarray(ImageChops.lighter(ImageChops.lighter(red, green), blue))
    differs = difference > _TOLERANCE
    is_interior = ~filter_maximum(~differs, 3)
    nearest_maximum = filter_maximum(difference, 1)
    threshold = np.maximum(nearest_maximum // 2, filter_maximum(nearest_maximum, _FILTER_RADIUS - 1) // 8)
    return is_interior | (differs & (difference > threshold))


def _compute_overlap(components: NDArray[np.int32], count: int, region: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the fraction (count + 1,) of each component that lies in `region`."""
    areas, covered = np.zeros((2, count + 1))
    for start in range(0, len(region), _STRIP_ROWS):
        labels = components[start : start + _STRIP_ROWS]
        areas += np.bincount(labels.ravel(), minlength=count + 1)
        covered += np.bincount(labels[region[start : start + _STRIP_ROWS]], minlength=count + 1)
    return covered / areas.clip(min=1)
