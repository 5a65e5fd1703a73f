"""The cues stage: the cue network learns from pseudo-labels, whose noise it averages out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.config import TrainingConfig
from slotrae.data.types import Grid
from slotrae.model import SlotRAE
from slotrae.nn.cues import compute_positions
from slotrae.runtime import devices
from slotrae.training import source_images
from slotrae.training.batch_shard import BatchShard
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.loop import TrainingTask
from slotrae.training.optimizer import build_optimizers
from slotrae.training.pseudo_labeler import PseudoLabeler, get_max_fit_count
from slotrae.training.scene_composer import PASTED_OBJECTNESS
from slotrae.training.scene_loader import SceneBatch, SceneLoader

_EPOCHS_PER_SCENE = 4  # a short stage composes no more scenes than it uses this often


class _LossSettings(NamedTuple):
    sharpness: float = 15.0  # of the softmax over the segments
    robustness: float = 0.0  # q of the generalised cross-entropy, which bounds the loss of a wrong label
    pull_weight: float = 3.0  # without this loss, the cues cluster no better than the backbone's features
    area_exponent: float = -0.5  # of a segment, for the weight of its tokens, so that small objects count
    mask_exponent: float = 1.0  # above 1, a token on a boundary joins one side, and forms no cluster of its own
    pasted_bonus: float = 0.0  # the extra weight of a pasted object's tokens


class CueExamples(NamedTuple):
    tokens: Tensor  # (B, N, C)
    grid: Grid
    masks: Tensor  # (B, K, N)
    objectness: Tensor  # (B, K)
    weights: Tensor  # (B, K, N), which sum to 1 over the whole batch


class CueTask(TrainingTask):
    """Trains on the views, which are pseudo-labelled at each step."""

    name, learning_rate_scale = "cues", 2.0
    loss_settings, tuning_rate_scale = _LossSettings(), 1 / 3

    def __init__(self, model: SlotRAE, loader: FeatureLoader, config: TrainingConfig, tuning: bool = False) -> None:
        assert model.grouper.cue_network is not None
        self.loader, self.config, self.slot_count = loader, config, model.config.slots.count
        self.module = self.cue_network = model.grouper.cue_network
        # On a new domain a trained model's cues are much better than the backbone's features, so the pseudo-labels
        # use a frozen copy of them. A low learning rate keeps the network from overfitting to those labels.
        self.pseudo_labeler = PseudoLabeler(
            model.features, self.cue_network if tuning else None, model.config.slots.cue_sharpness
        )
        head = self.cue_network.center_head
        self.added_head = head if tuning and head and not head.is_trained else None
        if tuning:
            self.learning_rate_scale = self.tuning_rate_scale
        self.step_fraction, self.batch_shard = config.cue_steps, BatchShard(config.batch)

    def prepare(self) -> None:
        raw = self.loader.sample_features(get_max_fit_count(self.loader.views.side**2))
        self.pseudo_labeler.fit(self.loader.model.features.standardise(raw), self.loader.views.get_grid(0))

    def estimate_preparation_cost(self, step_count: int) -> float:
        return min(len(self.loader.views), get_max_fit_count(self.loader.views.side**2))

    def iter_batches(self, steps: range) -> Iterator[SceneBatch]:
        for tokens, grid, *_ in self.loader.iter_batches(steps, self.batch_shard, self.config.seed):
            chunks = tokens.split(2 * devices.get_inference_batch_size(tokens.device))
            with torch.no_grad(), devices.autocast(tokens.device):
                masks = torch.cat([self.pseudo_labeler.predict_masks(chunk, grid, self.slot_count) for chunk in chunks])
            semantic = self.loader.model.features.get_semantic_channels(tokens)
            objectness = self.pseudo_labeler.predict_objectness(semantic)
            yield SceneBatch(tokens, grid, masks, (F.normalize(masks, p=1, dim=-1) * objectness[:, None]).sum(-1))

    def build_optimizers(self, trained: nn.Module, config: TrainingConfig) -> list[torch.optim.Optimizer]:
        if self.added_head is None:
            return build_optimizers(trained, config)
        pretrained = nn.ModuleList(each for each in self.cue_network.children() if each is not self.added_head)
        head_scale = CueTask.learning_rate_scale / self.learning_rate_scale
        return build_optimizers(pretrained, config) + build_optimizers(self.added_head, config, rate_scale=head_scale)

    def build_examples(self, batch: SceneBatch, step: int) -> CueExamples:
        loss, (tokens, grid, masks, objectness) = self.loss_settings, batch
        masks = F.normalize(masks**loss.mask_exponent, p=1, dim=1)
        scales = (masks.sum(-1) + 4) ** loss.area_exponent * (1 + loss.pasted_bonus * (objectness == PASTED_OBJECTNESS))
        weights = (masks * scales[..., None]).sum(1, keepdim=True)
        return CueExamples(
            tokens, grid, masks, objectness, masks * weights / self.batch_shard.all_gather(weights).sum()
        )

    def compute_losses(self, examples: CueExamples) -> dict[str, Tensor]:
        loss, (tokens, grid, masks, objectness, weights) = self.loss_settings, examples
        weights = weights * (self.batch_shard.size / len(tokens))
        cues, centers = self.cue_network.predict_cues(tokens, grid)
        with torch.autocast(cues.device.type, enabled=False):
            cosines = F.normalize(masks @ cues, dim=-1) @ cues.mT  # of each token to each mask's mean
            logits = (loss.sharpness * cosines).masked_fill(masks.sum(-1, keepdim=True) < 0.01, -1e4)
            errors = -logits.log_softmax(1)
            if loss.robustness:
                errors = -torch.expm1(-loss.robustness * errors) / loss.robustness
            losses = {"choice": (weights * errors).sum(), "pull": loss.pull_weight * (weights * (1 - cosines)).sum()}
            if centers is not None:
                losses["center"] = (weights * _compute_center_errors(centers, masks, objectness, grid)).sum()
            return losses


class SceneCueTask(CueTask):
    """Trains on pasted scenes. Other tasks may read `scenes` after calling `prepare`."""

    reads_views = False
    loss_settings = _LossSettings(
        sharpness=25, robustness=0.6, pull_weight=4, area_exponent=-0.35, mask_exponent=4, pasted_bonus=0.5
    )
    tuning_rate_scale = 1 / 6  # the scenes come from fewer images than the initial model may have seen

    def __init__(self, model: SlotRAE, loader: FeatureLoader, config: TrainingConfig, tuning: bool = False) -> None:
        super().__init__(model, loader, config, tuning)
        self.scenes = SceneLoader(loader, self.pseudo_labeler)

    def prepare(self) -> None:
        self.scenes.cache_scenes(*self._count_scenes_and_images(self.step_count))

    def estimate_preparation_cost(self, step_count: int) -> float:
        scene_count, image_count = self._count_scenes_and_images(step_count)
        return scene_count + image_count * source_images.ZOOM**3  # attention and labelling are superlinear in area

    def iter_batches(self, steps: range) -> Iterator[SceneBatch]:
        if not len(self.scenes):  # a step is being timed for the plan, on which the scene count depends
            return super().iter_batches(steps)
        return self.scenes.iter_batches(steps, self.batch_shard, self.config.seed)

    def _count_scenes_and_images(self, step_count: int) -> tuple[int, int]:
        config = self.config
        scene_count = min(config.cue_scenes, config.batch * max(1, math.ceil(step_count / _EPOCHS_PER_SCENE)))
        return scene_count, min(config.cue_images, math.ceil(scene_count / 2), len(self.loader.views))


def _compute_center_errors(centers: Tensor, masks: Tensor, objectness: Tensor, grid: Grid) -> Tensor:
    """The distances (B, K, N) of `centers` (B, N, 2) to each object's centroid, relative to its size; 0 elsewhere."""
    centroids = F.normalize(masks, p=1, dim=-1) @ compute_positions(grid, masks.device)  # (B, K, 2)
    distances = (centers[:, None] - centroids[:, :, None]).abs().sum(-1)
    sides = 2 * masks.mean(-1, keepdim=True).sqrt()
    # An object that was not pasted may be several that touch, so it counts less.
    reliability = torch.where(objectness == PASTED_OBJECTNESS, 3.0, 1.4 * ((objectness - 0.25) / 0.4).clamp(0, 1))
    return reliability[..., None] * masks * distances / (sides + 0.2)
