"""The selection task: the IoU of a selector's masks for simulated clicks and boxes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotrae.data.annotations import Annotations
from slotrae.errors import DataError
from slotrae.evaluation.context import EvaluationContext, TaskResult, iter_loaded_batches
from slotrae.evaluation.items import EvaluationItem
from slotrae.model import SlotRAE
from slotrae.segmentation.geometry import compute_bounding_box, compute_inner_distance, compute_iou
from slotrae.segmentation.prompts import Pixel, Prompt
from slotrae.segmentation.selector import Selector
from slotrae.segmentation.selector_factory import LABEL_FREE, SAM, create_selector

MAX_OBJECTS_PER_IMAGE = 3
MIN_OBJECT_AREA = 1024  # pixels
_CLICK_METRICS = ("iou_1_click", "iou_2_clicks", "iou_3_clicks")


def evaluate_selection(context: EvaluationContext, model: SlotRAE, task_result: TaskResult) -> None:
    """Score the selector `context.selector`. It receives only the prompts, never the annotations."""

    def load_item(item: EvaluationItem) -> tuple[EvaluationItem, Image.Image, list[Tensor]]:
        image, annotations = item.read_annotated_image(np.asarray)
        return item, image, choose_objects(annotations, item.name)

    object_scores: defaultdict[str, list[float]] = defaultdict(list)
    for batch in iter_loaded_batches(context.items, load_item, task_result, "selection", batch_size=1):
        [(item, image, targets)] = batch
        if not targets:
            task_result.left_out[f"images with no object of {MIN_OBJECT_AREA} pixels to select"] += 1
            task_result.record(item, {})
            continue
        selector = create_selector(context.selector, model, image)
        rows = [dict(score_object(selector, target)) for target in targets]
        columns = {metric: [100 * row[metric] for row in rows] for metric in rows[0]}
        task_result.record(item, {metric: fmean(column) for metric, column in columns.items()})
        for metric, column in columns.items():
            object_scores[metric] += column
    if not object_scores:
        raise DataError(f"no image has an object of at least {MIN_OBJECT_AREA} pixels; the selection task needs one")
    task_result.summary["selection"] = {
        "selector": context.selector or LABEL_FREE,
        "supervised": context.selector == SAM,
        "objects": len(object_scores["iou_box"]),
        "object_means": {metric: fmean(column) for metric, column in object_scores.items()},
    }


def choose_objects(annotations: Annotations, image_name: str) -> list[Tensor]:
    """Return the masks (H, W) to select: a random sample, which `image_name` seeds."""
    eligible = np.flatnonzero(~annotations.crowd & (annotations.masks.sum((1, 2)) >= MIN_OBJECT_AREA))
    generator = np.random.default_rng(list(hashlib.sha256(image_name.encode(errors="surrogateescape")).digest()))
    indices = generator.permutation(eligible)[:MAX_OBJECTS_PER_IMAGE]
    return [torch.from_numpy(annotations.masks[index].copy()) for index in indices]


def score_object(selector: Selector, target: Tensor) -> Iterator[tuple[str, float]]:
    """Yield each metric's name and IoU for `target` (H, W)."""
    points: list[Pixel] = []
    negative_points: list[Pixel] = []
    mask = torch.zeros_like(target)
    for metric in _CLICK_METRICS:
        if click := find_next_click(mask, target):
            (points if target[click[1], click[0]] else negative_points).append(click)
            candidates = selector.predict_masks(Prompt(points, negative_points))
            mask = candidates[0]
        yield metric, compute_iou(mask, target)
        if metric == _CLICK_METRICS[0]:
            yield "iou_best_candidate", max(compute_iou(candidate, target) for candidate in candidates)
    yield "iou_box", compute_iou(selector.predict_masks(Prompt(box=compute_bounding_box(target)))[0], target)


def find_next_click(mask: Tensor, target: Tensor) -> Pixel | None:
    """Return the innermost pixel of the false negatives or the false positives of `mask`, or None if it has none."""
    depth = torch.maximum(compute_inner_distance(target & ~mask), compute_inner_distance(mask & ~target))
    y, x = divmod(int(depth.argmax()), depth.shape[1])
    return (x, y) if depth[y, x] > 0 else None
