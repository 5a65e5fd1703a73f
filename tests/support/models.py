"""Untrained models, and modules that follow the protocols of `slotrae.nn`."""

import torch
import torch.nn.functional as F
from torch import nn

from slotrae import SlotRAE
from slotrae.presets import get_preset

PAPER_LIKE = {
    "slots.start": "gaussian",
    "slots.anchor": 0,
    "slots.glimpse": 0,
    "training.anchor_weight": 0,
    "slots.cues": 0,
    "training.hole_share": 0,
    "diffusion.objective": "ddpm",
    "generator.head_width": 64,
}


def create_random_model(overrides=None, **modules):
    """Return a tiny untrained model whose zero-initialised layers are randomised, so that all affect its output."""
    torch.manual_seed(0)
    model = SlotRAE(get_preset("tiny").with_overrides(overrides or {}).model, "cpu", **modules)
    for weight in model.parameters():
        if not weight.any():
            nn.init.normal_(weight, std=0.05)
    return model


class ConvBackbone(nn.Module):
    patch_size, width = 4, 10

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Conv2d(3, self.width, self.patch_size, self.patch_size), nn.Dropout())

    def forward(self, pixels):
        return self.layers(pixels).flatten(2).mT


class QueryGrouper(nn.Module):
    def __init__(self, token_width=36, slot_width=32):
        super().__init__()
        self.project = nn.Linear(token_width, slot_width)
        self.queries = nn.Parameter(torch.randn(16, slot_width))

    def forward(self, tokens, grid, valid):
        values = self.project(tokens)
        masks = (self.queries[: valid.shape[1]] @ values.mT).masked_fill(~valid[..., None], -1e4).softmax(1)
        return F.normalize(masks, p=1, dim=-1) @ values, masks
