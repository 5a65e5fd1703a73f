"""The edge of an extracted object is soft, and holds none of its old background."""

import numpy as np
import pytest
import torch
from PIL import Image

from slotrae.scene.layers import Layer

RED, GREEN = np.array([220, 30, 30]), np.array([20, 200, 40])


def extract_disc(background, zoom, excess):
    """Extract a red disc with a blurred edge, by a mask that is `excess` pixels too wide. Also returns the radii."""
    rows, columns = np.ogrid[: 520 * zoom, : 520 * zoom]
    radii = np.hypot(rows - 260 * zoom, columns - 260 * zoom) / zoom
    coverage = ((101 - radii) / 2).clip(0, 1)[..., None]
    image = Image.fromarray((coverage * RED + (1 - coverage) * background).round().astype(np.uint8))
    outline = torch.from_numpy(radii <= 100 + excess).short() - 1
    return np.array(Layer.extract(image, (0, 0, *image.size), outline).pixels).astype(int), radii


@pytest.mark.parametrize("zoom", [1, 3])
@pytest.mark.parametrize("excess", [0, 2, 10])
def test_the_edge_is_soft_and_has_no_background_colour(zoom, excess):
    pixels, radii = extract_disc(GREEN, zoom, excess)
    alpha = pixels[..., 3] / 255
    assert (np.abs(pixels[..., :3] - RED).max(-1) * alpha).max() < 25  # unprocessed, the error is 95 to 200
    assert (pixels[radii < 97] == (*RED, 255)).all() and not pixels[radii > 101].any()
    assert ((alpha > 0.1) & (alpha < 0.9)).sum() > 300 * zoom


def test_an_object_that_resembles_its_background_is_not_eroded():
    pixels, radii = extract_disc(RED + 4, 1, 0)
    assert (pixels[radii < 97, 3] == 255).all()
