"""Finds the straight edges that end at a hole, and extends them through it."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.editing.blending import dilate_mask, resize_maps
from slotrae.editing.rays import compute_ray_points, sample_maps, to_unit_vectors
from slotrae.segmentation.geometry import unravel_indices

# Lengths are in pixels, for an image of about 320 pixels a side.
_SUPPORT_DISTANCES = torch.arange(0.0, 24.0, 2.0)  # from the hole, at which an edge's straightness is measured
_ANGLE_OFFSETS = torch.linspace(-15, 15, 21).deg2rad()  # searched around the local orientation
_PROFILE_OFFSETS = torch.linspace(-2, 2, 5)  # across an edge, so that the colours of both its sides are extended
_MIN_GRADIENT = 0.02  # per pixel, for colours in 0..1
_MIN_STRAIGHTNESS = 0.55
_UNMATCHED_LENGTH = 25.0  # over which an edge fades if it does not reappear beyond the hole
_COLOUR_TOLERANCE = 0.25  # between the two ends of one edge
_ORIENTATION_RADIUS = 5  # how far from a line its orientation applies
_MIN_SIDE = 8
_MAX_EDGE_COUNT = 400


class ExtendedLines(NamedTuple):
    colours: Tensor  # (3, H, W)
    confidence: Tensor  # (H, W) in 0..1, and 0 outside the hole
    orientation: Tensor  # (2, H, W): the cosine and sine of twice the nearby lines' angle, times their confidence


def extend_lines(image: Tensor, hole: Tensor) -> ExtendedLines:
    """Extend the edges of `image` (3, H, W) through `hole` (H, W)."""
    no_lines = ExtendedLines(image, torch.zeros(hole.shape), torch.zeros(2, *hole.shape))
    if min(hole.shape) < _MIN_SIDE:
        return no_lines
    margin = dilate_mask(hole, 2)
    smooth = _blur_maps(image, 2, 0.9)
    gradients = torch.cat(torch.gradient(smooth, dim=(2, 1))) * ~margin  # (6, H, W): d/dx, then d/dy
    starts, angles = _find_edge_ends(gradients, margin)
    if not len(starts):
        return no_lines
    directions = to_unit_vectors(angles[:, None] + _ANGLE_OFFSETS)  # (E, A, 2)
    contrast, straightness = _measure_edges(gradients, starts[:, None], directions, -1)
    is_straight = straightness.amax(1) > _MIN_STRAIGHTNESS
    if not is_straight.any():
        return no_lines
    starts, directions, contrast, straightness = (
        each[is_straight] for each in (starts[:, None], directions, contrast, straightness)
    )

    distances = torch.arange(2.0, math.hypot(*hole.shape), 2.0)
    is_inside = sample_maps(margin[None].float(), compute_ray_points(starts, directions, distances))[..., 0] > 0
    lengths = distances[(~is_inside).byte().argmax(-1)]  # (E, A)
    ends = starts + lengths[..., None] * directions
    end_contrast, end_straightness = _measure_edges(gradients, ends, directions, 1)
    energy = contrast.square().sum(-1) + end_contrast.square().sum(-1)
    agreement = (2 * (contrast * end_contrast).sum(-1) / energy.clamp(min=1e-8)).clamp(min=0)
    colour_distance = (sample_maps(smooth, starts) - sample_maps(smooth, ends)).norm(dim=-1)
    match = agreement * end_straightness * (-((colour_distance / _COLOUR_TOLERANCE) ** 2)).exp()

    best = torch.arange(len(starts)), (straightness * (1 + match)).argmax(1)
    strength = ((straightness[best] - _MIN_STRAIGHTNESS) / 0.25).clamp(0, 1)
    match = ((match[best] - 0.2) / 0.3).clamp(0, 1)
    return _rasterize_lines(image, hole, starts[:, 0], directions[best], lengths[best], strength, match)


def _blur_maps(maps: Tensor, radius: int, sigma: float) -> Tensor:
    """A Gaussian blur of `maps` (C, H, W). torchvision has one, but takes as long to import as an edit to run."""
    kernel = (torch.arange(-radius, radius + 1) / sigma).square().div(-2).softmax(0)
    return F.conv2d(F.pad(maps[:, None], (radius,) * 4, mode="reflect"), kernel.outer(kernel)[None, None])[:, 0]


def _find_edge_ends(gradients: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the points (E, 2) around `margin` that are on an edge, and the edge's angle (E,) towards the hole."""
    dx, dy = gradients.chunk(2)
    magnitude = gradients.norm(dim=0) * (dilate_mask(margin, 1) & ~margin)
    values, indices = magnitude.flatten().topk(min(_MAX_EDGE_COUNT, magnitude.numel()))
    y, x = unravel_indices(indices[values > _MIN_GRADIENT], margin.shape[1]).T
    tensor = _blur_maps(torch.stack([(dx * dx - dy * dy).sum(0), 2 * (dx * dy).sum(0)]), 3, 2.0)
    angles = torch.atan2(tensor[1, y, x], tensor[0, y, x]) / 2 + math.pi / 2
    points, angles = torch.stack([x, y], 1).float().repeat(2, 1), torch.cat([angles, angles + math.pi])
    enters_hole = sample_maps(margin[None].float(), points + 4 * to_unit_vectors(angles))[:, 0] > 0.5
    return points[enters_hole], angles[enters_hole]


