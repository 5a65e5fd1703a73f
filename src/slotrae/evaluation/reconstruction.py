"""Reconstruction from slots alone (the paper's Table 2), with one upper and two lower bounds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.data.images.reader import to_image
from slotrae.errors import ModelError
from slotrae.evaluation.context import (
    EvaluationContext,
    ReportExample,
    TaskResult,
    iter_loaded_batches,
    select_ranked_examples,
)
from slotrae.evaluation.crops import crop_image
from slotrae.evaluation.image_metrics import ImageScorer, create_thumbnail_baseline
from slotrae.evaluation.items import EvaluationItem
from slotrae.evaluation.protocols import ResizeFilter
from slotrae.model import SlotRAE

SIDE = 256
RESIZE = ResizeFilter("bicubic", antialias=True)
THUMBNAIL_SIDES = (2, 4)
_METRIC_BATCH_SIZE = 4  # VGG's features take 32 MB per image


@dataclass(frozen=True)
class _ReconstructionBatch:
    items: Sequence[EvaluationItem]
    references: Tensor  # (B, 3, SIDE, SIDE)
    versions: dict[str, Tensor]  # "reconstruction" and, for a model, "ceiling"; each like `images`
    cosines: Sequence[float] = ()


def evaluate_reconstruction(
    context: EvaluationContext, model: SlotRAE | None, device: torch.device, task_result: TaskResult
) -> None:
    """Score `context.reconstructions`, or else the model's."""
    totals: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    count = 0
    with closing(ImageScorer(context.image_metrics, device, task_result.warn)) as scorer:
        for batch in _iter_reconstructions(context, model, context.items, task_result):
            count += len(batch.items)
            for item, cosine in zip(batch.items, batch.cosines, strict=False):
                task_result.record(item, {"cosine": cosine})
            versions = batch.versions | {
                f"thumbnail_{n}x{n}": create_thumbnail_baseline(batch.references, n) for n in THUMBNAIL_SIDES
            }
            for start in range(0, len(batch.items), _METRIC_BATCH_SIZE):
                rows = slice(start, start + _METRIC_BATCH_SIZE)
                scores = scorer.score(batch.references[rows], {name: images[rows] for name, images in versions.items()})
                model_scores = scores.pop("reconstruction")
                for index, item in enumerate(batch.items[rows]):
                    task_result.record(item, {metric: values[index] for metric, values in model_scores.items()})
                for version, metrics in scores.items():
                    sums = totals[version]
                    for metric, values in metrics.items():
                        sums[metric] += sum(values)

        for version, sums in totals.items():
            task_result.summary[version] = {metric: total / count for metric, total in sums.items()}
        if count > 1:
            task_result.summary |= scorer.compute_set_distances("reconstruction")
            for version in totals:
                task_result.summary[version] |= scorer.compute_set_distances(version)
    if context.include_examples:
        _add_examples(context, model, task_result)


def _iter_reconstructions(
    context: EvaluationContext, model: SlotRAE | None, items: Sequence[EvaluationItem], task_result: TaskResult
) -> Iterator[_ReconstructionBatch]:
    def load(item: EvaluationItem) -> tuple[EvaluationItem, Tensor, Tensor]:
        """Return the reference crop, and the saved reconstruction or else the model's input."""
        image = item.read_image()
        reference = crop_image(image, SIDE, RESIZE)
        if context.reconstructions:
            return item, reference, context.reconstructions.read(item, SIDE, RESIZE)
        assert model is not None
        return item, reference, crop_image(image, model.input_size, RESIZE)

    for batch in iter_loaded_batches(items, load, task_result, "reconstruction"):
        batch_items, references, inputs = zip(*batch, strict=True)
        if context.reconstructions:
            yield _ReconstructionBatch(batch_items, torch.stack(references), {"reconstruction": torch.stack(inputs)})
            continue
        assert model is not None
        scenes = model.encode(list(inputs), context.slots, context.seed, fast=True)
        generated, targets = (
            model.generate(scenes, steps=context.steps, seed=context.seed),
            [scene.features for scene in scenes],
        )
        semantic = [model.features.get_semantic_channels(torch.stack(tokens)) for tokens in (generated, targets)]
        cosines = F.cosine_similarity(semantic[0], semantic[1], dim=-1).mean((1, 2))
        if not cosines.isfinite().all():
            raise ModelError("generated features contain NaN or infinity; check the training log")
        versions = {"reconstruction": _decode(model, generated), "ceiling": _decode(model, targets)}
        yield _ReconstructionBatch(batch_items, torch.stack(references), versions, cosines.tolist())


def _decode(model: SlotRAE, tokens: list[Tensor]) -> Tensor:
    images = torch.stack(model.decode(tokens))
    if images.shape[-2:] != (SIDE, SIDE):
        images = F.interpolate(images, SIDE, mode=RESIZE.mode, antialias=RESIZE.antialias)
    return images.clamp(0, 1)


def _add_examples(context: EvaluationContext, model: SlotRAE | None, task_result: TaskResult) -> None:
    measured = {metric for scores in task_result.per_image.values() for metric in scores}
    metric = next((name for name in ("lpips", "ssim", "psnr") if name in measured), None)
    if metric is None:
        return
    ranks, items = zip(
        *select_ranked_examples(context, task_result, metric, lower_is_better=metric == "lpips"), strict=True
    )
    figures = [
        {name: to_image(images[index]) for name, images in {"image": batch.references, **batch.versions}.items()}
        for batch in _iter_reconstructions(context, model, items, task_result)
        for index in range(len(batch.items))
    ]
    task_result.examples[f"Reconstructions, ranked by {metric.upper()}"] = [
        ReportExample(
            rank, item.name, f"{metric.upper()} {task_result.per_image[item.name][metric]:.3f}", example_images
        )
        for rank, item, example_images in zip(ranks, items, figures, strict=True)
    ]
