"""The pixels and polish stages, which train the pixel decoder on a small window of each image."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.config import TrainingConfig
from slotrae.data.types import Grid
from slotrae.model import SlotRAE
from slotrae.nn.discriminator import Discriminator
from slotrae.nn.perceptual import LPIPS, VGG_LAYER_CHANNELS
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN
from slotrae.runtime import packed_layers
from slotrae.training.batch_shard import BatchShard
from slotrae.training.feature_loader import FeatureBatch, FeatureLoader
from slotrae.training.loop import TrainingTask
from slotrae.training.random_state import StepRandomState

_DISCRIMINATOR_LAYERS = slice(1, 4)  # the LPIPS feature maps that the discriminator reads
_REAL_TOKEN_FRACTION = 1 / 3  # of the images in the polish stage, which keep the backbone's tokens


class PixelExamples(NamedTuple):
    tokens: Tensor  # (B, h, w, C)
    pixels: Tensor  # (B, 3, H, W)


class PixelTask(TrainingTask):
    """Pixels from noised tokens, as RAE trains its decoder."""

    name, learning_rate_scale = "pixels", 2 / 3

    def __init__(
        self, model: SlotRAE, loader: FeatureLoader, config: TrainingConfig, lpips: LPIPS | None = None
    ) -> None:
        self.model, self.loader, self.config, self.lpips = model, loader, config, lpips
        self.module: nn.Module = model.pixel_decoder
        self.step_fraction, self.batch_shard = config.pixel_steps, BatchShard(config.pixel_batch)

    def iter_batches(self, steps: range) -> Iterator[FeatureBatch]:
        return self.loader.iter_batches(steps, self.batch_shard, self.config.seed, pixels=True)

    def build_examples(self, batch: FeatureBatch, step: int) -> PixelExamples:
        assert batch.pixels is not None
        rng = StepRandomState(self.config.seed, step, self.batch_shard, batch.tokens.device)
        window = _sample_windows(batch.grid, self.config.pixel_window, rng.uniform(2))
        return PixelExamples(self._build_inputs(batch, window, rng), _crop_pixels(batch.pixels, window))

    def compute_losses(self, examples: PixelExamples) -> dict[str, Tensor]:
        generated, real = self.module(examples.tokens), examples.pixels
        losses = {"l1": F.l1_loss(generated, real)}
        if self.lpips is None:
            return losses
        generated = generated.contiguous(memory_format=torch.channels_last)
        return losses | self._compute_perceptual_losses(self.lpips.embed(generated), self.lpips.embed(real))

    def _build_inputs(self, batch: FeatureBatch, window: Tensor, rng: StepRandomState) -> Tensor:
        tokens = _crop_tokens(batch.tokens, window)
        return tokens + self.config.pixel_noise * rng.uniform(1, 1, 1) * rng.normal(*tokens.shape[1:])

    def _compute_perceptual_losses(self, generated: list[Tensor], real: list[Tensor]) -> dict[str, Tensor]:
        assert self.lpips is not None
        return {"lpips": self.config.perceptual_weight * self.lpips.distance(generated, real).float().mean()}


class PolishTask(PixelTask):
    """Continues on generated tokens, which have less detail than the backbone's, and with an adversarial loss."""

    name, learning_rate_scale = "polish", 1 / 2

    def __init__(
        self, model: SlotRAE, loader: FeatureLoader, config: TrainingConfig, lpips: LPIPS | None = None
    ) -> None:
        super().__init__(model, loader, config, lpips)
        self.step_fraction, self.runs_custom_grouper = config.polish_steps, model.grouper.custom is not None
        if config.adversarial_weight:
            widths = list(VGG_LAYER_CHANNELS.values())[_DISCRIMINATOR_LAYERS]
            self.auxiliary_module = Discriminator(widths, 64, (2, 2, 2)).to(model.device)

    def iter_batches(self, steps: range) -> Iterator[FeatureBatch]:
        # A different image order from the pixels stage's.
        return self.loader.iter_batches(steps, self.batch_shard, self.config.seed + 1, pixels=True)

    def _build_inputs(self, batch: FeatureBatch, window: Tensor, rng: StepRandomState) -> Tensor:
        inputs = super()._build_inputs(batch, window, rng)
        # The rows with real tokens are the first of the whole batch.
        real_count = max(0, int(_REAL_TOKEN_FRACTION * self.batch_shard.size) - self.batch_shard.rows.start)
        if real_count >= len(inputs):
            return inputs
        slots, _, valid = self.model.group_tokens(batch.tokens[real_count:].unflatten(1, batch.grid))
        seed = rng.generator.initial_seed()
        generated = self.model.generate_tokens(slots, batch.grid, valid, seed=seed).flatten(1, 2)
        return torch.cat([inputs[:real_count], _crop_tokens(generated, window[real_count:])])

    def _compute_perceptual_losses(self, generated: list[Tensor], real: list[Tensor]) -> dict[str, Tensor]:
        losses = super()._compute_perceptual_losses(generated, real)
        if not self.config.adversarial_weight:
            return losses
        assert isinstance(self.auxiliary_module, Discriminator)
        generator, discriminator = (
            self.config.adversarial_weight * torch.stack([values.mean() for values in maps]).mean()
            for maps in self.auxiliary_module.compute_losses(
                generated[_DISCRIMINATOR_LAYERS], real[_DISCRIMINATOR_LAYERS]
            )
        )
        return losses | {"adversarial": generator, "critic": discriminator}


def load_perceptual_network(config: TrainingConfig, device: torch.device) -> LPIPS | None:
    if not config.perceptual_weight:
        return None
    lpips = LPIPS.from_pretrained().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    packed_layers.cast_to_compute_dtype(lpips, device)
    return lpips


def _sample_windows(grid: Grid, side: int, uniform: Tensor) -> Tensor:
    """The token indices (B, h, w) of a window in each image, positioned by `uniform` (B, 2)."""
    rows, columns = (
        (offset[:, None] * (length - min(side, length) + 1)).long()
        + torch.arange(min(side, length), device=offset.device)
        for length, offset in zip(grid, uniform.unbind(1), strict=True)
    )
    return rows[:, :, None] * grid[1] + columns[:, None]


def _crop_tokens(values: Tensor, window: Tensor) -> Tensor:
    """Values (B, N, C) in a window: (B, h, w, C)."""
    return values[torch.arange(len(values), device=values.device)[:, None, None], window]


def _crop_pixels(pixels: Tensor, window: Tensor) -> Tensor:
    patches = rearrange(pixels, "b c (h p) (w q) -> b (h w) (p q c)", p=PIXELS_PER_TOKEN, q=PIXELS_PER_TOKEN)
    cropped = rearrange(_crop_tokens(patches, window), "b h w (p q c) -> b (h p) (w q) c", p=PIXELS_PER_TOKEN, c=3)
    return cropped.permute(0, 3, 1, 2)
