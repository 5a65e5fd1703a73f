"""The slot-conditioned diffusion transformer (section 3.2), with its REPA head and its wide DDT head."""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.config import GeneratorConfig, SlotConfig
from slotrae.nn.glimpse import GlimpseRenderer, get_slot_size
from slotrae.nn.layers import (
    FOURIER_CHANNELS,
    KeysValues,
    TransformerBlock,
    compute_rope,
    create_mlp,
    create_zero_linear,
    fourier_features,
    rms_norm,
)


class DenoiserContext(NamedTuple):
    """The denoiser's conditioning on the slots and the coordinates. It is the same at every sampler step."""

    slots: Tensor  # (B, K, W)
    valid: Tensor  # (B, K)
    coords: Tensor  # (B, N, 2)
    canvas: Tensor  # (B, N, W): the position embedding plus the rendered glimpses
    slot_projections: tuple[KeysValues | None, ...]  # for each block's cross-attention


class Denoiser(nn.Module):
    """A diffusion transformer over tokens, conditioned on slots.

    Args:
        config: The generator's settings.
        slots: The slots' settings, which determine D, the length of a slot vector.
        token_width: C, the channels of a token.
    """

    def __init__(self, config: GeneratorConfig, slots: SlotConfig, token_width: int) -> None:
        super().__init__()
        self.config = config
        width, conditioning = config.width, config.conditioning
        self.embed_token = nn.Linear(token_width, width)
        self.embed_position = nn.Linear(2 * FOURIER_CHANNELS, width)
        self.embed_time = create_mlp(FOURIER_CHANNELS, 128, width)
        self.embed_slot = create_mlp(get_slot_size(slots), width, width)
        self.painter = (
            GlimpseRenderer(slots.width, slots.glimpse, slots.glimpse_channels, width) if slots.glimpse else None
        )
        self.blocks = nn.ModuleList(
            TransformerBlock(width, config.heads, conditioning == "cross-attention", conditioning == "adaln")
            for _ in range(config.depth)
        )
        self.repa_head = create_mlp(width, width, token_width) if config.repa_layer else None
        self.head = WideHead(config, token_width) if config.head_width else None
        self.out = create_zero_linear(config.head_width or width, token_width)

    def read(self, slots: Tensor, valid: Tensor, coords: Tensor) -> DenoiserContext:
        """Compute the conditioning once, for all sampler steps.

        Args:
            slots: (B, K, D).
            valid: False for padding slots, (B, K).
            coords: The coordinates of the tokens to denoise, (B, N, 2); see `coordinates`.

        Returns:
            The `context` argument of `forward`.
        """
        canvas = self.embed_position(fourier_features(coords)).float()
        if self.painter is not None:
            canvas = canvas + self.painter(slots, valid, coords)
        slots = rms_norm(self.embed_slot(slots))
        projections = tuple(cast(TransformerBlock, block).project_slots(slots) for block in self.blocks)
        return DenoiserContext(slots, valid, coords, canvas, projections)

    def forward(
        self, noisy: Tensor, t: Tensor, context: DenoiserContext, repa: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Denoise tokens.

        Args:
            noisy: Noised tokens, (B, N, C); see `diffusion.compute_network_input`.
            t: Noise levels from 0 (clean) to 1 (noise), (B, N) or (B, 1).
            context: The result of `read`.
            repa: Whether to run the REPA head too.

        Returns:
            The prediction (B, N, C), of the noise for `ddpm` and of the clean tokens for `flow`; and the REPA head's
            output (B, N, C), which is None if `repa` is false or there is no head.
        """
        slots, valid, coords, canvas, slot_projections = context
        time = self.embed_time(fourier_features(t[..., None]))  # (B, N or 1, W)
        x = canvas + self.embed_token(noisy) + time
        prefix_length, mask, condition = 0, None, None
        if (
            self.config.conditioning == "prefix"
        ):  # [S; F_t]; slots get the coordinates (0, 0), where RoPE is the identity
            prefix_length = slots.shape[1]
            x = torch.cat([slots, x], 1)
            mask = F.pad(valid, (0, noisy.shape[1]), value=True)[:, None, None]
        elif self.config.conditioning == "adaln":
            pooled = (slots * valid[..., None]).sum(1, keepdim=True) / valid.sum(1)[:, None, None]
            condition = F.silu(time + pooled)
        rope = compute_rope(F.pad(coords, (0, 0, prefix_length, 0)), self.config.width // self.config.heads)

        aligned = None
        for layer_number, block in enumerate(self.blocks, 1):
            x = block(x, rope, mask, slot_projections[layer_number - 1], valid, condition)
            if repa and self.repa_head is not None and layer_number == self.config.repa_layer:
                aligned = self.repa_head(x[:, prefix_length:]).float()  # equation 3
        x = x[:, prefix_length:]
        x = rms_norm(x) if self.head is None else self.head(noisy, x + time, coords)
        return self.out(x).float(), aligned


class WideHead(nn.Module):
    """The DDT head: embeds the noisy tokens again at a larger width, with per-token modulation by the trunk."""

    def __init__(self, config: GeneratorConfig, token_width: int) -> None:
        super().__init__()
        width = config.head_width
        self.head_width = width // config.head_heads
        self.embed_token = nn.Linear(token_width, width)
        self.embed_trunk = nn.Linear(config.width, width)
        self.blocks = nn.ModuleList(
            TransformerBlock(width, config.head_heads, modulated=True) for _ in range(config.head_depth)
        )
        self.modulation = create_zero_linear(width, 2 * width)

    def forward(self, noisy: Tensor, trunk: Tensor, coords: Tensor) -> Tensor:
        condition = self.embed_trunk(F.silu(trunk))  # (B, N, head width)
        x = self.embed_token(noisy).float()
        rope = compute_rope(coords, self.head_width)
        for block in self.blocks:
            x = block(x, rope, condition=condition)
        shift, scale = self.modulation(condition).chunk(2, -1)
        return rms_norm(x) * (1 + scale) + shift
