import numpy as np
import pytest
import torch

import slotrae
from slotrae.data.annotations import Annotations
from slotrae.errors import DataError, SettingsError
from slotrae.evaluation import prompted_selection
from slotrae.evaluation.prompted_selection import choose_objects, find_next_click
from slotrae.segmentation.selector import Selector


class FullImageSelector(Selector):
    def propose_masks(self, prompt, fast):
        yield torch.ones(self.image.size[::-1], dtype=torch.bool)


def create_sample(*sides):
    """An image of 64 x 128 pixels with a square of each side in `sides`."""
    labels = np.zeros((64, 128), np.uint8)
    for index, side in enumerate(sides):
        labels[8 : 8 + side, 8 + 64 * index : 8 + 64 * index + side] = index + 1
    return np.array([[150, 150, 150], [220, 20, 20], [20, 20, 220]], np.uint8)[labels], labels


def test_click_is_innermost_in_the_larger_error():
    target, mask = torch.zeros(2, 20, 40, dtype=torch.bool)
    target[:5, :5] = True
    assert find_next_click(mask, target) == (2, 2)
    mask[10:17, 20:27] = True
    assert find_next_click(mask, target) == (23, 13)
    assert find_next_click(target, target) is None


def test_objects_are_three_large_ones_without_crowds():
    areas = np.array([1023, 1024, 1025, 1026, 1027, 2000])
    annotations = Annotations((np.arange(2500) < areas[:, None]).reshape(6, 50, 50), None, areas == 2000)
    samples = [{int(mask.sum()) for mask in choose_objects(annotations, str(name))} for name in range(8)]
    assert {len(sample) for sample in samples} == {3} and set().union(*samples) == {1024, 1025, 1026, 1027}


def test_label_free_selector_is_exact_on_squares(tiny_model):
    result = slotrae.evaluate([create_sample(32, 40), create_sample(10)], tiny_model, tasks="selection")
    assert (result["iou_1_click"], result["iou_3_clicks"], result["iou_box"]) == (100, 100, 100)
    assert result["selection"]["objects"] == 2 and list(result["left_out"].values()) == [1]
    assert "Selection, label-free selector" in str(result)


def test_sam_is_reported_as_supervised_with_both_means(tiny_model, monkeypatch):
    monkeypatch.setattr(prompted_selection, "create_selector", lambda name, model, image: FullImageSelector(image))
    result = slotrae.evaluate(
        [create_sample(32, 32), create_sample(48)], tiny_model, tasks="selection", selector="sam2"
    )
    small, large = (100 * side**2 / (64 * 128) for side in (32, 48))
    assert result["iou_box"] == pytest.approx((small + large) / 2)
    assert result["selection"]["object_means"]["iou_box"] == pytest.approx((2 * small + large) / 3)
    assert "sam2 selector (supervised)" in str(result) and "label-free" not in str(result) + result.to_json()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"selector": "sam2", "tasks": "discovery"}, SettingsError, "add it to --tasks"),
        ({"selector": "sam"}, SettingsError, "selector='sam' is invalid"),
        ({"model": "kmeans"}, SettingsError, "drop the selection task"),
        ({"slots": 3}, SettingsError, "--slots 3 has no effect"),
        ({}, DataError, "no image has an object of at least 1024 pixels"),
    ],
)
def test_invalid_requests_are_rejected(tiny_model, options, error, message):
    with pytest.raises(error, match=message):
        slotrae.evaluate([create_sample(10)], **{"model": tiny_model, "tasks": "selection", **options})
