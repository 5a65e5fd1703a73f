"""Reads a user's mask of an object as booleans over its image, and pairs images with mask files."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from slotrae.data.annotations.alignment import ImageGeometry
from slotrae.data.annotations.conventions import Conventions
from slotrae.data.images.decoder import read_geometry
from slotrae.data.images.raster import CHANNEL_COUNTS, convert_samples, to_array
from slotrae.data.images.reader import ImageSource, read_image_with_source
from slotrae.data.photos import find_photos
from slotrae.data.types import Size
from slotrae.errors import DataError, ImageError, SettingsError
from slotrae.runtime.output_policy import fold_case

MaskOrientation = Literal["upright", "stored"]

_MAX_LABEL = 31  # a mask of integers with no higher value holds labels, such as 0 and 1
_MAX_MIDTONE_FRACTION = 0.05  # of the opaque pixels, for a mask to count as drawn in black and white


def check_mask_orientation(orientation: str | None) -> None:
    if orientation not in (None, "upright", "stored"):
        raise SettingsError(f"mask_orientation={orientation!r} is invalid; expected 'upright', 'stored' or None")


def read_object_mask(
    source: ImageSource, image: Path | Size, orientation: MaskOrientation | None = None
) -> NDArray[np.bool_]:
    """Read a binary, grey, colour or alpha mask, in which the object is white or opaque.

    Args:
        source: A path, PIL image, array or tensor. Only a file can be in the image's stored orientation.
        image: The image's file, or its upright size.
        orientation: Whether a mask file precedes the image's EXIF rotation, if its size does not show that.

    Returns:
        (H, W) booleans over the upright image, with both values.

    Raises:
        ImageError: The mask is unreadable, has another size or an unknown orientation, or selects nothing or all.
    """
    path = Path(source) if isinstance(source, str | PathLike) else None
    if path and path.is_dir():
        raise ImageError(f"the mask {path} is a directory; expected a file, or a directory of images to edit")
    name, mask = f"the mask {path or ''}".strip(), _binarize(source)
    if isinstance(image, Path):
        geometry = ImageGeometry.from_file(image, conventions=Conventions(mask_orientation=orientation))
    else:
        geometry = ImageGeometry("the image", image[::-1], 1, np.asarray, Conventions())
    if geometry.orientation != 1 and (path is None or read_geometry(path)[1] != 1):  # its own tag made it upright
        geometry = replace(geometry, orientation=1)
    if mask.shape not in (geometry.size, geometry.stored_size):
        actual, expected = (f"{width}x{height}" for height, width in (mask.shape, geometry.size))
        raise ImageError(f"{name} is {actual}; expected {expected}, the size of {geometry.name}")
    if not mask.any() or mask.all():
        raise ImageError(f"{name} selects {'every' if mask.any() else 'no'} pixel; expected a white object on black")
    try:
        return np.ascontiguousarray(geometry.get_mask_transform(mask.shape)(mask))
    except DataError as error:
        raise ImageError(str(error)) from None


def pair_masks(images: Sequence[Path], root: Path, mask_directory: Path) -> tuple[dict[Path, Path], dict[Path, str]]:
    """Return the mask of each image under `root` that has exactly one, and the reason for each other image.

    A mask has its image's stem. If several images or masks have that stem, it also has the image's subdirectory.
    """
    real_images = {path.resolve() for path in images}
    masks_by_stem, images_by_stem = defaultdict(list), defaultdict(list)
    for path in find_photos(mask_directory):
        if path.resolve() not in real_images:
            masks_by_stem[fold_case(path.stem)].append(path)
    for path in images:
        images_by_stem[fold_case(path.stem)].append(path)
    pairs, unpaired = {}, {}
    for path in images:
        masks, subdirectory = masks_by_stem.get(fold_case(path.stem), []), path.parent.relative_to(root)
        if len(masks) > 1 or len(images_by_stem[fold_case(path.stem)]) > 1:
            masks = [mask for mask in masks if mask.parent.relative_to(mask_directory) == subdirectory]
        if len(masks) == 1:
            pairs[path] = masks[0]
        else:
            found = f"{len(masks)} masks ({', '.join(map(str, masks))})" if masks else "no mask"
            unpaired[path] = (
                f"{path} has {found}; expected one, such as {mask_directory / subdirectory / path.stem}.png"
            )
    return pairs, unpaired


def _binarize(source: ImageSource) -> NDArray[np.bool_]:
    if isinstance(source, np.ndarray | Tensor) and source.ndim == 2 and 0 not in source.shape:
        return _threshold(source.numpy(force=True) if isinstance(source, Tensor) else source)
    image, source_image = read_image_with_source(source)
    raster = source_image.raster
    if raster is None or raster.color_space not in ("gray", "rgb"):
        return _threshold(_compute_brightness(to_array(image)))
    brightness = _compute_brightness(raster.samples[..., : CHANNEL_COUNTS[raster.color_space]])
    alpha = raster.samples[..., -1]
    if not raster.has_alpha or 0 < alpha.min() == alpha.max():
        return _threshold(brightness)
    is_opaque = _threshold(alpha)
    levels = convert_samples(brightness, np.uint8)[is_opaque]
    black_count, white_count = np.count_nonzero(levels < 16), np.count_nonzero(levels > 239)
    if black_count and white_count and black_count + white_count >= (1 - _MAX_MIDTONE_FRACTION) * len(levels):
        return is_opaque & _threshold(brightness)  # the transparency is only unpainted canvas
    return is_opaque


def _compute_brightness(samples: NDArray[Any]) -> NDArray[Any]:
    """Return the highest channel (H, W), so that a red or blue mask counts as white."""
    return functools.reduce(np.maximum, np.moveaxis(samples, -1, 0))  # many times faster than `max(-1)`


def _threshold(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Select the values above half of the highest, or every non-zero label."""
    highest = values.max()
    if values.dtype.kind != "f" and highest <= _MAX_LABEL:
        return values > 0
    return values > (highest / 2 if values.dtype.kind == "f" else highest // 2)
