"""Token merging (Bolya et al., 2023): a Vision Transformer's last blocks process similar patches as one token."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.data.types import Grid


class MergedTokens(NamedTuple):
    """N patch tokens as M = N / 2 groups."""

    means: Tensor  # (B, M, C)
    log_sizes: Tensor  # (B, M): added to the attention logits, so that a group counts as all of its patches
    groups: Tensor  # (B, N), each patch's index in `means`
    residuals: Tensor  # (B, N, C), each patch's difference from its group's mean

    @classmethod
    def from_patches(cls, patches: Tensor, features: Tensor, grid: Grid) -> Self:
        """Group `patches` (B, N, C) by the cosine of their `features` (B, N, C)."""
        with torch.autocast(patches.device.type, enabled=False):
            unit = F.normalize(features.float(), dim=-1)
            # The groups form around one patch in four, and around the patches that are least like those.
            redundancy = (unit @ unit.unflatten(1, grid)[:, ::2, ::2].flatten(1, 2).mT).amax(-1)  # (B, N)
            redundancy.unflatten(1, grid)[:, ::2, ::2] = -2
            centres = redundancy.topk(patches.shape[1] // 2, largest=False).indices
            groups = (unit @ unit.take_along_dim(centres[..., None], 1).mT).max(-1).indices
        sizes = torch.zeros_like(centres).scatter_add_(1, groups, torch.ones_like(groups))  # 0 for a duplicate centre
        sums = patches.new_zeros(*centres.shape, patches.shape[2])
        for image_sums, image_groups, image_patches in zip(sums, groups, patches, strict=True):
            image_sums.index_add_(0, image_groups, image_patches)
        means = sums / sizes[..., None].clamp(min=1)
        return cls(means, sizes.log(), groups, patches - _select_rows(means, groups))

    def unmerge(self, tokens: Tensor) -> Tensor:
        """Return patch tokens (B, N, C) from the `tokens` (B, M, C) that later blocks computed from `means`."""
        return _select_rows(tokens, self.groups) + self.residuals


def _select_rows(values: Tensor, indices: Tensor) -> Tensor:
    return values[torch.arange(len(values))[:, None], indices]
