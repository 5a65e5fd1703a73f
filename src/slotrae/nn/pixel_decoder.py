"""The small pixel decoder, and the functions that it shares with the inpainting decoder."""

from itertools import pairwise

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.config import PixelDecoderConfig
from slotrae.nn.features import extract_thumbnail
from slotrae.nn.layers import LocalBlock

PIXELS_PER_TOKEN = 16


class PixelDecoder(nn.Module):
    """A convolutional decoder, which trains on small windows and decodes grids of any size.

    Args:
        config: The decoder's settings.
        token_width: C, the channels of a token.
        colour_cells: `features.colour_cells`, the colour cells along each side of a token.
    """

    def __init__(self, config: PixelDecoderConfig, token_width: int, colour_cells: int) -> None:
        super().__init__()
        self.colour_cells = colour_cells
        widths = [config.width, 4 * config.channels, 2 * config.channels, config.channels]
        self.embed = nn.Linear(token_width, config.width)
        self.blocks = nn.ModuleList(LocalBlock(config.width, expansion=3) for _ in range(config.depth))
        self.stages = nn.ModuleList(Upsample(*pair) for pair in pairwise(widths))
        self.out = nn.Conv2d(config.channels, 3 * 4, 3, padding=1)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        """Decode tokens into pixels.

        Args:
            tokens: Standardised tokens, (B, h, w, C).

        Returns:
            Pixels (B, 3, 16 h, 16 w), nominally in 0..1.
        """
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        x = F.layer_norm(x, x.shape[-1:])
        for stage in self.stages:
            x = stage(x)
        return add_base_colours(F.pixel_shuffle(self.out(F.silu(x).permute(0, 3, 1, 2)), 2), tokens, self.colour_cells)


def resize_for_backbone(pixels: Tensor, cell: int) -> Tensor:
    """Pixels (B, 3, H, W) in 0..1, from the decoder's 16 pixels a token to `cell` pixels a token."""
    size = [side // PIXELS_PER_TOKEN * cell for side in pixels.shape[2:]]
    return F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(0, 1)


def add_base_colours(detail: Tensor, tokens: Tensor, colour_cells: int) -> Tensor:
    """Pixels from a network's output (B, 3, H, W), which only adds what the colours in tokens (B, h, w, C) lack."""
    detail = 0.25 * detail.float()
    if not colour_cells:
        return detail + 0.5
    # As planes, because for three channels PyTorch's kernel, and so its rounding, depends on the thread count.
    planes = extract_thumbnail(tokens, colour_cells).flatten(0, 1)[:, None]
    return detail + F.interpolate(planes, detail.shape[-2:], mode="bilinear").view(detail.shape)


def create_subpixel_linear(input_width: int, output_width: int) -> nn.Linear:
    """Maps one cell to four. The four share their initial weights (ICNR), which avoids checkerboard artefacts."""
    layer = nn.Linear(input_width, 4 * output_width)
    layer.weight.data = layer.weight.data[:output_width].repeat(4, 1)
    nn.init.zeros_(layer.bias)
    return layer


class Upsample(nn.Module):
    """Maps (B, h, w, input_width) to (B, 2 h, 2 w, output_width)."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.expand = create_subpixel_linear(input_width, output_width)
        self.refine = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(output_width, output_width, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(output_width, output_width, 3, padding=1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = rearrange(self.expand(x), "b h w (p q c) -> b (h p) (w q) c", p=2, q=2)
        return x + self.refine(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
