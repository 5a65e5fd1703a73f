"""Coarse-to-fine patch synthesis: PatchMatch (Barnes et al., 2009) with the voting of Wexler et al. (2007).

A target is a patch that overlaps the hole, and its donor is the patch outside the hole that supplies its pixels.
"""

import math
from bisect import bisect
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.editing.blending import dilate_mask, extrapolate_image, resize_maps
from slotrae.editing.line_extension import ExtendedLines
from slotrae.segmentation.geometry import unravel_indices

LUMA_CHROMA_BASIS = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))  # orthonormal rows, over RGB
_PATCH_RADIUS = 3
_COARSEST_HOLE_RADIUS = 8  # pixels
_COARSEST_SIDE = 32
_LEVELS_PER_OCTAVE = 1.3
_MIN_DONOR_COUNT = 20
_MAX_EXHAUSTIVE_PAIRS = 6e6  # of targets and donors
_ITERATIONS, _FINEST_ITERATIONS = 4, 2
_STRIDE_THRESHOLDS = (600, 6000)  # the hole's pixel counts from which targets are 2, and 3, pixels apart
_SEARCH_RADII = (1, 3, 10, 40)
_TEXTURE_FLOOR = 0.002
_LINE_SAMPLE_COUNT = 4
_LINE_OPACITY = 0.6  # with which the extended lines are drawn into the estimate before each search
_GUIDE_OPACITY = 0.6  # likewise for the guide's colours, at the levels where the hole has at most this many pixels:
_GUIDED_PIXEL_COUNT = 1500
_COLOUR_SHIFT_SCALE = 0.15  # a larger difference indicates another surface, not other lighting, and is damped

# The terms of a match's cost, relative to the squared colour distance of two patches.
_TEXTURE_WEIGHT = 3.5  # of the local gradient magnitude, without which smooth donors win and the fill blurs
_TOKEN_WEIGHT = 0.8
_COHERENCE_COST = 0.09  # for each adjacent target with another offset
_REUSE_COST = 0.04  # for each further copy of a donor's pixels, since repetition shows as a pattern
_EXCLUSION_COST = 3.0
_DISTANCE_COST = 0.4  # for a horizontal offset of the image's side; a vertical one changes the depth, and costs twice
_NOISE_COST = 0.05  # makes the coarsest level depend on the seed
_MISALIGNMENT_COST = 0.4  # for a donor that is not on its target's line, in full from the distance below
_ALIGNMENT_TOLERANCE = 4  # pixels


class SynthesisGuide(NamedTuple):
    """What is known about a hole's content. Each map spans the image, at a resolution of its own."""

    estimate: Tensor  # (3, h, w) colours that start the coarsest level
    confidence: Tensor  # (h, w) in 0..1, of `estimate`
    tokens: Tensor  # (D, h, w) unit vectors; a donor's should be near its target's
    excluded: Tensor  # (h, w) in 0..1: a donor only if there is no other
    lines: ExtendedLines


class OffsetField(NamedTuple):
    """The donors of a grid of targets. That of row i and column j is centred on the pixel (i, j) * `stride`."""

    offsets: Tensor  # (rows, columns, 2) as (y, x), from a target to its donor, in fractions of the image's sides
    colour_shifts: Tensor  # (rows, columns, 3), added to the donor
    stride: int
    shape: tuple[int, int]  # of the image in which the donors were found


def compute_offset_field(image: Tensor, hole: Tensor, guide: SynthesisGuide, seed: int) -> OffsetField | None:
    """Find donors for `hole` (H, W) in `image` (3, H, W), or return None if it leaves too few whole patches.

    `image` must hold a smooth fill in the hole, since downscaling mixes it into the pixels around.
    """
    from scipy.ndimage import distance_transform_edt  # slow to import, and only edits need it

    generator = torch.Generator().manual_seed(int(seed) % 2**63)
    radius = np.max(distance_transform_edt(hole.numpy()))
    min_scale = min(1, max(_COARSEST_HOLE_RADIUS / radius, _COARSEST_SIDE / min(hole.shape)))
    scales = np.geomspace(1, min_scale, math.ceil(-math.log2(min_scale) * _LEVELS_PER_OCTAVE) + 1)[::-1]
    channels = torch.cat([image, _compute_texture(image, hole)])
    field = estimate = None
    for scale in scales:
        shape = round(len(hole) * scale), round(hole.shape[1] * scale)
        level_hole = resize_maps(hole, shape) > 0
        # A donor's patch lies wholly inside the image and outside the hole.
        is_donor = ~dilate_mask(F.pad(level_hole, [1] * 4, value=True), _PATCH_RADIUS)[1:-1, 1:-1]
        if is_donor.sum() < _MIN_DONOR_COUNT:
            continue
        level = _Level(resize_maps(channels, shape), level_hole, is_donor, guide)
        if field is None or estimate is None:
            level.start_from_guide(guide.estimate, generator)
        else:
            level.start_from_field(field, estimate)
        for _ in range(_FINEST_ITERATIONS if scale == 1 else _ITERATIONS):
            level.search_donors(generator)
            level.vote_colours()
        field, estimate = level.get_field(), level.get_estimate()
    return field


