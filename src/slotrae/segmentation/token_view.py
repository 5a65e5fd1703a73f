"""`TokenView`: the features of a window of an image, and conversions between its tokens and the image's pixels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import compute_grid, resize_to_grid
from slotrae.data.types import Box, Grid
from slotrae.nn.clustering import mean_shift
from slotrae.segmentation.geometry import (
    compute_bounding_box,
    compute_cell_coverage,
    get_box_size,
    paste_scaled_mask,
    resize_labels,
)
from slotrae.segmentation.prompts import Pixel
from slotrae.segmentation.refinement import refine_masks, upsample_labels

_CLUSTER_COUNTS = (2, 3, 4, 6, 8, 11, 15, 20, 28, 40, 56)
_DISTANCE_COST = 0.3  # the cosine distance that one side of the window adds, which separates similar objects
_REFINEMENT_SCALE = 4  # pixels per token during refinement
_REFINEMENT_ROUNDS = 3
_DILATIONS = (1, 2, 4)
_MAX_OUTLINE_SIDE = 1024  # larger outlines are computed at about this many pixels, squared, and interpolated


@dataclass(frozen=True, eq=False)
class TokenView:
    """The N = h * w tokens of `window` in `image`."""

    image: Image.Image
    window: Box
    grid: Grid
    tokens: Tensor  # (N, C) unit vectors, centered on the window's mean
    cues: Tensor  # (N, E) unit vectors, similar within an object

    @cached_property
    def coordinates(self) -> Tensor:
        """(N, 2): each token's row and column."""
        return _compute_coordinates(self.grid)

    @cached_property
    def partitions(self) -> Tensor:
        """Cluster labels (P, N), from cuts of two average-linkage trees."""
        from scipy.cluster import hierarchy  # slow to import, and `encode` does not need it

        if len(self.cues) < 2:
            return torch.zeros(1, 1, dtype=torch.int32)
        trees = build_cluster_trees(self.cues, self.grid)
        labels = [hierarchy.fcluster(tree, count, "maxclust") for tree in trees for count in _CLUSTER_COUNTS]
        return torch.from_numpy(np.stack(labels))

    @cached_property
    def pixel_coordinates(self) -> Tensor:
        """(N, 2): the (x, y) of each token's center in the image."""
        token_size = torch.tensor(get_box_size(self.window)) / torch.tensor(self.grid[::-1])
        return (self.coordinates.flip(1) + 0.5) * token_size + torch.tensor(self.window[:2])

    def resample_values(self, values: Tensor, target: TokenView) -> Tensor:
        """Interpolate this view's `values` (N, C) at the tokens of `target`. Border values continue outwards."""
        offsets = target.pixel_coordinates - torch.tensor(self.window[:2])
        positions = 2 * offsets / torch.tensor(get_box_size(self.window)) - 1
        maps = values.T.unflatten(1, self.grid)[None]
        return F.grid_sample(maps, positions[None, None], padding_mode="border", align_corners=False)[0, :, 0].T

    def interpolate_window(self, window: Box, grid: Grid) -> TokenView:
        """Return a view of `window` whose features are interpolated from this one's."""
        target = replace(self, window=window, grid=grid)
        tokens, cues = (self.resample_values(values, target) for values in (self.tokens, self.cues))
        return replace(target, tokens=center_tokens(tokens), cues=F.normalize(cues, dim=1))

    def compute_affinity(self, token_sharpness: float, cue_sharpness: float) -> Tensor:
        """Return a matrix (N, N) that averages over each token's most similar other tokens."""
        logits = token_sharpness * self.tokens @ self.tokens.T + cue_sharpness * self.cues @ self.cues.T
        return logits.fill_diagonal_(-1e4).softmax(1)

    def contains_box(self, box: Box) -> bool:
        left, top, right, bottom = self.window
        return left <= box[0] and top <= box[1] and box[2] <= right and box[3] <= bottom

    def find_tokens(self, pixels: Iterable[Pixel]) -> list[int]:
        """Return the token index of each of `pixels` that is inside the window."""
        (rows, columns), (width, height), (left, top) = self.grid, get_box_size(self.window), self.window[:2]
        return [
            int((y + 0.5 - top) * rows / height) * columns + int((x + 0.5 - left) * columns / width)
            for x, y in pixels
            if self.contains_box((x, y, x + 1, y + 1))
        ]

    def compute_coverage(self, mask: Tensor) -> Tensor:
        """Return the fraction (N,) of each token that `mask` (H, W) covers."""
        left, top, right, bottom = self.window
        samples = resize_labels(mask[top:bottom, left:right], (8 * self.grid[1], 8 * self.grid[0]))
        return compute_cell_coverage(samples, self.grid).flatten()

    def compute_pixel_box(self, token_box: Box) -> Box:
        """Convert a box on the token grid to one in the image."""
        (rows, columns), (width, height), (x, y) = self.grid, get_box_size(self.window), self.window[:2]
        left, top, right, bottom = token_box
        return (
            x + left * width // columns,
            y + top * height // rows,
            x + math.ceil(right * width / columns),
            y + math.ceil(bottom * height / rows),
        )

    def upsample_mask(self, probability: Tensor) -> Tensor:
        """Return the mask (H, W) where `probability` (N,) is above 0.5, with its edge moved to the image's edges."""
        mask = torch.zeros(self.image.size[::-1], dtype=torch.bool)
        if (probability > 0.5).any():
            paste_scaled_mask(mask, *self.compute_outline(probability))
        return mask

    def compute_outline(self, probability: Tensor) -> tuple[Tensor, Box]:
        """Return a non-empty `upsample_mask` inside a box of the image, at a bounded resolution, and that box."""
        probability = probability.view(self.grid)
        left, top, right, bottom = token_box = compute_bounding_box(probability > 0.5, margin=2)
        probability = probability[top:bottom, left:right]
        box = self.compute_pixel_box(token_box)
        width, height = get_box_size(box)
        shape = (
            (height, width)
            if width * height <= _MAX_OUTLINE_SIDE**2
            else compute_grid(width / height, _MAX_OUTLINE_SIDE)
        )

        coarse = resize_to_grid(self.image, (bottom - top, right - left), _REFINEMENT_SCALE, box).contiguous() / 255
        refined = refine_masks(probability[None, None], coarse[None], _REFINEMENT_ROUNDS, _DILATIONS)[0]
        labels = upsample_labels(torch.cat([1 - refined, refined]), coarse, resize_to_grid(self.image, shape, 1, box))
        return labels.bool(), box


def center_tokens(tokens: Tensor) -> Tensor:
    """Return `tokens` (N, C) as unit vectors, without their mean, which would make all regions similar."""
    return F.normalize(tokens - tokens.mean(0), dim=1)


def build_cluster_trees(cues: Tensor, grid: Grid, sharpness: float = 20.0) -> list[np.ndarray]:
    """Return SciPy's average-linkage trees of the smoothed `cues` (N, E), and of the cues with their positions."""
    from scipy.cluster.hierarchy import linkage  # slow to import, and `encode` does not need it
    from scipy.spatial.distance import squareform

    smoothed, coordinates = mean_shift(cues[None], sharpness)[0], _compute_coordinates(grid)
    spatial = torch.cdist(coordinates, coordinates) * (_DISTANCE_COST / math.sqrt(len(cues)))
    distances = (1 - smoothed @ smoothed.T, 1 - cues @ cues.T + spatial)
    return [linkage(squareform(each.clamp_(min=0).numpy(), checks=False), "average") for each in distances]


def _compute_coordinates(grid: Grid) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(side) for side in grid)).float()
