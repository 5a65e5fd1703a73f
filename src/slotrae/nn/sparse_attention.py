"""An approximation of a Vision Transformer's attention on a large grid, at less than half of the cost.

A patch attends to every key in its own quadrant, and to one in four of the others, each with four times the weight.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from slotrae.data.types import Grid
from slotrae.nn.layers import compute_attention

_STRIDE = 2
PHASE_COUNT = _STRIDE**2


class Quadrant(NamedTuple):
    queries: Tensor  # (n,) token indices
    keys: Tensor  # (m,) token indices, starting with `queries`
    bias: Tensor  # (1, m) log weights of the keys


@lru_cache(maxsize=128)
@torch.inference_mode(False)  # a later caller may need gradients
def build_quadrants(grid: Grid, prefix_count: int, phase: int) -> tuple[Quadrant, ...]:
    """Index the patches of `grid`, which follow `prefix_count` other tokens. Each `phase` samples different keys."""
    rows, columns = torch.arange(grid[0])[:, None], torch.arange(grid[1])
    is_sampled = (((rows + phase) % _STRIDE == 0) & ((columns + phase // _STRIDE) % _STRIDE == 0)).flatten()
    labels = (2 * (2 * rows // grid[0]) + 2 * columns // grid[1]).flatten()
    indices, quadrants = prefix_count + torch.arange(len(labels)), []
    for label in labels.unique():
        own, distant = indices[labels == label], indices[is_sampled & (labels != label)]
        bias = torch.cat([torch.zeros(len(own) + prefix_count), torch.full(distant.shape, 2 * math.log(_STRIDE))])
        quadrants.append(Quadrant(own, torch.cat([own, torch.arange(prefix_count), distant]), bias[None]))
    return tuple(quadrants)


def compute_sparse_attention(qkv: Tensor, quadrants: tuple[Quadrant, ...]) -> Tensor:
    """Map `qkv` (B, N, 3, heads, d) to (B, N, heads, d). The tokens before the patches attend to all keys."""
    prefix_count = qkv.shape[1] - sum(len(quadrant.queries) for quadrant in quadrants)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    attended = torch.empty_like(qkv[:, :, 0])
    attended[:, :prefix_count] = compute_attention(q[:, :, :prefix_count], k, v).transpose(1, 2)
    for queries, keys, bias in quadrants:
        q, k, v = qkv.index_select(1, keys).permute(2, 0, 3, 1, 4)
        attended.index_copy_(1, queries, compute_attention(q[:, :, : len(queries)], k, v, bias).transpose(1, 2))
    return attended