class _Level:
    """One resolution. Positions are indices into the flattened image, and maps are (H * W, channels)."""

    def __init__(self, channels: Tensor, hole: Tensor, is_donor: Tensor, guide: SynthesisGuide) -> None:
        self.shape = height, width = hole.shape[0], hole.shape[1]
        self.stride = stride = 1 + bisect(_STRIDE_THRESHOLDS, int(hole.sum()))
        self.is_donor = is_donor
        self.known = _flatten_maps(channels)
        self.estimate = self.known.clone()
        self.hole_pixels = hole.flatten().nonzero()[:, 0]

        self.is_target = dilate_mask(hole, _PATCH_RADIUS)[::stride, ::stride]
        rows, columns = self.is_target.nonzero().T
        self.targets = (rows * width + columns) * stride  # (T,)
        self.donors = self.targets  # (T,), set by the start methods
        self.colour_shifts = torch.zeros(len(rows), 3)
        self.nearest_target = (self.is_target.flatten().cumsum(0) - 1)[_find_nearest(self.is_target)]
        steps = torch.tensor([(0, 1), (1, 0), (0, -1), (-1, 0)])
        dy, dx = torch.cat([steps, 4 * steps]).T[..., None]
        self.neighbours = self.nearest_target[  # (8, T), the adjacent ones first
            (rows + dy).clamp(0, len(self.is_target) - 1), (columns + dx).clamp(0, self.is_target.shape[1] - 1)
        ]

        dy, dx = torch.cartesian_prod(*[torch.arange(-_PATCH_RADIUS, _PATCH_RADIUS + 1)] * 2).T
        self.patch_steps = dy * width + dx  # (P,)
        y, x = rows[:, None] * stride + dy, columns[:, None] * stride + dx
        self.target_pixels = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)  # (T, P)
        self.vote_weights = (-(dy**2 + dx**2) / 5).exp()[:, None]  # (P, 1)
        self.vote_totals = self._sum_votes(self.vote_weights.expand(len(rows), -1, -1))

        tokens = _flatten_maps(resize_maps(guide.tokens, self.shape)) * math.sqrt(_TOKEN_WEIGHT)
        patches = F.conv2d(channels[None], _create_patch_basis(), padding=_PATCH_RADIUS)[0]
        self.descriptors = torch.cat([patches.flatten(1).T, tokens], 1)
        self.target_tokens = tokens[self.targets]
        self.donor_costs = (
            (_EXCLUSION_COST * resize_maps(guide.excluded, self.shape)).masked_fill(~is_donor, torch.inf).flatten()
        )
        opacity = _GUIDE_OPACITY * min(1, _GUIDED_PIXEL_COUNT / len(self.hole_pixels))
        lines = self._premultiply_colours(guide.lines.colours, _LINE_OPACITY * guide.lines.confidence)
        self.overlay = lines + (1 - lines[:, 3:]) * self._premultiply_colours(
            guide.estimate, opacity * guide.confidence
        )
        cosine, sine = _flatten_maps(resize_maps(guide.lines.orientation, self.shape))[self.targets].T
        angles = torch.atan2(sine, cosine) / 2
        self.line_directions = torch.stack([angles.sin(), angles.cos()])  # (2, T) as (y, x)
        self.misalignment_costs = _MISALIGNMENT_COST * (3 * cosine.hypot(sine)).clamp(max=1)  # (T,)

    def start_from_guide(self, colours: Tensor, generator: torch.Generator) -> None:
        self.estimate[self.hole_pixels, :3] = _flatten_maps(resize_maps(colours, self.shape))[self.hole_pixels]
        noise = resize_maps(torch.rand(6, 6, generator=generator), self.shape)
        self.donor_costs = self.donor_costs + _NOISE_COST * noise.flatten()
        self.donors = self._search_exhaustively(self._describe_targets(), self.donor_costs)

    def start_from_field(self, field: OffsetField, estimate: Tensor) -> None:
        shape = torch.tensor(self.shape)
        positions = unravel_indices(self.targets, self.shape[1])
        cells = (((positions + 0.5) * torch.tensor(field.shape) / shape - 0.5) / field.stride).round().long()
        rows, columns = cells.clamp(min=0).minimum(torch.tensor(field.offsets.shape[:2]) - 1).T
        y, x = (positions + (field.offsets[rows, columns] * shape).round().long()).clamp(min=0).minimum(shape - 1).T
        self.donors = _find_nearest(self.is_donor)[y, x]
        self.estimate[self.hole_pixels] = _flatten_maps(resize_maps(estimate, self.shape))[self.hole_pixels]
        self.vote_colours()

    def search_donors(self, generator: torch.Generator) -> None:
        """Try the neighbours' offsets, and random positions near each donor and along the target's line."""
        targets, width = self._describe_targets(), self.shape[1]
        usage = torch.bincount(self.donors, minlength=len(self.known)).view(1, *self.shape) * float(self.stride**2)
        usage = F.avg_pool2d(F.avg_pool2d(usage, (1, 5), 1, (0, 2)), (5, 1), 1, (2, 0)).flatten()
        donor_costs = self.donor_costs + _REUSE_COST * (usage - 1).clamp(min=0)

        def keep_best(candidates: Tensor) -> None:
            candidates = torch.cat([self.donors[None], candidates]).clamp(0, len(self.known) - 1)  # (M, T)
            costs = (F.embedding(candidates, self.descriptors) - targets).square_().sum(2) + donor_costs[candidates]
            adjacent_offsets = (self.donors - self.targets)[self.neighbours[:4]]
            costs += _COHERENCE_COST * ((candidates - self.targets)[:, None] != adjacent_offsets).sum(1)
            y, x = candidates // width - self.targets // width, candidates % width - self.targets % width
            costs += _DISTANCE_COST / max(self.shape) * (4 * y**2 + x**2).sqrt()
            distance = y * self.line_directions[1] - x * self.line_directions[0]  # from the line through the target
            costs += self.misalignment_costs * (distance.abs() / _ALIGNMENT_TOLERANCE).clamp(max=1)
            self.donors = candidates.gather(0, costs.min(0, keepdim=True).indices)[0]

        if len(self.targets) * len(self.known) <= _MAX_EXHAUSTIVE_PAIRS:
            keep_best(self._search_exhaustively(targets, donor_costs)[None])
        noise = 2 * torch.rand(2, len(_SEARCH_RADII), len(targets), generator=generator) - 1
        dy, dx = (noise * torch.tensor(_SEARCH_RADII)[:, None]).round().long()
        distances = (torch.rand(_LINE_SAMPLE_COUNT, 1, len(targets), generator=generator) - 0.5) * max(self.shape)
        line_y, line_x = (distances * self.line_directions).round().long().unbind(1)
        keep_best(torch.cat([self.donors + dy * width + dx, self.targets + line_y * width + line_x]))
        for neighbours in (self.neighbours[4:], self.neighbours[:4], self.neighbours[:4]):
            keep_best(self.targets + (self.donors - self.targets)[neighbours])

    def vote_colours(self) -> None:
        """Set each pixel of the hole to the weighted mean of the donors that cover it."""
        patches = F.embedding(self.donors[:, None] + self.patch_steps, self.known)  # (T, P, 5)
        difference = (F.embedding(self.target_pixels, self.estimate) - patches).mean(1)
        self.colour_shifts = difference[:, :3] / (
            1 + difference[:, :3].square().sum(1, keepdim=True) / _COLOUR_SHIFT_SCALE**2
        )
        self.colour_shifts *= patches[:, len(self.patch_steps) // 2, 3:].any(
            1, keepdim=True
        )  # plain colours stay exact
        patches += F.pad(self.colour_shifts, (0, 2))[:, None]
        self.estimate[self.hole_pixels] = self._sum_votes(patches * self.vote_weights) / self.vote_totals

    def get_field(self) -> OffsetField:
        donors, targets = (unravel_indices(each, self.shape[1]) for each in (self.donors, self.targets))
        offsets = (donors - targets) / torch.tensor(self.shape)
        return OffsetField(
            offsets[self.nearest_target], self.colour_shifts[self.nearest_target], self.stride, self.shape
        )

    def get_estimate(self) -> Tensor:
        return self.estimate.T.reshape(-1, *self.shape)

    def _premultiply_colours(self, colours: Tensor, opacity: Tensor) -> Tensor:
        """Return RGBA (M, 4) for the hole's pixels, from `colours` (3, h, w) and `opacity` (h, w)."""
        return _flatten_maps(resize_maps(torch.cat([colours * opacity, opacity[None]]), self.shape))[self.hole_pixels]

    def _describe_targets(self) -> Tensor:
        """Draw the guide into the estimate, and return the targets' descriptors (T, D)."""
        colours = self.estimate[self.hole_pixels, :3]
        self.estimate[self.hole_pixels, :3] = colours * (1 - self.overlay[:, 3:]) + self.overlay[:, :3]
        patches = F.embedding(self.target_pixels, self.estimate).flatten(1)
        return torch.cat([patches @ _create_patch_basis().permute(0, 2, 3, 1).flatten(1).T, self.target_tokens], 1)

    def _search_exhaustively(self, targets: Tensor, donor_costs: Tensor) -> Tensor:
        candidates = self.is_donor.flatten().nonzero()[:, 0]
        candidates = candidates[:: math.ceil(len(candidates) * len(targets) / _MAX_EXHAUSTIVE_PAIRS)]
        descriptors = self.descriptors[candidates]
        costs = torch.addmm(descriptors.square().sum(1) + donor_costs[candidates], targets, descriptors.T, alpha=-2)
        return candidates[costs.numpy().argmin(1)]  # several times faster than PyTorch's

    def _sum_votes(self, votes: Tensor) -> Tensor:
        """Sum `votes` (T, P, C) over the targets that cover each pixel of the hole."""
        indices = self.target_pixels.flatten()
        sums = [indices.bincount(channel.flatten(), len(self.known))[self.hole_pixels] for channel in votes.unbind(2)]
        return torch.stack(sums, 1)


