"""Average-linkage clustering as batched tensor operations, so that it runs on a GPU and exports to ONNX."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from slotrae.data.types import Grid
from slotrae.nn.layers import compute_attention
from slotrae.runtime import devices

MAX_SIDE = 24  # larger grids are pooled to about this many tokens a side, since the cost is cubic at worst
_MIN_TOKENS_TO_HALVE = 48
_ROUNDS_PER_READBACK = 32  # on an accelerator; enough for nearly every image, and a surplus round changes nothing
_MASKED_SIMILARITY = -1e4  # below any cosine


class LinkageTree(NamedTuple):
    """A cluster's root is its first token. A merge records, at the later root, the earlier root and the similarity."""

    parent: Tensor  # (B, N)
    similarity: Tensor  # (B, N); lowest for the one token that never merges


def mean_shift(features: Tensor, sharpness: float = 10.0) -> Tensor:
    """Unit vectors (B, N, C), after one mean-shift step, which leaves fewer outliers to form their own clusters."""
    unit = F.normalize(features, dim=-1)[:, None]
    return F.normalize(compute_attention(unit, unit, unit, scale=sharpness)[:, 0].float(), dim=-1)


def build_linkage_tree(features: Tensor, grid: Grid) -> LinkageTree:
    """The whole average-linkage tree of features (B, N, C) under cosine similarity."""
    if (stride := math.ceil(math.sqrt(grid[0] * grid[1]) / MAX_SIDE)) > 1:
        return _build_pooled_tree(features, grid, stride)
    with torch.autocast(features.device.type, enabled=False):
        unit = F.normalize(features.float(), dim=-1)
        similarity = (unit @ unit.mT).nan_to_num(0.0)  # a NaN would never merge, and the loop never end
    similarity = torch.minimum(similarity, similarity.mT).masked_fill(
        _create_diagonal_mask(similarity), _MASKED_SIMILARITY
    )
    return _merge_all(similarity.contiguous(), torch.ones_like(similarity[..., 0]))


def _merge_all(similarity: Tensor, sizes: Tensor) -> LinkageTree:
    """Merge until half of the clusters (B, N) are left, then recurse on those alone, at a quarter of the cost.

    An accelerator merges all clusters in one loop instead, because each test of its condition stalls the host.
    """
    (batch_size, token_count), is_asynchronous = sizes.shape, devices.is_asynchronous(sizes.device)
    target_count = token_count // 2 if token_count > _MIN_TOKENS_TO_HALVE and not is_asynchronous else 1
    index = torch.arange(token_count, device=sizes.device).expand(batch_size, -1)
    offsets = torch.arange(batch_size, device=sizes.device)[:, None] * token_count
    diagonal = _create_diagonal_mask(similarity)

    def select_rows(similarity: Tensor, indices: Tensor) -> Tensor:
        return similarity.flatten(0, 1).index_select(0, (indices + offsets).flatten()).unflatten(0, indices.shape)

    def is_unfinished(similarity: Tensor, sizes: Tensor, *_: Tensor) -> Tensor:
        return (sizes > 0).sum(1).max() > target_count

    def merge(similarity: Tensor, sizes: Tensor, parent: Tensor, height: Tensor) -> tuple[Tensor, ...]:
        # Clusters that are each other's nearest can all merge at once; the tree equals the one-at-a-time tree.
        best, nearest = similarity.max(-1)
        mutual = (nearest.gather(1, nearest) == index) & ((sizes > 0).sum(1, keepdim=True) > target_count)
        mutual = mutual & (best > _MASKED_SIMILARITY / 2)
        partner = torch.where(mutual, nearest, index)
        absorbed = partner < index
        partner_sizes = torch.where(mutual, sizes.gather(1, partner), 0.0)
        partner_weight = (partner_sizes / (sizes + partner_sizes).clamp(min=1))[..., None]
        for _ in ("rows", "columns"):
            similarity = similarity.lerp(select_rows(similarity, partner), partner_weight).mT.contiguous()
        similarity = similarity.masked_fill(absorbed[..., None] | diagonal, _MASKED_SIMILARITY)
        return (
            torch.minimum(similarity, similarity.mT).contiguous(),  # exact symmetry guarantees a mutual pair
            torch.where(absorbed, 0.0, sizes + partner_sizes),
            torch.where(absorbed, partner, parent),
            torch.where(absorbed, best, height),
        )

    state: tuple[Tensor, ...] = (
        similarity,
        sizes,
        index.clone(memory_format=torch.contiguous_format),
        torch.full_like(sizes, _MASKED_SIMILARITY),
    )
    if torch.compiler.is_exporting():
        state = torch.while_loop(is_unfinished, merge, state)
    else:
        while True:
            for _ in range(_ROUNDS_PER_READBACK if is_asynchronous else 1):
                state = merge(*state)
            if not is_unfinished(*state):
                break
    similarity, sizes, parent, height = state
    if target_count == 1:
        return LinkageTree(parent, height)
    kept = (
        (index + token_count * (sizes == 0)).topk(target_count, largest=False).indices
    )  # in order, with merged ones as padding
    subtree = _merge_all(select_rows(select_rows(similarity, kept).mT.contiguous(), kept), sizes.gather(1, kept))
    is_active = sizes > 0
    return LinkageTree(
        torch.where(is_active, parent.scatter(1, kept, kept.gather(1, subtree.parent)), parent),
        torch.where(is_active, height.scatter(1, kept, subtree.similarity), height),
    )


