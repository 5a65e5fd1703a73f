"""Bounding boxes, resizing, coverage and distances of masks and label maps."""

from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotrae.data.images.raster import extract_region
from slotrae.data.types import Box, Grid, Size


def resize_labels(labels: Tensor, size: tuple[int, int], box: tuple[int, int, int, int] | None = None) -> Tensor:
    """Resize `labels` (h, w) to `size` (width, height) by nearest neighbor, and crop them to `box` if given."""
    left, top, right, bottom = box or (0, 0, *size)
    if labels.shape == size[::-1]:
        return labels[top:bottom, left:right]
    rows, columns = (
        ((torch.arange(new_size) + 0.5) * (old_size / new_size)).long()
        for old_size, new_size in zip(labels.shape, size[::-1], strict=True)
    )
    return labels.index_select(1, columns[left:right]).index_select(0, rows[top:bottom])


def paste_scaled_mask(target: Tensor, mask: Tensor, box: Box) -> None:
    """Write the boolean `mask` (h, w) into `box` of `target` (H, W), interpolated so that its edge has no steps."""
    scaled = Image.fromarray(mask.numpy()).convert("L").resize(get_box_size(box), Image.Resampling.BILINEAR)
    target[box[1] : box[3], box[0] : box[2]] = torch.from_numpy(np.asarray(scaled) > 127)


def compute_cell_coverage(region: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Return the fraction of each cell of `grid` (h, w) that `region` (H, W) covers."""
    return F.adaptive_avg_pool2d(region[None].float(), (grid[0], grid[1]))[0]


def isin(labels: Tensor, numbers: Collection[int]) -> Tensor:
    """Return a mask (h, w) of where `labels` is one of `numbers`."""
    mask = torch.zeros_like(labels, dtype=torch.bool)
    for number in numbers:  # many times faster than `torch.isin` for a few numbers
        mask |= labels == number
    return mask


def get_size(cells: Tensor) -> Size:
    return cells.shape[-1], cells.shape[-2]


def get_box_size(box: Box) -> Size:
    return box[2] - box[0], box[3] - box[1]


def compute_bounding_box(region: Tensor, margin: int = 0) -> Box:
    """Return the box around a non-empty `region` (h, w), padded by `margin` and clipped to the map."""
    (top, bottom), (left, right) = (
        np.flatnonzero(region.numpy(force=True).any(axis))[[0, -1]].tolist() for axis in (1, 0)
    )
    width, height = get_size(region)
    return max(0, left - margin), max(0, top - margin), min(width, right + 1 + margin), min(height, bottom + 1 + margin)


def clip_box(box: Box, size: Size) -> Box:
    return max(0, box[0]), max(0, box[1]), min(size[0], box[2]), min(size[1], box[3])


def expand_box(box: Box, margin: float, size: Size) -> Box:
    """Pad each side by about `margin` times the box's length, and more if it is narrow; clip to an image of `size`."""
    width, height = get_box_size(box)
    x, y = (round(margin * side + 0.045 * (width + height)) + 4 for side in (width, height))
    return clip_box((box[0] - x, box[1] - y, box[2] + x, box[3] + y), size)


def compute_iou(first: Tensor, second: Tensor) -> float:
    """Return the intersection over union of two boolean masks, or 0 if both are empty."""
    return int((first & second).count_nonzero()) / max(1, int((first | second).count_nonzero()))


def scale_box(box: Box, old_size: Size, new_size: Size) -> Box:
    """Scale `box` from an image of `old_size` to the same image at `new_size`, which is no smaller."""
    left, top, right, bottom = (
        round(value * new_size[axis % 2] / old_size[axis % 2]) for axis, value in enumerate(box)
    )
    return left, top, max(right, left + 1), max(bottom, top + 1)


def resize_and_crop(
    image: Image.Image, size: Size, box: Box, resample: Image.Resampling = Image.Resampling.BICUBIC
) -> Image.Image:
    """Return `image.resize(size).crop(box)`, computing only the pixels in `box`."""
    if image.size == size:
        return extract_region(image, box)
    left, top, right, bottom = (value * image.size[axis % 2] / size[axis % 2] for axis, value in enumerate(box))
    return image.resize(get_box_size(box), resample, (left, top, right, bottom))


def filter_maximum(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the maximum over a square; for a small `radius`, many times faster than SciPy's `maximum_filter`."""
    result = values.copy()
    for view in (result, result.T):
        for _ in range(radius):
            np.maximum(view[1:], view[:-1], out=view[1:])
            np.maximum(view[:-1], view[1:], out=view[:-1])
    return result


def compute_inner_distance(region: Tensor) -> Tensor:
    """Return each pixel's distance (h, w) to the nearest pixel outside `region` or outside the map."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and `encode` does not need it

    distance = torch.zeros(region.shape)
    if region.any():
        left, top, right, bottom = compute_bounding_box(region)
        padded = np.pad(region[top:bottom, left:right].numpy(), 1)
        distance[top:bottom, left:right] = torch.from_numpy(distance_transform_edt(padded)[1:-1, 1:-1])
    return distance


def compute_patch_distance(region: Tensor, grid: Grid, size: Size) -> Tensor:
    """Return each cell's distance (h, w) to `region`, in patches of an image of `size`; inf beyond about one patch."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and only edits need it

    distance = torch.full(region.shape, torch.inf)
    if region.any():
        patch_side = min(cells / tokens for cells, tokens in zip(region.shape, grid, strict=True))
        left, top, right, bottom = compute_bounding_box(region, int(patch_side) + 1)
        window = slice(top, bottom), slice(left, right)
        local = torch.from_numpy(np.asarray(distance_transform_edt(~region[window].numpy()), np.float32))
        # The offset compensates for upsampling, after which each cell is several pixels wide.
        distance[window] = (local if get_size(region) == size else local + 1.5 * (local > 0)) / patch_side
    return distance


def unravel_indices(indices: Tensor, width: int) -> Tensor:
    """Return the row and column (M, 2) of flat `indices` (M,). `torch.unravel_index` imports SymPy, which is slow."""
    return torch.stack([indices // width, indices % width], 1)


def compute_pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU (P, K) of the masks `first` (P, N) and `second` (K, N), which may be soft; 0 if both are empty."""
    intersections = first @ second.T
    return intersections / (first.sum(1, keepdim=True) + second.sum(1) - intersections).clamp(min=1e-12)
