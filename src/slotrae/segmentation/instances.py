"""Finds the connected objects of an image: scores its proposals, suppresses duplicates and outlines the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import compute_grid
from slotrae.data.types import Box, Size
from slotrae.errors import SettingsError
from slotrae.nn.scorer import InstanceScorer, apply_probe
from slotrae.segmentation.components import label_components, remove_specks
from slotrae.segmentation.geometry import (
    compute_bounding_box,
    compute_pairwise_iou,
    get_box_size,
    get_size,
    paste_scaled_mask,
    resize_labels,
    scale_box,
)
from slotrae.segmentation.instance_proposals import InstanceProposals, propose_instances
from slotrae.segmentation.token_view import TokenView, center_tokens
from slotrae.segmentation.view_encoder import FeatureNetwork, ViewEncoder

DEFAULT_MIN_SCORE = 0.37
MAX_INSTANCE_COUNT = 100
_MAX_GRID_SIDE = 40  # larger grids are pooled, since clustering is quadratic in the token count
_MAX_IOU = 0.6  # above it, the lower-scored of two proposals is a duplicate
_NESTING_PENALTY = 0.4  # the share of its score that a proposal loses for lying inside or around a better one
_MAX_HOLE_FRACTION = 0.02  # of a mask's area; smaller holes are filled


class ScoringNetwork(FeatureNetwork, Protocol):
    """The part of `SlotNetwork` that instances use."""

    scorer: InstanceScorer | None


@dataclass(frozen=True, eq=False)
class Instance:
    """One connected object, from `SlotRAE.find_instances`."""

    box: Box
    """(left, top, right, bottom) around the mask, in pixels of the image; right and bottom are exclusive."""
    score: float
    """From 0 to 1, higher if the mask is more likely one whole object. It ranks, and is not a probability."""
    slot: int
    """The number of the slot that covers most of the mask."""
    descriptor: Tensor = field(repr=False)
    """(C,) unit vector: the mean backbone token under the mask. The dot product of two is their similarity."""
    outline: Tensor = field(repr=False)
    """(h, w) booleans: the mask inside `box`, at a bounded resolution."""
    image_size: Size
    """The image's (width, height)."""

    @property
    def mask(self) -> Tensor:
        """(H, W) booleans at the image's size. Each access computes it again, so an instance stays small."""
        mask = torch.zeros(self.image_size[::-1], dtype=torch.bool)
        paste_scaled_mask(mask, self.outline, self.box)
        return mask


