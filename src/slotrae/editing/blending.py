"""Blending generated pixels into an image: opacity by distance, and colour matching across the seam."""

import torch
import torch.nn.functional as F
from torch import Tensor

SEAM_TOLERANCE = 0.15  # a larger colour difference at the seam indicates another object, and is ignored


def compute_fade_opacity(distance: Tensor, start: float, end: float) -> Tensor:
    """Return an opacity of 1 up to the distance `start`, falling to 0 at `end`."""
    return ((end - distance) / (end - start)).clamp(0, 1)


def match_colour(generated: Tensor, image: Tensor, confidence: Tensor) -> Tensor:
    """Shift `generated` (3, H, W) by its smoothed difference from `image`, weighted by `confidence` (H, W)."""
    difference = image - generated
    weight = confidence * (-difference.square().mean(0) / SEAM_TOLERANCE**2).exp()
    return generated + extrapolate_image(difference, weight)


def extrapolate_image(image: Tensor, known: Tensor) -> Tensor:
    """Continue `image` (C, H, W) smoothly from where it is `known` (H, W)."""
    pooled = F.avg_pool2d(torch.cat([image * known, known[None]]), 2, ceil_mode=True)
    return resize_maps(_interpolate_push_pull(pooled), image.shape[1:])


def resize_maps(maps: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Resize `maps` (..., h, w) to `shape`, bilinearly."""
    resized = F.interpolate(
        maps.reshape(1, -1, *maps.shape[-2:]).float(), tuple(shape), mode="bilinear", antialias=True
    )
    return resized.reshape(*maps.shape[:-2], *shape)


def dilate_mask(mask: Tensor, radius: int) -> Tensor:
    """Dilate `mask` (H, W) by a square of side `2 * radius + 1`."""
    from scipy.ndimage import maximum_filter  # slow to import, and only edits need it

    return torch.from_numpy(maximum_filter(mask.numpy(), 2 * radius + 1))


def _interpolate_push_pull(weighted: Tensor) -> Tensor:
    """Return dense values (C, h, w) from `weighted` (C + 1, h, w): values times their weights, and then the weights."""
    values, weight = weighted[:-1], weighted[-1:]
    if max(weighted.shape[1:]) == 1:
        return values / weight.clamp(min=1e-12)
    coarse = resize_maps(weighted, tuple((side + 1) // 2 for side in weighted.shape[1:]))
    coarse = coarse * 2 / (2 * coarse[-1:]).clamp(min=1)
    return values + (1 - weight) * resize_maps(_interpolate_push_pull(coarse), weighted.shape[1:])
