"""Layers and position encodings that the networks share."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.data.types import Grid

FOURIER_CHANNELS = 16  # output channels of `fourier_features` for each input value
KeysValues = tuple[Tensor, Tensor]  # each (B, heads, M, d)


def coordinates(grid: Grid, device: torch.device) -> Tensor:
    """Compute the centres of a grid's tokens.

    Args:
        grid: The (height, width) in tokens, of N tokens in total.
        device: The device of the result.

    Returns:
        (N, 2) in row-major order: x and y, each from -1 to 1 across the image whatever its aspect ratio.
    """
    y, x = ((torch.arange(side, device=device) + 0.5) * (2 / side) - 1 for side in grid)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)


def fourier_features(values: Tensor) -> Tensor:
    """Sines and cosines (..., n * FOURIER_CHANNELS) of `values` (..., n) in -1..1, down to a period of two patches."""
    frequencies = 2 ** torch.linspace(-1, 3, FOURIER_CHANNELS // 2, device=values.device) * math.pi
    angles = (values[..., None] * frequencies).flatten(-2)
    return torch.cat([angles.sin(), angles.cos()], -1)


def compute_rope(coords: Tensor, head_width: int) -> Tensor:
    """2D RoPE for coordinates (B, N, 2): cosines and sines (2, B, 1, N, head_width / 2)."""
    frequencies = 8 * 100 ** -torch.linspace(0, 1, head_width // 4, device=coords.device)  # at most a radian a patch
    angles = (coords[..., None] * frequencies).flatten(-2)[:, None]
    return torch.stack([angles.cos(), angles.sin()])


def create_zero_linear(input_width: int, output_width: int, bias: bool = True) -> nn.Linear:
    """A zero-initialised layer, so that a residual branch starts as the identity."""
    layer = nn.Linear(input_width, output_width, bias)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def create_mlp(input_width: int, hidden: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_width, hidden), nn.SiLU(), nn.Linear(hidden, output_width))


def rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)


def compute_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """Attention over (B, heads, N, d). `mask` holds booleans, or values to add to the logits."""
    if v.device.type != "cpu" or not torch.is_autocast_enabled("cpu"):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    # On a CPU in bfloat16, explicit matrix products take less than half of the fused kernel's time.
    q = q * (scale or q.shape[-1] ** -0.5)
    if (query_count := q.shape[2]) <= k.shape[2]:
        # An extra channel subtracts each query's logit with its own key before rounding, to keep logits near 0.
        own_logits = (q * k[:, :, :query_count]).sum(-1, keepdim=True).detach()
        q, k = torch.cat([q, own_logits], -1), F.pad(k, (0, 1), value=-1)
    logits = q @ k.mT
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask.to(logits.dtype)
    return logits.softmax(-1) @ v


class Attention(nn.Module):
    """Multi-head attention with normalised queries and keys."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.gain = nn.Parameter(torch.ones(width // heads))
        self.out = nn.Linear(width, width, bias=False)

    def project_source(self, source: Tensor) -> KeysValues:
        """Return the keys and values for attending to `source` (B, M, W)."""
        return rms_norm(self._split_heads(self.key(source))), self._split_heads(self.value(source))

    def forward(
        self,
        x: Tensor,
        source: KeysValues,
        rope: Tensor | None,
        mask: Tensor | None,
        kv_cache: list[Tensor] | None = None,
    ) -> Tensor:
        """Attend from `x` (B, N, W) to `source` where `mask`, which broadcasts to (B, 1, N, M), is true.

        `kv_cache`, empty at first, accumulates the keys and values of each call for the later ones.
        """
        q, (k, v) = rms_norm(self._split_heads(self.query(x))) * self.gain, source
        if rope is not None:
            q, k = _rotate(q, rope), _rotate(k, rope)
        q, k = q.to(v.dtype), k.to(v.dtype)
        if kv_cache is not None:
            k, v = kv_cache[:] = (
                [torch.cat([kv_cache[0], k], 2), torch.cat([kv_cache[1], v], 2)] if kv_cache else [k, v]
            )
        attended = compute_attention(q, k, v, mask)
        return self.out(rearrange(attended, "b h n d -> b n (h d)"))

    def _split_heads(self, x: Tensor) -> Tensor:
        return rearrange(x, "b n (h d) -> b h n d", h=self.heads)


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 64 * math.ceil(width * 8 / 3 / 64)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class TransformerBlock(nn.Module):
    """A pre-norm transformer block that may also attend to slots, or be modulated by adaLN-Zero."""

    def __init__(self, width: int, heads: int, cross_attention: bool = False, modulated: bool = False) -> None:
        super().__init__()
        self.attention = Attention(width, heads)
        self.cross_attention = Attention(width, heads) if cross_attention else None
        self.feed_forward = SwiGLU(width)
        self.modulation = create_zero_linear(width, 6 * width) if modulated else None
        if not modulated:  # adaLN's gates already start at zero
            nn.init.zeros_(self.attention.out.weight)
            nn.init.zeros_(self.feed_forward.down.weight)
        if self.cross_attention is not None:
            nn.init.zeros_(self.cross_attention.out.weight)

    def project_slots(self, slots: Tensor) -> KeysValues | None:
        """Return the `slots` argument of `forward` for `slots` (B, K, W). It is the same at every sampler step."""
        return None if self.cross_attention is None else self.cross_attention.project_source(slots)

    def forward(
        self,
        x: Tensor,  # (B, N, W)
        rope: Tensor,
        mask: Tensor | None = None,
        slots: KeysValues | None = None,
        valid: Tensor | None = None,  # (B, K)
        condition: Tensor | None = None,  # (B, N or 1, W)
        kv_cache: list[Tensor] | None = None,
    ) -> Tensor:
        attention_modulation, mlp_modulation = (
            (None, None) if self.modulation is None else self.modulation(condition).chunk(2, -1)
        )
        hidden = _modulate(x, attention_modulation)
        attended = self.attention(hidden, self.attention.project_source(hidden), rope, mask, kv_cache)
        x = x + _gate(attended, attention_modulation)
        if self.cross_attention is not None and valid is not None:
            x = x + self.cross_attention(rms_norm(x), slots, None, valid[:, None, None])
        return x + _gate(self.feed_forward(_modulate(x, mlp_modulation)), mlp_modulation)


class LocalBlock(nn.Module):
    """A residual block on (B, h, w, W): a depthwise 3 x 3 convolution, then an MLP."""

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.neighbours = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.up = nn.Linear(width, expansion * width)
        self.down = create_zero_linear(expansion * width, width)

    def forward(self, x: Tensor) -> Tensor:
        mixed = x + self.neighbours(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return x + self.down(F.silu(self.up(F.layer_norm(mixed, mixed.shape[-1:]))))


def _modulate(x: Tensor, modulation: Tensor | None) -> Tensor:
    if modulation is None:
        return rms_norm(x)
    shift, scale, _ = modulation.chunk(3, -1)
    return rms_norm(x) * (1 + scale) + shift


def _gate(x: Tensor, modulation: Tensor | None) -> Tensor:
    return x if modulation is None else x * modulation.chunk(3, -1)[2]


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, -1), rope
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)
