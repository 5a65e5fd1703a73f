"""The training losses, against values computed by hand."""

import math

import pytest
import torch

from slotrae.config import DiffusionConfig, GeneratorConfig, SlotConfig
from slotrae.nn import AutoregressiveDecoder, Denoiser, coordinates
from slotrae.nn.losses import compute_anchor_loss, compute_generator_losses

GRID, TOKEN_WIDTH, SLOT_WIDTH = (2, 3), 4, 8


def compute_losses(generator, objective="flow", repa_weight=1.0):
    """The losses for target tokens of 3 and noise of 2, at t = 0.5."""
    slots, valid = torch.ones(1, 2, SLOT_WIDTH), torch.ones(1, 2, dtype=torch.bool)
    tokens, noise = (torch.full((1, 6, TOKEN_WIDTH), value) for value in (3.0, 2.0))
    coords, t = coordinates(GRID, tokens.device)[None], torch.full((1, 1), 0.5)
    config = DiffusionConfig(objective=objective)
    return compute_generator_losses(generator, config, slots, valid, tokens, coords, GRID, noise, t, repa_weight)


def create_denoiser(repa_layer=0):
    torch.manual_seed(0)
    config = GeneratorConfig(width=16, depth=1, heads=2, head_width=0, repa_layer=repa_layer)
    return Denoiser(config, SlotConfig(width=SLOT_WIDTH), TOKEN_WIDTH)


@pytest.mark.parametrize(("objective", "expected"), [("flow", 3**2 / 0.5**2), ("ddpm", 2**2)])
def test_untrained_denoiser_has_the_loss_of_a_zero_prediction(objective, expected):
    assert compute_losses(create_denoiser(), objective) == {"diffusion": expected}


def test_repa_term_scales_with_its_weight():
    single, double = (compute_losses(create_denoiser(1), repa_weight=weight)["repa"].item() for weight in (1, 2))
    assert double == 2 * single > 0


def test_baseline_has_the_mean_squared_error():
    config = GeneratorConfig(kind="autoregressive", width=16, depth=1, heads=2, head_width=0, repa_layer=0)
    assert compute_losses(AutoregressiveDecoder(config, SLOT_WIDTH, TOKEN_WIDTH)) == {"reconstruction": 3**2}


def test_anchor_loss_is_the_kl_divergence():
    one_hot, uniform = torch.eye(2)[None], torch.full((1, 2, 2), 0.5)
    assert compute_anchor_loss(one_hot, one_hot) == 0
    assert compute_anchor_loss(uniform, one_hot).item() == pytest.approx(math.log(2), abs=1e-3)
