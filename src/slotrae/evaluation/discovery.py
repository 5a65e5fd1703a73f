"""Object discovery (the paper's Table 1): scores a model's masks, or saved masks, image by image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import to_image
from slotrae.drawing import draw_overlay
from slotrae.errors import DataError, ModelError
from slotrae.evaluation.context import (
    EvaluationContext,
    ReportExample,
    TaskResult,
    iter_loaded_batches,
    select_ranked_examples,
)
from slotrae.evaluation.crops import compute_slot_labels, crop_image, crop_labels
from slotrae.evaluation.ground_truth import FIRST_TARGET, GroundTruth, prepare_ground_truth
from slotrae.evaluation.items import EvaluationItem
from slotrae.evaluation.mask_metrics import MaskScores, score_masks
from slotrae.evaluation.models import Grouping, Segmenter
from slotrae.evaluation.probe import ProbeSamples
from slotrae.evaluation.protocols import ResizeFilter
from slotrae.runtime.thread_pools import map_prefetched

CROWDS = "crowd annotations"
MASKLESS = "annotations without a mask"
OUTSIDE = "annotations with no pixel in the scored square"
OVERLAPPED = "annotations wholly overlapped by others"
# About 1% of COCO's annotations are crowds; far more means that a tool marked single objects so.
_MAX_CROWD_FRACTION = 0.05
# About a tenth lie inside another, as a tie does on a person; far more means that parts were annotated with wholes.
_MAX_OVERLAPPED_FRACTION = 0.25


@dataclass(frozen=True)
class _ScoredItem:
    item: EvaluationItem
    truth: GroundTruth
    labels: NDArray[np.int64]  # (S, S)
    slots: Tensor | None  # (K, D)
    scores: MaskScores


def evaluate_discovery(context: EvaluationContext, model: Segmenter | None, task_result: TaskResult) -> None:
    """Score `context.masks` or else the model's masks, and probe the slots if that task is requested."""
    samples = ProbeSamples() if "probe" in context.tasks else None
    object_count = max_label_count = 0
    for each in _iter_scored_items(context, model, context.items, task_result):
        scores = {name: 100 * value for name, value in each.scores.values.items()}
        task_result.record(each.item, {**scores, "objects": each.scores.objects})
        object_count += each.scores.objects
        task_result.left_out[CROWDS] += each.truth.excluded_crowd_count
        task_result.left_out[MASKLESS] += each.item.maskless_count
        task_result.left_out[OUTSIDE] += each.truth.empty_mask_count
        task_result.left_out[OVERLAPPED] += each.truth.object_count - each.truth.empty_mask_count - each.scores.objects
        if context.masks:
            max_label_count = max(max_label_count, int(np.count_nonzero(np.bincount(each.labels.ravel()))))
        if samples is not None and each.slots is not None:
            samples.add(each.slots, each.truth, each.scores.matches)

    _check_coverage(object_count, task_result)
    task_result.summary["objects"] = object_count
    if context.masks:
        task_result.summary["most_saved_labels"] = max_label_count
    if samples is not None:
        task_result.summary["probe"] = samples.evaluate()
    if context.include_examples:
        task_result.examples["Masks, ranked by mBO_i"] = _build_examples(context, model, task_result)


def _iter_scored_items(
    context: EvaluationContext, model: Segmenter | None, items: Sequence[EvaluationItem], task_result: TaskResult
) -> Iterator[_ScoredItem]:
    """Only the model runs in the calling thread; worker threads read its inputs and score its outputs."""

    def score(
        item: EvaluationItem, truth: GroundTruth, labels: NDArray[np.int64], slots: Tensor | None = None
    ) -> _ScoredItem:
        return _ScoredItem(item, truth, labels, slots, score_masks(labels, truth, context.protocol))

    resample = partial(crop_labels, protocol=context.protocol)
    if saved := context.masks:

        def score_saved(item: EvaluationItem) -> _ScoredItem:
            truth = prepare_ground_truth(item.read_annotations(resample), context.protocol)
            return score(item, truth, saved.read(item, context.protocol))

        return (each for batch in iter_loaded_batches(items, score_saved, task_result, "discovery") for each in batch)
    assert model is not None

    def load(item: EvaluationItem) -> tuple[EvaluationItem, Tensor, GroundTruth]:
        image, annotations = item.read_annotated_image(resample)
        pixels = crop_image(image, model.input_size, context.protocol.image_filter)
        return item, pixels, prepare_ground_truth(annotations, context.protocol)

    def predict() -> Iterator[tuple[EvaluationItem, GroundTruth, Grouping]]:
        for batch in iter_loaded_batches(items, load, task_result, "discovery"):
            batch_items, pixels, truths = zip(*batch, strict=True)
            yield from zip(
                batch_items, truths, model.encode(list(pixels), context.slots, context.seed, fast=True), strict=True
            )

    def score_prediction(prediction: tuple[EvaluationItem, GroundTruth, Grouping]) -> _ScoredItem:
        item, truth, scene = prediction
        if not scene.masks.isfinite().all():
            raise ModelError(f"the masks of image {item.name!r} contain NaN or infinity; check the training log")
        return score(item, truth, compute_slot_labels(scene.masks, context.protocol), scene.slots)

    return map_prefetched(score_prediction, predict())


def _check_coverage(object_count: int, task_result: TaskResult) -> None:
    crowd_count, maskless, overlapped = (task_result.left_out[reason] for reason in (CROWDS, MASKLESS, OVERLAPPED))
    crowd_advice = f"{crowd_count} crowd annotations were left out; pass --keep-crowds if each is one object"
    if not object_count:
        cause = crowd_advice if crowd_count else "choose images that have masks in their centre square"
        raise DataError(f"no object is left to score: {cause}")
    if crowd_count > _MAX_CROWD_FRACTION * (object_count + crowd_count):
        task_result.warn(crowd_advice)
    if overlapped > _MAX_OVERLAPPED_FRACTION * (object_count + overlapped):
        task_result.warn(
            f"{overlapped} annotations lie wholly inside others, and every protocol ignores overlapping pixels; "
            "to score them, remove the annotations that enclose them"
        )
    if maskless:
        task_result.warn(f"{maskless} annotations have only a box or a point, so their objects count as background")


def _build_examples(
    context: EvaluationContext, model: Segmenter | None, task_result: TaskResult
) -> list[ReportExample]:
    examples = []
    ranks, items = zip(*select_ranked_examples(context, task_result, "mbo_i"), strict=True)
    for rank, each in zip(ranks, _iter_scored_items(context, model, items, task_result), strict=True):
        image = to_image(crop_image(each.item.read_image(), context.protocol.mask_size, ResizeFilter("bicubic", True)))
        objects = torch.from_numpy(each.truth.objects).long() - FIRST_TARGET
        # Only annotated objects are coloured; the rest of the image is dimmed.
        annotated = Image.composite(
            draw_overlay(image, objects + FIRST_TARGET),
            image.convert("L").point(lambda grey: grey // 2).convert("RGB"),
            Image.fromarray((objects >= 0).numpy()),
        )
        images = {
            "image": image,
            "annotated": annotated,
            "predicted": draw_overlay(image, torch.from_numpy(each.labels)),
        }
        caption = f"mBO_i {task_result.per_image[each.item.name]['mbo_i']:.1f}, objects: {each.scores.objects}"
        examples.append(ReportExample(rank, each.item.name, caption, images))
    return examples
