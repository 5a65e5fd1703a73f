"""Selects the objects to edit from the annotations and the detector, independently of the scored model."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from slotrae.data.types import Box
from slotrae.errors import DataError, ImageError
from slotrae.evaluation.context import TaskResult
from slotrae.evaluation.edit_detector import MIN_IOU, Detection, Detector, compute_iou
from slotrae.evaluation.items import EvaluationItem
from slotrae.segmentation.geometry import compute_bounding_box, compute_inner_distance

logger = logging.getLogger(__name__)

DEFAULT_CASE_COUNT = 100
MIN_AREA_FRACTION, MAX_AREA_FRACTION = 0.05, 0.40
HOLE_AREA_FRACTION = 0.05
_SEED = b"0"

Disc = tuple[int, int, int]  # x, y, radius


@dataclass(frozen=True)
class EditCase:
    """One object of one image."""

    item: EvaluationItem
    click: tuple[int, int]
    target: Detection
    outline: Box
    """The box of its annotation."""
    category: int | None
    others: list[Detection]
    """The other annotated objects that the detector finds."""
    detections: list[Detection]
    """Every detection in the image."""
    categories: frozenset[int]
    hole: Disc | None
    """A disc of background, if one fits."""


def choose_cases(
    items: Sequence[EvaluationItem], detector: Detector, count: int, task_result: TaskResult
) -> list[EditCase]:
    """Return up to `count` cases, at most one per image, in the order of a hash of the image names."""
    cases: list[EditCase] = []
    with tqdm(desc="choosing edits", total=count, unit="case", leave=False, disable=None) as progress:
        for item in sorted(items, key=hash_item_name):
            try:
                case = _build_case(item, detector)
            except ImageError as error:
                logger.warning("skipped: %s", error)
                task_result.unreadable.add(item.name)
                continue
            if case:
                cases.append(case)
                progress.update()
            if len(cases) == count:
                break
    if not cases:
        raise DataError(
            f"none of the {len(items)} images has an annotated object that covers {MIN_AREA_FRACTION:.0%} to "
            f"{MAX_AREA_FRACTION:.0%} of it and that the detector finds; score edits on images of COCO's classes"
        )
    return cases


def find_host_index(cases: Sequence[EditCase], index: int) -> int | None:
    """Return the index of the next case whose image lacks the class of `cases[index]`, annotated or detected."""
    case = cases[index]
    for other in (*range(index + 1, len(cases)), *range(index)):
        labels = {found.label for found in cases[other].detections}
        if case.target.label not in labels and case.category not in cases[other].categories:
            return other
    return None


def hash_item_name(item: EvaluationItem) -> int:
    return int.from_bytes(hashlib.sha256(_SEED + item.name.encode(errors="surrogateescape")).digest())


def _build_case(item: EvaluationItem, detector: Detector) -> EditCase | None:
    annotations = item.read_annotations()
    masks, classes = annotations.masks, annotations.classes  # (M, H, W), (M,)
    fractions = masks.mean((1, 2))
    objects = np.flatnonzero(~annotations.crowd & (fractions > 0)).tolist()
    sized = [each for each in objects if MIN_AREA_FRACTION <= fractions[each] <= MAX_AREA_FRACTION]
    if not sized:
        return None
    detections = detector(item.read_image())
    boxes = {each: compute_bounding_box(torch.from_numpy(masks[each])) for each in objects}
    found = _match_detections(boxes, detections)
    if not (candidates := [each for each in sized if each in found]):
        return None
    generator = np.random.default_rng(hash_item_name(item))
    chosen = candidates[generator.integers(len(candidates))]
    mask = masks[chosen]
    # Objects inside the target, such as a tie on a person, are removed with it. The click avoids them.
    contained = [each for each in objects if each != chosen and mask[masks[each]].mean() > 0.5]
    visible = mask & ~masks[contained].any(0)
    depth = compute_inner_distance(torch.tensor(visible if visible.any() else mask)).numpy()
    y, x = np.unravel_index(depth.argmax(), mask.shape)
    return EditCase(
        item=item,
        click=(int(x), int(y)),
        target=found[chosen],
        outline=boxes[chosen],
        category=None if classes is None else int(classes[chosen]),
        others=[detection for each, detection in found.items() if each != chosen and each not in contained],
        detections=detections,
        categories=frozenset(() if classes is None else classes.tolist()),
        hole=_sample_hole(~np.logical_or.reduce(masks), generator),
    )


def _match_detections(boxes: dict[int, Box], detections: Sequence[Detection]) -> dict[int, Detection]:
    """Match annotations to detections one to one, greedily by IoU."""
    candidates = [(compute_iou(box, found.box), each, found) for each, box in boxes.items() for found in detections]
    matched: dict[int, Detection] = {}
    for iou, each, found in sorted(candidates, reverse=True):
        if iou >= MIN_IOU and each not in matched and found not in matched.values():
            matched[each] = found
    return matched


def _sample_hole(background: NDArray[np.bool_], generator: np.random.Generator) -> Disc | None:
    radius = max(1, round(math.sqrt(HOLE_AREA_FRACTION * background.size / math.pi)))
    centres = np.argwhere(compute_inner_distance(torch.tensor(background)).numpy() > radius + 1)
    if not len(centres):
        return None
    y, x = generator.choice(centres).tolist()
    return x, y, radius
