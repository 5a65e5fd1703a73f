"""The slots stage, which trains the grouper and the generator."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.config import TrainingConfig
from slotrae.data.types import Grid
from slotrae.model import SlotRAE
from slotrae.nn import diffusion
from slotrae.nn.clustering import cut_tree
from slotrae.nn.layers import coordinates
from slotrae.nn.losses import compute_anchor_loss, compute_generator_losses
from slotrae.runtime import compilation
from slotrae.training import distributed
from slotrae.training.batch_shard import BatchShard
from slotrae.training.feature_loader import FeatureBatch, FeatureLoader
from slotrae.training.loop import TrainingTask
from slotrae.training.random_state import StepRandomState


class Regions(NamedTuple):
    visible: Tensor | None  # (B, N): the tokens that the slots may read
    noised: Tensor | None  # (B, N): the tokens that the generator must predict


class SlotExamples(NamedTuple):
    tokens: Tensor  # (B, N, C)
    grid: Grid
    valid: Tensor  # (B, K)
    start_noise: Tensor | None  # (B, K, D)
    clusters: Tensor | None  # (B, N)
    visible: Tensor | None  # (B, N)
    targets: Tensor  # (B, M, C): the tokens that the generator trains on
    coords: Tensor  # (B, M, 2)
    noise: Tensor  # (B, M, C)
    t: Tensor  # (B, M or 1)
    noised_count: Tensor  # (): how many of `t` are above 0 in the whole batch


class SlotTask(TrainingTask):
    """Equation 5, or a baseline's reconstruction error."""

    name = "slots"

    def __init__(self, model: SlotRAE, loader: FeatureLoader, config: TrainingConfig) -> None:
        self.model, self.loader, self.config = model, loader, config
        self.batch_shard, self.runs_custom_grouper = BatchShard(config.batch), model.grouper.custom is not None
        # The cue network is frozen, so that the cached trees stay valid.
        modules = [module for module in model.grouper.children() if module is not model.grouper.cue_network]
        initial_slots = nn.ParameterList(model.grouper.parameters(recurse=False))
        self.module = nn.ModuleList([initial_slots, *modules, model.generator])
        self.group, self.compute_generator_losses = self._group, self._compute_generator_losses
        self.entropy_totals = torch.zeros(2, device=model.device)  # the sum over images, and their count

    def prepare(self) -> None:
        self.loader.cache_trees()
        self.entropy_totals.zero_()  # of the steps that planning timed

    def pop_attention_entropy(self) -> float:
        """The mean entropy in nats of a token's attention over the slots, since the last call, in all processes."""
        entropy, image_count = distributed.all_reduce_sum(self.entropy_totals).tolist()
        self.entropy_totals.zero_()
        return entropy / image_count

    def compile(self) -> None:
        # Separately, because the generator's shapes are usually the same for every grid.
        self.group = compilation.compile_step(self._group)
        self.compute_generator_losses = compilation.compile_step(self._compute_generator_losses)

    def iter_batches(self, steps: range) -> Iterator[FeatureBatch]:
        return self.loader.iter_batches(steps, self.batch_shard, self.config.seed, trees=True)

    def build_examples(self, batch: FeatureBatch, step: int) -> SlotExamples:
        tokens, grid, tree, _ = batch
        (size, token_count, width), slot_config = tokens.shape, self.model.config.slots
        rng = StepRandomState(self.config.seed, step, self.batch_shard, tokens.device)

        max_count = slot_config.count + self.config.count_spread
        counts = (max_count - (rng.uniform(1) * (2 * self.config.count_spread + 1)).long()).clamp(min=1)
        valid = torch.arange(max_count, device=tokens.device) < counts
        clusters = None if tree is None else cut_tree(tree, counts)
        start_noise = rng.normal(max_count, slot_config.width) if slot_config.start == "gaussian" else None
        visible, noised = self._sample_regions(clusters, valid, grid, rng)

        targets, coords = tokens, coordinates(grid, tokens.device).expand(size, -1, -1)
        t = diffusion.compute_training_times(self.model.config.diffusion, rng.uniform(1))
        t = t if noised is None else t * noised
        if 0 < self.config.tokens < token_count:
            indices = _choose_tokens(self.config.tokens, coords, (t > 0).expand(size, token_count), rng)
            targets, coords = (values.take_along_dim(indices[..., None], 1) for values in (tokens, coords))
            t = t if noised is None else t.gather(1, indices)
        noise = rng.normal(targets.shape[1], width)
        noised_count = self.batch_shard.all_gather((t > 0).sum(1)).sum()
        return SlotExamples(
            tokens, grid, valid, start_noise, clusters, visible, targets, coords, noise, t, noised_count
        )

    def compute_losses(self, examples: SlotExamples) -> dict[str, Tensor]:
        tokens, grid, valid, start_noise, clusters, visible, targets, coords, noise, t, noised_count = examples
        slots, valid, anchor_losses, entropy = self.group(tokens, grid, valid, start_noise, clusters, visible)
        self.entropy_totals += torch.stack([entropy, torch.ones_like(entropy)]).sum(1)
        shape = grid if targets.shape == tokens.shape else (1, targets.shape[1])
        losses = self.compute_generator_losses(slots, valid, coords, shape, targets, noise, t) | anchor_losses
        if "diffusion" in losses:  # a mean over noised tokens, whose count differs between micro-batches
            scale = (t > 0).sum() / noised_count.clamp(min=1) * (self.batch_shard.size / len(t))
            losses["diffusion"] = scale * losses["diffusion"]
        return losses

    def _sample_regions(self, clusters: Tensor | None, valid: Tensor, grid: Grid, rng: StepRandomState) -> Regions:
        """Simulate edits on an object-shaped region: one cluster of another image or, without clusters, a box."""
        local_share, hole_share = self.model.config.diffusion.local_share, self.config.hole_share
        if not (local_share or hole_share):
            return Regions(None, None)
        if clusters is None:
            offsets = coordinates(grid, valid.device) - (2 * rng.uniform(1, 2) - 1)
            region = (offsets.abs() < 0.15 + 0.6 * rng.uniform(1, 2)).all(-1)
        else:
            other_clusters = self.batch_shard.all_gather(clusters).roll(1, 0)[self.batch_shard.rows]
            region = other_clusters == other_clusters.gather(1, (rng.uniform(1) * other_clusters.shape[1]).long())
        uniform = rng.uniform(1)
        visible = noised = None
        if hole_share and clusters is not None:
            # Holes cut only into clusters that stay mostly visible, so the target never holds an unseen object.
            members = (clusters[..., None] == torch.arange(valid.shape[1], device=valid.device)).float()  # (B, N, K)
            stays_visible = (members * region[..., None]).sum(1) < 0.6 * members.sum(1)
            has_hole = (uniform - local_share / 3) % 1 < hole_share  # most holes come with a clean context, not all
            visible = ~(region & stays_visible.gather(1, clusters) & has_hole)
        if local_share:
            dilated = F.max_pool2d(region.unflatten(1, grid).float(), 3, 1, 1).flatten(1) > 0
            noised = dilated | (uniform >= local_share)
        return Regions(visible, noised)

    def _group(
        self,
        tokens: Tensor,
        grid: Grid,
        valid: Tensor,
        noise: Tensor | None,
        clusters: Tensor | None,
        visible: Tensor | None,
    ) -> tuple[Tensor, Tensor, dict[str, Tensor], Tensor]:
        grouper, seeds = self.model.grouper, None
        if clusters is not None:
            with torch.no_grad():
                seeds = grouper.compute_seeds(grouper.compute_cues(tokens, grid), clusters, valid.shape[1])
        slots, masks, valid = grouper(tokens, grid, valid, noise, seeds, visible)
        entropy = torch.special.entr(masks.detach()).sum(1).mean(1)
        if seeds is None or not self.config.anchor_weight:
            return slots, valid, {}, entropy
        return slots, valid, {"anchor": self.config.anchor_weight * compute_anchor_loss(masks, seeds.masks)}, entropy

    def _compute_generator_losses(
        self, slots: Tensor, valid: Tensor, coords: Tensor, grid: Grid, tokens: Tensor, noise: Tensor, t: Tensor
    ) -> dict[str, Tensor]:
        generator, config, weight = self.model.generator, self.model.config.diffusion, self.config.repa_weight
        return compute_generator_losses(generator, config, slots, valid, tokens, coords, grid, noise, t, weight)


def _choose_tokens(count: int, coords: Tensor, noised: Tensor, rng: StepRandomState) -> Tensor:
    """The indices (B, count) of the tokens to train on: scattered in some images, and contiguous in others."""
    centres = (rng.uniform(noised.shape[1]) * noised).argmax(1)[:, None, None]
    distances = (coords - coords.take_along_dim(centres, 1)).norm(dim=-1)
    # Tokens with t = 0 have no loss, so they are sampled less often.
    uniform = rng.uniform(noised.shape[1]) * torch.where(noised, 1.0, 2.0)
    return (uniform + 6 * rng.uniform(1).square() * distances).topk(count, largest=False).indices