def _compute_texture(image: Tensor, hole: Tensor) -> Tensor:
    """Return the local mean (2, H, W) of the gradient magnitudes in x and y, extrapolated into `hole`."""
    grey = image.mean(0, keepdim=True)
    gradients = torch.cat([F.pad(grey.diff(dim=2).abs(), (0, 1)), F.pad(grey.diff(dim=1).abs(), (0, 0, 0, 1))])
    texture = F.avg_pool2d(gradients, 5, 1, 2, count_include_pad=False) if min(hole.shape) > 4 else gradients
    is_affected = dilate_mask(hole, 2)
    # A geometric mean, or one strong edge beside the hole would request busy patches for all of it.
    extrapolated = extrapolate_image((texture / _TEXTURE_FLOOR).log1p(), (~is_affected).float()).expm1()
    return (_TEXTURE_FLOOR * extrapolated).where(is_affected, texture)


@cache
def _create_patch_basis() -> Tensor:
    """Return filters (D, 5, side, side): the low DCT frequencies of luma, chroma and texture.

    Distances between their responses approximate those between patches, at a tenth of the length.
    """
    side = 2 * _PATCH_RADIUS + 1
    cosines = F.normalize(torch.cos(math.pi * torch.arange(side)[:, None] * (torch.arange(side) + 0.5) / side))
    mixtures = F.pad(LUMA_CHROMA_BASIS, (0, 2))
    filters = [_TEXTURE_WEIGHT * mixture[:, None, None] * cosines[0].outer(cosines[0]) for mixture in torch.eye(5)[3:]]
    for mixture, frequency_count in zip(mixtures, (5, 2, 2), strict=True):
        filters += [
            mixture[:, None, None] * cosines[u].outer(cosines[v])
            for u in range(frequency_count)
            for v in range(frequency_count - u)
        ]
    return torch.stack(filters)


def _flatten_maps(maps: Tensor) -> Tensor:
    return maps.flatten(1).T.contiguous()


def _find_nearest(mask: Tensor) -> Tensor:
    """Return the flat index (H, W) of each pixel's nearest pixel in `mask` (H, W)."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and only edits need it

    rows, columns = torch.from_numpy(
        np.asarray(distance_transform_edt(~mask.numpy(), return_distances=False, return_indices=True))
    ).long()
    return rows * mask.shape[1] + columns
