"""Patch synthesis on constructed images, with a prediction that is uninformative or wrong."""

import numpy as np
import pytest
import torch
from PIL import Image

from slotrae.editing import inpainting
from slotrae.editing.inpainting import HolePrediction, find_similar_tokens, inpaint_hole
from slotrae.editing.line_extension import extend_lines
from slotrae.editing.surface_extension import extend_surfaces
from slotrae.segmentation.geometry import resize_labels

SHAPE = (128, 160)
GRID = (8, 10)
SKY = (152, 193, 228)


def create_hole(window=np.s_[40:88, 56:104], shape=SHAPE):
    hole = torch.zeros(shape, dtype=torch.bool)
    hole[window] = True
    return hole


def create_noise(mean, channel_count=3, shape=SHAPE):
    noise = np.random.default_rng(0).integers(-20, 21, (*shape, channel_count))
    return (np.broadcast_to(mean, (*shape, 3)) + noise).astype(np.uint8)


def fill_pixels(pixels, hole, seed=0, excluded=None):
    """Return `pixels` with the hole filled, from decoded pixels that are tinted."""
    decoded = torch.tensor([0.7, 0.5, 0.4])[:, None, None].expand(3, *SHAPE)
    excluded = torch.zeros(GRID, dtype=torch.bool) if excluded is None else excluded
    image = Image.fromarray(pixels)
    fill = inpaint_hole(image, hole, HolePrediction(torch.ones(*GRID, 4), excluded, decoded), seed)
    inside = resize_labels(hole, image.size).numpy()[..., None]
    return np.where(inside, fill((0, 0, *image.size)), pixels).astype(int)


@pytest.mark.parametrize("neighbour_left", [140, 108])
def test_a_plain_background_stays_exact(neighbour_left):
    pixels, hole = np.full((*SHAPE, 3), SKY, np.uint8), create_hole()
    pixels[hole], pixels[50:70, neighbour_left : neighbour_left + 15] = (200, 30, 30), (20, 120, 20)
    assert (fill_pixels(pixels, hole)[hole] == SKY).all()


def test_a_grey_image_stays_grey():
    assert np.ptp(fill_pixels(create_noise(120, channel_count=1), create_hole()), axis=-1).max() == 0


def test_a_gradient_continues():
    pixels = (
        np.linspace((60, 110, 200), (200, 220, 240), SHAPE[0]).round().astype(np.uint8)[:, None].repeat(SHAPE[1], 1)
    )
    assert np.abs(fill_pixels(pixels, create_hole()) - pixels).max() <= 8


@pytest.mark.parametrize("slope", [0, 0.3, -0.8])
def test_a_line_continues_through_the_hole(slope):
    rows, columns = np.indices(SHAPE)
    distance, hole = np.abs(rows - 64 - slope * (columns - 80)), create_hole().numpy()
    pixels = create_noise(np.where(distance[..., None] < 3, 40, 190))
    filled = fill_pixels(pixels, create_hole()).mean(-1)
    assert filled[hole & (distance < 1.5)].max() < 110 and filled[hole & (distance > 6)].min() > 140


def test_noise_has_no_lines():
    image = torch.from_numpy(create_noise(120)).permute(2, 0, 1) / 255
    assert not extend_lines(image, create_hole()).confidence.any()


@pytest.mark.parametrize("zoom", [1, 3])
def test_the_fill_has_full_resolution_texture_and_ignores_the_hole(monkeypatch, zoom):
    monkeypatch.setattr(inpainting, "_MAX_WORKING_PIXELS", 15_000)
    pixels, hole = create_noise(120, shape=(128 * zoom, 160 * zoom)), create_hole()
    inside = hole.numpy().repeat(zoom, 0).repeat(zoom, 1)
    filled = fill_pixels(pixels, hole)[inside]
    assert filled.mean() == pytest.approx(120, abs=2) and filled.std() > 0.75 * pixels.std()
    pixels[inside] = 255
    assert np.array_equal(fill_pixels(pixels, hole)[inside], filled)


def test_the_seed_varies_the_fill():
    first, again, other = (fill_pixels(create_noise(120), create_hole(), seed) for seed in (0, 0, -1))
    assert np.array_equal(first, again) and (first != other)[create_hole()].mean() > 0.5


def test_excluded_tokens_are_not_donors():
    pixels, hole, excluded = create_noise(120, channel_count=1), create_hole(), torch.zeros(GRID, dtype=torch.bool)
    pixels[:, 112:], excluded[:, 7:] = create_noise(120)[:, 112:], True  # only these pixels have chroma

    def measure_chroma(mask):
        return np.ptp(fill_pixels(pixels, hole, excluded=mask)[hole], axis=-1).mean()

    assert measure_chroma(excluded) < 1 and measure_chroma(~excluded) > 5


def test_similar_tokens_are_like_objects_and_never_the_surroundings():
    labels = torch.zeros(GRID, dtype=torch.long)
    labels[:3] = 3
    labels[3:5, 4:6], labels[0, :2], labels[7, 8:] = 1, 1, 2
    features = torch.eye(4)[labels]
    assert torch.equal(find_similar_tokens(features, features, create_hole(np.s_[48:80, 64:96])), labels == 1)
    assert not find_similar_tokens(features, features, create_hole(np.s_[96:112, 16:32])).any()


def test_background_that_the_removed_object_leaked_into_stays_a_donor():
    labels = torch.zeros(GRID, dtype=torch.long)
    labels[0, :2] = 1
    masked_features = torch.eye(3)[labels]
    features = masked_features.clone()
    features[3:5, 4:7] = torch.eye(3)[1]  # one column more than the object
    assert torch.equal(find_similar_tokens(features, masked_features, create_hole(np.s_[48:80, 64:96])), labels == 1)


def test_an_object_beside_the_hole_does_not_smear_into_it():
    pixels, hole = create_noise(SKY), create_hole()
    rows, columns = np.indices(SHAPE)
    disc = np.hypot(rows - 64, columns - 116) < 16
    pixels[disc] = create_noise((220, 40, 40))[disc]
    image = torch.from_numpy(pixels).permute(2, 0, 1) / 255
    guide = extend_surfaces(image, torch.ones(1, *SHAPE), torch.zeros(SHAPE), hole).colours.permute(1, 2, 0).numpy()
    for filled in (255 * guide, fill_pixels(pixels, hole)):
        assert filled[54:74, 84:94].mean((0, 1)) == pytest.approx(SKY, abs=8)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 2), np.s_[:, :1]),
        ((3, 200), np.s_[:, 50:90]),
        (SHAPE, np.s_[2:]),
        (SHAPE, np.s_[:1, :1]),
        (SHAPE, np.s_[:60]),
    ],
)
def test_tiny_images_and_extreme_holes_are_filled(shape, window):
    pixels, hole = np.full((*shape, 3), SKY, np.uint8), create_hole(window, shape)
    pixels[hole] = 0
    assert (fill_pixels(pixels, hole) == SKY).all()


def test_a_hole_that_covers_the_image_gets_the_decoded_pixels():
    filled = fill_pixels(create_noise(120), create_hole(np.s_[:]))
    assert np.abs(filled - 255 * np.array([0.7, 0.5, 0.4])).max() <= 1
