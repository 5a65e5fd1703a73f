"""Reads label maps: images with one label per pixel."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from slotrae.data.images.decoder import open_image
from slotrae.errors import DataError, ImageError
from slotrae.runtime.files import PathArgument

MAX_LABELS = 256


def read_labels(source: PathArgument | io.BytesIO) -> NDArray[np.int32]:
    """Return `convert_to_labels` of an image file."""
    try:
        with open_image(source) as image:
            return convert_to_labels(image, source)
    except ImageError as error:  # an unreadable image is skipped, but skipping a label map would bias the scores
        raise DataError(f"the label map {error}") from error


def convert_to_labels(image: Image.Image, name: object) -> NDArray[np.int32]:
    """Return (H, W) labels: a palette index, a grey level, or a colour as 0x1RRGGBB. Transparent pixels are 0."""
    if image.format == "JPEG":
        raise DataError(f"{name} is a JPEG, which blurs labels; save label maps as PNG")
    if len(image.getbands()) == 1:
        labels = np.asarray(image).astype(np.int32)
    else:
        red, green, blue, alpha = np.asarray(image.convert("RGBA")).astype(np.int32).transpose(2, 0, 1)
        # The leading bit distinguishes pure blue from grey level 255, which may mean "ignore".
        is_grey = (red == green) & (green == blue)
        labels = np.where(is_grey, red, 1 << 24 | red << 16 | green << 8 | blue) * (alpha > 0)
    check_label_count(labels, name)
    return labels


def check_label_count(labels: NDArray[np.integer], name: object) -> None:
    """Reject a natural image or a smoothed mask, which would be scored as hundreds of objects."""
    if int(labels.max()) - int(labels.min()) >= MAX_LABELS and (count := len(np.unique(labels))) > MAX_LABELS:
        raise DataError(
            f"{name} has {count} different values, more than a label map's {MAX_LABELS}; "
            "save one value per object, without smoothing"
        )
