import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import binary_dilation, binary_erosion

from slotrae.segmentation.plain_background import snap_to_plain_background

ROWS, COLUMNS = np.mgrid[:120, :160]
DISK = (ROWS - 60) ** 2 + (COLUMNS - 70) ** 2 < 30**2
SPIKE = (ROWS == 60) & (COLUMNS > 70) & (COLUMNS < 115)


def draw_image(*layers):
    pixels = np.full((120, 160, 3), 240, np.uint8)
    for region, color in layers:
        pixels[region] = color
    return Image.fromarray(pixels)


def snap_mask(mask, image, negative_points=()):
    snapped = torch.tensor(mask)
    snap_to_plain_background(snapped, image, negative_points)
    return snapped.numpy()


@pytest.mark.parametrize("distort", [binary_dilation, binary_erosion])
def test_edge_is_exact_with_thin_parts(distort):
    image = draw_image((DISK | SPIKE, (200, 30, 30)))
    assert np.array_equal(snap_mask(distort(DISK, iterations=3), image), DISK | SPIKE)


def test_jpeg_ringing_is_not_selected():
    file = io.BytesIO()
    draw_image((DISK, (200, 30, 30))).save(file, "JPEG", quality=85)
    snapped = snap_mask(binary_dilation(DISK, iterations=3), Image.open(file))
    assert (snapped != DISK).sum() < 0.02 * DISK.sum()


def test_touching_neighbor_is_not_added():
    neighbor = (abs(ROWS - 60) < 40) & (COLUMNS > 95) & ~DISK
    assert np.array_equal(snap_mask(DISK, draw_image((DISK, 20), (neighbor, 120))), DISK)


def test_negative_point_keeps_a_part_out():
    assert np.array_equal(snap_mask(DISK, draw_image((DISK | SPIKE, 20)), [(110, 60)]), DISK)


@pytest.mark.parametrize("is_gap", [False, True])
def test_enclosed_background_color_follows_the_mask(is_gap):
    center = (ROWS - 60) ** 2 + (COLUMNS - 70) ** 2 < 10**2
    expected = DISK & ~center if is_gap else DISK
    assert np.array_equal(snap_mask(expected, draw_image((DISK & ~center, 20))), expected)


def test_mask_is_unchanged_on_texture_and_without_contrast():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8))
    assert np.array_equal(snap_mask(DISK, noise), DISK)
    assert np.array_equal(snap_mask(DISK, draw_image()), DISK)
