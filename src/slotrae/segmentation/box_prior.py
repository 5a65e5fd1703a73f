"""From a box to token probabilities: the object resembles the middle of the box, and not its surroundings."""

import torch
from torch import Tensor

from slotrae.data.types import Box
from slotrae.segmentation.geometry import get_box_size
from slotrae.segmentation.token_view import TokenView

_TOKEN_SHARPNESS, _CUE_SHARPNESS = 4.0, 14.0
_OUTSIDE_PENALTY = 0.2
_PRIOR_WEIGHT = 0.3  # in the second round, beside the first round's mask


def compute_box_probability(view: TokenView, box: Box) -> Tensor:
    """Return each token's probability (N,) of belonging to the object in `box`, by diffusing a prior."""
    radii = torch.tensor(get_box_size(box)) / 2
    offsets = (view.pixel_coordinates - torch.tensor(box[:2]) - radii).abs()  # (N, 2) from the box's center
    token_size = torch.tensor(get_box_size(view.window)) / torch.tensor(view.grid[::-1])
    coverage = ((radii - offsets) / token_size + 0.5).clamp(0, 1).prod(1)
    prior = (1 - (offsets / radii).square().mean(1)).clamp(min=0) * coverage - _OUTSIDE_PENALTY * (1 - coverage)
    affinity = view.compute_affinity(_TOKEN_SHARPNESS, _CUE_SHARPNESS)

    scores = (affinity @ (affinity @ prior)).clamp(min=0)
    foreground = (8 * (scores / scores.max().clamp(min=1e-6) - 0.5)).sigmoid() * coverage
    scores = affinity @ (affinity @ foreground.lerp(prior, _PRIOR_WEIGHT))
    return (scores - scores.min()) / (scores.max() - scores.min()).clamp(min=1e-6) * (0.5 + 0.5 * coverage)
