"""DINOv2's Vision Transformer, for timm's checkpoints. Importing timm takes longer than segmenting several images."""

from collections.abc import Callable
from functools import partial
from typing import Self, cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.nn.layers import compute_attention
from slotrae.nn.sparse_attention import PHASE_COUNT, build_quadrants, compute_sparse_attention
from slotrae.nn.token_merging import MergedTokens

_HEAD_WIDTH = 64
_NORM_EPS = 1e-6
_MIN_APPROXIMATED_TOKENS = 768  # between the two passes of `encode`, so that slot vectors read unmerged tokens
_Attention = Callable[[Tensor], Tensor]  # (B, N, 3, heads, d) to (B, N, heads, d)


class Dinov2(nn.Module):
    """A frozen network with the parameter names of timm's `VisionTransformer`, and the interface that `Dino` uses."""

    def __init__(self, width: int, depth: int, patch_size: int, position_count: int, register_count: int) -> None:
        super().__init__()
        self.embed_dim = width
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.reg_token = nn.Parameter(torch.empty(1, register_count, width)) if register_count else None
        self.pos_embed = nn.Parameter(torch.empty(1, position_count, width))
        self.patch_embed = _PatchEmbedding(width, patch_size)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width, _NORM_EPS)

    @classmethod
    def from_state_dict(cls, weights: dict[str, Tensor]) -> Self:
        """Build the network whose sizes `weights` have, without copying or initialising a tensor."""
        width, _, patch_size, _ = weights["patch_embed.proj.weight"].shape
        depth = sum(name.endswith(".ls1.gamma") for name in weights)
        register_count = weights["reg_token"].shape[1] if "reg_token" in weights else 0
        with torch.device("meta"):
            network = cls(width, depth, patch_size, weights["pos_embed"].shape[1], register_count)
        network.load_state_dict(weights, assign=True)
        return network

    def forward_intermediates(self, pixels: Tensor, count: int, approximate: bool = False) -> list[Tensor]:
        """Return the patch tokens (B, N, C) after each of the last `count` blocks, for `pixels` (B, 3, H, W).

        With `approximate`, a large grid gets sparse attention and then, in the last third of the blocks, token merging.
        Both need registers: without them, a few patches receive much of the attention.
        """
        prefix, patches = self._embed(pixels)
        prefix_count, grid = prefix.shape[1], (patches.shape[1], patches.shape[2])
        approximate = approximate and self.reg_token is not None and grid[0] * grid[1] >= _MIN_APPROXIMATED_TOKENS
        x, merged, outputs = torch.cat([prefix, patches.flatten(1, 2)], 1), None, []
        attend: _Attention = _compute_dense_attention
        for index, block in enumerate(self.blocks):
            if approximate and index == 2 * len(self.blocks) // 3:
                prefix, patches = x[:, :prefix_count], x[:, prefix_count:]
                merged = MergedTokens.from_patches(patches, cast(_Block, block).norm1(patches), grid)
                x = torch.cat([prefix, merged.means], 1)
                attend = partial(
                    _compute_dense_attention, bias=F.pad(merged.log_sizes, (prefix_count, 0))[:, None, None]
                )
            elif approximate and merged is None:
                quadrants = build_quadrants(grid, prefix_count, index % PHASE_COUNT)
                attend = partial(compute_sparse_attention, quadrants=quadrants)
            x = block(x, attend)
            if index >= len(self.blocks) - count:
                outputs.append(x[:, prefix_count:] if merged is None else merged.unmerge(x[:, prefix_count:]))
        return outputs

    def _embed(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class and register tokens (B, P, C), and the patch tokens (B, h, w, C)."""
        patches = self.patch_embed.proj(pixels)  # (B, C, h, w)
        prefix = self.cls_token if self.reg_token is None else torch.cat([self.cls_token, self.reg_token], 1)
        positions: Tensor = self.pos_embed
        if self.reg_token is None:  # only these checkpoints have a position embedding for the class token
            prefix, positions = prefix + positions[:, :1], positions[:, 1:]
        positions = rearrange(positions.float(), "1 (h w) c -> 1 c h w", h=round(positions.shape[1] ** 0.5))
        positions = F.interpolate(positions, patches.shape[2:], mode="bicubic", antialias=True).to(prefix.dtype)
        return prefix.expand(patches.shape[0], -1, -1), (patches + positions).permute(0, 2, 3, 1)


class _PatchEmbedding(nn.Module):
    def __init__(self, width: int, patch_size: int) -> None:
        super().__init__()
        self.patch_size = (patch_size, patch_size)
        self.proj = nn.Conv2d(3, width, patch_size, patch_size)


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, _NORM_EPS)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.ls1 = nn.ParameterDict({"gamma": torch.empty(width)})
        self.norm2 = nn.LayerNorm(width, _NORM_EPS)
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.ls2 = nn.ParameterDict({"gamma": torch.empty(width)})

    def forward(self, x: Tensor, attend: _Attention) -> Tensor:
        attended = attend(self.attn["qkv"](self.norm1(x)).unflatten(2, (3, -1, _HEAD_WIDTH)))
        x = x.addcmul(self.attn["proj"](attended.flatten(2)), self.ls1["gamma"])
        return x.addcmul(self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x)))), self.ls2["gamma"])


def _compute_dense_attention(qkv: Tensor, bias: Tensor | None = None) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return compute_attention(q, k, v, bias).transpose(1, 2)
