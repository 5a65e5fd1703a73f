"""`KeyFrame`: predicts a video frame's tokens from those of an earlier frame, by block matching."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.nn.layers import coordinates


class _Level(NamedTuple):
    cell: int  # pixels per token in the thumbnails that are matched
    radius: int  # of the search around the current motion, in those pixels
    window: int  # the side of a matched neighbourhood, in tokens


_LEVELS = (_Level(2, 5, 9), _Level(4, 2, 3))  # coarse to fine
_MOTION_COST = 5e-4  # per token of shift, so that a plain region keeps its motion
_MAX_ERROR = 0.06  # a token's mean colour difference, above which it shows something new
_MAX_UNMATCHED_FRACTION = 0.3


class KeyFrame:
    """The `tokens` (1, h, w, C) of `pixels` (1, 3, H, W), and their motion up to the latest frame."""

    def __init__(self, pixels: Tensor, tokens: Tensor) -> None:
        self.age = 0  # in frames
        self._shape, self._tokens = pixels.shape, tokens.float().movedim(3, 1)
        self._thumbnails = self._create_thumbnails(pixels)
        self._motion = self._tokens.new_zeros(1, 2, *tokens.shape[1:3])  # (x, y) in tokens, towards the key frame

    def predict_tokens(self, pixels: Tensor, coarse_tokens: Tensor) -> Tensor | None:
        """Return the next frame's tokens (1, h, w, C), or None if too much of it is new.

        What the key frame does not show comes from `coarse_tokens` (1, h', w', C), the frame's own on a coarser grid.
        """
        if pixels.shape != self._shape:
            return None
        with torch.autocast(pixels.device.type, enabled=False):
            for level, *pair in zip(_LEVELS, self._thumbnails, self._create_thumbnails(pixels), strict=True):
                errors = self._refine_motion(level, *pair)
            is_matched = (errors < _MAX_ERROR) & (_compute_positions(self._motion).abs() < 1).all(-1)[0]
            if 1 - is_matched.float().mean() > _MAX_UNMATCHED_FRACTION:
                return None
            self.age += 1
            upsampled = F.interpolate(coarse_tokens.float().movedim(3, 1), self._tokens.shape[2:], mode="bilinear")
            return torch.where(is_matched, _warp_maps(self._tokens, self._motion), upsampled).movedim(1, 3)

    def _create_thumbnails(self, pixels: Tensor) -> list[Tensor]:
        rows, columns = self._tokens.shape[2:]
        return [F.adaptive_avg_pool2d(pixels, (level.cell * rows, level.cell * columns)) for level in _LEVELS]

    def _refine_motion(self, level: _Level, key_thumbnail: Tensor, thumbnail: Tensor) -> Tensor:
        """Add the shift that best matches each token's neighbourhood to its motion. Return the errors (h, w)."""
        (cell, radius, window), (height, width) = level, thumbnail.shape[2:]
        warped = _warp_maps(key_thumbnail, cell * F.interpolate(self._motion, scale_factor=cell, mode="bilinear"))
        padded = F.pad(warped, (radius,) * 4, mode="replicate")[0]
        shifted = padded.unfold(1, height, 1).unfold(2, width, 1).flatten(1, 2)  # (3, shifts, height, width)
        errors = F.avg_pool2d((shifted - thumbnail[0, :, None]).abs_().mean(0), cell)  # (shifts, h, w)
        shifts = torch.cartesian_prod(*[torch.arange(-radius, radius + 1, device=errors.device) / cell] * 2).flip(1)
        costs = F.avg_pool2d(errors, window, 1, window // 2, count_include_pad=False)
        best = (costs + _MOTION_COST * shifts.abs().sum(1)[:, None, None]).min(0).indices  # (h, w)
        correction = shifts[best].movedim(2, 0)[None]
        self._motion = correction + _warp_maps(self._motion, correction)
        return errors.gather(0, best[None])[0]


def _warp_maps(maps: Tensor, motion: Tensor) -> Tensor:
    """Sample `maps` (1, C, h, w) at each cell plus its `motion` (1, 2, h, w). Border values continue outwards."""
    return F.grid_sample(maps, _compute_positions(motion), padding_mode="border", align_corners=False)


def _compute_positions(motion: Tensor) -> Tensor:
    """Return each cell's centre plus its `motion` (1, 2, h, w), as (1, h, w, 2) from -1 to 1 across the grid."""
    height, width = motion.shape[2:]
    centres = coordinates((height, width), motion.device).view(1, height, width, 2)
    return centres + 2 * torch.stack([motion[:, 0] / width, motion[:, 1] / height], -1)
