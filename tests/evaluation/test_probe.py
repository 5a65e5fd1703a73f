import numpy as np
import pytest
import torch

from slotrae.errors import DataError
from slotrae.evaluation.ground_truth import BACKGROUND, FIRST_TARGET, GroundTruth
from slotrae.evaluation.probe import ProbeSamples, cross_validate


def test_probe_reads_class_and_position_from_the_matched_slot():
    samples, generator = ProbeSamples(), np.random.default_rng(0)
    for _ in range(40):
        (row, column), kind = generator.integers(0, 16, 2), generator.integers(0, 3)
        objects = np.full((16, 16), BACKGROUND)
        objects[row, column] = FIRST_TARGET
        slots = torch.tensor([[0, 0, 0, 0, 0], [row + column, row - column, *np.eye(3)[kind]]], dtype=torch.float32)
        samples.add(slots, GroundTruth(objects, None, np.array([kind]), 1, 0), [(0, 1)])
    with torch.no_grad():
        probed = samples.evaluate()
    assert probed["class_accuracy"] == 100 > 2 * probed["commonest_class_accuracy"]
    assert probed["position_r2"] > 0.999


def test_noise_is_not_memorised():
    torch.manual_seed(0)
    probed = cross_validate(torch.randn(100, 200), torch.rand(100, 2), torch.randint(10, (100,)), torch.arange(100) % 5)
    assert probed["class_accuracy"] < 25
    assert abs(probed["position_r2"]) < 0.2


def test_too_few_images():
    with pytest.raises(DataError, match="needs 5 images"):
        ProbeSamples().evaluate()