def _measure_edges(gradients: Tensor, points: Tensor, directions: Tensor, sign: int) -> tuple[Tensor, Tensor]:
    """Return the mean gradient (..., 3) across each ray, and the fraction (...) of the gradient energy in that mean."""
    samples = sample_maps(gradients, compute_ray_points(points, directions, sign * _SUPPORT_DISTANCES))  # (..., S, 6)
    dx, dy = samples.mean(-2).chunk(2, -1)
    contrast = dy * directions[..., :1] - dx * directions[..., 1:]
    return contrast, contrast.square().sum(-1) / (samples.square().sum(-1).mean(-1) + (_MIN_GRADIENT / 4) ** 2)


def _rasterize_lines(
    image: Tensor, hole: Tensor, starts: Tensor, directions: Tensor, lengths: Tensor, strength: Tensor, match: Tensor
) -> ExtendedLines:
    """Draw lines from `starts` (E, 2). Where `match` (E,) is 1, a line joins its two ends; where 0, it fades."""
    distances = torch.arange(0.0, float(lengths.max()), 0.7)  # (S,)
    starts = compute_ray_points(starts, directions.flip(1) * torch.tensor([-1, 1]), _PROFILE_OFFSETS)  # (E, P, 2)
    directions, lengths, strength, match = (each[:, None] for each in (directions, lengths, strength, match))
    first, last = (
        sample_maps(image, compute_ray_points(points, directions, sign * _SUPPORT_DISTANCES[:3])).mean(2, keepdim=True)
        for points, sign in ((starts, -1), (starts + lengths[..., None] * directions, 1))
    )
    colours = first.lerp(last, (match * distances / lengths)[:, None, :, None])  # (E, P, S, 3)
    fade = (-((distances / _UNMATCHED_LENGTH) ** 2)).exp()
    confidence = (strength * torch.maximum(match, 0.7 * fade) * (distances < lengths))[:, None].expand(
        colours.shape[:3]
    )

    x, y = compute_ray_points(starts, directions, distances).round().long().unbind(-1)
    indices = (y.clamp(0, len(hole) - 1) * hole.shape[1] + x.clamp(0, hole.shape[1] - 1)).flatten()
    weights = confidence[..., None] ** 4  # where lines cross, the more confident one is in front
    doubled = to_unit_vectors(2 * torch.atan2(directions[..., 1:], directions[..., :1]))  # equal for both directions
    values = torch.cat([colours, doubled.expand(*colours.shape[:3], 2), torch.ones_like(weights)], 3) * weights
    total = torch.zeros(hole.numel(), 6).index_add_(0, indices, values.view(-1, 6)).T.reshape(6, *hole.shape)
    mean = total[:5] / total[5].clamp(min=1e-20)
    peak = torch.zeros(hole.numel()).scatter_reduce_(0, indices, confidence.flatten(), "amax").view(hole.shape)
    coarse_shape = tuple(math.ceil(side / _ORIENTATION_RADIUS) for side in hole.shape)
    return ExtendedLines(mean[:3], peak * hole, resize_maps(resize_maps(mean[3:] * peak, coarse_shape), hole.shape))
