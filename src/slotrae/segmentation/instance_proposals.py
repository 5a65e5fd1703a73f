"""The regions of an image that may be objects, and the measures by which they are scored. No prompt is involved."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.data.types import Grid
from slotrae.segmentation.geometry import compute_pairwise_iou
from slotrae.segmentation.proposals import compute_rings, count_border_tokens, label_components
from slotrae.segmentation.token_view import build_cluster_trees, center_tokens

_MAX_CLUSTER_COUNTS = (40, 100)  # of the finest cut of each tree
_MIN_STABLE_IOU = 0.8


class RegionStatistics(NamedTuple):
    """Measures (P,) of each region. A stored `InstanceScorer` depends on their order and definitions."""

    area: Tensor  # in units of 30 tokens
    stability: Tensor  # the share of the cuts that hold nearly this region
    contrast: Tensor  # the mean cosine distance between its cues and its ring's
    cue_distance: Tensor  # the cosine distance between their means
    token_distance: Tensor  # likewise, for the backbone's tokens
    cue_spread: Tensor
    token_spread: Tensor
    border_contact: Tensor
    box_coverage: Tensor
    perimeter: Tensor  # relative to a square's
    sharpness: Tensor  # the share of its tokens that clearly belong to it
    near_leakage: Tensor  # how much of its ring has nearly its cue
    far_leakage: Tensor  # how much of its ring has a similar cue
    uniqueness: Tensor  # its share of all tokens that have its cue


class InstanceProposals(NamedTuple):
    regions: Tensor  # (P, N) of zeros and ones; each is connected
    surroundings: Tensor  # (P, N): the tokens within two of each region
    probabilities: Tensor  # (P, N): the regions with soft edges
    statistics: RegionStatistics


def propose_instances(tokens: Tensor, cues: Tensor, grid: Grid, sharpness: float) -> InstanceProposals:
    """Propose the connected components of the clusters of `cues` (N, E).

    `tokens` (N, C) are the backbone's, and `sharpness` is `slots.cue_sharpness`.
    """
    regions, lifetimes = _find_components(cues, grid, sharpness)
    tokens, areas = center_tokens(tokens), regions.sum(1)
    rings, surroundings = compute_rings(regions, grid), compute_rings(regions, grid, width=2)
    weights = F.normalize(torch.stack([regions, rings, surroundings]), p=1, dim=2)
    (inner_cues, ring_cues, outer_cues), (inner_tokens, ring_tokens, outer_tokens) = weights @ cues, weights @ tokens
    cue_shares = _unmix(cues, inner_cues, outer_cues) * (regions + rings)
    token_shares = _unmix(tokens, inner_tokens, outer_tokens) * (regions + rings)
    distances = 1 - F.normalize(inner_cues, dim=1) @ cues.T  # (P, N)
    maps = regions.unflatten(1, grid)
    statistics = RegionStatistics(
        area=areas / 30,
        stability=(compute_pairwise_iou(regions, regions) > _MIN_STABLE_IOU).float() @ lifetimes,
        contrast=1 - (inner_cues * ring_cues).sum(1),
        cue_distance=1 - F.cosine_similarity(inner_cues, ring_cues),
        token_distance=1 - F.cosine_similarity(inner_tokens, ring_tokens),
        cue_spread=1 - inner_cues.norm(dim=1),
        token_spread=1 - inner_tokens.norm(dim=1),
        border_contact=0.2 + count_border_tokens(regions, grid) / areas.sqrt(),
        box_coverage=areas / (maps.amax(1).sum(1) * maps.amax(2).sum(1)),
        perimeter=rings.sum(1) / (4 * areas.sqrt()),
        sharpness=(cue_shares > 0.75).sum(1) / (cue_shares > 0.25).sum(1).clamp(min=1),
        near_leakage=(weights[1] * (-20 * distances).exp()).sum(1),
        far_leakage=(weights[1] * (-5 * distances).exp()).sum(1),
        uniqueness=((-10 * distances).softmax(1) * regions).sum(1),
    )
    return InstanceProposals(regions, surroundings, (regions + cue_shares + token_shares) / 3, statistics)


def _find_components(cues: Tensor, grid: Grid, sharpness: float) -> tuple[Tensor, Tensor]:
    """Return the distinct components (P, N) of at least two tokens, and the share (P,) of the cuts that hold each."""
    if len(cues) < 2:
        return torch.zeros(0, len(cues)), torch.zeros(0)
    trees = map(_list_clusters, build_cluster_trees(cues, grid, sharpness), _MAX_CLUSTER_COUNTS, strict=True)
    clusters, lifetimes = (torch.cat(parts) for parts in zip(*trees, strict=True))
    components = label_components(clusters, grid).long()
    regions = torch.zeros(int(components.max()) + 1, len(cues), dtype=torch.bool).scatter_(0, components, True)
    lifetimes = torch.zeros(len(regions)).index_put_((components,), lifetimes[:, None])
    is_kept = (regions.sum(1) > 1).index_fill_(0, torch.tensor(0), False)  # 0 labels the outside
    regions, lifetimes = regions[is_kept], lifetimes[is_kept]
    rows = np.packbits(regions.numpy(), 1)
    _, first, inverse = np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    total_lifetimes = torch.zeros(len(first)).index_add_(0, torch.from_numpy(inverse), lifetimes)
    return regions[torch.from_numpy(first)].float(), total_lifetimes


def _list_clusters(tree: np.ndarray, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the clusters (P, N) of the cuts of a SciPy linkage `tree` into 2 to `max_count`, and their lifetimes (P,).

    A lifetime is the range of cluster counts at which a cluster exists, on a logarithmic scale, where all make 0.5.
    """
    token_count, children = len(tree) + 1, tree[:, :2].astype(int)
    members = np.eye(2 * token_count - 1, token_count, dtype=bool)
    for node, (first, second) in enumerate(children.tolist(), token_count):
        np.logical_or(members[first], members[second], out=members[node])
    nodes = children[::-1][: max_count - 1].ravel()  # in the order in which finer cuts create them
    created = np.arange(len(nodes)) // 2 + 2
    split = np.minimum(2 * token_count - nodes, created[-1] + 1)
    lifetimes = np.log(split / created) / (2 * math.log((created[-1] + 1) / 2))
    return torch.from_numpy(members[nodes]), torch.from_numpy(lifetimes).float()


def _unmix(values: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
    """Return the position (P, N) of each of `values` (N, C) from `outer` (P, C), which is 0, to `inner`, which is 1."""
    direction = (inner - outer) / (inner - outer).square().sum(1, keepdim=True).clamp(min=1e-6)
    return (0.5 + direction @ values.T - (direction * (inner + outer) / 2).sum(1, keepdim=True)).clamp(0, 1)
