"""A pixel decoder that also reads the pixels around a hole. Without them it reconstructs the whole image."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.config import PixelDecoderConfig
from slotrae.nn.layers import TransformerBlock, compute_rope, coordinates, rms_norm
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN, add_base_colours, create_subpixel_linear

_HEAD_WIDTH = 64
_DONOR_SHARPNESS = 30.0
_REFERENCE_GRID_SIDE = 16  # RoPE rotates by the same angle per token on every grid, as it does on this one


class InpaintingDecoder(nn.Module):
    """A U-Net around a transformer. Feature maps are (B, H, W, C); `skip4` and `skip8` are at strides 4 and 8.

    Args:
        config: The decoder's settings.
        token_width: C, the channels of a token.
        colour_cells: `features.colour_cells`, the colour cells along each side of a token.
    """

    def __init__(self, config: PixelDecoderConfig, token_width: int, colour_cells: int) -> None:
        super().__init__()
        self.colour_cells = colour_cells
        width, channels = config.width, config.channels
        head_count = max(1, width // _HEAD_WIDTH)
        self.head_width = width // head_count
        self.encode4 = nn.Sequential(Downsample(5, channels, 4), ResidualBlock(channels))
        self.encode8 = nn.Sequential(Downsample(channels, 2 * channels, 2), ResidualBlock(2 * channels))
        self.encode16 = Downsample(2 * channels, width, 2)
        self.embed = nn.Linear(token_width, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, head_count) for _ in range(config.depth))
        self.donor_query, self.donor_key = nn.Linear(width, self.head_width), nn.Linear(width, self.head_width)
        self.decode8 = DecoderStage(width, 4 * channels, skip_width=4 * channels, depth=2)
        self.decode4 = DecoderStage(4 * channels, 2 * channels, skip_width=2 * channels, depth=2)
        self.decode2 = DecoderStage(2 * channels, channels, skip_width=0, depth=1)
        self.out = nn.Conv2d(channels, 3 * 4, 3, padding=1)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, tokens: Tensor, pixels: Tensor | None = None, hole: Tensor | None = None, noise: Tensor | None = None
    ) -> Tensor:
        """Decode tokens into pixels, where (H, W) is (16 h, 16 w).

        Args:
            tokens: Standardised tokens, (B, h, w, C).
            pixels: (B, 3, H, W) in 0..1. Those inside `hole` are never read.
            hole: (B, 1, H, W) ones and zeros. Without it and `pixels`, the whole image is the hole.
            noise: (B, 1, H, W) standard normal values, which vary the texture. None means zeros.

        Returns:
            Pixels (B, 3, H, W), nominally in 0..1.
        """
        batch_size, rows, columns, _ = tokens.shape
        if pixels is None or hole is None:
            hole = tokens.new_ones(batch_size, 1, rows * PIXELS_PER_TOKEN, columns * PIXELS_PER_TOKEN)
            pixels = hole.expand(-1, 3, -1, -1)
        x, skip4, skip8 = self.encode(tokens, pixels, hole, torch.zeros_like(hole) if noise is None else noise)
        horizontal, vertical = coordinates((rows, columns), x.device).unbind(-1)
        positions = torch.stack([horizontal * columns, vertical * rows], -1) / _REFERENCE_GRID_SIDE  # (N, 2)
        rope = compute_rope(positions[None], self.head_width)
        for block in self.blocks:
            x = block(x, rope)
        return add_base_colours(self.decode(x, skip4, skip8, hole), tokens, self.colour_cells)

    def encode(self, tokens: Tensor, pixels: Tensor, hole: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The transformer's input (B, N, W), and the two skip connections."""
        inputs = torch.cat([torch.where(hole > 0, 0.0, 4 * pixels - 2), 1 - hole, 0.5 * noise * hole], 1)
        skip4 = self.encode4(inputs.permute(0, 2, 3, 1))
        skip8 = self.encode8(skip4)
        return (self.encode16(skip8) + self.embed(tokens)).flatten(1, 2).float(), skip4, skip8

    def decode(self, x: Tensor, skip4: Tensor, skip8: Tensor, hole: Tensor) -> Tensor:
        """The detail (B, 3, H, W) to add to the tokens' own colours."""
        x = rms_norm(x)
        is_known = F.max_pool2d(hole, PIXELS_PER_TOKEN)[:, 0] == 0  # (B, h, w)
        grid, is_known = is_known.shape[1:], is_known.flatten(1)[:, None]
        # Each token attends to those outside the hole, and receives their fine features as texture to copy.
        similarity = F.normalize(self.donor_query(x), dim=-1) @ F.normalize(self.donor_key(x), dim=-1).mT
        donors = (_DONOR_SHARPNESS * similarity.float()).masked_fill(~is_known, -1e4).softmax(-1) * is_known
        x = self.decode8(x.unflatten(1, grid), _append_donor_features(skip8, donors, 2))
        x = self.decode4(x, _append_donor_features(skip4, donors, 4))
        x = F.silu(_normalise(self.decode2(x)))
        return F.pixel_shuffle(self.out(x.permute(0, 3, 1, 2)), 2)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
        nn.init.zeros_(self.second.weight)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(F.silu(_normalise(x)).permute(0, 3, 1, 2))
        return x + self.second(F.silu(hidden)).permute(0, 2, 3, 1)


class Downsample(nn.Module):
    def __init__(self, input_width: int, output_width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.project = nn.Linear(input_width * stride**2, output_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(rearrange(x, "b (h p) (w q) c -> b h w (p q c)", p=self.stride, q=self.stride))


class DecoderStage(nn.Module):
    """Doubles the height and width, adds a skip connection if `skip_width` is above 0, and refines the result."""

    def __init__(self, input_width: int, output_width: int, skip_width: int, depth: int) -> None:
        super().__init__()
        self.expand = create_subpixel_linear(input_width, output_width)
        self.skip = nn.Linear(skip_width, output_width) if skip_width else None
        self.refine = nn.Sequential(*(ResidualBlock(output_width) for _ in range(depth)))

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        x = rearrange(self.expand(_normalise(x)), "b h w (p q c) -> b (h p) (w q) c", p=2, q=2)
        return self.refine(x if self.skip is None else x + self.skip(skip))


def _normalise(x: Tensor) -> Tensor:
    return rms_norm(x).to(x.dtype)


def _append_donor_features(skip: Tensor, donors: Tensor, cell: int) -> Tensor:
    """`skip` (B, H, W, C), of `cell` x `cell` positions a token, beside the mix that `donors` (B, N, N) picks."""
    patches = rearrange(skip, "b (h p) (w q) c -> b (h w) (p q c)", p=cell, q=cell)
    copied = donors.to(skip.dtype) @ patches
    copied = rearrange(copied, "b (h w) (p q c) -> b (h p) (w q) c", h=skip.shape[1] // cell, p=cell, q=cell)
    return torch.cat([skip, copied], -1)
