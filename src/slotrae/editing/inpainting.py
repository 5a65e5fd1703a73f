"""Fills a hole with the image's own pixels: donors are found at a bounded resolution, and copied at the full one."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from slotrae.data.images.raster import extract_region, split_into_strips
from slotrae.data.images.reader import to_image, to_tensor
from slotrae.data.types import Box
from slotrae.editing.blending import dilate_mask, extrapolate_image, match_colour, resize_maps
from slotrae.editing.line_extension import extend_lines
from slotrae.editing.patch_matching import LUMA_CHROMA_BASIS, OffsetField, SynthesisGuide, compute_offset_field
from slotrae.editing.surface_extension import extend_surfaces
from slotrae.segmentation.geometry import (
    compute_bounding_box,
    compute_cell_coverage,
    get_box_size,
    get_size,
    resize_and_crop,
    scale_box,
)
from slotrae.segmentation.objects import subtract_mean_token

_CONTEXT_FRACTION = 0.4  # of the image's longer side: how far from the hole's box donors are searched
_MAX_WORKING_PIXELS = 200_000
_MAX_WORKING_HOLE_PIXELS = 40_000
_MAX_ASPECT_RATIO = 16  # a longer region is processed at a lower resolution
_MAX_GUIDE_PIXELS = 60_000
_TOKEN_COMPONENTS = 12
_MIN_SIMILARITY = 0.28  # the cosine to the removed object's mean token, above which a token shows a similar object
_SURROUNDINGS_QUANTILE = 0.6
_SIMILARITY_MARGIN = 0.1
_MAX_DEVIATION = 2.0
_BLEND_SHARPNESS = 2.0  # above 1, fewer pixels average two donors, which would weaken their grain

Fill = Callable[[Box], Image.Image]


class HolePrediction(NamedTuple):
    """What the networks predict for an image with a hole. Each map spans the whole image."""

    tokens: Tensor  # (h, w, C), sampled in the hole
    excluded: Tensor  # (h, w) booleans: objects like the removed one
    pixels: Tensor  # (3, H, W), decoded from `tokens`


def find_similar_tokens(features: Tensor, masked_features: Tensor, vacated_mask: Tensor) -> Tensor:
    """Return which (h, w) of `masked_features` (h, w, C) resemble the object of `features` in `vacated_mask` (H, W).

    They must resemble it more than most of its surroundings do, since it may be background, or part of a larger object.
    `masked_features` are encoded without the object, whose features would otherwise leak into its surroundings.
    """
    coverage = compute_cell_coverage(vacated_mask, features.shape[:2])
    surroundings = dilate_mask(coverage > 0, 1) & (coverage == 0)
    if not surroundings.any():
        return surroundings
    unit, masked_unit = (F.normalize(subtract_mean_token(each), dim=-1) for each in (features, masked_features))
    similarity = masked_unit @ F.normalize((unit * coverage[..., None] ** 2).sum((0, 1)), dim=0)
    threshold = similarity[surroundings].quantile(_SURROUNDINGS_QUANTILE) + _SIMILARITY_MARGIN
    return similarity > threshold.clamp(min=_MIN_SIMILARITY)


def inpaint_hole(image: Image.Image, hole: Tensor, prediction: HolePrediction, seed: int) -> Fill:
    """Return a function from a window of `image` to its fill, which is valid inside `hole`.

    `hole` is a non-empty mask (h, w) over the image, at its size or smaller. No pixel inside it is read.
    """
    cells = compute_bounding_box(hole, math.ceil(_CONTEXT_FRACTION * max(hole.shape)))
    box = scale_box(cells, get_size(hole), image.size)
    context_hole = hole[cells[1] : cells[3], cells[0] : cells[2]]
    pixel_count = min(_MAX_WORKING_PIXELS, _MAX_WORKING_HOLE_PIXELS / float(context_hole.float().mean()))
    shape = _limit_shape(get_box_size(box)[::-1], pixel_count)
    # A box filter reads no pixel beyond a working pixel's own area, so masking afterwards hides the whole hole.
    pixels = to_tensor(image.resize(shape[::-1], Image.Resampling.BOX, box)) / 255
    working_hole = resize_maps(context_hole, shape) > 0
    if working_hole.all():
        return partial(resize_and_crop, to_image(prediction.pixels), image.size)
    pixels = extrapolate_image(pixels, (~working_hole).float()).where(working_hole, pixels)

    guide = _build_guide(pixels, working_hole, prediction, partial(_crop_maps, box=box, size=image.size))
    left, top, right, bottom = scale_box(compute_bounding_box(hole, 1), get_size(hole), image.size)
    hole_box = left - box[0], top - box[1], right - box[0], bottom - box[1]  # relative to `box`
    if field := compute_offset_field(pixels, working_hole, guide, seed):
        fill = _render_field(image, box, field, hole_box)
    else:
        fill = resize_and_crop(to_image(guide.estimate), get_box_size(box), hole_box)
    return lambda window: extract_region(fill, (window[0] - left, window[1] - top, window[2] - left, window[3] - top))


def _limit_shape(shape: tuple[int, ...], pixel_count: float) -> tuple[int, int]:
    """The longer side is bounded too, since the cost of tracing rays grows with its square."""
    scale = min(1, math.sqrt(pixel_count / math.prod(shape)), math.sqrt(_MAX_ASPECT_RATIO * pixel_count) / max(shape))
    return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))


def _crop_maps(maps: Tensor, shape: tuple[int, int], box: Box, size: tuple[int, int]) -> Tensor:
    """Resample to `shape` the part of `maps` (C, h, w) that is in `box` of an image of `size`."""
    (left, top), (right, bottom) = (torch.tensor(box).view(2, 2) / torch.tensor(size)).tolist()
    transform = torch.tensor([[[right - left, 0, left + right - 1], [0, bottom - top, top + bottom - 1]]])
    grid = F.affine_grid(transform, [1, 1, *shape], align_corners=False)
    return F.grid_sample(maps[None].float(), grid, padding_mode="border", align_corners=False)[0]


def _build_guide(
    pixels: Tensor, hole: Tensor, prediction: HolePrediction, crop: Callable[[Tensor, tuple[int, int]], Tensor]
) -> SynthesisGuide:
    shape = _limit_shape(hole.shape, _MAX_GUIDE_PIXELS)
    pixels, hole = resize_maps(pixels, shape), resize_maps(hole, shape) > 0
    excluded = (2 * crop(prediction.excluded[None], shape)[0] - 0.2).clamp(0, 1)
    lines, known = extend_lines(pixels, hole), (~hole).float()
    tokens = crop(_project_tokens(prediction.tokens), shape)
    surfaces = extend_surfaces(pixels, tokens, excluded, hole)
    smooth = surfaces.colours.lerp(lines.colours, lines.confidence)
    # The decoder may deviate from the smooth fill only as much as the surroundings vary, in luma and in chroma
    # separately. A plain background thus stays plain, and a grey one grey.
    decoded = match_colour(crop(prediction.pixels, shape), pixels, known)
    detail = pixels - resize_maps(resize_maps(pixels, _limit_shape(shape, math.prod(shape) / 64)), shape)
    detail, deviation = (torch.einsum("ij,jhw->ihw", LUMA_CHROMA_BASIS, each) for each in (detail, decoded - smooth))
    limit = _MAX_DEVIATION * extrapolate_image(detail.abs(), known).clamp(min=0)
    estimate = smooth + torch.einsum("ji,jhw->ihw", LUMA_CHROMA_BASIS, deviation.clamp(-limit, limit))
    estimate, tokens = estimate.lerp(smooth, surfaces.confidence), tokens.lerp(surfaces.tokens, surfaces.confidence)
    return SynthesisGuide(estimate, surfaces.confidence, tokens, excluded, lines)


def _project_tokens(tokens: Tensor) -> Tensor:
    """Map `tokens` (h, w, C) to unit vectors (D, h, w) of their first principal components."""
    unit = F.normalize(tokens - tokens.mean((0, 1)), dim=-1).flatten(0, 1)
    variances, components = torch.linalg.eigh(unit @ unit.T)
    projected = (components * variances.clamp(min=0).sqrt())[:, -_TOKEN_COMPONENTS:]
    return F.normalize(projected, dim=1).T.unflatten(1, tokens.shape[:2])


def _render_field(image: Image.Image, box: Box, field: OffsetField, window: Box) -> Image.Image:
    """Return the fill in `window`, which is relative to the `box` of `image` that `field` spans."""
    samples = np.empty((*get_box_size(box)[::-1], 3), np.uint8)
    for strip in split_into_strips(box):  # converting the whole box at once would hold three copies
        samples[strip[1] - box[1] : strip[3] - box[1]] = np.asarray(extract_region(image, strip))
    fill = Image.new("RGB", get_box_size(window))
    for strip in split_into_strips(window):
        fill.paste(_copy_donors(samples, field, strip), (0, strip[1] - window[1]))
    return fill


def _copy_donors(samples: NDArray[np.uint8], field: OffsetField, window: Box) -> Image.Image:
    """Return `window` of the fill for `samples` (H, W, 3). Each pixel blends the donors of its four nearest targets."""
    height, width = samples.shape[:2]
    offsets = (field.offsets * torch.tensor([height, width])).round().int()
    steps, shifts = offsets[..., 0] * width + offsets[..., 1], field.colour_shifts * 255
    y, x = torch.arange(window[1], window[3], dtype=torch.int32), torch.arange(window[0], window[2], dtype=torch.int32)

    def get_taps(positions: Tensor, axis: int) -> list[tuple[Tensor, Tensor]]:
        """The indices of the targets before and after each position, with their weights."""
        cells = ((positions + 0.5) * field.shape[axis] / samples.shape[axis] - 0.5) / field.stride
        weight = ((cells - cells.floor() - 0.5) * _BLEND_SHARPNESS + 0.5).clamp(0, 1)
        return [
            ((cells.floor().long() + step).clamp(0, steps.shape[axis] - 1), each)
            for step, each in enumerate([1 - weight, weight])
        ]

    total, positions = torch.zeros(len(y), len(x), 3), y[:, None] * width + x
    for (rows, row_weights), (columns, column_weights) in product(get_taps(y, 0), get_taps(x, 1)):
        indices = positions + steps.index_select(1, columns).index_select(0, rows)
        donors = torch.from_numpy(samples.reshape(-1, 3).take(indices.numpy(), 0, mode="clip"))
        colours = shifts.index_select(1, columns).index_select(0, rows).add_(donors)
        total.addcmul_(colours, row_weights.outer(column_weights)[..., None])
    return Image.fromarray(total.round_().clamp_(0, 255).byte().numpy())
