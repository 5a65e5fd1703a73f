"""`Selector`: the interface from prompts to masks, and the guarantees that every implementation shares."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor

from slotrae.segmentation.geometry import clip_box, compute_iou
from slotrae.segmentation.prompts import Pixel, Prompt

_DUPLICATE_IOU = 0.97
_CLICK_RADIUS = 0.008  # of the image's longer side: the disk that a click changes if the prediction contradicts it
_MAX_SUBTRACTED_FRACTION = 0.7  # a negative click corrects a mask; it does not clear it


class Selector(ABC):
    """Converts prompts on one RGB `image` to masks. Reuse the instance: it caches the image's features."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image

    def predict_masks(self, prompt: Prompt, fast: bool = False, limit: int | None = None) -> list[Tensor]:
        """Predict the candidate masks of a prompt. The result does not depend on earlier prompts.

        Args:
            prompt: The clicks, box and mask. A mask alone is returned unchanged.
            fast: Use only the features of the whole image, without a backbone pass on a crop.
            limit: Stop after this many candidates, which saves their time and memory.

        Returns:
            At least one mask, best first, each (H, W) booleans at the image's size. Each is non-empty unless the
            negative points cover it, contains every positive point and contains no negative point.

        Raises:
            SettingsError: `prompt` does not fit the image.
        """
        prompt.check_bounds(self.image.size)
        box = prompt.box and clip_box(prompt.box, self.image.size)
        prompt = Prompt(prompt.points, prompt.negative_points, box, prompt.mask)
        candidates: list[Tensor] = []
        with torch.no_grad():
            masks = self.propose_masks(prompt, fast) if prompt.mask is None else self._edit_mask(prompt, fast)
            for mask in masks:
                _enforce_clicks(mask, prompt)
                if mask.any() and all(compute_iou(mask, other) < _DUPLICATE_IOU for other in candidates):
                    candidates.append(mask)
                if len(candidates) == limit:
                    break
        return candidates or [self._fill_box(prompt)]

    @abstractmethod
    def propose_masks(self, prompt: Prompt, fast: bool) -> Iterable[Tensor]:
        """Return new (H, W) boolean tensors, best first, for a `prompt` that is inside the image and has no mask."""

    def find_removed_region(self, mask: Tensor, click: Pixel, points: Sequence[Pixel], fast: bool) -> Tensor:
        """Return the region (H, W) that the negative `click` subtracts from `mask` (H, W), given positive `points`."""
        max_area = _MAX_SUBTRACTED_FRACTION * mask.count_nonzero()
        regions = self.propose_masks(Prompt([click], points), fast)
        return next((each for each in regions if (each & mask).count_nonzero() <= max_area), torch.zeros_like(mask))

    def _edit_mask(self, prompt: Prompt, fast: bool) -> Iterator[Tensor]:
        """Yield `prompt.mask` without the regions at its negative points, joined with each candidate for the rest."""
        assert prompt.mask is not None
        mask = prompt.mask.clone()
        for x, y in prompt.negative_points:
            if mask[y, x]:
                mask &= ~self.find_removed_region(mask, (x, y), prompt.points, fast)
        points = [(x, y) for x, y in prompt.points if not mask[y, x]]
        if points or prompt.box:
            for addition in self.propose_masks(Prompt(points, prompt.negative_points, prompt.box), fast):
                yield addition | mask
        else:
            yield mask

    def _fill_box(self, prompt: Prompt) -> Tensor:
        """The fallback if no object is found: the box itself."""
        mask = torch.zeros(self.image.size[::-1], dtype=torch.bool)
        left, top, right, bottom = prompt.box or (0, 0, 0, 0)
        mask[top:bottom, left:right] = True
        _enforce_clicks(mask, prompt)
        return mask


def _enforce_clicks(mask: Tensor, prompt: Prompt) -> None:
    """Set a disk of `mask` (H, W), in place, at each click that it contradicts."""
    for points, opposite_points, value in (
        (prompt.points, prompt.negative_points, True),
        (prompt.negative_points, prompt.points, False),
    ):
        for x, y in points:
            if mask[y, x] != value:
                _draw_disk(mask, (x, y), opposite_points, value)


def _draw_disk(mask: Tensor, center: Pixel, excluded_points: Sequence[Pixel], value: bool) -> None:
    """The disk extends at most halfway to any of `excluded_points`."""
    x, y = center
    half_distances = (abs(complex(x - other_x, y - other_y)) / 2 for other_x, other_y in excluded_points)
    radius = min([_CLICK_RADIUS * max(mask.shape), *half_distances])
    top, left = max(0, y - int(radius)), max(0, x - int(radius))
    region = mask[top : y + int(radius) + 1, left : x + int(radius) + 1]
    rows, columns = torch.arange(len(region)) + top - y, torch.arange(region.shape[1]) + left - x
    region[rows[:, None] ** 2 + columns**2 <= radius**2] = value
