"""The instances task: class-agnostic mask AP over whole images, computed by pycocotools."""

import io
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from slotrae.data.annotations import Annotations
from slotrae.data.annotations.coco_masks import import_mask_codec
from slotrae.drawing import draw_overlay
from slotrae.errors import DataError
from slotrae.evaluation.context import (
    EvaluationContext,
    ReportExample,
    TaskResult,
    iter_loaded_batches,
    select_ranked_examples,
)
from slotrae.evaluation.items import EvaluationItem
from slotrae.model import SlotRAE
from slotrae.segmentation.instances import DEFAULT_MIN_SCORE

_MAX_DETECTIONS = 100

Record = dict[str, Any]  # a COCO annotation with a run-length mask


class _ImageRecords(NamedTuple):
    item: EvaluationItem
    truths: list[Record]
    detections: list[Record]  # by descending score


def evaluate_instances(context: EvaluationContext, model: SlotRAE | None, task_result: TaskResult) -> None:
    """Score `context.instances`, or else the instances of `model`."""
    images = list(_iter_records(context, model, task_result))
    if not (object_count := sum(not truth["iscrowd"] for image in images for truth in image.truths)):
        raise DataError("no image has an object to score; the instances task needs a mask that is not a crowd")
    evaluator = _run_cocoeval(images)
    min_score = None if context.instances else DEFAULT_MIN_SCORE
    kept_count = match_count = 0
    for image, matches in zip(images, evaluator.evalImgs, strict=True):
        task_result.record(image.item, {})
        if matches is None:  # it has neither objects nor detections
            continue
        if (is_object := matches["gtIgnore"] == 0).any():
            task_result.record(image.item, {"instance_recall": 100 * (matches["gtMatches"][:, is_object] > 0).mean()})
        is_kept = np.array(matches["dtScores"]) >= (-np.inf if min_score is None else min_score)
        kept_count += int(is_kept.sum())
        match_count += int((is_kept & (matches["dtMatches"][0] > 0) & (matches["dtIgnore"][0] == 0)).sum())
    precision, recall = evaluator.eval["precision"], evaluator.eval["recall"]  # the first axis is the IoU threshold
    task_result.summary |= {
        "ap": 100 * float(precision.mean()),
        "ap50": 100 * float(precision[0].mean()),
        "ar100": 100 * float(recall.mean()),
        "instances": {
            "objects": object_count,
            "min_score": min_score,
            "precision": 100 * match_count / kept_count if kept_count else None,
            "matches_per_image": match_count / len(images),
        },
    }
    if context.include_examples:
        by_name = {image.item.name: image for image in images}
        task_result.examples["Instances, ranked by recall"] = [
            _build_example(rank, by_name[item.name], task_result.per_image[item.name]["instance_recall"])
            for rank, item in select_ranked_examples(context, task_result, "instance_recall")
        ]


def _iter_records(
    context: EvaluationContext, model: SlotRAE | None, task_result: TaskResult
) -> Iterator[_ImageRecords]:
    def load_item(item: EvaluationItem) -> tuple[EvaluationItem, Image.Image | None, Annotations]:
        if context.instances:
            return item, None, item.read_annotations()
        return item, *item.read_annotated_image(np.asarray)

    for [(item, image, annotations)] in iter_loaded_batches(context.items, load_item, task_result, "instances", 1):
        if context.instances:
            masks = context.instances.iter_masks(item, annotations.masks.shape[1:], _MAX_DETECTIONS)
        else:
            assert model is not None and image is not None
            instances = model.find_instances(model.encode(image, seed=context.seed), min_score=0)
            masks = ((instance.mask.numpy(), instance.score) for instance in instances)
        crowds = annotations.crowd & (not context.protocol.keep_crowds)
        truths = [_encode_mask(mask, iscrowd=int(crowd)) for mask, crowd in zip(annotations.masks, crowds, strict=True)]
        yield _ImageRecords(item, truths, [_encode_mask(mask, score=score) for mask, score in masks])


def _encode_mask(mask: NDArray[np.bool_], **fields: float) -> Record:
    codec = import_mask_codec()
    encoded = codec.encode(np.asfortranarray(mask).view(np.uint8))
    return {"segmentation": encoded, "area": int(codec.area(encoded)), "category_id": 1, **fields}


def _run_cocoeval(images: list[_ImageRecords]) -> Any:
    """Return a `COCOeval` that has accumulated `images`, for all object sizes together."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def build_index(records: list[list[Record]]) -> Any:
        index, annotations = COCO(), [{**each, "image_id": id_} for id_, row in enumerate(records) for each in row]
        index.dataset = {
            "images": [{"id": id_, "height": 0, "width": 0} for id_ in range(len(records))],  # only polygons need sizes
            "categories": [{"id": 1}],
            "annotations": [{**each, "id": id_} for id_, each in enumerate(annotations, 1)],  # 0 means unmatched
        }
        index.createIndex()
        return index

    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluator = COCOeval(
            build_index([image.truths for image in images]), build_index([image.detections for image in images]), "segm"
        )
        evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:1], [_MAX_DETECTIONS]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def _build_example(rank: str, records: _ImageRecords, recall: float) -> ReportExample:
    image = records.item.read_image()
    objects = [truth for truth in records.truths if not truth["iscrowd"]]

    def draw_masks(masks: list[Record]) -> Image.Image:
        labels = np.full(image.size[::-1], -1, np.int16)
        for label, record in enumerate(sorted(masks, key=lambda each: -each["area"])):
            labels[import_mask_codec().decode(record["segmentation"]) > 0] = label
        drawn = Image.composite(
            draw_overlay(image, torch.from_numpy(labels)), image.point(lambda v: v // 2), Image.fromarray(labels >= 0)
        )
        drawn.thumbnail((480, 480))
        return drawn

    images = {"annotated": draw_masks(objects), "highest scores": draw_masks(records.detections[: len(objects)])}
    return ReportExample(rank, records.item.name, f"recall {recall:.1f}, objects: {len(objects)}", images)