def _create_diagonal_mask(square: Tensor) -> Tensor:
    index = torch.arange(square.shape[-1], device=square.device)
    return index[:, None] == index


def count_clusters(tree: LinkageTree, distance: float) -> Tensor:
    """The cluster count (B, 1) of each image, if a seventh cluster must lie at cosine `distance` from the others.

    The threshold grows with the square root of the count, since each further slot adds less.
    """
    return (1 - tree.similarity > distance * ((_rank_merges(tree) + 1) / 7).sqrt()).sum(1, keepdim=True)


def _rank_merges(tree: LinkageTree) -> Tensor:
    """Each token's index (B, N) in the order in which merges are undone, by a stable sort that ONNX has."""
    index = torch.arange(tree.parent.shape[1], device=tree.parent.device).expand_as(tree.parent)
    keys = (tree.similarity * 2**24).long() * index.shape[1] + index  # unique
    return torch.zeros_like(keys).scatter(1, keys.topk(index.shape[1], largest=False).indices, index)


def cut_tree(tree: LinkageTree, count: int | Tensor) -> Tensor:
    """Labels (B, N) from 0 for `count` clusters, a number or one for each image (B, 1), by undoing the last merges."""
    index = torch.arange(tree.parent.shape[1], device=tree.parent.device)
    rank = _rank_merges(tree)
    root = torch.where(rank < count, index, tree.parent)
    for _ in range(len(index).bit_length()):
        root = root.gather(1, root)
    return rank.gather(1, root)


def _build_pooled_tree(features: Tensor, grid: Grid, stride: int) -> LinkageTree:
    """Cluster blocks of tokens; a block's first token is its root, and the others count as merged into it."""
    pooled = F.avg_pool2d(rearrange(features, "b (h w) c -> b c h w", h=grid[0]), stride, ceil_mode=True)
    coarse = build_linkage_tree(pooled.flatten(2).mT, (pooled.shape[2], pooled.shape[3]))
    index = torch.arange(grid[0] * grid[1], device=features.device)
    block = index // grid[1] // stride * pooled.shape[3] + index % grid[1] // stride
    roots = index.view(grid)[::stride, ::stride].flatten()
    is_root = roots[block] == index
    return LinkageTree(
        torch.where(is_root, roots[coarse.parent[:, block]], roots[block]),
        torch.where(is_root, coarse.similarity[:, block], 2.0),
    )
