"""Samples maps along rays. Points are (x, y) in pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor


def to_unit_vectors(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], -1)


def compute_ray_points(points: Tensor, directions: Tensor, distances: Tensor) -> Tensor:
    """Return the points (..., S, 2) at `distances` (S,) from `points` (..., 2) along `directions` (..., 2)."""
    return points[..., None, :] + distances[:, None] * directions[..., None, :]


def sample_maps(maps: Tensor, points: Tensor) -> Tensor:
    """Interpolate `maps` (C, H, W) at `points` (..., 2) of (x, y), to (..., C). It is 0 outside the maps."""
    grid = (2 * points.reshape(1, 1, -1, 2) + 1) / torch.tensor(maps.shape[:0:-1]) - 1
    return F.grid_sample(maps[None], grid, align_corners=False)[0, :, 0].T.reshape(*points.shape[:-1], len(maps))
