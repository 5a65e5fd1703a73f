import numpy as np
import pytest
from PIL import Image

from slotrae.segmentation.geometry import filter_maximum
from slotrae.training.scene_composer import PASTED_OBJECTNESS, SceneComposer, SourceImage

COLORS = np.array([(0, 0, 0), (255, 0, 0), (0, 255, 0)], np.uint8)


def create_source(kind, window=np.s_[25:55, 35:65], background_objectness=0.0):
    """A black image with one square, whose color and descriptor are those of `kind`."""
    labels = np.zeros((80, 100), np.int16)
    labels[window] = 1
    objectness, descriptors = np.float32([background_objectness, 0.9]), np.eye(3, dtype=np.float32)[[0, kind]]
    return SourceImage(Image.fromarray(COLORS[kind * labels]), labels, objectness, descriptors)


@pytest.fixture(scope="module")
def scenes():
    composer = SceneComposer([create_source(1 + index % 2) for index in range(24)], 96)
    return [composer.compose_scene(index) for index in range(60)]


def test_labels_match_the_pixels(scenes):
    for image, labels, objectness in scenes:
        is_bright, is_object = np.asarray(image).max(-1) > 127, np.array(objectness)[labels] > 0.5
        assert (is_bright != is_object).mean() < 0.015


def test_most_pasted_objects_that_touch_another_are_of_its_kind(scenes):
    is_same_kind = []
    for image, labels, objectness in scenes:
        kinds = np.asarray(image).argmax(-1)
        for label in np.flatnonzero(np.array(objectness) == PASTED_OBJECTNESS):
            mask = labels == label
            neighbors = filter_maximum(mask, 1) & ~mask & (np.array(objectness)[labels] > 0.5)
            if neighbors.any():
                is_same_kind.append(np.median(kinds[mask]) == np.median(kinds[neighbors]))
    assert len(is_same_kind) > 60 and np.mean(is_same_kind) > 0.75


def test_some_scenes_are_mosaics_of_four_images(scenes):
    assert {scene.objectness.count(0) for scene in scenes} == {1, 4}


@pytest.mark.parametrize("options", [{"window": np.s_[25:55, :30]}, {"background_objectness": 0.5}], ids=str)
def test_truncated_objects_and_parts_of_objects_are_not_pasted(options):
    assert PASTED_OBJECTNESS not in SceneComposer([create_source(1, **options)], 32).compose_scene(0).objectness
