"""Per-image mask metrics, computed from the contingency table of targets and slots."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from slotrae.evaluation.ground_truth import BACKGROUND, FIRST_TARGET, IGNORED, GroundTruth
from slotrae.evaluation.protocols import ScoringProtocol

# Shares of the scored square. At 320 px the limits are COCO's own, 32x32 and 96x96 pixels.
SIZE_BANDS = {"small": (0.0, 0.01), "medium": (0.01, 0.09), "large": (0.09, np.inf)}


@dataclass(frozen=True)
class MaskScores:
    values: dict[str, float]  # from 0 to 1; a metric is absent when the image has no target for it
    objects: int  # the number of objects with scored pixels
    matches: list[tuple[int, int]]  # (object, slot) pairs of the one-to-one matching that overlap


def score_masks(slots: NDArray[np.integer], truth: GroundTruth, protocol: ScoringProtocol) -> MaskScores:
    """Score (S, S) slot numbers, from 0."""
    table = compute_contingency_table(truth.objects, slots)
    present, iou = _compute_target_iou(table)  # (M,), (M, K)
    values = {"fg_ari": compute_adjusted_rand_index(table[FIRST_TARGET:])}
    matches = []
    if len(present):
        best = iou.max(axis=1)
        objects, matched_slots = linear_sum_assignment(iou, maximize=True)
        matches = [(int(present[m]), int(k)) for m, k in zip(objects, matched_slots, strict=True) if iou[m, k] > 0]
        values |= {"mbo_i": best.mean(), "miou": iou[objects, matched_slots].sum() / len(best)}
        values["corloc"] = float(best.max() > 0.5)
        fractions = table[FIRST_TARGET + present].sum(axis=1) / slots.size
        groups = _group_objects(fractions, None if truth.object_classes is None else truth.object_classes[present])
        values |= {f"mbo_i_{name}": best[members].mean() for name, members in groups.items() if members.any()}
    if protocol.background_in_miou:
        values["miou"] = _compute_miou_with_background(table)
    if truth.classes is not None:
        present_classes, class_iou = _compute_target_iou(compute_contingency_table(truth.classes, slots))
        if len(present_classes):
            values["mbo_c"] = class_iou.max(axis=1).mean()
    return MaskScores({name: float(value) for name, value in values.items()}, len(present), matches)


def compute_contingency_table(truth: NDArray[np.integer], slots: NDArray[np.integer]) -> NDArray[np.int64]:
    """(labels, K) counts, with rows for ignored and background pixels first."""
    rows, columns = max(int(truth.max()) + 1, FIRST_TARGET), int(slots.max()) + 1
    return np.bincount((truth * columns + slots).ravel(), minlength=rows * columns).reshape(rows, columns)


def compute_adjusted_rand_index(table: NDArray[np.int64]) -> float:
    """Agreement on which pairs of pixels belong together, corrected for chance; 1 where it is undefined."""

    def count_pairs(counts: NDArray[np.int64]) -> int:
        return int((counts * (counts - 1) // 2).sum())  # Python's integers keep the products below exact

    both, total = count_pairs(table), count_pairs(np.asarray(table.sum()))
    in_truth, in_slots = count_pairs(table.sum(axis=1)), count_pairs(table.sum(axis=0))
    denominator = total * (in_truth + in_slots) - 2 * in_truth * in_slots
    return 2 * (total * both - in_truth * in_slots) / denominator if denominator else 1.0


def _compute_iou(shared: NDArray[np.int64], slot_areas: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.divide(shared, shared.sum(axis=1, keepdims=True) + slot_areas - shared)


def _compute_target_iou(table: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The targets that have pixels, and their IoU with each slot. Background counts in a slot's area."""
    present = np.flatnonzero(table[FIRST_TARGET:].any(axis=1))
    return present, _compute_iou(table[FIRST_TARGET + present], table[BACKGROUND:].sum(axis=0))


def _compute_miou_with_background(table: NDArray[np.int64]) -> float:
    """SlotDiffusion's form: background is a target, and ignored pixels are background held by one extra slot."""
    scored = np.pad(table[BACKGROUND:], ((0, 0), (0, 1)))
    scored[0, -1] = table[IGNORED].sum()
    iou = _compute_iou(scored[scored.any(axis=1)], scored.sum(axis=0))
    return float(iou[linear_sum_assignment(iou, maximize=True)].sum() / len(iou))


def _group_objects(fractions: NDArray[np.float64], classes: NDArray[np.int64] | None) -> dict[str, NDArray[np.bool_]]:
    groups = {name: (low <= fractions) & (fractions < high) for name, (low, high) in SIZE_BANDS.items()}
    if classes is not None:
        groups["shared_class"] = (classes[:, None] == classes).sum(axis=1) > 1
        groups["sole_of_class"] = ~groups["shared_class"]
    return groups
