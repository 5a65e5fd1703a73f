"""The deterministic baseline generators, which reconstruct tokens from slots without diffusion."""

from typing import cast

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.config import GeneratorConfig
from slotrae.data.types import Grid
from slotrae.nn.layers import (
    FOURIER_CHANNELS,
    KeysValues,
    TransformerBlock,
    compute_rope,
    create_zero_linear,
    fourier_features,
    rms_norm,
)


class BroadcastDecoder(nn.Module):
    """Decodes each slot independently at every position, and mixes the results by a predicted opacity.

    With linear layers this is DINOSAUR's MLP decoder; with convolutions, the original Slot Attention's.

    Args:
        config: The generator's settings.
        slot_size: D, the length of a slot vector.
        token_width: C, the channels of a token.
    """

    def __init__(self, config: GeneratorConfig, slot_size: int, token_width: int) -> None:
        super().__init__()
        width = config.width
        self.convolutional = config.kind == "broadcast"
        self.embed_slot = nn.Linear(slot_size, width)
        self.embed_position = nn.Linear(2 * FOURIER_CHANNELS, width)
        self.layers = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1) if self.convolutional else nn.Linear(width, width)
            for _ in range(config.depth - 1)
        )
        self.opacity = nn.Linear(width, 1, bias=False)
        self.out = nn.Linear(width, token_width)

    def forward(self, slots: Tensor, valid: Tensor, coords: Tensor, grid: Grid, target: Tensor | None = None) -> Tensor:
        """Reconstruct tokens from slots.

        Args:
            slots: (B, K, D).
            valid: False for padding slots, (B, K).
            coords: The token coordinates, (B, N, 2); see `coordinates`.
            grid: The (height, width) that the N tokens form.
            target: Unused; accepted so that both baselines have one signature.

        Returns:
            Standardised tokens, (B, N, C).
        """
        positions = self.embed_position(fourier_features(coords))
        x = F.relu(self.embed_slot(slots)[:, :, None] + positions[:, None])  # (B, K, N, W)
        for layer in self.layers:
            if self.convolutional:
                maps = layer(rearrange(x, "b k (h w) c -> (b k) c h w", h=grid[0]))
                x = F.relu(rearrange(maps, "(b k) c h w -> b k (h w) c", b=len(slots)))
            else:
                x = F.relu(layer(x))
        opacity = self.opacity(x).float().masked_fill(~valid[..., None, None], -1e4).softmax(1)
        return self.out((opacity * x).sum(1)).float()  # the last layer is linear, so it can follow the mixing


class AutoregressiveDecoder(nn.Module):
    """DINOSAUR's transformer decoder: predicts each token from the slots and the tokens before it.

    Args:
        config: The generator's settings.
        slot_size: D, the length of a slot vector.
        token_width: C, the channels of a token.
    """

    def __init__(self, config: GeneratorConfig, slot_size: int, token_width: int) -> None:
        super().__init__()
        self.head_width = config.width // config.heads
        self.embed_slot = nn.Linear(slot_size, config.width)
        self.embed_token = nn.Linear(token_width, config.width)
        self.embed_position = nn.Linear(2 * FOURIER_CHANNELS, config.width)
        self.blocks = nn.ModuleList(TransformerBlock(config.width, config.heads, True) for _ in range(config.depth))
        self.out = create_zero_linear(config.width, token_width)

    def forward(self, slots: Tensor, valid: Tensor, coords: Tensor, grid: Grid, target: Tensor | None = None) -> Tensor:
        """Predict the tokens in row-major order.

        Args:
            slots: (B, K, D).
            valid: False for padding slots, (B, K).
            coords: The token coordinates, (B, N, 2); see `coordinates`.
            grid: The (height, width) that the N tokens form.
            target: Tokens (B, N, C) for teacher forcing. With None, each token follows the predicted ones.

        Returns:
            Standardised tokens, (B, N, C).
        """
        slots = rms_norm(self.embed_slot(slots))
        projections = [cast(TransformerBlock, block).project_slots(slots) for block in self.blocks]
        if target is not None:
            return self._predict_next(projections, valid, coords, F.pad(target[:, :-1], (0, 0, 1, 0)))
        tokens = [slots.new_zeros(len(slots), 1, self.out.out_features)]
        kv_caches: list[list[Tensor]] = [[] for _ in self.blocks]
        for position in coords.split(1, 1):
            tokens.append(self._predict_next(projections, valid, position, tokens[-1], kv_caches))
        return torch.cat(tokens[1:], 1)

    def _predict_next(
        self,
        projections: list[KeysValues | None],
        valid: Tensor,
        coords: Tensor,
        previous: Tensor,
        kv_caches: list[list[Tensor]] | None = None,
    ) -> Tensor:
        x = self.embed_token(previous).float() + self.embed_position(fourier_features(coords))
        causal = None if kv_caches else torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        rope = compute_rope(coords, self.head_width)
        for index, block in enumerate(self.blocks):
            x = block(x, rope, causal, projections[index], valid, kv_cache=kv_caches[index] if kv_caches else None)
        return self.out(rms_norm(x)).float()
