"""Applies a protocol's rules on crowds, overlaps and void pixels to an image's annotations."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slotrae.data.annotations import Annotations
from slotrae.evaluation.protocols import ScoringProtocol

# Pixel values of the maps below; targets are numbered from FIRST_TARGET.
IGNORED, BACKGROUND, FIRST_TARGET = 0, 1, 2


@dataclass(frozen=True)
class GroundTruth:
    """What a prediction is scored against. A target may have no pixels left."""

    objects: NDArray[np.int32]  # (S, S)
    classes: NDArray[np.int32] | None  # (S, S)
    object_classes: NDArray[np.int64] | None  # (M,)
    object_count: int
    excluded_crowd_count: int = 0
    empty_mask_count: int = 0  # objects with no pixel in the square even before overlaps are ignored


def prepare_ground_truth(annotations: Annotations, protocol: ScoringProtocol) -> GroundTruth:
    kept = np.flatnonzero(protocol.keep_crowds | ~annotations.crowd)
    object_classes = None
    if annotations.classes is not None:
        # Painted in class order, so that the higher class ends on top of an overlap.
        kept = kept[np.argsort(annotations.classes[kept], kind="stable")]
        object_classes = annotations.classes[kept]

    objects = np.full(annotations.masks.shape[1:], BACKGROUND, dtype=np.int32)
    covered, overlap = np.zeros((2, *objects.shape), dtype=bool)
    for label, index in enumerate(kept, FIRST_TARGET):
        mask = annotations.masks[index]
        np.copyto(objects, label, where=mask)
        overlap |= covered & mask
        covered |= mask
    for void in _get_void_maps(annotations, protocol):
        objects[void] = IGNORED

    classes = None
    if object_classes is not None:
        ranks = np.unique(object_classes, return_inverse=True)[1]
        classes = np.array([IGNORED, BACKGROUND, *(FIRST_TARGET + ranks)], dtype=np.int32).take(objects)
        if protocol.class_overlaps == "ignored":
            classes[overlap] = IGNORED
    objects[overlap] = IGNORED
    empty = sum(not annotations.masks[index].any() for index in kept)
    return GroundTruth(objects, classes, object_classes, len(kept), len(annotations.crowd) - len(kept), empty)


def _get_void_maps(annotations: Annotations, protocol: ScoringProtocol) -> list[NDArray[np.bool_]]:
    maps = {
        "class map": [annotations.class_void],
        "either map": [annotations.class_void, annotations.object_void],
        "neither map": [],
    }
    return [void for void in maps[protocol.void_from] if void is not None]
