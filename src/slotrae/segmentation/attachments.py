"""What a removal should take along with an object: its shadow, and small things that it wears, holds or stands on."""

import math

import numpy as np
import torch
from torch import Tensor

from slotrae.data.images.reader import compute_grid, resize_to_grid
from slotrae.segmentation.geometry import (
    clip_box,
    compute_bounding_box,
    filter_maximum,
    get_box_size,
    paste_scaled_mask,
    resize_labels,
)
from slotrae.segmentation.token_view import TokenView

_MAX_AREA_RATIO = 1.2  # of an attachment to the object; a larger region is a neighbor or the background
_MIN_NOVELTY = 0.5  # 1 minus the highest similarity to a background token
_REACH = 0.6  # of the square root of the object's area: tokens beyond it represent the background
_MAX_SIDE = 288  # the window is analyzed at about this many pixels, squared
_MIN_COLOR_DISTANCE = 24  # of 255, from the local background
_SHADOW_BRIGHTNESS = 0.85  # the largest ratio of a shadow's brightness to the ground's
_MIN_DEVIATION = 4  # in median absolute deviations of the background, so that its texture is not an outlier
_MAX_GAP = 2  # pixels of the analyzed window


def add_attachments(view: TokenView, mask: Tensor) -> Tensor:
    """Return the object `mask` (H, W) with what is attached to it, given the `view` of the whole image."""
    wider = torch.zeros_like(mask)
    if not mask.numpy().any():
        return wider
    left, top, right, bottom = box = compute_bounding_box(mask)
    side = max(get_box_size(box))
    window = clip_box((left - side, top - side // 3, right + side, bottom + side // 2), view.image.size)
    width, height = get_box_size(window)
    grid = compute_grid(width / height, min(_MAX_SIDE, math.isqrt(width * height)))
    pixels = resize_to_grid(view.image, grid, 1, window).float()  # (3, h, w)

    def resize_mask(region: Tensor) -> Tensor:
        return resize_labels(region[window[1] : window[3], window[0] : window[2]], grid[::-1])

    is_object = resize_mask(mask)
    is_novel = resize_mask(view.upsample_mask(_find_novel_tokens(view, mask).float()))
    attached = _keep_attached(is_novel & _find_color_outliers(pixels, is_novel | is_object), is_object, is_object)

    rows = window[1] + (torch.arange(grid[0])[:, None] + 0.5) * height / grid[0]
    if (is_ground := ~is_object & (rows >= bottom - side / 8)).any():
        brightness = pixels.mean(0)
        ground = brightness[is_ground].median()
        spread = (brightness[is_ground] - ground).abs().median()
        is_dark = brightness < min(_SHADOW_BRIGHTNESS * ground, ground - _MIN_DEVIATION * spread)
        attached |= _keep_attached(is_dark, is_object, is_object & (rows >= bottom - side / 8))
    paste_scaled_mask(wider, torch.from_numpy(filter_maximum(attached.numpy(), 1)), window)
    return wider.logical_or_(mask)


def _find_novel_tokens(view: TokenView, mask: Tensor) -> Tensor:
    """Return the tokens (N,) of the object, and those near it that resemble nothing farther away."""
    is_object = view.compute_coverage(mask) > 0.3
    if not is_object.any():
        return is_object
    distance = torch.cdist(view.coordinates[is_object], view.coordinates).amin(0)
    is_far = distance > 2 + _REACH * is_object.sum().sqrt()
    if not is_far.any():
        return is_object
    return is_object | (1 - (view.tokens @ view.tokens[is_far].T).amax(1) > _MIN_NOVELTY)


def _find_color_outliers(pixels: Tensor, region: Tensor) -> Tensor:
    """Return where `pixels` (3, h, w) differ from the ring around `region` (h, w).

    An object's features leak into the tokens around it, and only the color shows that those are background.
    """
    ring = torch.from_numpy(filter_maximum(region.numpy(), 4)) & ~region
    if not ring.any():
        return ring
    distance = (pixels - pixels[:, ring].median(1).values[:, None, None]).abs().amax(0)
    return distance > (_MIN_DEVIATION * distance[ring].median()).clamp(min=_MIN_COLOR_DISTANCE)


def _keep_attached(regions: Tensor, is_object: Tensor, is_contact: Tensor) -> Tensor:
    """Return the small components of `regions` outside `is_object` that touch `is_contact`. All are (h, w)."""
    from scipy.ndimage import label  # slow to import, and `encode` does not need it

    outside = (regions & ~is_object).numpy()
    components, count = label(filter_maximum(outside, _MAX_GAP), np.ones((3, 3)))  # dilated, to join thin parts
    components *= outside
    is_attached = np.zeros(count + 1, bool)
    is_attached[components[filter_maximum(is_contact.numpy(), _MAX_GAP)]] = True
    is_attached &= np.bincount(components.ravel(), minlength=count + 1) <= _MAX_AREA_RATIO * int(is_object.sum())
    is_attached[np.concatenate([components[0], components[:, 0], components[:, -1]])] = False  # part of the background
    is_attached[0] = False
    return torch.from_numpy(is_attached[components])
