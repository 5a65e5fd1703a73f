"""Edge-aware refinement of soft masks on the patch grid into pixel labels."""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import compute_grid, resize_to_grid
from slotrae.segmentation.components import remove_specks
from slotrae.segmentation.geometry import resize_labels

_REFINEMENT_SCALE = 4  # pixels per mask cell during refinement
LAYOUT_SIDE = 768  # a label map has at most about this many pixels, squared
_CHUNK_PIXELS = 8192  # small enough for their neighborhoods to stay in the CPU cache
_COLOR_SCALE = 0.015  # the color difference that divides a neighbor's weight by e
_MIN_COMPONENT_FRACTION = 1 / 1024  # of the image: one token of the starter's second pass


def refine_masks(masks: Tensor, pixels: Tensor, rounds: int, dilations: tuple[int, ...] = (1, 2, 4)) -> Tensor:
    """Upsample `masks` (B, K, h, w) to `pixels` (B, 3, H, W) in 0..1, averaging over neighbors of similar color."""
    height, width = pixels.shape[-2:]
    padding = max(dilations)
    directions = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y]
    offsets = [(padding + dilation * y, padding + dilation * x) for dilation in dilations for y, x in directions]

    def get_neighbors(maps: Tensor) -> list[Tensor]:
        padded = F.pad(maps, (padding,) * 4, mode="replicate")
        return [padded[..., y : y + height, x : x + width] for y, x in offsets]

    differences = torch.stack([(pixels - shifted).abs().mean(1, keepdim=True) for shifted in get_neighbors(pixels)])
    weights = (differences / -_COLOR_SCALE).clamp(min=-30).softmax(0)
    masks = F.interpolate(masks, (height, width), mode="bilinear")
    for _ in range(rounds):
        averaged = torch.zeros_like(masks)
        for weight, shifted in zip(weights, get_neighbors(masks), strict=True):
            averaged.addcmul_(weight, shifted)
        masks = averaged
    return masks


def compute_label_map(masks: Tensor, image: Image.Image) -> Tensor:
    """Return labels (H, W) for `masks` (K, h, w), at the size of `image`, limited by `LAYOUT_SIDE`."""
    is_small = image.width * image.height <= LAYOUT_SIDE**2
    size = (image.height, image.width) if is_small else compute_grid(image.width / image.height, LAYOUT_SIDE)
    coarse = resize_to_grid(image, (masks.shape[1], masks.shape[2]), _REFINEMENT_SCALE).contiguous() / 255
    refined = refine_masks(masks[None], coarse[None], rounds=4)[0]
    labels = upsample_labels(refined, coarse, resize_to_grid(image, size, 1))
    # Every slot is rendered, so it must be visible: one that refinement erased gets its cells back.
    for _ in masks:  # restoring one slot may erase another
        is_missing = labels.flatten().bincount(minlength=len(masks)) == 0
        if not is_missing.any():
            break
        cell_labels = resize_labels(_assign_cells(masks), size[::-1])
        labels = torch.where(is_missing[cell_labels], cell_labels.short(), labels)
    return torch.from_numpy(remove_specks(labels.numpy(), _MIN_COMPONENT_FRACTION * labels.numel()))


def _assign_cells(masks: Tensor) -> Tensor:
    """Return the argmax (h, w) of `masks` (K, h, w), adjusted so that every slot has at least one cell."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    cell_labels = masks.argmax(0)
    slots, cells = linear_sum_assignment(masks.flatten(1).numpy(), maximize=True)
    cell_labels.view(-1)[cells] = torch.from_numpy(slots)
    return cell_labels


def upsample_labels(masks: Tensor, coarse: Tensor, pixels: Tensor) -> Tensor:
    """Return labels for uint8 `pixels` (3, H, W), from `masks` (K, h, w) of the image `coarse` (3, h, w) in 0..1.

    Pixels near a boundary are labeled by joint bilateral upsampling.
    """
    (_, height, width), (_, rows, columns) = pixels.shape, masks.shape
    coarse_labels = masks.max(0).indices[None].float()
    is_boundary = (F.max_pool2d(coarse_labels, 3, 1, 1) + F.max_pool2d(-coarse_labels, 3, 1, 1))[0] > 0
    labels = resize_labels(coarse_labels[0].short(), (width, height)).clone()
    boundary_pixels = resize_labels(is_boundary, (width, height)).nonzero()  # (M, 2)

    def compute_axis_terms(side: int, cells: int) -> tuple[Tensor, Tensor]:
        """For each pixel of one axis, its block of the four nearest cells, and half their squared distances."""
        centers = (torch.arange(side) + 0.5) * (cells / side) - 0.5
        first = centers.floor()
        return first.long() + 1, ((first[:, None] + torch.arange(-1, 3)) - centers[:, None]).square() / 2

    def unfold_blocks(maps: Tensor) -> Tensor:
        """The 4 x 4 cells (blocks, C, 16) of maps (C, h, w) that lie around each corner between cells."""
        return F.unfold(F.pad(maps, (2, 2, 2, 2), mode="replicate"), 4).T.contiguous().unflatten(1, (-1, 16))

    (row, row_costs), (column, column_costs) = compute_axis_terms(height, rows), compute_axis_terms(width, columns)
    row_costs, column_costs = row_costs.repeat_interleave(4, 1), column_costs.repeat(1, 4)
    cells = unfold_blocks(torch.arange(rows * columns).view(1, rows, columns).float())[:, 0].int()
    colors, cell_masks = unfold_blocks(coarse), masks.flatten(1).T.contiguous()
    for chunk in boundary_pixels.split(_CHUNK_PIXELS):
        y, x = chunk.unbind(1)
        block = row[y] * (columns + 1) + column[x]
        differences = colors.index_select(0, block).sub_(pixels[:, y, x].T[..., None] / 255).abs_().sum(1)  # (M, 16)
        costs = row_costs.index_select(0, y) + column_costs.index_select(0, x)
        weights = costs.add_(differences, alpha=1 / (6 * _COLOR_SCALE)).neg_().softmax(1)
        votes = F.embedding_bag(cells.index_select(0, block), cell_masks, mode="sum", per_sample_weights=weights)
        labels[y, x] = votes.max(1).indices.short()
    return labels
