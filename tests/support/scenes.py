"""Scenes made from true labels, and a renderer that needs no training."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from slotrae import Scene
from slotrae.config import ModelConfig
from slotrae.data.images.reader import read_image_with_source
from slotrae.editing import rendering
from slotrae.segmentation.geometry import compute_cell_coverage, resize_labels

SQUARE, LEFT_HALF, RIGHT_HALF = 1, 2, 3
GRID = (6, 8)


def create_known_scene(zoom=1, posed=True):
    """A noisy background, a square, and a bar that is split over two slots with equal tokens."""
    labels = torch.zeros(48, 64, dtype=torch.int16)
    labels[8:24, 8:24], labels[32:40, 32:48], labels[32:40, 48:56] = SQUARE, LEFT_HALF, RIGHT_HALF
    colours = np.array([(90, 90, 90), (210, 40, 40), (40, 40, 210), (40, 40, 210)])
    pixels = colours[resize_labels(labels, (64 * zoom, 48 * zoom))]
    pixels += np.random.default_rng(0).integers(-15, 16, pixels.shape)
    masks = torch.stack([compute_cell_coverage(labels == number, GRID) for number in range(4)])
    features = masks.permute(1, 2, 0) @ torch.eye(3)[[0, 1, 2, 2]]
    slots = torch.zeros(4, 6)
    slots[SQUARE, :4] = torch.tensor([-1 / 2, -1 / 3, 1 / 8, 1 / 6])
    return Scene(
        Image.fromarray(pixels.astype(np.uint8)),
        features,
        slots,
        masks,
        (0, 1, 2, 3),
        4,
        "",
        posed,
        cached_layout=labels,
    )


class FlatRenderer:
    """Renders the background everywhere: without noise, and too bright."""

    config, model_id, device, pixel_decoder = ModelConfig(), "", torch.device("cpu"), None

    def generate_tokens(self, slots, *arguments, **options):
        return torch.eye(3)[0].expand(len(slots), *GRID, 3)

    def decode_tokens(self, tokens, **options):
        return torch.full((len(tokens), 3, 96, 128), 110 / 255)


def render_flat(scene):
    with patch.object(rendering, "mask_scene", lambda model, scene, context: scene):
        return np.array(rendering.render_scenes(FlatRenderer(), [scene], None, 0, None)[0])


def create_transparent_scene():
    """`create_known_scene` on a transparent background, with a transparent hole in the square."""
    scene = create_known_scene()
    alpha = (scene.labels > 0).numpy() * np.uint8(255)
    alpha[14:18, 14:18] = 0
    photo, source = read_image_with_source(np.dstack([scene.photo, alpha]))
    return replace(scene, photo=photo, source=source)
