"""The object detector that checks edits, and the failure reasons. Training does not use it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from slotrae.data.images.reader import to_tensor
from slotrae.data.types import Box
from slotrae.errors import ModelError, summarize_error
from slotrae.nn.features import IMAGENET_MEAN, IMAGENET_STD
from slotrae.runtime import devices, packed_layers
from slotrae.runtime.extras import require_extra

DETECTOR_ID = "facebook/detr-resnet-50"
MIN_SCORE = 0.7
CONFIDENT_SCORE = 0.9  # below this, detections are unstable under small changes to the image
MIN_IOU = 0.5
_SHORT_SIDE, _LONG_SIDE = 480, 800  # the smallest size that it was trained on

STILL_THERE = "the object is still found"
NEW_OBJECT = "a new object is found in its place"
OTHER_LOST = "another object is no longer found"
WHOLE_IMAGE_SELECTED = "the click selects the whole photo"
NOT_FOUND = "nothing is found there"
WRONG_CLASS = "it is found as another class"
MISPLACED = "it is found with another outline or place"


class Detection(NamedTuple):
    label: str
    box: Box
    score: float = 1.0


Detector = Callable[[Image.Image], list[Detection]]


def load_detector(device: torch.device) -> Detector:
    with require_extra("eval", "the edits task", ModelError):
        from transformers import DetrForObjectDetection
        from transformers.utils import logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it reports the batch norms' unused counters; missing weights are checked below
    try:
        loaded: Any = DetrForObjectDetection.from_pretrained(
            DETECTOR_ID, use_safetensors=True, output_loading_info=True
        )
    except OSError as error:
        raise ModelError(
            f"cannot load {DETECTOR_ID} ({summarize_error(error)}); connect once to the Hugging Face hub"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    network, loading = loaded
    if loading["missing_keys"]:
        raise ModelError(f"{DETECTOR_ID} lacks {min(loading['missing_keys'])}; upgrade transformers")
    network.eval().to(device, memory_format=torch.channels_last)
    packed_layers.cast_to_compute_dtype(network, device)
    mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))

    def detect(image: Image.Image) -> list[Detection]:
        scale = min(_SHORT_SIDE / min(image.size), _LONG_SIDE / max(image.size))
        width, height = (max(1, round(side * scale)) for side in image.size)
        pixels = (to_tensor(image.resize((width, height), Image.Resampling.BILINEAR)) / 255 - mean) / std
        with torch.no_grad(), devices.autocast(device):
            output = network(pixel_values=pixels[None].to(device, memory_format=torch.channels_last))
        scores, labels = output.logits[0].float().cpu().softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
        centres, sizes = output.pred_boxes[0].float().cpu().chunk(2, -1)  # (Q, 2) each, as fractions of the image
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1).clamp(0, 1) * torch.tensor(image.size * 2)
        found = zip(labels.tolist(), boxes.round().int().tolist(), scores.tolist(), strict=True)
        names = network.config.id2label
        return [Detection(names[label], tuple(box), score) for label, box, score in found if score >= MIN_SCORE]

    return detect


def compute_iou(first: Box, second: Box) -> float:
    intersection = _compute_area(
        (*map(max, first[:2], second[:2], strict=True), *map(min, first[2:], second[2:], strict=True))
    )
    return intersection / max(1, _compute_area(first) + _compute_area(second) - intersection)


def is_same_object(first: Detection, second: Detection) -> bool:
    return first.label == second.label and compute_iou(first.box, second.box) >= MIN_IOU


def check_removal(
    target: Detection,
    others: Sequence[Detection],
    before: Sequence[Detection],
    after: Sequence[Detection],
    region: NDArray[np.bool_],
    min_score: float = 0.0,
) -> str | None:
    """Return why a removal failed, or None. `others` must stay, and `region` (H, W) is the edited one.

    A new object, or the loss of another, counts only if its score is at least `min_score`.
    """
    edited = region.copy()
    edited[target.box[1] : target.box[3], target.box[0] : target.box[2]] = True
    earlier = [*others, *(each for each in before if not is_same_object(each, target))]

    def is_neighbour(found: Detection) -> bool:
        """Whether `found` matches another earlier detection, with a higher IoU than it has with the target."""
        target_iou = compute_iou(found.box, target.box) if found.label == target.label else 0
        return any(is_same_object(found, each) and compute_iou(found.box, each.box) > target_iou for each in earlier)

    def is_in_edited_region(found: Detection) -> bool:
        left, top, right, bottom = found.box
        covered_area = int(edited[top:bottom, left:right].sum())
        return compute_iou(found.box, target.box) >= MIN_IOU or covered_area > _compute_area(found.box) / 2

    candidates = [found for found in after if found.score >= min_score or is_same_object(found, target)]
    if labels := {found.label for found in candidates if is_in_edited_region(found) and not is_neighbour(found)}:
        return STILL_THERE if target.label in labels else NEW_OBJECT
    lost = [
        other
        for other in others
        if other.score >= min_score and not any(is_same_object(other, found) for found in after)
    ]
    return OTHER_LOST if lost else None


def check_insertion(expected: Detection, before: Sequence[Detection], after: Sequence[Detection]) -> str | None:
    """Return why an insertion failed, or None."""
    if any(is_same_object(expected, found) for found in after):
        return None
    new = [found for found in after if not any(is_same_object(found, each) for each in before)]
    if any(found.label == expected.label for found in new):
        return MISPLACED
    return WRONG_CLASS if any(compute_iou(found.box, expected.box) >= MIN_IOU for found in new) else NOT_FOUND


def _compute_area(box: Sequence[int]) -> int:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])
