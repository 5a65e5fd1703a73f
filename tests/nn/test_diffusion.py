import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotrae.config import DiffusionConfig
from slotrae.nn import diffusion

OBJECTIVES = st.sampled_from(["ddpm", "flow"])


def sample_target_and_noise(seed):
    return torch.randn(2, 2, 6, 16, generator=torch.Generator().manual_seed(seed)).unbind()


def create_perfect_denoiser(config, target, calls):
    def network(x, t):
        calls.append((x, t))
        signal, sigma = diffusion.compute_noise_schedule(config, t)
        return target if config.objective == "flow" else (x - signal * target) / sigma.clamp(min=1e-6)

    return network


@given(OBJECTIVES, st.integers(1, 30), st.floats(0.5, 8), st.integers(0, 99))
def test_a_perfect_denoiser_leads_the_sampler_to_its_target(objective, steps, shift, seed):
    config, (target, noise), calls = DiffusionConfig(objective, shift=shift), sample_target_and_noise(seed), []
    result = diffusion.sample_tokens(config, create_perfect_denoiser(config, target, calls), lambda: noise, steps)
    torch.testing.assert_close(result, target, atol=2e-3, rtol=0)
    assert len(calls) == steps  # one pass a step: no guidance
    for x, t in calls if objective == "flow" else calls[:1]:  # the path is the one that training noises along
        torch.testing.assert_close(x, diffusion.compute_network_input(config, target, noise, t), atol=0.05, rtol=0)


@pytest.mark.parametrize("objective", ["ddpm", "flow"])
def test_the_ideal_denoiser_of_gaussian_data_samples_that_gaussian(objective):
    config, generator = DiffusionConfig(objective), torch.Generator().manual_seed(0)

    def predict_posterior_mean(
        x, t
    ):  # the expected clean value, which is the scaled input itself, or the expected noise
        return x if objective == "flow" else diffusion.compute_noise_schedule(config, t)[1] * x

    result = diffusion.sample_tokens(
        config, predict_posterior_mean, lambda: torch.randn(1, 500, 16, generator=generator), 300
    )
    assert result.std() == pytest.approx(1, abs=0.03)


@given(OBJECTIVES, st.integers(0, 99))
def test_known_tokens_are_neither_noised_nor_changed(objective, seed):
    config, (target, noise), calls = DiffusionConfig(objective), sample_target_and_noise(seed), []
    known, free = -target, torch.tensor([[True, False] * 3] * 2)
    result = diffusion.sample_tokens(
        config, create_perfect_denoiser(config, target, calls), lambda: noise, 5, known, free
    )
    assert torch.equal(result[~free], known[~free])
    torch.testing.assert_close(result[free], target[free], atol=2e-3, rtol=0)
    assert all(torch.equal(x[~free], known[~free]) and not t[~free].any() for x, t in calls)


def test_the_ddpm_schedule_is_the_linear_one():
    alpha_bar = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
    signal, sigma = diffusion.compute_noise_schedule(DiffusionConfig("ddpm"), torch.arange(1, 1001) / 1000)
    torch.testing.assert_close(signal[:, 0] ** 2, alpha_bar, atol=2e-3, rtol=0)
    torch.testing.assert_close(signal**2 + sigma**2, torch.ones(1000, 1))


@pytest.mark.parametrize(("objective", "expected"), [("ddpm", 1.0), ("flow", 4.0)])
def test_the_loss_counts_noised_tokens_only(objective, expected):
    clean, noise = sample_target_and_noise(0)
    t = torch.tensor([[0.5, 0.0] * 3] * 2)
    prediction = (noise if objective == "ddpm" else clean) + torch.where(t > 0, 1.0, 99.0)[..., None]
    assert diffusion.compute_loss(DiffusionConfig(objective), prediction, clean, noise, t).item() == pytest.approx(
        expected
    )
