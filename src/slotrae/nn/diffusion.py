"""Noise, loss and sampler for both objectives. t = 0 is clean and t = 1 is noise; t is (B, N), or (B, 1) for all."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from slotrae.config import DiffusionConfig

Network = Callable[[Tensor, Tensor], Tensor]  # (input, t) -> prediction

# Standardised tokens have a root mean square near 1, and almost none reach this value.
_MAX_TOKEN_RMS = 2.0


def compute_noise_schedule(config: DiffusionConfig, t: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (B, N, 1) of the clean tokens and of the noise."""
    t = t[..., None]
    if config.objective == "flow":
        return 1 - t, t
    # Equation 2, with DDPM's linear schedule (1,000 betas from 1e-4 to 0.02) as a function of continuous time.
    log_alpha_bar = -(0.1 * t + 9.95 * t.square())
    return (log_alpha_bar / 2).exp(), (-log_alpha_bar.expm1()).sqrt()


def compute_training_times(config: DiffusionConfig, uniform: Tensor) -> Tensor:
    """Noise levels from uniform draws: as they are for DDPM, logit-normal for flow matching."""
    uniform = uniform.clamp(1e-3, 1 - 1e-3)
    if config.objective == "flow":
        uniform = torch.sigmoid(2**0.5 * torch.erfinv(2 * uniform - 1))
    return _shift_times(uniform, config.shift)


def compute_network_input(config: DiffusionConfig, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    signal, sigma = compute_noise_schedule(config, t)
    noisy = signal * clean + sigma * noise
    # A network that predicts clean tokens should ignore pure noise. This scale makes that input 0.
    return noisy * signal / (signal.square() + sigma.square()) if config.objective == "flow" else noisy


def compute_loss(config: DiffusionConfig, prediction: Tensor, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """Equation 4, or the error of the flow's velocity. Tokens with t = 0 are excluded."""
    if config.objective == "ddpm":
        error = (prediction - noise).square().mean(-1)
    else:
        error = (prediction - clean).square().mean(-1) / t.clamp(min=0.05).square()
    noised = (t > 0).expand_as(error)
    return (error * noised).sum() / noised.sum().clamp(min=1)


def count_noise_draws(config: DiffusionConfig, steps: int) -> int:
    """The number of calls that `sample_tokens` makes to `draw_noise`."""
    return 1 + steps if config.objective == "ddpm" else 1


def sample_tokens(
    config: DiffusionConfig,
    network: Network,
    draw_noise: Callable[[], Tensor],  # (B, N, C)
    steps: int,
    known: Tensor | None = None,  # (B, N, C)
    free: Tensor | None = None,  # (B, N): the tokens to generate; the others are fixed to `known`
) -> Tensor:
    """Tokens (B, N, C), by Euler steps for flow matching and by ancestral steps for DDPM."""
    noise = draw_noise()
    times = _shift_times(torch.linspace(1, 0, steps + 1, device=noise.device), config.shift)
    noise_mask = noise.new_ones(len(noise), 1) if free is None else free.to(noise.dtype)

    def fix_known(tokens: Tensor) -> Tensor:
        return tokens if known is None or free is None else torch.where(free[..., None], tokens, known)

    clean = fix_known(torch.zeros_like(noise))
    for time, next_time in pairwise(times):
        t = time * noise_mask
        signal, sigma = compute_noise_schedule(config, t)
        noisy = signal * clean + sigma * noise
        prediction = network(compute_network_input(config, clean, noise, t), t)
        if config.objective == "ddpm":
            # Near t = 1 this division amplifies errors 150 times, so the estimate's norm is clipped.
            prediction = (noisy - sigma * prediction) / signal
            prediction = prediction / (prediction.square().mean(-1, keepdim=True).sqrt() / _MAX_TOKEN_RMS).clamp(min=1)
        clean = fix_known(prediction)
        noise = (noisy - signal * clean) / sigma.clamp(min=1e-6)
        if config.objective == "ddpm":  # its posterior resamples part of the noise, which damps early errors
            next_signal, next_sigma = compute_noise_schedule(config, next_time * noise_mask)
            retained = signal * next_sigma / (next_signal * sigma).clamp(min=1e-6)
            noise = retained * noise + (1 - retained.square()).sqrt() * draw_noise()
    return clean


def _shift_times(t: Tensor, shift: float) -> Tensor:
    return shift * t / (1 + (shift - 1) * t)
