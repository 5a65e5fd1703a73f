"""The default selector, which uses only a model's own features and the image's colors."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotrae.data.types import Box
from slotrae.segmentation.attachments import add_attachments
from slotrae.segmentation.box_prior import compute_box_probability
from slotrae.segmentation.geometry import compute_bounding_box, compute_inner_distance, expand_box, get_box_size
from slotrae.segmentation.plain_background import snap_to_plain_background
from slotrae.segmentation.prompts import Pixel, Prompt
from slotrae.segmentation.proposals import (
    Proposals,
    find_distinct_regions,
    keep_connected,
    propose_corrections,
    propose_objects,
)
from slotrae.segmentation.selector import Selector
from slotrae.segmentation.token_view import TokenView
from slotrae.segmentation.view_encoder import FeatureNetwork, ViewEncoder

_BOX_MARGIN = 0.12
_CLICK_MARGIN = 0.3
_MIN_ZOOM = 3.3  # in area; below it, a crop's tokens are no finer than the whole image's
_GUIDE_EXPONENT = 1.5  # how strongly a crop's hypotheses must agree with the estimate that located the crop
_GUIDE_WEIGHT = 0.4
_TOKEN_SHARPNESS, _CUE_SHARPNESS = 6.0, 20.0
_MIN_AREA_RATIO = 1.5  # between the part, the object and the group
_MIN_PART_FRACTION = 0.08


class _Estimate(NamedTuple):
    view: TokenView
    probability: Tensor  # (N,)
    mask: Tensor  # (H, W)


class LabelFreeSelector(Selector):
    """Starts from the box or the first point, and then applies each click that the mask contradicts as a correction.

    `tokens` (h, w, C) are those of the whole image, if they are already computed.
    """

    def __init__(self, network: FeatureNetwork, image: Image.Image, tokens: Tensor | None = None) -> None:
        super().__init__(image)
        self._encoder = ViewEncoder(network, image, tokens)

    def propose_masks(self, prompt: Prompt, fast: bool) -> Iterator[Tensor]:
        """Yield the best mask; for a single click, larger and smaller ones; and last the best with its attachments."""
        estimate = self._select_box(prompt.box, fast) if prompt.box else self._select_point(prompt.points[0], fast)
        estimate = self._apply_corrections(estimate, prompt, fast)
        best = self._finish_mask(estimate.mask, prompt)
        yield best.clone()
        if len(prompt.points) == 1 and not (prompt.box or prompt.negative_points):
            for mask in self._propose_alternatives(estimate, prompt.points[0], fast):
                yield self._finish_mask(mask, prompt)
        yield add_attachments(self._encoder.encode_image(fast), best)

    def find_removed_region(self, mask: Tensor, click: Pixel, points: Sequence[Pixel], fast: bool) -> Tensor:
        """Treat `click` as a correction of `mask`, and return only the connected region that it removes."""
        window = expand_box(compute_bounding_box(mask), _CLICK_MARGIN, self.image.size)
        view = self._encode_window(window, fast)
        is_selected = view.compute_coverage(mask) > 0.5
        [index] = view.find_tokens([click])
        if not (positives := view.find_tokens((x, y) for x, y in points if mask[y, x])):
            # The object is assumed to be deep in the mask, and far from the click.
            depth = compute_inner_distance(is_selected.view(view.grid)).flatten()
            positives = [int((depth * (view.coordinates - view.coordinates[index]).norm(dim=1)).argmax())]
        is_kept = propose_corrections(view, is_selected, index, positives, [index]).compute_probability() > 0.5
        removed = keep_connected((is_selected & ~is_kept)[None], view.grid, [index])
        # Extended into unselected tokens, so that no rim of partly selected ones remains.
        dilated = F.max_pool2d(removed.view(1, *view.grid).float(), 5, 1, 2).flatten()
        return view.upsample_mask(torch.where(is_selected, removed[0], dilated))

    def _encode_window(self, window: Box, fast: bool) -> TokenView:
        """Return the view of `window` or, unless it is much smaller than the image, of the whole image."""
        is_small = _MIN_ZOOM * math.prod(get_box_size(window)) <= math.prod(self.image.size)
        return self._encoder.encode_crop(window, fast) if is_small else self._encoder.encode_image(fast)

    def _select_box(self, box: Box, fast: bool) -> _Estimate:
        view = self._encoder.encode_crop(expand_box(box, _BOX_MARGIN, self.image.size), fast)
        probability = compute_box_probability(view, box)
        return _Estimate(view, probability, _clip_mask(view.upsample_mask(probability), box))

    def _select_point(self, point: Pixel, fast: bool) -> _Estimate:
        def propose(view: TokenView) -> Proposals:
            return propose_objects(view, *view.find_tokens([point]))

        return self._estimate_mask(self._encoder.encode_image(fast), propose, [point], fast)

    def _apply_corrections(self, estimate: _Estimate, prompt: Prompt, fast: bool) -> _Estimate:
        """Apply each click at most once. One that the mask already satisfies stays pending, since it may change."""
        applied = [] if prompt.box else [prompt.points[0]]
        pending = [click for click in prompt.points + prompt.negative_points if click not in applied]
        while click := next(((x, y) for x, y in pending if estimate.mask[y, x] != ((x, y) in prompt.points)), None):
            pending.remove(click)
            applied.append(click)
            # Satisfied positive clicks also hold their region, so that a negative click does not remove it.
            held = [(x, y) for x, y in prompt.points if (x, y) in applied or estimate.mask[y, x]]
            positives = list(dict.fromkeys([*([_find_peak(estimate)] if prompt.box else []), *held]))
            negatives = [each for each in applied if each in prompt.negative_points]
            estimate = self._correct_mask(estimate, click, positives, negatives, fast)
        return estimate

    def _correct_mask(
        self, estimate: _Estimate, click: Pixel, positives: list[Pixel], negatives: list[Pixel], fast: bool
    ) -> _Estimate:
        def propose(view: TokenView) -> Proposals:
            mask = view.compute_coverage(estimate.mask) > 0.5
            [index] = view.find_tokens([click])
            return propose_corrections(view, mask, index, view.find_tokens(positives), view.find_tokens(negatives))

        required = [*positives, click]
        is_visible = len(estimate.view.find_tokens(required)) == len(required)
        return self._estimate_mask(
            estimate.view if is_visible else self._encoder.encode_image(fast), propose, required, fast
        )

    def _estimate_mask(
        self, view: TokenView, propose: Callable[[TokenView], Proposals], required: list[Pixel], fast: bool
    ) -> _Estimate:
        """Estimate on `view`, and again on a crop around the result and the pixels `required` if `view` fits badly."""
        guide = propose(view).compute_probability()
        is_likely = (guide > 0.35).index_fill(0, torch.tensor(view.find_tokens(required)), True)
        box = view.compute_pixel_box(compute_bounding_box(is_likely.view(view.grid)))
        window = expand_box(box, _CLICK_MARGIN, self.image.size)
        area = math.prod(get_box_size(window))
        is_fitting = view.contains_box(expand_box(box, 0, self.image.size)) and (
            _MIN_ZOOM * area > math.prod(get_box_size(view.window))
        )
        if fast or is_fitting:
            return _Estimate(view, guide, view.upsample_mask(guide))

        crop = self._encode_window(window, fast)
        guide = view.resample_values(guide[:, None], crop)[:, 0]
        proposals = propose(crop)
        logits = proposals.logits + _GUIDE_EXPONENT * proposals.compute_iou(guide).clamp(min=1e-3).log()
        probability = Proposals(proposals.regions, logits).compute_probability().lerp(guide, _GUIDE_WEIGHT)
        probability = crop.compute_affinity(_TOKEN_SHARPNESS, _CUE_SHARPNESS) @ probability
        return _Estimate(crop, probability, crop.upsample_mask(probability))

    def _propose_alternatives(self, estimate: _Estimate, point: Pixel, fast: bool) -> Iterator[Tensor]:
        """Yield up to three masks, where the hypotheses allow: the next larger one, a part, and a group."""

        def select_region(view: TokenView, reference: Tensor, is_larger: bool) -> Tensor | None:
            proposals, area = propose_objects(view, *view.find_tokens([point])), view.compute_coverage(reference).sum()
            areas = proposals.regions.sum(1)
            if is_larger:
                is_kept = (areas >= _MIN_AREA_RATIO * area) & find_distinct_regions(view, proposals)
            else:
                is_kept = (_MIN_AREA_RATIO * areas <= area) & (areas >= _MIN_PART_FRACTION * area)
            return (
                view.upsample_mask(proposals.filter_regions(is_kept).compute_probability()) if is_kept.any() else None
            )

        image_view = self._encoder.encode_image(fast)
        larger = select_region(image_view, estimate.mask, is_larger=True)
        part = select_region(estimate.view, estimate.mask, is_larger=False)
        group = None if larger is None else select_region(image_view, larger, is_larger=True)
        yield from (mask for mask in (larger, part, group) if mask is not None)

    def _finish_mask(self, mask: Tensor, prompt: Prompt) -> Tensor:
        """Return a copy of `mask` (H, W), exact on a plain background, and within the box unless a point is outside."""
        mask = mask.clone()
        snap_to_plain_background(mask, self.image, prompt.negative_points)
        if (box := prompt.box) and all(box[0] <= x < box[2] and box[1] <= y < box[3] for x, y in prompt.points):
            _clip_mask(mask, box)
        return mask


def _clip_mask(mask: Tensor, box: Box) -> Tensor:
    """Clear `mask` (H, W) outside `box`, in place."""
    left, top, right, bottom = box
    mask[:top] = mask[bottom:] = mask[:, :left] = mask[:, right:] = False
    return mask


def _find_peak(estimate: _Estimate) -> Pixel:
    """Return the innermost pixel of the estimate, which stands in for a first click when a box selected the object."""
    view = estimate.view
    depth = compute_inner_distance(estimate.probability.view(view.grid) > 0.5).flatten()
    x, y = view.pixel_coordinates[(depth + estimate.probability).argmax()].long().tolist()
    return x, y
