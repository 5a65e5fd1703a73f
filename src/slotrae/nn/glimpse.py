"""A slot's pose, and the small map of its outline and detail that it carries in its own frame.

A slot is `[pose, appearance, cells]`. The cells span the pose's centre +- 2 scales, so changing the pose moves and
resizes the object, and it can be rendered on any grid.
"""

import torch
from torch import Tensor, nn

from slotrae.config import SlotConfig
from slotrae.data.types import Grid
from slotrae.nn.layers import LocalBlock, coordinates, create_zero_linear

POSE_CENTRE, POSE_SCALE = slice(0, 2), slice(2, 4)
POSE_LAYER = slice(4, 5)  # a slot on a higher layer occludes those below
POSE_SIZE = 5
_EXTENT = 2.0
_ENCODER_WIDTH = 256
_MIN_SCALE = 0.07  # about half a patch, so that a one-token slot still has a frame


def get_slot_size(config: SlotConfig) -> int:
    """The length of a slot vector: its appearance and, with a glimpse, its pose and cells."""
    return config.width + (POSE_SIZE + config.glimpse**2 * (1 + config.glimpse_channels) if config.glimpse else 0)


class GlimpseEncoder(nn.Module):
    def __init__(self, token_width: int, side: int, channels: int, depth: int = 0) -> None:
        super().__init__()
        self.side = side
        self.detail = nn.Linear(token_width, channels, bias=False)
        self.encoder = None
        if depth:
            self.encoder = nn.Sequential(
                nn.Linear(token_width, _ENCODER_WIDTH),
                *(LocalBlock(_ENCODER_WIDTH, expansion=2) for _ in range(depth)),
                nn.LayerNorm(_ENCODER_WIDTH),
                create_zero_linear(_ENCODER_WIDTH, channels, bias=False),
            )

    def forward(self, appearance: Tensor, tokens: Tensor, ownership: Tensor, grid: Grid) -> Tensor:
        """Slot vectors from appearances (B, K, D), tokens (B, N, C) and their ownership (B, K, N)."""
        coords = coordinates(grid, tokens.device)  # (N, 2)
        detail = self.detail(tokens).float()  # (B, N, R)
        if self.encoder is not None:
            detail = detail + self.encoder(tokens.unflatten(1, grid)).flatten(1, 2)
        with torch.autocast(tokens.device.type, enabled=False):
            weights = ownership / (ownership.sum(-1, keepdim=True) + 1e-6)
            centre = weights @ coords
            scale = ((weights @ coords.square() - centre.square()).clamp(min=0) + _MIN_SCALE**2).sqrt()
            pose = torch.cat([centre, scale, torch.zeros_like(centre[..., :1])], -1)  # (B, K, POSE)
            detail = detail[:, None] - (weights @ detail)[:, :, None]  # (B, K, N, R); the mean is in the appearance
            cells = _compute_cell_weights(_to_slot_frame(pose, coords[None]), self.side)  # (B, K, N, G)
        outline = _fit_cells(cells, ownership[..., None], torch.ones_like(ownership))
        return torch.cat(
            [pose, appearance, torch.cat([outline, _fit_cells(cells, detail, ownership)], -1).flatten(2)], -1
        )


class GlimpseRenderer(nn.Module):
    """Embeds, for each token, the slots that cover it and their glimpses' values at its position."""

    def __init__(self, slot_width: int, side: int, channels: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.split_sizes = [POSE_SIZE, slot_width, side * side * (1 + channels)]
        self.appearance = nn.Linear(slot_width, width)
        self.local = nn.Linear(channels + 4, width)

    def forward(self, slots: Tensor, valid: Tensor, coords: Tensor) -> Tensor:
        """(B, N, W) from slots (B, K, D), with the padding mask `valid` (B, K), at `coords` (B, N, 2)."""
        pose, appearance, cells = slots.split(self.split_sizes, -1)
        relative = _to_slot_frame(pose, coords)  # (B, K, N, 2)
        sampled = (_compute_cell_weights(relative, self.side) @ cells.unflatten(-1, (self.side**2, -1))).float()
        coverage = sampled[..., 0].detach().clamp(0, 1) * valid[..., None]  # (B, K, N)
        is_above = (pose[..., POSE_LAYER].mT > pose[..., POSE_LAYER]).float()  # (B, K, K)
        coverage = coverage * (1 - 1.5 * (is_above @ coverage)).clamp(min=0)
        # Where no outline reaches, as after a removal, the slots whose frames are nearest take over.
        scores = (coverage + 0.05 / (1 + relative.square().sum(-1)).square()).square() * valid[..., None]
        weights = scores / scores.sum(1, keepdim=True).clamp(min=1e-30)
        local = (weights[..., None] * torch.cat([sampled[..., 1:], relative.clamp(-3, 3)], -1)).sum(1)
        certainty = torch.stack([coverage.sum(1).clamp(max=1), weights.amax(1)], -1)
        return weights.mT @ self.appearance(appearance) + self.local(torch.cat([local, 2 * certainty - 1], -1))


def _to_slot_frame(pose: Tensor, coords: Tensor) -> Tensor:
    """`coords` (B, N, 2) in each slot's frame: (B, K, N, 2). Padding has a scale of zero."""
    return (coords[:, None] - pose[:, :, None, POSE_CENTRE]) / pose[:, :, None, POSE_SCALE].clamp(min=1e-3)


def _compute_cell_weights(relative: Tensor, side: int) -> Tensor:
    """Bilinear weights (B, K, N, side * side) of each position on the cells."""
    position = (relative.detach() / _EXTENT + 1) * ((side - 1) / 2)
    x, y = (1 - (position[..., None] - torch.arange(side, device=relative.device)).abs()).clamp(min=0).unbind(-2)
    return (y[..., :, None] * x[..., None, :]).flatten(-2)


def _fit_cells(cells: Tensor, values: Tensor, weights: Tensor) -> Tensor:
    """Cells (B, K, G, R) that interpolate `values` (B, K, N, R): the weighted mean, plus one residual correction."""
    weights = weights[..., None]
    mass = cells.mT @ weights + 0.05
    fitted = cells.mT @ (weights * values) / mass
    return (fitted + cells.mT @ (weights * (values - cells @ fitted)) / mass).float()
