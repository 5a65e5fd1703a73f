"""`Prompt`: the clicks, box and mask that specify a selection."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slotrae.data.types import Box, Size
from slotrae.errors import SettingsError

Pixel = tuple[int, int]  # x, y


@dataclass(frozen=True, eq=False, init=False)
class Prompt:
    """A validated prompt, in pixels from the image's top left. Fractional coordinates are converted to whole pixels.

    Args:
        points: (x, y) pairs that the selection must contain.
        negative_points: (x, y) pairs that it must not contain.
        box: (left, top, right, bottom) around the object; `right` and `bottom` are exclusive.
        mask: (H, W) booleans to start from. `points` and `box` add to it, and `negative_points` subtract from it.

    Raises:
        SettingsError: A value is malformed, a pixel is both positive and negative, or nothing is selected.
    """

    points: tuple[Pixel, ...]
    negative_points: tuple[Pixel, ...]
    box: Box | None
    mask: Tensor | None

    def __init__(
        self,
        points: Iterable[Iterable[float]] = (),
        negative_points: Iterable[Iterable[float]] = (),
        box: Iterable[float] | None = None,
        mask: Tensor | np.ndarray | None = None,
    ) -> None:
        object.__setattr__(self, "points", _parse_points("points", points))
        object.__setattr__(self, "negative_points", _parse_points("negative_points", negative_points))
        object.__setattr__(self, "box", None if box is None else _parse_box(box))
        object.__setattr__(self, "mask", None if mask is None else _parse_mask(mask))
        if conflicts := set(self.points) & set(self.negative_points):
            raise SettingsError(f"{min(conflicts)} is in both points and negative_points; expected it in one of them")
        if not (self.points or self.box or (self.mask is not None and self.mask.any())):
            raise SettingsError("the prompt selects nothing; expected points, a box, or a mask with a True pixel")

    def check_bounds(self, size: Size) -> None:
        """Raise `SettingsError` unless the prompt fits an image of `size`. A box may extend past the border."""
        width, height = size
        for name, points in (("points", self.points), ("negative_points", self.negative_points)):
            for x, y in points:
                if not (0 <= x < width and 0 <= y < height):
                    raise SettingsError(f"{name} has ({x}, {y}), which is outside the {width}x{height} image")
        if self.box and (self.box[0] >= width or self.box[1] >= height or min(self.box[2:]) <= 0):
            raise SettingsError(f"box={self.box} is outside the {width}x{height} image")
        if self.mask is not None and self.mask.shape != (height, width):
            raise SettingsError(f"mask has shape {tuple(self.mask.shape)}; expected the image's {(height, width)}")


def _parse_coordinates(values: Any) -> np.ndarray | None:
    """Return `values` as a float array, or None unless they are all finite numbers."""
    try:
        array = np.array(values.tolist() if isinstance(values, Tensor) else list(values), dtype=float)
    except TypeError, ValueError, OverflowError:
        return None
    return array if np.isfinite(array).all() and not isinstance(values, str | bytes) else None


def _parse_points(name: str, points: Any) -> tuple[Pixel, ...]:
    array = _parse_coordinates(points)
    if array is None or (len(array) and array.shape[1:] != (2,)):
        raise SettingsError(f"{name}={points!r} is invalid; expected a list of finite (x, y) pairs, such as [(40, 25)]")
    return tuple(dict.fromkeys((math.floor(x), math.floor(y)) for x, y in array))


def _parse_box(box: Any) -> Box:
    array = _parse_coordinates(box)
    if array is None or array.shape != (4,) or (array[:2] >= array[2:]).any():
        raise SettingsError(
            f"box={box!r} is invalid; expected finite (left, top, right, bottom) with left < right and top < bottom"
        )
    return math.floor(array[0]), math.floor(array[1]), math.ceil(array[2]), math.ceil(array[3])


def _parse_mask(mask: Any) -> Tensor:
    if isinstance(mask, np.ndarray) and mask.dtype == bool:
        mask = torch.from_numpy(mask.copy())  # the array may be read-only, or have negative strides
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.ndim != 2:
        actual = f"shape {tuple(mask.shape)} and dtype {mask.dtype}" if hasattr(mask, "dtype") else f"type {type(mask)}"
        raise SettingsError(f"mask has {actual}; expected (H, W) booleans")
    return mask.cpu()
