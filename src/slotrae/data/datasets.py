"""The adapter from a sample of a map-style data set, such as a PyTorch or Hugging Face one, to an image."""

import io
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeIs

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from slotrae.data.images.decoder import translate_errors
from slotrae.data.images.reader import ImageSource, read_image
from slotrae.data.photos import IMAGE_EXTENSIONS
from slotrae.errors import DataError, ImageError

IMAGE_KEY = "image"
ANNOTATION_KEYS = ("label_map", "masks", "mask", "annotation", "segmentation")


class MapDataset(Protocol):
    """Anything with a length and integer indices. A Hugging Face data set does not subclass PyTorch's `Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def is_dataset(data: object) -> TypeIs[MapDataset]:
    """Return False for a path or a list of paths, and True for a non-empty map-style data set.

    Raises:
        DataError: `data` is neither.
    """
    paths = data if isinstance(data, list | tuple) else [data]
    if all(isinstance(path, str | PathLike) for path in paths):
        return False
    name = type(data).__name__
    if isinstance(data, Mapping):
        raise DataError(f"data is a {name} with keys {list(data)[:5]}; expected one split, such as data['train']")
    if isinstance(data, DataLoader):
        raise DataError("data is a DataLoader; expected its data set, data.dataset")
    if isinstance(data, IterableDataset) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise DataError(f"data has type {name}; expected a path, or a map-style data set with __len__ and __getitem__")
    if not len(data):
        raise DataError(f"data is a {name} of length 0; expected at least one sample")
    return True


def read_dataset_image(dataset: MapDataset, index: int, at_least: int | None = None) -> Image.Image:
    """Return the image of `dataset[index]`; see `read_sample_image`."""
    return read_sample_image(get_sample(dataset, index), index, at_least)


def get_sample(dataset: MapDataset, index: int) -> Any:
    """Return `dataset[index]`. An `OSError`, which is how Pillow reports a corrupt file, becomes an `ImageError`."""
    try:
        return dataset[index]
    except OSError:
        with translate_errors(f"data[{index}]"):
            raise


def read_sample_image(sample: Any, index: int, at_least: int | None = None) -> Image.Image:
    """Return a sample's image as upright 8-bit sRGB.

    Args:
        sample: A PIL image, path, encoded file, or an array or tensor (H, W), (H, W, C) or (C, H, W) of uint8,
            uint16 or floats in 0..1; a tuple that starts with one; or a mapping with one under "image" or as its
            only image column.
        index: The sample's index, for error messages.
        at_least: Lets a JPEG file decode at a reduced size, down to this side length.

    Raises:
        ImageError: The image file is corrupt. Callers may skip the sample.
        DataError: The sample is ambiguous or has no image. Other samples are likely to be the same.
    """
    source = get_image_source(sample, index)
    try:
        return read_image(source, at_least)
    except ImageError as error:
        if not isinstance(source, np.ndarray | Tensor):
            raise ImageError(f"data[{index}]: {error}") from None
        advice = ", without a Normalize transform" if "scale" in str(error) else ""
        raise DataError(f"data[{index}]: {error}{advice}") from None


def get_image_source(sample: Any, index: int) -> ImageSource:
    """Return the part of `sample` that is its image, not yet decoded."""
    value = sample[0] if isinstance(sample, tuple | list) and sample else sample
    if isinstance(value, Mapping) and not _is_encoded_file(value):
        value = value[_find_image_key(value, index)]
    if (source := to_image_source(value)) is None:
        raise DataError(
            f"the image of data[{index}] has type {type(value).__name__}; expected a PIL image, array, tensor or path"
        )
    return source


def to_image_source(value: Any) -> ImageSource | None:
    """Return `value` in a form that `read_image` accepts, or None if it has another type."""
    if _is_encoded_file(value):
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes):
        return io.BytesIO(value)
    return value if isinstance(value, str | PathLike | io.BytesIO | Image.Image | np.ndarray | Tensor) else None


def _is_encoded_file(value: Any) -> bool:
    """Whether `value` is a cell of a `datasets.Image(decode=False)` column."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def _find_image_key(sample: Mapping[Any, Any], index: int) -> Any:
    if IMAGE_KEY in sample:
        return IMAGE_KEY
    keys = [key for key, value in sample.items() if key not in ANNOTATION_KEYS and _is_image_like(value)]
    if len(keys) != 1:
        found = f"several image columns, {keys}" if keys else f"no image among its columns {list(sample)}"
        raise DataError(f"data[{index}] has {found}; expected one, or a column named {IMAGE_KEY!r}")
    return keys[0]


def _is_image_like(value: Any) -> bool:
    """Tells an image column from a caption, a class label or a list of boxes."""
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim == 3 or (value.ndim == 2 and min(value.shape) > 4)
    if isinstance(value, str | PathLike):
        return Path(value).suffix.lower() in IMAGE_EXTENSIONS
    return to_image_source(value) is not None
