"""Random holes in the shape of objects, on which the renderer learns removal and insertion."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.nn.layers import coordinates
from slotrae.training.image_pool import LABEL_STRIDE
from slotrae.training.random_state import StepRandomState

_OBJECT_AREA = (0.015, 0.35)  # as a fraction of the image
_BOX_PROBABILITY = 0.35


def sample_insertion_hole(segments: Tensor, rng: StepRandomState) -> Tensor:
    """A hole (B, 1, 8 h, 8 w) of ones and zeros around one of the image's own segments (B, K, h, w)."""
    return _dilate(_choose_object(segments, rng), rng)


def sample_removal_hole(segments: Tensor, other_segments: Tensor, rng: StepRandomState) -> Tensor:
    """A hole (B, 1, 8 h, 8 w) in the shape of one of `other_segments` (B, K, h, w), sometimes with a box added.

    It spares the small `segments` that it would mostly hide, or the renderer would learn to invent objects in a hole.
    """
    shape = _choose_object(other_segments, rng)
    is_boxed = (rng.uniform(1, 1, 1) < _BOX_PROBABILITY) | (shape.sum((2, 3), keepdim=True) == 0)
    shape = torch.maximum(shape, (_sample_box(segments.shape[2:], rng) & is_boxed).float())
    area = segments.mean((2, 3), keepdim=True)
    hidden_area = (segments * F.max_pool2d(shape, 3, 1, 1)).mean((2, 3), keepdim=True)
    spared = (segments * ((hidden_area > 0.6 * area) & (area < 0.2))).sum(1, keepdim=True)
    return _dilate(shape, rng) * (_upsample(spared) < 0.3)


def _choose_object(segments: Tensor, rng: StepRandomState) -> Tensor:
    """One segment (B, 1, h, w) of an object's size, preferably off the image's border; empty if there is none."""
    area = segments.mean((2, 3))
    border_length = segments.sum((2, 3)) - segments[..., 1:-1, 1:-1].sum((2, 3))
    contact = border_length / segments.sum((2, 3)).clamp(min=1).sqrt()
    score = (1 + rng.uniform(segments.shape[1])) / (1 + contact)
    best, index = (score * ((area > _OBJECT_AREA[0]) & (area < _OBJECT_AREA[1]))).max(1)
    return segments.take_along_dim(index.view(-1, 1, 1, 1), 1) * (best > 0).view(-1, 1, 1, 1)


def _sample_box(shape: torch.Size, rng: StepRandomState) -> Tensor:
    """A superellipse (B, 1, h, w) of booleans."""
    centre, radius = 1.8 * rng.uniform(1, 2) - 0.9, 0.08 + 0.5 * rng.uniform(1, 2)
    offsets = (coordinates((shape[0], shape[1]), rng.device) - centre).abs() / radius  # (B, N, 2)
    return ((offsets ** (2 + 4 * rng.uniform(1, 1))).sum(-1) < 1).view(-1, 1, *shape)


def _dilate(shape: Tensor, rng: StepRandomState) -> Tensor:
    """Enlarge to pixels, with a margin of about 3 to 15 of them."""
    blurred = _upsample(F.avg_pool2d(shape, 3, 1, 1, count_include_pad=False))
    return ((blurred > 0.02 + 0.3 * rng.uniform(1, 1, 1)) | (_upsample(shape) > 0.3)).float()


def _upsample(maps: Tensor) -> Tensor:
    return F.interpolate(maps, scale_factor=LABEL_STRIDE, mode="bilinear")
