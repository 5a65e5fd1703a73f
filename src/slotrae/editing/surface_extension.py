"""Continues through a hole the surfaces that appear on opposite sides of it.

A smooth fill mixes everything that touches the hole, so a neighbouring object smears into it. Here each pixel is
interpolated along the chords whose two ends are most alike, so an object that is on one side only ends near the hole.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.editing.blending import resize_maps
from slotrae.editing.rays import compute_ray_points, sample_maps, to_unit_vectors
from slotrae.segmentation.geometry import compute_bounding_box, get_box_size

_ANGLES = torch.arange(16) * math.pi / 16
_MAX_CELL_COUNT = 1500  # in the hole
_END_DISTANCES = torch.tensor([0.0, 3])  # pixels beyond the hole, at which a chord's end has its colour
_SURFACE_DISTANCES = torch.tensor([8.0, 14, 21, 30])  # and at which that colour should continue
_COLOUR_SCALE = 0.12
_SHARPNESS = 6.0

# The terms of a chord's cost, relative to a colour difference of `_COLOUR_SCALE`.
_MAX_COLOUR_COST = 3.0
_EXCLUSION_COST = 1.5
_BORDER_COST = 2.2  # for each end outside the image
_LENGTH_COST = 0.7  # times the logarithm of the length
_AXIS_COSTS = 0.3 * (torch.arange(len(_ANGLES)) % (len(_ANGLES) // 2) > 0)  # unless it is horizontal or vertical


class ExtendedSurfaces(NamedTuple):
    colours: Tensor  # (3, H, W)
    tokens: Tensor  # (D, H, W)
    confidence: Tensor  # (H, W) in 0..1, and 0 outside the hole


def extend_surfaces(image: Tensor, tokens: Tensor, excluded: Tensor, hole: Tensor) -> ExtendedSurfaces:
    """Interpolate `image` (3, H, W) and `tokens` (D, H, W) in `hole` (H, W), avoiding `excluded` (H, W) in 0..1.

    `image` must hold a smooth fill in the hole, which remains where no chord ends inside the image.
    """
    scale = min(1, math.sqrt(_MAX_CELL_COUNT / int(hole.sum())))
    shape = tuple(max(1, round(side * scale)) for side in hole.shape)
    is_hole = resize_maps(hole, shape) > 0.3
    if not is_hole.any():
        return ExtendedSurfaces(image, tokens, torch.zeros(hole.shape))
    # Each channel is multiplied by the last one, which is zero in the hole.
    maps = resize_maps(torch.cat([image, tokens, excluded[None], torch.ones(1, *hole.shape)]) * ~hole, shape) * ~is_hole
    points = is_hole.nonzero().flip(1)[:, None, None]  # (P, 1, 1, 2)
    directions = to_unit_vectors(torch.stack([_ANGLES, _ANGLES + math.pi], 1))  # (A, 2, 2): a chord is two rays
    lengths = _measure_rays(is_hole, points, directions)  # (P, A, 2)
    ends = points + lengths[..., None] * directions

    samples = sample_maps(maps, compute_ray_points(ends, directions, scale * _END_DISTANCES)).sum(-2)
    is_visible, samples = samples[..., -1] > 0.3, _divide_by_weight(samples)
    colours, features, exclusion = samples.split([3, len(tokens), 1], -1)  # (P, A, 2, channels)
    features = F.normalize(features, dim=-1)
    beyond = sample_maps(maps[[0, 1, 2, -1]], compute_ray_points(ends, directions, scale * _SURFACE_DISTANCES))
    variation = (_compare_colours(_divide_by_weight(beyond), colours[..., None, :]) * beyond[..., -1]).sum(-1)
    end_costs = (variation + 0.5) / (beyond[..., -1].sum(-1) + 0.5) + _EXCLUSION_COST * exclusion[..., 0]  # (P, A, 2)

    mismatch = _compare_colours(*colours.unbind(2)) + 1 - features.prod(2).sum(-1)  # (P, A)
    mismatch = mismatch.where(is_visible.all(2), _BORDER_COST * (~is_visible).sum(2) ** 2)
    sides = F.normalize(is_visible.float(), p=1, dim=2)
    costs = mismatch + (sides * end_costs).sum(2)
    length_costs = _LENGTH_COST * (sides * lengths).sum(2).clamp(min=1).log()
    chord_weights = (-_SHARPNESS * (costs + length_costs + _AXIS_COSTS)).softmax(1)
    # Between ends that are alike the interpolation is linear. Between others, it is a step nearer the worse one.
    logits = -(1 + mismatch[..., None]) * (lengths.log() + 0.7 * end_costs)
    weights = chord_weights[..., None] * logits.masked_fill(~is_visible, -1e4).softmax(2)
    confidence = (1.5 - (chord_weights * costs).sum(1, keepdim=True) / 2).clamp(0, 1)

    cells = resize_maps(torch.cat([image, tokens, ~hole[None]]), shape).permute(1, 2, 0)
    interpolated = torch.einsum("pae,paec->pc", weights, torch.cat([colours, features], -1))
    visibility = (weights * is_visible).sum((1, 2))[:, None]
    cells[is_hole] = cells[is_hole].lerp(torch.cat([interpolated, confidence], 1), visibility)
    filled = resize_maps(cells.permute(2, 0, 1), hole.shape)
    return ExtendedSurfaces(filled[:3].where(hole, image), filled[3:-1], filled[-1] * hole)


def _measure_rays(hole: Tensor, points: Tensor, directions: Tensor) -> Tensor:
    """Return the distance (...) from integer `points` (..., 2) along `directions` (..., 2) to the outside of `hole`."""
    distances = torch.arange(1.0, math.hypot(*get_box_size(compute_bounding_box(hole))) + 3)
    padded = F.pad(hole, [len(distances)] * 4)
    strides = torch.tensor([1, padded.shape[1]])
    steps = compute_ray_points(torch.zeros(2), directions, distances).round().long() @ strides
    indices = ((points + len(distances)) @ strides)[..., None] + steps
    return distances[padded.numpy().take(indices.numpy()).argmin(-1)]


def _divide_by_weight(values: Tensor) -> Tensor:
    return values[..., :-1] / values[..., -1:].clamp(min=1e-6)


def _compare_colours(first: Tensor, second: Tensor) -> Tensor:
    """Return a cost (...) for colours (..., 3), which saturates at `_MAX_COLOUR_COST`."""
    distance = (first - second).square().sum(-1) / _COLOUR_SCALE**2
    return distance / (1 + distance / _MAX_COLOUR_COST)
