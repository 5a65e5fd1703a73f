"""The cue network: an embedding of tokens that is similar within an object and dissimilar between objects."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.data.types import Grid
from slotrae.nn.clustering import mean_shift
from slotrae.nn.layers import LocalBlock, coordinates, create_zero_linear

_ATTENTION_WIDTH = 48
_KEY_SHARPNESS = 12.0
_FREQUENCIES = (1.5, 3.0, 6.0, 12.0)  # in radians per half of the image's side; high ones separate small objects
_DIRECTION_COUNT = 3  # for each frequency
_INITIAL_AMPLITUDE = 0.07


class CuePrediction(NamedTuple):
    cues: Tensor  # (B, N, E) unit vectors
    centers: Tensor | None  # (B, N, 2) of each token's object, in the units of `compute_positions`


class CueNetwork(nn.Module):
    """Maps tokens to the unit vectors whose clusters initialise the slots.

    Args:
        token_width: C, the channels of a token.
        channels: E, the channels of a cue.
        has_centers: Whether to append 24 channels that encode the predicted centre of each token's object.
    """

    def __init__(self, token_width: int, channels: int, has_centers: bool = False) -> None:
        super().__init__()
        self.embed = nn.Linear(token_width, 2 * channels)
        self.blocks = nn.ModuleList(LocalBlock(2 * channels, expansion=1) for _ in range(2))
        self.out = nn.Linear(2 * channels, channels)
        self.center_head = CenterHead(token_width, 2 * channels) if has_centers else None

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        """Compute the cues.

        Args:
            tokens: Standardised tokens, (B, N, C).
            grid: The (height, width) that the N tokens form.

        Returns:
            Unit vectors, (B, N, E).
        """
        return self.predict_cues(tokens, grid).cues

    def predict_cues(self, tokens: Tensor, grid: Grid) -> CuePrediction:
        """Return the result of `forward`, and the centres (B, N, 2) that it encodes, if any."""
        x = self.embed(tokens).unflatten(1, grid)
        for block in self.blocks:
            x = block(x)
        if self.center_head is None:
            return CuePrediction(F.normalize(self.out(x.flatten(1, 2)).float(), dim=-1), None)
        x, centers, encoding = self.center_head(x.flatten(1, 2), tokens, grid)
        appearance = F.normalize(self.out(x).float(), dim=-1)
        return CuePrediction(F.normalize(torch.cat([appearance, encoding], -1), dim=-1), centers)


class CenterHead(nn.Module):
    """Predicts the centre of each token's object, which tells apart objects that look alike.

    Each token votes for a centre, and attention averages the votes of similar tokens nearby.
    """

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        self.key = nn.Linear(token_width, _ATTENTION_WIDTH - 3)
        self.value = nn.Linear(width, _ATTENTION_WIDTH - 2)
        self.vote = create_zero_linear(width, 3)
        self.mix = create_zero_linear(_ATTENTION_WIDTH, width)
        self.block = LocalBlock(width, expansion=1)
        self.out = create_zero_linear(width, 2 + len(_FREQUENCIES))

    @property
    def is_trained(self) -> bool:
        return bool(self.out.weight.any())

    def forward(self, x: Tensor, tokens: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
        """Return the updated hidden states `x` (B, N, W), the centres (B, N, 2), and their encoding (B, N, 24)."""
        positions = compute_positions(grid, x.device).expand(len(x), -1, -1)
        normalised = F.layer_norm(x, x.shape[-1:])
        offsets, log_locality = (0.25 * self.vote(normalised).float()).split([2, 1], -1)
        keys, locality = F.normalize(self.key(tokens).float(), dim=-1), 4 * log_locality.exp()
        # Up to a constant in each row, the logits are: sharpness * cosine - locality * squared distance.
        q = torch.cat([_KEY_SHARPNESS * keys, 2 * locality * positions, -locality], -1)
        k = torch.cat([keys, positions, positions.square().sum(-1, keepdim=True)], -1)
        v = torch.cat([self.value(normalised).float(), positions + offsets], -1)
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 cannot resolve the positions
            attended = F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], scale=1.0)[:, 0]
        context, centers = attended.split([_ATTENTION_WIDTH - 2, 2], -1)
        x = x + self.mix(torch.cat([context, 4 * (centers - positions)], -1))
        x = self.block(x.unflatten(1, grid)).flatten(1, 2)
        corrections, amplitudes = (0.1 * self.out(F.layer_norm(x, x.shape[-1:])).float()).tensor_split([2], -1)
        centers = centers + corrections
        return x, centers, _encode_centers(centers, _INITIAL_AMPLITUDE + amplitudes)


def _encode_centers(centers: Tensor, amplitudes: Tensor) -> Tensor:
    """Plane waves (B, N, 24) at `centers` (B, N, 2), with `amplitudes` (B, N, 4) for their frequencies."""
    x, y = centers.unbind(-1)
    angles = [math.pi * index / _DIRECTION_COUNT for index in range(_DIRECTION_COUNT)]
    distances = torch.stack([math.cos(angle) * x + math.sin(angle) * y for angle in angles], -1)
    phases = torch.stack([frequency * distances for frequency in _FREQUENCIES], -2)  # (B, N, 4, 3)
    return (amplitudes[..., None] * torch.cat([phases.cos(), phases.sin()], -1)).flatten(2)


def compute_positions(grid: Grid, device: torch.device) -> Tensor:
    """The tokens' centres (N, 2), in one unit on both axes: a square image spans -1 to 1."""
    (x, y), stretch = coordinates(grid, device).unbind(-1), (grid[1] / grid[0]) ** 0.5
    return torch.stack([x * stretch, y / stretch], -1)


def smooth_cues(cues: Tensor, sharpness: float) -> Tensor:
    """Apply one mean-shift step to `cues` (B, N, E)."""
    with torch.autocast(cues.device.type, enabled=False):  # bfloat16 cannot resolve cosines that differ by 0.01
        return mean_shift(cues, sharpness)
