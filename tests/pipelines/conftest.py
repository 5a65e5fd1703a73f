import numpy as np
import pytest
import torch
from support.shapes import COLOURS

from slotrae import Instance, SlotRAE
from slotrae.presets import get_preset
from slotrae.segmentation.geometry import compute_bounding_box


@pytest.fixture
def model():
    """An untrained model that a test may modify."""
    torch.manual_seed(0)
    return SlotRAE(get_preset("tiny").model, "cpu").eval()


@pytest.fixture
def shape_model(model, monkeypatch):
    """A model whose instances are exactly the coloured shapes, with one descriptor for each colour."""

    def find_instances(scene, min_score):
        pixels, instances = torch.from_numpy(np.array(scene.photo)), []
        for index, colour in enumerate(COLOURS):
            if (mask := (pixels == torch.tensor(colour)).all(2)).any() and (score := 1 - index / 1000) >= min_score:
                left, top, right, bottom = box = compute_bounding_box(mask)
                outline, descriptor = mask[top:bottom, left:right], torch.eye(len(COLOURS))[index]
                instances.append(Instance(box, score, 0, descriptor, outline, scene.photo.size))
        return instances

    monkeypatch.setattr(model, "find_instances", find_instances)
    return model
