"""Training views: a random crop and flip of each image, seeded by the indices of the view and the image."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import compute_grid, resize_to_grid
from slotrae.data.training_images import TrainingImage, compute_image_digests, read_verified_image
from slotrae.data.types import Grid

ASPECT_RATIOS = (1.0, 4 / 3, 3 / 4, 16 / 9)  # all crops of one view have one shape, so they stack


class AugmentedViews:
    """Every read is verified against the image's digest, so a changed image never reaches a run or a cache."""

    def __init__(self, images: Sequence[TrainingImage], side: int, digests: Sequence[bytes] | None = None) -> None:
        self.images, self.side = images, side
        self.digests = compute_image_digests(images) if digests is None else digests

    def __len__(self) -> int:
        return len(self.images)

    def get_grid(self, view: int) -> Grid:
        return compute_grid(ASPECT_RATIOS[view % len(ASPECT_RATIOS)], self.side)

    def load_image(self, index: int) -> Image.Image:
        return read_verified_image(self.images[index], self.digests[index], at_least=24 * self.side)

    def load_pixels(self, view: int, indices: Sequence[int], cell: int) -> Tensor:
        """(B, 3, H, W) uint8, at `cell` pixels for each token of the view's grid."""
        return torch.stack([self._load_crop(view, index, cell) for index in indices])

    def _load_crop(self, view: int, index: int, cell: int) -> Tensor:
        rows, columns = grid = self.get_grid(view)
        image = self.load_image(index)
        area, left, top, flip = np.random.default_rng([view, index]).random(4)
        scale = min(image.width / columns, image.height / rows) * math.sqrt(0.5 + 0.5 * area)
        left, top = left * (image.width - scale * columns), top * (image.height - scale * rows)
        pixels = resize_to_grid(image, grid, cell, (left, top, left + scale * columns, top + scale * rows))
        return pixels.flip(-1) if flip < 0.5 else pixels
