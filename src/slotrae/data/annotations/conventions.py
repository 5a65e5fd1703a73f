"""Settings for what annotation files leave ambiguous."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conventions:
    """With None, a file whose meaning depends on that field raises `DataError`."""

    label_255: str | None = None  # "object" or "ignore"
    mask_orientation: str | None = None  # "upright" or "stored": after or before the image's EXIF rotation
