"""Weighted hypotheses for the mask that clicks mean, on the tokens of one view.

Hypotheses are clusters and similarity level sets of the cues. One is likely if it differs from its surroundings, does
not run along the border, and has the clicks near the middle of what they select or correct, which is where users click.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.data.types import Grid
from slotrae.segmentation.token_view import TokenView

_VOTE_GAIN = 1.1  # hypotheses err on the small side
_AREA_EXPONENT = 0.35  # a random click hits a large region more often, so it is weaker evidence for one
_CENTRALITY_EXPONENT = 2.5  # higher values score better on simulated clicks, but worse on off-center ones
_BORDER_COST = 0.5
_CORRECTION_CENTRALITY_EXPONENT = 4.0
_EARLIER_CENTRALITY_EXPONENT = 2.0  # of the first click, once there are corrections
_CHANGE_EXPONENT = 0.2  # users correct the largest error first
_CORRECTION_BORDER_COST = 0.3
_MAX_SCORE_GAP = 0.7
_VIOLATION_COST = 6.0
_TOKEN_WEIGHT = 0.2  # the backbone's features separate parts that the cues merge
_NEGATIVE_WEIGHT = 0.65
_DISTANCE_COST = 0.1  # the similarity that a distance of the mask's side length costs


class Proposals(NamedTuple):
    regions: Tensor  # (P, N) of zeros and ones
    logits: Tensor  # (P,)

    def compute_probability(self) -> Tensor:
        """Return each token's probability (N,) of being in the mask."""
        return (_VOTE_GAIN * self.logits.softmax(0) @ self.regions).clamp(max=1)

    def compute_iou(self, coverage: Tensor) -> Tensor:
        """Return each region's IoU (P,) with the soft mask `coverage` (N,)."""
        intersection = self.regions @ coverage
        return intersection / (self.regions.sum(1) + coverage.sum() - intersection)

    def filter_regions(self, is_kept: Tensor) -> Proposals:
        return Proposals(self.regions[is_kept], self.logits[is_kept])


def propose_objects(view: TokenView, index: int) -> Proposals:
    """Return the hypotheses for a single click on the token `index`."""
    level_sets = _compute_level_sets(view.cues @ view.cues[index], torch.logspace(-2.5, -0.4, 11) * len(view.cues))
    regions = keep_connected(torch.cat([level_sets, _get_clusters(view, index)]), view.grid, [index])
    logits = (
        _CENTRALITY_EXPONENT * _compute_log_centrality(_compute_depth(regions, view.grid), index)
        - _AREA_EXPONENT * regions.sum(1).log()
        + _score_shapes(view, regions, _BORDER_COST)
    )
    return Proposals(regions.float(), logits)


def propose_corrections(
    view: TokenView, mask: Tensor, index: int, positives: Sequence[int], negatives: Sequence[int]
) -> Proposals:
    """Return the hypotheses after a click on the token `index`, which contradicts the tokens `mask` (N,).

    `positives` and `negatives` are the tokens of the clicks so far, and one of them has `index`. The first of
    `positives`, which must not be empty, is the click that selected the object.
    """
    is_positive, mask = index not in negatives, mask.clone()
    mask[list(positives)] = True
    mask[index] = not is_positive
    regions = (_grow_mask if is_positive else _shrink_mask)(view, mask, index, positives)
    errors = torch.maximum(_compute_depth(regions & ~mask, view.grid), _compute_depth(mask & ~regions, view.grid))
    logits = (
        _CORRECTION_CENTRALITY_EXPONENT * _compute_log_centrality(errors, index)
        + _EARLIER_CENTRALITY_EXPONENT * _compute_log_centrality(_compute_depth(regions, view.grid), positives[0])
        + _CHANGE_EXPONENT * (regions != mask).sum(1).clamp(min=1).log()
        + _score_shapes(view, regions, _CORRECTION_BORDER_COST)
        - _VIOLATION_COST * regions[:, list(negatives)].sum(1)
    )
    return Proposals(regions.float(), logits)


def find_distinct_regions(view: TokenView, proposals: Proposals) -> Tensor:
    """Return which regions (P,) stand out nearly as well as the best one, unlike an object with some background."""
    scores = _score_shapes(view, proposals.regions > 0, 2 * _BORDER_COST)
    return scores >= scores.max() - _MAX_SCORE_GAP


def keep_connected(regions: Tensor, grid: Grid, indices: Sequence[int]) -> Tensor:
    """Add the tokens `indices` to each of `regions` (P, N), and return the 8-connected components that contain them."""
    seeds = torch.tensor(indices)
    components = label_components(regions.index_fill(1, seeds, True), grid)
    return (components[..., None] == components[:, None, seeds]).any(2)


def label_components(regions: Tensor, grid: Grid) -> Tensor:
    """Number the 8-connected components of all `regions` (P, N) from 1, and return those labels (P, N); 0 outside."""
    from scipy.ndimage import label  # slow to import, and `encode` does not need it

    structure = np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0)))
    return torch.from_numpy(label(regions.unflatten(1, grid).numpy(), structure)[0]).flatten(1)


