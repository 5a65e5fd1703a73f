import pickle
from dataclasses import replace

import pytest
import torch
from PIL import Image
from scipy.ndimage import label
from support.models import PAPER_LIKE, create_random_model

from slotrae.errors import SettingsError
from slotrae.segmentation.geometry import compute_bounding_box, compute_iou
from slotrae.segmentation.instance_proposals import propose_instances
from slotrae.segmentation.instances import suppress_duplicates

BOXES = [(16, 16, 48, 48), (80, 16, 112, 48), (48, 80, 80, 112)]


@pytest.fixture(scope="module")
def model():
    """Clusters the features of a random backbone, which follow the colours."""
    return create_random_model({"slots.cues": 0, "features.grid": 16})


def create_image(scale=1):
    """Three squares of one colour, which do not touch."""
    image = Image.new("RGB", (128 * scale, 128 * scale), (70, 70, 70))
    for box in BOXES:
        image.paste((220, 40, 40), tuple(scale * value for value in box))
    return image


@pytest.mark.parametrize("scale", [1, 30])
def test_instances_outnumber_slots_and_follow_edges(model, scale, monkeypatch):
    scene = model.encode(create_image(scale), slots=2)
    monkeypatch.setattr(model.features.backbone, "forward", None)
    instances = model.find_instances(scene)
    assert len(instances) == 3
    for instance, box in zip(sorted(instances, key=lambda each: each.box[1::-1]), BOXES, strict=True):
        left, top, right, bottom = (scale * value for value in box)
        expected = torch.zeros(scene.photo.size[::-1], dtype=torch.bool)
        expected[top:bottom, left:right] = True
        assert compute_iou(instance.mask, expected) > 0.97
        assert instance.box == compute_bounding_box(instance.mask)
        assert instance.slot == scene.at((left + right) / 2, (top + bottom) / 2)
        assert len(pickle.dumps(instance)) < 1.1 * 1024**2
        assert instance.descriptor @ instances[0].descriptor == pytest.approx(1, abs=0.05)
    scores = model.score_slots(scene)
    assert scores[instances[0].slot] > 0.8 and scores[scene.at(0, 0)] < 0.4


@pytest.mark.parametrize("overrides", [{}, PAPER_LIKE, {"slots.scorer": True}, {"features.grid": 48}], ids=str)
def test_a_minimum_score_keeps_a_prefix_of_connected_instances(overrides):
    model = create_random_model(overrides)
    scene = model.encode(create_image().crop((0, 0, 128, 90)))
    instances = model.find_instances(scene, 0)
    scores = [instance.score for instance in instances]
    assert 3 < len(scores) <= 100 and scores == sorted(scores, reverse=True) and 0 <= scores[-1] < scores[0] <= 1
    assert all(label(instance.mask, torch.ones(3, 3))[1] == 1 for instance in instances)
    expected = [instance.box for instance in instances if instance.score >= scores[2]]
    assert [instance.box for instance in model.find_instances(scene, scores[2])] == expected


@pytest.mark.parametrize("size", [(1, 1), (300, 1), (3, 200), (64, 64)])
def test_plain_and_degenerate_images_have_valid_results(model, size):
    scene = model.encode(Image.new("RGB", size, "white"))
    assert model.find_instances(scene) == []
    assert all(instance.box == compute_bounding_box(instance.mask) for instance in model.find_instances(scene, 0))
    assert all(0 <= score <= 1 for score in model.score_slots(scene).values())


def test_a_distinct_region_is_the_most_stable_proposal():
    is_object = torch.zeros(12, 12, dtype=torch.bool)
    is_object[3:7, 2:8] = True
    noise = torch.randn(144, 8, generator=torch.Generator().manual_seed(0)) * 0.1 * ~is_object.view(-1, 1)
    cues = torch.nn.functional.normalize(torch.eye(8)[is_object.flatten().long()] + noise)
    regions, surroundings, _, statistics = propose_instances(cues, cues, (12, 12), 20)
    index = statistics.stability.argmax()
    assert torch.equal(regions[index] > 0, is_object.flatten()) and len(regions.unique(dim=0)) == len(regions)
    assert surroundings[index].sum() == 8 * 10 - 4 * 6 and statistics.contrast[index] > 0.9


def test_a_duplicate_is_dropped_and_a_part_is_penalised():
    regions = torch.tensor([[1.0, 1, 1, 1, 0], [1, 1, 1, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 1]])
    kept = suppress_duplicates(regions, torch.tensor([0.9, 0.8, 0.7, 0.6]), 0)
    assert [index for index, _ in kept] == [0, 3, 2] and kept[1][1] == pytest.approx(0.6)


def test_invalid_arguments_are_rejected(model):
    scene = model.encode(create_image())
    for min_score in (-0.1, 50, float("nan"), "0.5"):
        with pytest.raises(SettingsError, match=f"min_score={min_score!r} is out of range"):
            model.find_instances(scene, min_score)
    with pytest.raises(SettingsError, match="edited=True"):
        model.find_instances(scene.remove(0))
    with pytest.raises(SettingsError, match="another model"):
        model.find_instances(replace(scene, model_id="other"))
