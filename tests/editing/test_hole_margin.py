"""Growing masks on constructed images, whose patches are 40 pixels wide."""

import numpy as np
import pytest
import torch
from PIL import Image

from slotrae.editing import hole_margin
from slotrae.editing.hole_margin import grow_mask

SHAPE, GRID = (160, 240), (4, 6)


def create_mask(window):
    mask = torch.zeros(SHAPE, dtype=torch.bool)
    mask[window] = True
    return mask


def create_image():
    """A red square that touches a blue one, on a noisy background."""
    pixels = np.full((*SHAPE, 3), 128)
    pixels[40:120, 40:120], pixels[40:120, 120:200] = (210, 40, 40), (40, 40, 210)
    return Image.fromarray((pixels + np.random.default_rng(0).integers(-4, 5, pixels.shape)).astype(np.uint8))


@pytest.mark.parametrize("shortfall", [0, 18])
@pytest.mark.parametrize(("max_unknown_count", "tolerance"), [(50_000, 0), (2000, 0.06)])
def test_a_mask_grows_to_its_objects_edge_and_no_further(monkeypatch, shortfall, max_unknown_count, tolerance):
    monkeypatch.setattr(hole_margin, "_MAX_UNKNOWN_COUNT", max_unknown_count)
    grown = grow_mask(create_image(), create_mask(np.s_[40:120, 40 : 120 - shortfall]), GRID)
    expected = create_mask(np.s_[40:120, 40:120])
    assert (grown != expected).sum() <= tolerance * expected.sum()


def test_a_thin_mask_grows_to_the_width_of_its_object():
    pixels = np.full((*SHAPE, 3), 128, np.uint8)
    pixels[:, 110:125] = 0
    grown = grow_mask(Image.fromarray(pixels), create_mask(np.s_[:, 112:114]), GRID)
    assert torch.equal(grown, create_mask(np.s_[:, 110:125]))


@pytest.mark.parametrize("window", [np.s_[:0], np.s_[:], np.s_[:1, :1], np.s_[::2, ::2]])
def test_an_extreme_mask_keeps_its_pixels(window):
    mask = create_mask(window)
    grown = grow_mask(create_image(), mask, GRID)
    assert grown[mask].all() and grown.any() == mask.any()
