"""Grows a mask to where its object's colours end, with the random walker of Grady (2006).

A fixed margin either leaves the parts that a mask missed, or erases the outline of a neighbouring object.
"""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import resize_to_grid
from slotrae.data.types import Grid
from slotrae.editing.blending import resize_maps
from slotrae.segmentation.geometry import compute_inner_distance, compute_patch_distance, filter_maximum

# Distances are in patches.
_REACH = 0.65
_SEED_DEPTH = 0.1  # a mask's pixels nearer to its outline may show the background
_COLOUR_SCALE = 0.025  # the difference that divides the weight between adjacent pixels by e
_MIN_WEIGHT = 1e-4
_MIN_PROBABILITY = 0.4
_MAX_UNKNOWN_COUNT = 50_000  # pixels; the sparse solver's time and memory grow faster than their count


def grow_mask(image: Image.Image, mask: Tensor, grid: Grid) -> Tensor:
    """Return `mask` (h, w), which spans `image`, with the pixels nearby that no edge separates from it."""
    if not mask.any():
        return mask
    patch_side = min(cells / tokens for cells, tokens in zip(mask.shape, grid, strict=True))
    depth = compute_inner_distance(mask) / patch_side
    ridge_depth = torch.from_numpy(filter_maximum(depth.numpy(), math.ceil(2 * _SEED_DEPTH * patch_side)))
    seeds = mask & (depth >= ridge_depth.clamp(max=_SEED_DEPTH))  # a thin part is seeded along its middle
    is_near = compute_patch_distance(mask, grid, image.size) < _REACH

    scale = min(1, math.sqrt(_MAX_UNKNOWN_COUNT / max(1, int((is_near & ~seeds).sum()))))
    shape = math.ceil(scale * mask.shape[0]), math.ceil(scale * mask.shape[1])
    seeds = resize_maps(seeds, shape) > 0.3
    is_unknown = (resize_maps(is_near, shape) > 0.5) & ~seeds
    if not (seeds.any() and is_unknown.any()):
        return mask
    probability = _compute_walk_probability(resize_to_grid(image, shape, 1) / 255, seeds, is_unknown)
    return mask | (resize_maps(probability, mask.shape) > _MIN_PROBABILITY)


def _compute_walk_probability(pixels: Tensor, seeds: Tensor, is_unknown: Tensor) -> Tensor:
    """Return the probability (h, w) that a random walk on `pixels` (3, h, w) leaves `is_unknown` at one of `seeds`."""
    from scipy import sparse  # slow to import, and only edits need it
    from scipy.sparse.linalg import splu

    colours, unknown = pixels.flatten(1).numpy(), is_unknown.flatten().numpy()
    indices = np.arange(len(unknown)).reshape(seeds.shape)
    edges = np.hstack([[each[1:].ravel(), each[:-1].ravel()] for each in (indices, indices.T)])  # (2, E)
    edges = edges[:, unknown[edges].any(0)]
    differences = np.linalg.norm(colours[:, edges[0]] - colours[:, edges[1]], axis=0).astype(float)
    graph = sparse.csr_array((np.exp(-differences / _COLOUR_SCALE) + _MIN_WEIGHT, edges), (len(unknown),) * 2)
    graph = (graph + graph.T)[unknown]
    laplacian = sparse.diags_array(graph.sum(1)) - graph[:, unknown]
    probability = seeds.flatten().float().numpy()
    solver = splu(laplacian.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    probability[unknown] = solver.solve(graph @ probability)
    return torch.from_numpy(probability).view(seeds.shape)
