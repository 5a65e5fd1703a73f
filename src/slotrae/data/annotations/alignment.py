"""Aligns masks with the upright image, whose EXIF orientation may differ from that of the annotated pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from slotrae.data.annotations.conventions import Conventions
from slotrae.data.images.decoder import read_geometry
from slotrae.errors import DataError

MaskTransform = Callable[[NDArray[Any]], NDArray[Any]]

# By EXIF orientation, the transform from stored to upright pixels. From 5 on, it swaps height and width.
_TO_UPRIGHT: dict[int, MaskTransform] = {
    2: np.fliplr,
    3: lambda stored: np.rot90(stored, 2),
    4: np.flipud,
    5: np.transpose,
    6: lambda stored: np.rot90(stored, -1),
    7: lambda stored: np.rot90(stored, 2).T,
    8: np.rot90,
}


@dataclass(frozen=True)
class ImageGeometry:
    """An image's size and orientation, and the rules for mapping masks onto it."""

    name: str  # for error messages
    size: tuple[int, int]  # upright (H, W)
    orientation: int
    resample: MaskTransform
    conventions: Conventions

    @classmethod
    def from_file(
        cls, path: Path, resample: MaskTransform = np.asarray, conventions: Conventions | None = None
    ) -> Self:
        (width, height), orientation = read_geometry(path)
        return cls(str(path), (height, width), orientation, resample, conventions or Conventions())

    @property
    def stored_size(self) -> tuple[int, int]:
        return self.size[::-1] if self.orientation in (5, 6, 7, 8) else self.size

    def get_annotated_size(self) -> tuple[int, int]:
        """Return the (H, W) of masks whose file states no size."""
        return self.stored_size if self._has_stored_masks() else self.size

    def get_mask_transform(self, annotated: tuple[int, ...]) -> MaskTransform:
        """Return the function that orients and resamples masks of shape `annotated` (H, W)."""
        if annotated not in (self.size, self.stored_size):
            raise DataError(
                f"{self.name} is {self.size[1]}x{self.size[0]} but its annotation is {annotated[1]}x{annotated[0]}; "
                "use the images at the size at which they were annotated"
            )
        is_stored = self._has_stored_masks() if self.size == self.stored_size else annotated == self.stored_size
        if is_stored:
            return lambda mask: self.resample(_TO_UPRIGHT[self.orientation](mask))
        return self.resample

    def _has_stored_masks(self) -> bool:
        if self.orientation not in _TO_UPRIGHT:
            return False
        if self.conventions.mask_orientation is None:
            raise DataError(
                f"{self.name} has EXIF orientation {self.orientation}, and no mask size shows whether it was applied "
                "before annotation; pass --mask-orientation upright if it was, or --mask-orientation stored if not"
            )
        return self.conventions.mask_orientation == "stored"