def compute_rings(regions: Tensor, grid: Grid, width: int = 1) -> Tensor:
    """Return the tokens (P, N) outside each of `regions` (P, N) that lie within `width` of it, as zeros and ones."""
    maps = F.pad(regions.unflatten(1, grid), (width,) * 4)
    for dimension in (1, 2):  # many times faster than `max_pool2d`
        maps = reduce(torch.maximum, maps.unfold(dimension, 2 * width + 1, 1).unbind(-1))
    return maps.flatten(1) - regions


def count_border_tokens(regions: Tensor, grid: Grid) -> Tensor:
    return regions.sum(1) - regions.unflatten(1, grid)[:, 1:-1, 1:-1].sum((1, 2))


def _grow_mask(view: TokenView, mask: Tensor, index: int, positives: Sequence[int]) -> Tensor:
    """Return `mask` (N,) with a region at `index` added, and new regions that contain all of `positives`."""
    similarity, area = _compute_similarity(view, positives), mask.sum().clamp(min=1)
    local = _compute_similarity(view, [index])[0] - _compute_distance_cost(view, [index], area)
    additions = [
        _compute_level_sets(local.masked_fill(mask, -torch.inf), torch.logspace(-1.6, 0.6, 12) * area),
        _get_clusters(view, index),
    ]
    replacements = [
        _compute_level_sets(similarity.amax(0) + similarity.mean(0), torch.logspace(-0.1, 1.2, 12) * area),
        _get_clusters(view, *positives),
    ]
    added = mask | keep_connected(torch.cat(additions) & ~mask, view.grid, [index])
    return torch.cat([added, keep_connected(torch.cat(replacements), view.grid, positives)])


def _shrink_mask(view: TokenView, mask: Tensor, index: int, positives: Sequence[int]) -> Tensor:
    """Return `mask` (N,) without a region at `index`, and new regions that contain all of `positives`."""
    positive, negative = (_compute_similarity(view, each).amax(0) for each in (positives, [index]))
    area = mask.sum()
    local = negative - _NEGATIVE_WEIGHT * positive - _compute_distance_cost(view, [index], area)
    remainder = positive - _NEGATIVE_WEIGHT * negative - _compute_distance_cost(view, positives, area) - 0.3 * ~mask
    removals = _compute_level_sets(local.masked_fill(~mask, -torch.inf), torch.logspace(-1.6, -0.1, 12) * area)
    replacements = [
        mask & ~_get_clusters(view, index),
        _compute_level_sets(remainder, torch.logspace(-1.3, 0, 12) * area),
        _get_clusters(view, *positives),
    ]
    subtracted = mask & ~keep_connected(removals, view.grid, [index])
    subtracted[:, list(positives)] = True
    return torch.cat([subtracted, keep_connected(torch.cat(replacements), view.grid, positives)])


def _get_clusters(view: TokenView, *indices: int) -> Tensor:
    """Return, for each partition, the union (P, N) of the clusters of the tokens `indices`."""
    return (view.partitions[..., None] == view.partitions[:, None, list(indices)]).any(2)


def _compute_similarity(view: TokenView, indices: Sequence[int]) -> Tensor:
    """Return the similarity (len(indices), N) of the tokens `indices` to all tokens."""
    return view.cues[list(indices)] @ view.cues.T + _TOKEN_WEIGHT * view.tokens[list(indices)] @ view.tokens.T


def _compute_distance_cost(view: TokenView, indices: Sequence[int], area: Tensor) -> Tensor:
    return _DISTANCE_COST * torch.cdist(view.coordinates[list(indices)], view.coordinates).amin(0) / area.sqrt()


def _compute_level_sets(scores: Tensor, areas: Tensor) -> Tensor:
    """Return, for each of `areas` (P,), about that many tokens (P, N) with the highest `scores` (N,)."""
    ranks = areas.clamp(max=0.7 * len(scores)).long()
    return scores >= scores.sort(descending=True).values[ranks, None]


def _compute_depth(regions: Tensor, grid: Grid) -> Tensor:
    """Return each token's distance (P, N) to the outside of each of `regions` (P, N)."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and `encode` does not need it

    maps = F.pad(regions.unflatten(1, grid), (1, 1, 1, 1)).numpy()
    distance = distance_transform_edt(maps, sampling=(sum(grid), 1, 1))  # the maps are too far apart to interact
    return torch.from_numpy(distance[:, 1:-1, 1:-1]).float().flatten(1)


def _compute_log_centrality(depth: Tensor, index: int) -> Tensor:
    """Return the logarithm (P,) of the `depth` (P, N) of the token `index`, relative to the deepest token."""
    return ((depth[:, index] + 0.3) / (depth.amax(1) + 0.3)).log()


def _score_shapes(view: TokenView, regions: Tensor, border_cost: float) -> Tensor:
    """Return a logit (P,) from each region's contrast to the ring around it, and its contact with the border."""
    inside = regions.float()
    rings = compute_rings(inside, view.grid)
    contrast = (1 - F.cosine_similarity(inside @ view.cues, rings @ view.cues)) * rings.any(1)
    return contrast.clamp(min=1e-4).log() - border_cost * count_border_tokens(inside, view.grid) / inside.sum(1).sqrt()
