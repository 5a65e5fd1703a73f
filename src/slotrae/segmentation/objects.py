"""Grouping slots into objects."""

from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.segmentation.geometry import compute_cell_coverage

MIN_SIMILARITY = 0.6  # cosine similarity of two slots' mean tokens, centered on the image's mean
MAX_BORDER_CONTACT = 2.0  # a slot with more is background, and is never merged
_MIN_SHARED_BOUNDARY = 0.15  # as a fraction of the shorter of two slots' perimeters


def group_slots(label_map: Tensor, features: Tensor, numbers: list[int]) -> list[tuple[int, ...]]:
    """Merge the slots `numbers` of `label_map` (H, W) that are adjacent and have similar `features` (h, w, C).

    The thresholds are strict: a missed merge costs a second click, but a wrong one edits an unintended region.
    """
    from scipy.sparse.csgraph import connected_components  # slow to import, and only edits need it

    mean_tokens = compute_mean_tokens(label_map, features, numbers)  # (K, C)
    boundary_lengths = _compute_boundary_lengths(label_map, max(*numbers, int(label_map.max())) + 1)
    perimeters = boundary_lengths.sum(1)[numbers]
    shorter_perimeters = torch.minimum(perimeters[:, None], perimeters).clamp(min=1)  # (K, K)
    is_adjacent = boundary_lengths[numbers][:, numbers] / shorter_perimeters >= _MIN_SHARED_BOUNDARY
    is_interior = compute_border_contact(label_map, len(boundary_lengths))[numbers] <= MAX_BORDER_CONTACT
    edges = (mean_tokens @ mean_tokens.T >= MIN_SIMILARITY) & is_adjacent & is_interior & is_interior[:, None]
    count, components = connected_components(edges.numpy())
    if count == 1:  # the whole image is not an object
        return [(number,) for number in numbers]
    return [tuple(compress(numbers, components == index)) for index in range(count)]


def compute_border_contact(label_map: Tensor, count: int) -> Tensor:
    """Return each label's length on the image border, over the square root of its area. A square in a corner has 2."""
    border = torch.cat([label_map[0], label_map[-1], label_map[:, 0], label_map[:, -1]])
    areas = label_map.flatten().bincount(minlength=count)
    return (border.bincount(minlength=count) / areas.sqrt()).nan_to_num(torch.inf)


def subtract_mean_token(features: Tensor) -> Tensor:
    """Center `features` (h, w, C), since their common component would make all regions similar."""
    return features.float() - features.float().mean((0, 1))


def compute_mean_tokens(label_map: Tensor, features: Tensor, numbers: list[int]) -> Tensor:
    """Return the unit-length mean (K, C) of each slot's centered `features` (h, w, C)."""
    coverage = torch.stack([compute_cell_coverage(label_map == number, features.shape[:2]) for number in numbers])
    return F.normalize(coverage.flatten(1) @ subtract_mean_token(features).flatten(0, 1), dim=1)


def _compute_boundary_lengths(label_map: Tensor, count: int) -> Tensor:
    """Return the boundary length (count, count) between each pair of labels."""
    pairs = [(label_map[1:], label_map[:-1]), (label_map[:, 1:], label_map[:, :-1])]
    codes = torch.cat([first[first != second].long() * count + second[first != second] for first, second in pairs])
    lengths = codes.bincount(minlength=count * count).view(count, count)
    return lengths + lengths.T
