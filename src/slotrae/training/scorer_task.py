"""The scorer stage: `InstanceScorer` learns which proposals of the trained cues match an object of the cues' labels."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from slotrae.config import TrainingConfig
from slotrae.model import SlotRAE
from slotrae.segmentation.geometry import compute_pairwise_iou
from slotrae.segmentation.instance_proposals import propose_instances
from slotrae.training.cue_task import CueTask
from slotrae.training.loop import TrainingTask
from slotrae.training.scene_loader import SceneBatch

_IOU_RANGE, _OBJECTNESS_RANGE = (0.4, 0.9), (0.3, 0.8)  # over which a proposal's target rises from 0 to 1


class ScorerExamples(NamedTuple):
    tokens: Tensor  # (B, N, C)
    regions: Tensor  # (B, P, N), all zero for padding
    surroundings: Tensor  # (B, P, N)
    statistics: Tensor  # (B, P, S)
    targets: Tensor  # (B, P)


class ScorerTask(TrainingTask):
    """Reads the batches of `cue_task`, and so needs no features of its own."""

    name, learning_rate_scale, reads_views = "scorer", 4.0, False

    def __init__(self, model: SlotRAE, cue_task: CueTask, config: TrainingConfig) -> None:
        assert model.scorer is not None
        self.features, self.scorer, self.cue_task = model.features, model.scorer, cue_task
        self.sharpness = model.config.slots.cue_sharpness
        self.module: nn.Module = model.scorer
        self.step_fraction, self.batch_shard = config.scorer_steps if config.cue_steps else 0, cue_task.batch_shard

    def prepare(self) -> None:
        self.cue_task.step_count = self.cue_task.step_count or self.step_count  # its scene count depends on it
        self.cue_task.prepare()  # a resumed run may have skipped it
        self.scorer.probe.copy_(self.cue_task.pseudo_labeler.probe)

    def iter_batches(self, steps: range) -> Iterator[SceneBatch]:
        return self.cue_task.iter_batches(steps)

    def build_examples(self, batch: SceneBatch, step: int) -> ScorerExamples:
        tokens = self.features.get_semantic_channels(batch.tokens).float()
        cues = self.cue_task.cue_network(batch.tokens, batch.grid)
        rows = []
        for fields in zip(*(each.float().cpu() for each in (tokens, cues, batch.masks, batch.objectness)), strict=True):
            image_tokens, image_cues, masks, objectness = fields
            with torch.autocast("cpu", enabled=False):
                regions, surroundings, _, statistics = propose_instances(
                    image_tokens, image_cues, batch.grid, self.sharpness
                )
                iou = compute_pairwise_iou(regions, masks)
            targets = (_rescale(iou, *_IOU_RANGE) * _rescale(objectness, *_OBJECTNESS_RANGE)).amax(1)
            rows.append((regions, surroundings, torch.stack(statistics, 1), targets))
        columns = (pad_sequence(list(column), batch_first=True) for column in zip(*rows, strict=True))
        return ScorerExamples(tokens, *(column.to(tokens.device) for column in columns))

    def compute_losses(self, examples: ScorerExamples) -> dict[str, Tensor]:
        losses = F.binary_cross_entropy_with_logits(self.module(*examples[:4]), examples.targets, reduction="none")
        weights = F.normalize(examples.regions.any(2).float(), p=1, dim=1)
        return {"match": (weights * losses).sum(1).mean()}


def _rescale(values: Tensor, low: float, high: float) -> Tensor:
    return ((values - low) / (high - low)).clamp(0, 1)
