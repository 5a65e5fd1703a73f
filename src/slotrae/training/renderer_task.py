"""Training the glimpse, the denoiser and the inpainting decoder end to end, from an image back to its pixels.

Slot Attention and the cue network stay frozen, so the perceptual losses have no influence on the masks.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.config import TrainingConfig
from slotrae.model import SlotRAE
from slotrae.nn import diffusion
from slotrae.nn.denoiser import Denoiser, DenoiserContext
from slotrae.nn.discriminator import Discriminator
from slotrae.nn.glimpse import POSE_CENTRE, POSE_SCALE
from slotrae.nn.grouper import ClusterSeeds
from slotrae.nn.inpainting_decoder import InpaintingDecoder
from slotrae.nn.layers import coordinates
from slotrae.nn.perceptual import LPIPS, VGG_LAYER_CHANNELS
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN, resize_for_backbone
from slotrae.runtime import compilation
from slotrae.training.batch_shard import BatchShard
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.holes import sample_insertion_hole, sample_removal_hole
from slotrae.training.image_pool import LABEL_STRIDE, ImagePool
from slotrae.training.loop import TrainingTask
from slotrae.training.optimizer import build_optimizers
from slotrae.training.random_state import StepRandomState

_MAX_POOL_SIZE = 8192  # 2 GB at the default grid
_EPOCHS_PER_POOL = 16  # a larger data set is visited one pool after another
_REMOVAL_SHARE, _INSERTION_SHARE = 0.35, 0.15  # the other rows reconstruct the whole image
_WHOLE_REMOVAL_SHARE = 0.04  # of the rows: removals that redraw the whole image, as `local=False` does
_PURE_NOISE_SHARE = 0.7  # of the rows: the sampler's first step
_TRUE_TOKEN_SHARE = 0.06  # of the rows: the decoder reads the backbone's tokens, not the denoiser's
_PIXEL_GRADIENT_SCALE = 0.5  # of the gradient that the pixel losses send into the denoiser
_MAX_LOG_ASPECT = 0.3
_DISCRIMINATOR_STRIDES = (4, 2, 2, 1, 1, 1)  # on LPIPS's five feature maps, and on the backbone's tokens


class RendererBatch(NamedTuple):
    pool: ImagePool
    progress: float  # 0 to 1 over the stage


class RendererExamples(NamedTuple):
    pixels: Tensor  # (B, 3, H, W)
    hole: Tensor  # (B, 1, H, W)
    pixel_noise: Tensor  # (B, 1, H, W)
    tokens: Tensor  # (B, N, C) of `pixels`
    slot_tokens: Tensor  # (B, N, C): what the slots read
    visible: Tensor  # (B, N)
    members: Tensor  # (B, K, N)
    seed_masks: Tensor  # (B, K, N)
    stretch: Tensor  # (B, 1, 2)
    shift: Tensor  # (B, 1, 2)
    targets: Tensor  # (B, N, C): `tokens` in the hole, and those of the masked image outside it
    token_noise: Tensor  # (B, N, C)
    t: Tensor  # (B, N), 0 outside the hole
    is_predicted: Tensor  # (B, N): the tokens that the decoder takes from the denoiser
    adversarial_ramp: Tensor  # ()


class RendererTask(TrainingTask):
    name = "renderer"

    def __init__(self, model: SlotRAE, loader: FeatureLoader, config: TrainingConfig, lpips: LPIPS | None) -> None:
        assert isinstance(model.generator, Denoiser) and isinstance(model.pixel_decoder, InpaintingDecoder)
        assert model.grouper.glimpse is not None
        self.model, self.views, self.config, self.lpips = model, loader.views, config, lpips
        self.denoiser, self.decoder = model.generator, model.pixel_decoder
        self.step_fraction, self.batch_shard = config.renderer_steps, BatchShard(config.pixel_batch)
        self.grid = self.views.side, self.views.side
        trained = [model.grouper.glimpse, self.decoder]
        trained += [part for part in self.denoiser.children() if part is not self.denoiser.repa_head]
        self.module = nn.ModuleList(trained)
        if config.adversarial_weight:
            widths = [*VGG_LAYER_CHANNELS.values(), model.features.get_semantic_channels(model.features.mean).numel()]
            self.auxiliary_module = Discriminator(widths, 96, _DISCRIMINATOR_STRIDES).to(model.device)
        self.pool: ImagePool | None = None
        self.pool_range = (0, 0)  # its start and size in `image_order`

    def build_optimizers(self, trained: nn.Module, config: TrainingConfig) -> list[torch.optim.Optimizer]:
        optimizers = build_optimizers(self.module, config, momentum=0.9)
        if self.config.adversarial_weight:  # with high momentum the adversarial training oscillates
            optimizers += build_optimizers(self.auxiliary_module, config, momentum=0.5, rate_scale=0.4)
        return optimizers

    def compile(self) -> None:
        for network in (self.model.features.backbone, self.denoiser, self.decoder):
            compilation.compile_blocks(network, dynamic=False)
        for owner, name in ((self.decoder, "encode"), (self.decoder, "decode"), (self, "compute_image_losses")):
            setattr(owner, name, compilation.compile_static(getattr(owner, name)))

    def iter_batches(self, steps: range) -> Iterator[RendererBatch]:
        size = min(len(self.views), _MAX_POOL_SIZE, steps.stop * self.batch_shard.size)
        for step in steps:
            start = step * self.batch_shard.size // (_EPOCHS_PER_POOL * size) * size % len(self.views)
            if self.pool is None or self.pool_range != (start, size):
                self.pool, self.pool_range = None, (start, size)  # frees the last pool first
                indices = self.image_order.take(range(start, start + size), mode="wrap")
                self.pool = ImagePool(self.model, self.views, indices.tolist())
            yield RendererBatch(self.pool, step / steps.stop)

    @cached_property
    def image_order(self) -> np.ndarray:
        return np.random.default_rng(self.config.seed).permutation(len(self.views))

    def build_examples(self, batch: RendererBatch, step: int) -> RendererExamples:
        model, rng = self.model, StepRandomState(self.config.seed, step, self.batch_shard, self.model.device)
        slot_indices = torch.arange(batch.pool.slot_count, device=model.device)[:, None, None]
        (pixels, labels), (_, other_labels) = batch.pool.sample_crops(rng), batch.pool.sample_crops(rng)
        pixels, segments = _jitter_colours(pixels, rng), (labels == slot_indices).float()  # (B, K, H / 8, W / 8)

        mode = rng.uniform(1, 1, 1)
        is_removal, is_insertion = mode < _REMOVAL_SHARE, mode > 1 - _INSERTION_SHARE
        hole = torch.where(is_removal, sample_removal_hole(segments, (other_labels == slot_indices).float(), rng), 1)
        hole = torch.where(is_insertion, sample_insertion_hole(segments, rng), hole)
        masked = F.max_pool2d(hole, PIXELS_PER_TOKEN).flatten(1) > 0  # (B, N)
        tokens = self.extract_tokens(pixels)
        masked_tokens = self.extract_tokens(model.features.mask_pixels(pixels, hole))
        hole = torch.where(mode < _WHOLE_REMOVAL_SHARE, 1, hole)
        free = F.max_pool2d(hole, PIXELS_PER_TOKEN).flatten(1) > 0
        is_removal = is_removal.flatten(1) & (masked.float().mean(1, keepdim=True) < 0.9)  # (B, 1)
        slot_tokens = torch.where(is_removal[..., None], masked_tokens, tokens)

        # `encode` takes the seed masks from the cues, and an edit takes them from the scene's outlines.
        outlined = ClusterSeeds.from_members(F.avg_pool2d(segments, PIXELS_PER_TOKEN // LABEL_STRIDE).flatten(2))
        from_cues = model.grouper.compute_seed_masks(model.grouper.compute_cues(tokens, self.grid), outlined.members)
        seed_masks = torch.where((is_removal | (rng.uniform(1) < 0.15))[..., None], outlined.masks, from_cues)

        # Other aspect ratios space their tokens differently; stretching poses and coordinates stands in for them.
        log_aspect = _MAX_LOG_ASPECT * (2 * rng.uniform(1, 1) - 1) * (rng.uniform(1, 1) < 0.7)
        stretch = torch.cat([log_aspect, -log_aspect], -1).exp()
        t = diffusion.compute_training_times(model.config.diffusion, rng.uniform(1))
        return RendererExamples(
            pixels=pixels,
            hole=hole,
            pixel_noise=rng.normal(*hole.shape[1:]) * (rng.uniform(1, 1, 1) < 0.9),
            tokens=tokens,
            slot_tokens=slot_tokens,
            visible=~(masked & is_removal),
            members=outlined.members,
            seed_masks=seed_masks,
            stretch=stretch,
            shift=(1 - stretch).abs() * (2 * rng.uniform(1, 2) - 1),
            targets=torch.where(free[..., None], tokens, masked_tokens),
            token_noise=rng.normal(*tokens.shape[1:]),
            t=torch.where(rng.uniform(1) < _PURE_NOISE_SHARE, 1.0, t) * free,
            is_predicted=free & (rng.uniform(1) > _TRUE_TOKEN_SHARE),
            adversarial_ramp=pixels.new_full((), min(1.0, max(0.0, (batch.progress - 0.1) / 0.15))),
        )

    def compute_losses(self, examples: RendererExamples) -> dict[str, Tensor]:
        pixels, hole, targets = examples.pixels, examples.hole, examples.targets
        noise, t = examples.token_noise, examples.t
        config = self.model.config.diffusion
        noisy = diffusion.compute_network_input(config, targets, noise, t)
        prediction = self.denoiser(noisy, t, self.compute_context(examples))[0]  # (B, N, C)
        losses = {"diffusion": diffusion.compute_loss(config, prediction, targets, noise, t) * (t > 0).float().mean()}

        prediction = prediction.detach().lerp(prediction, _PIXEL_GRADIENT_SCALE)
        decoder_tokens = torch.where(examples.is_predicted[..., None], prediction, targets).unflatten(1, self.grid)
        output = self.decoder(decoder_tokens, pixels, hole, examples.pixel_noise)  # (B, 3, H, W)
        # Also outside the hole, where an edit fades the decoder's pixels into the image's own.
        losses["context"] = ((output - pixels).abs() * (1 - hole)).mean()
        fake = torch.where(hole > 0, output, pixels)
        fake_tokens = self.extract_tokens(fake)
        return losses | self.compute_image_losses(
            fake, pixels, hole, fake_tokens, examples.tokens, examples.adversarial_ramp
        )

    def extract_tokens(self, pixels: Tensor) -> Tensor:
        features = self.model.features
        return features.standardise(features.extract(resize_for_backbone(pixels, features.backbone.patch_size)))

    def compute_context(self, examples: RendererExamples) -> DenoiserContext:
        grouper, seeds = self.model.grouper, ClusterSeeds(examples.members, examples.seed_masks)
        with torch.no_grad():
            valid = seeds.members.sum(-1) > 0
            appearance, masks, valid = grouper.attend(
                examples.slot_tokens, self.grid, valid, None, seeds, examples.visible
            )
        slots = grouper.add_glimpse(appearance, masks, examples.slot_tokens, self.grid, examples.visible)
        stretch, shift = examples.stretch, examples.shift
        centre, scale = slots[..., POSE_CENTRE] * stretch + shift, slots[..., POSE_SCALE] * stretch
        slots = torch.cat([centre, scale, slots[..., POSE_SCALE.stop :]], -1)
        return self.denoiser.read(slots, valid, coordinates(self.grid, slots.device) * stretch + shift)

    def compute_image_losses(
        self, fake: Tensor, real: Tensor, hole: Tensor, fake_tokens: Tensor, real_tokens: Tensor, ramp: Tensor
    ) -> dict[str, Tensor]:
        """Images are (B, 3, H, W), and tokens (B, N, C)."""
        # A hole is a fraction of its image, so its row is scaled up.
        row_weights = hole.mean((1, 2, 3), keepdim=True).clamp(min=0.08) ** -0.5

        def average_in_hole(maps: list[Tensor]) -> Tensor:
            weights = (row_weights * F.avg_pool2d(hole, hole.shape[-1] // values.shape[-1]) for values in maps)
            return torch.stack([(values * weight).mean() for values, weight in zip(maps, weights, strict=True)]).mean()

        fake_features, real_features = (
            F.normalize(self.model.features.get_semantic_channels(tokens), dim=-1)
            .unflatten(1, self.grid)
            .permute(0, 3, 1, 2)
            for tokens in (fake_tokens, real_tokens)
        )
        feature_distance = 1 - (fake_features * real_features).sum(1, keepdim=True)
        losses = {
            "l1": ((fake - real).abs() * row_weights).mean(),
            "feature": self.config.feature_weight * average_in_hole([feature_distance]),
        }
        if self.lpips is None:
            return losses
        fakes, reals = (self.lpips.embed(image.contiguous(memory_format=torch.channels_last)) for image in (fake, real))
        losses["lpips"] = (
            self.config.perceptual_weight * (self.lpips.distance(fakes, reals) * row_weights.flatten()).mean()
        )
        if not self.config.adversarial_weight:
            return losses
        assert isinstance(self.auxiliary_module, Discriminator)
        generator, discriminator = self.auxiliary_module.compute_losses(
            [*fakes, fake_features], [*reals, real_features]
        )
        weight = self.config.adversarial_weight
        return losses | {
            "adversarial": weight * ramp * average_in_hole(generator),
            "critic": weight * average_in_hole(discriminator),
        }


def _jitter_colours(pixels: Tensor, rng: StepRandomState) -> Tensor:
    """Random saturation, gamma and white balance for pixels (B, 3, H, W) in 0..1."""
    grey = pixels.mean(1, keepdim=True)
    pixels = (grey + (pixels - grey) * (0.75 + 0.55 * rng.uniform(1, 1, 1))).clamp(0, 1)
    return pixels ** (0.45 * (rng.uniform(1, 1, 1) - 0.5) + 0.16 * (rng.uniform(3, 1, 1) - 0.5)).exp()