class InstanceFinder:
    """Works on the standardised `tokens` (h, w, C) of the whole `image`, and its slots' label map `layout`."""

    def __init__(self, network: ScoringNetwork, image: Image.Image, tokens: Tensor, layout: Tensor) -> None:
        if tokens[..., 0].numel() > _MAX_GRID_SIDE**2:
            grid = compute_grid(tokens.shape[1] / tokens.shape[0], _MAX_GRID_SIDE)
            tokens = F.adaptive_avg_pool2d(tokens.float().movedim(2, 0), grid).movedim(0, 2)
        self._network, self._image, self._tokens, self._layout = network, image, tokens, layout
        self._grid = (tokens.shape[0], tokens.shape[1])
        self._semantic = network.features.get_semantic_channels(tokens).flatten(0, 1).float()  # (N, C)
        self._scorer = network.scorer if network.scorer is not None and network.scorer.probe.any() else None

    @torch.no_grad()
    def find_instances(self, min_score: float) -> list[Instance]:
        if not (isinstance(min_score, Real) and 0 <= min_score <= 1):
            raise SettingsError(f"min_score={min_score!r} is out of range; expected a number from 0 to 1")
        view = ViewEncoder(self._network, self._image, self._tokens).encode_image(fast=True)
        proposals = propose_instances(self._semantic, view.cues, view.grid, self._network.grouper.config.cue_sharpness)
        kept = suppress_duplicates(proposals.regions, self.score_proposals(proposals), min_score)
        instances = (self._build_instance(view, proposals.probabilities[index], score) for index, score in kept)
        return [instance for instance in instances if instance]

    def score_slots(self, numbers: Sequence[int]) -> dict[int, float]:
        """Return the mean objectness of each slot's pixels."""
        objectness = resize_labels(self._compute_objectness().view(self._grid), get_size(self._layout)).flatten()
        labels, count = self._layout.flatten(), max(numbers) + 1
        means = labels.bincount(objectness.double(), count) / labels.bincount(minlength=count).clamp(min=1)
        return {number: float(means[number]) for number in numbers}

    def score_proposals(self, proposals: InstanceProposals) -> Tensor:
        """Return scores (P,) in 0..1: a fixed rule's, combined with the scorer's if there is one."""
        regions, surroundings, _, statistics = proposals
        inner, outer = F.normalize(torch.stack([regions, surroundings]), p=1, dim=2) @ self._compute_objectness()
        isolation = 1 - 0.7 * outer  # low for a part, which the rest of its object surrounds
        distinctness = ((statistics.stability + 0.02) * statistics.contrast.clamp(min=0)).sqrt()
        scores = inner * isolation * distinctness * statistics.area.clamp(max=1) ** 0.25
        if self._scorer is None:
            return scores.clamp(max=1).sqrt()  # so that `DEFAULT_MIN_SCORE` has about the same precision
        inputs = (self._semantic, regions, surroundings, torch.stack(statistics, 1))
        with self._network.use_precision():
            logits = self._scorer(*(each[None].to(self._network.device) for each in inputs))[0]
        # These factors help only with a trained probe, and with cues that spread over a group of objects.
        scores *= isolation * (statistics.cue_spread + 0.005) ** -0.25 * statistics.border_contact**-0.2
        return (scores**0.25 * logits.sigmoid().cpu() ** 0.2).clamp(max=1)

    def _compute_objectness(self) -> Tensor:
        """Return a value (N,) in 0..1 for each token. Without a scorer, it is low if similar ones lie on the border."""
        if self._scorer is not None:
            return apply_probe(self._scorer.probe.float().cpu(), self._semantic)
        border = torch.ones(self._grid)
        border[1:-1, 1:-1] = 0
        tokens = center_tokens(self._semantic)
        similar_on_border = (10 * tokens @ tokens.T).softmax(1) @ border.flatten()
        return (1 - 0.7 * (similar_on_border / border.mean()).sqrt()).clamp(min=0.05)

    def _build_instance(self, view: TokenView, probability: Tensor, score: float) -> Instance | None:
        """Return None if the region vanishes when its edge moves to the image's edges."""
        outline, window = view.compute_outline(probability)
        if not outline.any():
            return None
        outline = _clean_outline(outline)
        left, top, right, bottom = cells = compute_bounding_box(outline)
        x0, y0, x1, y1 = scale_box(cells, get_size(outline), get_box_size(window))
        box = (window[0] + x0, window[1] + y0, window[0] + x1, window[1] + y1)
        outline = outline[top:bottom, left:right].clone()
        descriptor = F.normalize((probability > 0.5).float() @ self._semantic, dim=0)
        return Instance(box, score, self._find_slot(outline, box), descriptor, outline, self._image.size)

    def _find_slot(self, outline: Tensor, box: Box) -> int:
        """Sample the layout at the pixels of `outline`, so that the cost does not depend on the image's size."""
        (width, height), (columns, rows) = get_box_size(box), get_size(outline)
        x, y = columns / width, rows / height
        size, left, top = (
            (round(x * self._image.width), round(y * self._image.height)),
            int(x * box[0]),
            int(y * box[1]),
        )
        return int(
            resize_labels(self._layout, size, (left, top, left + columns, top + rows))[outline].bincount().argmax()
        )


def suppress_duplicates(regions: Tensor, scores: Tensor, min_score: float) -> list[tuple[int, float]]:
    """Return the indices of the `regions` (P, N) to keep, with their final scores, which descend to `min_score`."""
    iou, areas = compute_pairwise_iou(regions, regions), regions.sum(1)
    nesting = iou / (1 + iou) * (areas + areas[:, None]) / areas.minimum(areas[:, None])  # of the smaller one's area
    limits = (scores * (1 - _NESTING_PENALTY * nesting)).masked_fill(iou > _MAX_IOU, -1)
    kept: list[tuple[int, float]] = []
    while len(kept) < min(len(scores), MAX_INSTANCE_COUNT) and (score := float(scores.max())) >= min_score:
        kept.append((index := int(scores.argmax()), score))
        scores = scores.minimum(limits[index])
    return kept


def _clean_outline(outline: Tensor) -> Tensor:
    """Return the largest component of a non-empty `outline` (h, w), without small holes."""
    labels = outline.numpy().astype(np.int16)
    components, is_inside = label_components(remove_specks(labels, _MAX_HOLE_FRACTION * labels.sum()))
    return torch.from_numpy(components == (np.bincount(components.ravel()) * is_inside).argmax())
