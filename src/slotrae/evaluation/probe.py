"""Linear probes from a frozen slot to the class and position of its matched object."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.errors import DataError
from slotrae.evaluation.ground_truth import FIRST_TARGET, GroundTruth

FOLD_COUNT = 5
_CLASS_PENALTY = 1.0
_POSITION_PENALTIES = (0.1, 1.0, 10.0, 100.0, 1000.0, 10000.0)


class ProbeSamples:
    """Matched slots with their objects' class and centre, gathered image by image."""

    def __init__(self) -> None:
        self._slots: list[Tensor] = []  # one (matches, D) for each image
        self._centres: list[tuple[float, float]] = []
        self._classes: list[int] = []

    def add(self, slots: Tensor, truth: GroundTruth, matches: Sequence[tuple[int, int]]) -> None:
        if matches:
            self._slots.append(slots[[slot for _, slot in matches]])
        for target, _ in matches:
            rows, columns = np.nonzero(truth.objects == FIRST_TARGET + target)
            self._centres.append((float(columns.mean()), float(rows.mean())))
            if truth.object_classes is not None:
                self._classes.append(int(truth.object_classes[target]))

    def evaluate(self) -> dict[str, float | int | None]:
        if len(self._slots) < FOLD_COUNT:
            raise DataError(f"the probe needs {FOLD_COUNT} images with objects and has {len(self._slots)}; score more")
        # An image's objects share a fold, since its slots resemble each other.
        folds = torch.cat([torch.full((len(slots),), index % FOLD_COUNT) for index, slots in enumerate(self._slots)])
        classes = torch.tensor(self._classes).unique(return_inverse=True)[1] if self._classes else None
        return cross_validate(torch.cat(self._slots), torch.tensor(self._centres), classes, folds)


def cross_validate(
    slots: Tensor, centres: Tensor, classes: Tensor | None, folds: Tensor
) -> dict[str, float | int | None]:
    """Predict each fold from the others. slots (N, D), centres (N, 2), classes (N,), folds (N,)."""
    positions = torch.empty_like(centres)
    correct = majority_correct = 0
    for fold in folds.unique():
        held_out = folds == fold
        training_slots = slots[~held_out]
        standard = (slots - training_slots.mean(0)) / training_slots.std(0).clamp_min(1e-6)
        train, test = standard[~held_out], standard[held_out]
        positions[held_out] = _predict_ridge(train, centres[~held_out], test)
        if classes is not None:
            correct += int((_predict_logistic(train, classes[~held_out], test) == classes[held_out]).sum())
            majority_correct += int((classes[~held_out].mode().values == classes[held_out]).sum())
    variance = float((centres - centres.mean(0)).square().sum())
    return {
        "class_accuracy": None if classes is None else 100 * correct / len(slots),
        "commonest_class_accuracy": None if classes is None else 100 * majority_correct / len(slots),
        "position_r2": 1 - float((positions - centres).square().sum()) / variance if variance else None,
        "objects": len(slots),
    }


def _predict_ridge(train: Tensor, targets: Tensor, test: Tensor) -> Tensor:
    """Predict `test` by ridge regression, with the penalty of minimum leave-one-out error on `train`."""
    mean = targets.mean(0)
    left, singular, right = torch.linalg.svd(train, full_matrices=False)
    projected = left.T @ (targets - mean)  # (rank, 2)

    def compute_leave_one_out_error(penalty: float) -> float:
        kept = singular.square() / (singular.square() + penalty)
        residuals = targets - mean - left @ (kept[:, None] * projected)
        leverage = left.square() @ kept + 1 / len(train)
        return float((residuals / (1 - leverage[:, None])).square().sum())

    penalty = min(_POSITION_PENALTIES, key=compute_leave_one_out_error)
    weights: Tensor = right.T @ ((singular / (singular.square() + penalty))[:, None] * projected)  # (D, 2)
    return test @ weights + mean


@torch.enable_grad()
def _predict_logistic(train: Tensor, classes: Tensor, test: Tensor) -> Tensor:
    """Multinomial logistic regression with an L2 penalty; returns the test part's classes."""
    weight = torch.zeros(int(classes.max()) + 1, train.shape[1], requires_grad=True)
    bias = torch.zeros(len(weight), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = _CLASS_PENALTY * weight.square().sum() / (2 * len(train))
        loss = F.cross_entropy(F.linear(train, weight, bias), classes) + penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return F.linear(test, weight, bias).argmax(dim=1)
