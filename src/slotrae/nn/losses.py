"""The training losses of the slots and their generator. The caller supplies the noise and the noise levels."""

import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.config import DiffusionConfig
from slotrae.data.types import Grid
from slotrae.nn import diffusion
from slotrae.nn.denoiser import Denoiser

_LOG_EPSILON = 1e-4


def compute_generator_losses(
    generator: nn.Module,
    config: DiffusionConfig,
    slots: Tensor,
    valid: Tensor,
    tokens: Tensor,
    coords: Tensor,
    grid: Grid,
    noise: Tensor,
    t: Tensor,
    repa_weight: float,
) -> dict[str, Tensor]:
    """Compute the terms of equation 5 for a `Denoiser`, or the reconstruction error of a baseline decoder.

    Args:
        generator: A `Denoiser`, an `AutoregressiveDecoder` or a `BroadcastDecoder`.
        config: The diffusion process. Baseline decoders ignore it, as they do `noise`, `t` and `repa_weight`.
        slots: The slots to condition on, (B, K, D).
        valid: False for padding slots, (B, K).
        tokens: The standardised target tokens, (B, N, C).
        coords: The coordinates of the target tokens in -1..1, (B, N, 2).
        grid: The (height, width) that the N tokens form.
        noise: Standard normal noise, (B, N, C).
        t: Noise levels from 0 (clean) to 1 (noise), (B, N) or (B, 1); see `diffusion.compute_training_times`.
        repa_weight: The weight of the REPA term, lambda in equation 5.

    Returns:
        Weighted scalar losses whose sum is the training loss: `diffusion`, and `repa` if the denoiser has a REPA
        head; or `reconstruction` for a baseline decoder.
    """
    if not isinstance(generator, Denoiser):
        return {"reconstruction": F.mse_loss(generator(slots, valid, coords, grid, tokens), tokens)}
    noisy = diffusion.compute_network_input(config, tokens, noise, t)
    prediction, aligned = generator(noisy, t, generator.read(slots, valid, coords), repa=True)
    losses = {"diffusion": diffusion.compute_loss(config, prediction, tokens, noise, t)}
    if aligned is not None:
        losses["repa"] = repa_weight * F.mse_loss(aligned, tokens)
    return losses


def compute_anchor_loss(masks: Tensor, seed_masks: Tensor) -> Tensor:
    """Compute the KL divergence that keeps the attention masks near the clusters that the slots started from.

    Args:
        masks: The attention of each token over the slots, (B, K, N), summing to 1 over K.
        seed_masks: The soft cluster masks, (B, K, N), summing to 1 over K.

    Returns:
        The unweighted scalar KL(seed_masks || masks) in nats, averaged over images and tokens.
    """
    divergence = seed_masks * ((seed_masks + _LOG_EPSILON).log() - (masks + _LOG_EPSILON).log())
    return divergence.sum(1).mean()
