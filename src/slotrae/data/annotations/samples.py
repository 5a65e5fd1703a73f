"""Reads the ground truth of a sample of a map-style data set: a label map, or instance masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from slotrae.data.annotations.alignment import ImageGeometry, MaskTransform
from slotrae.data.annotations.conventions import Conventions
from slotrae.data.annotations.label_files import check_label_count, convert_to_labels, read_labels
from slotrae.data.annotations.label_maps import split_label_map
from slotrae.data.annotations.records import Annotations
from slotrae.data.datasets import ANNOTATION_KEYS, get_image_source, to_image_source
from slotrae.data.images.decoder import get_orientation, read_geometry
from slotrae.data.types import Size
from slotrae.errors import DataError

CLASSES_KEY, CROWD_KEY = "labels", "iscrowd"  # as in torchvision's detection targets


def read_sample_annotations(
    sample: Any, index: int, image_size: Size, resample: MaskTransform, conventions: Conventions
) -> Annotations:
    """Return the objects of `sample`, whose upright image has `image_size`. `evaluate` documents the convention."""
    name, source = f"data[{index}]", get_image_source(sample, index)
    if isinstance(source, np.ndarray | Tensor):
        orientation = 1
    else:
        orientation = get_orientation(source) if isinstance(source, Image.Image) else read_geometry(source)[1]
    geometry = ImageGeometry(name, image_size[::-1], orientation, resample, conventions)
    target = _get_target(sample)
    keys = [key for key in ANNOTATION_KEYS if target.get(key) is not None]
    if len(keys) != 1:
        raise DataError(
            f"{name} has {f'several annotations, {keys}' if keys else 'no annotation'}; expected a label map or "
            f"instance masks as the second element of a tuple, or under one of the keys {list(ANNOTATION_KEYS)}"
        )
    value = target[keys[0]]
    array = _to_array(value, name) if not isinstance(value, list) or value else np.zeros((0, *geometry.size), bool)
    if array.ndim == 4 and array.shape[1] == 1:  # masks that were decoded to tensors (1, H, W)
        array, value = array[:, 0], [value]
    is_single_channel = array.ndim == 3 and len(array) == 1 and array.max() > 1 and not isinstance(value, list)
    if array.ndim == 2 or is_single_channel:
        labels = array.reshape(array.shape[-2:]).astype(np.int64)
        check_label_count(labels, name)
        return split_label_map(labels, geometry, name)
    # Three or four channels with values above 1 could equally be a colour label map.
    may_be_color = len(array) in (3, 4) and array.max(initial=0) > 1 and not isinstance(value, list)
    if array.ndim != 3 or may_be_color or not _is_binary(array):
        raise DataError(
            f"the annotation of {name} has shape {array.shape} and values up to {array.max(initial=0)}; "
            "expected a label map (H, W), or instance masks (M, H, W) of 0 and 1"
        )
    transform = geometry.get_mask_transform(array.shape[1:])
    masks = [transform(mask != 0) for mask in array]
    classes, crowd = (_get_per_mask_values(target, key, len(masks), name) for key in (CLASSES_KEY, CROWD_KEY))
    return Annotations(
        masks=np.stack(masks) if masks else transform(np.zeros(array.shape[1:], bool))[None][:0],
        classes=classes,
        crowd=np.zeros(len(masks), bool) if crowd is None else crowd != 0,
    )


def _get_target(sample: Any) -> Mapping[str, Any]:
    if isinstance(sample, tuple | list) and len(sample) > 1:
        return sample[1] if isinstance(sample[1], Mapping) else {ANNOTATION_KEYS[0]: sample[1]}
    return sample if isinstance(sample, Mapping) else {}


def _to_array(value: Any, name: str) -> NDArray[Any]:
    """Return an image, file, tensor or nested list, or a list of those, as non-negative integers."""
    if isinstance(value, list) and value and to_image_source(value[0]) is not None:
        value = [_to_array(each, name) for each in value]
        value = [each[0] if each.ndim == 3 and len(each) == 1 else each for each in value]
    elif isinstance(source := to_image_source(value), Tensor):
        value = (source.float() if source.is_floating_point() else source).numpy(force=True)
    elif isinstance(source, Image.Image):
        return convert_to_labels(source, name)
    elif source is not None and not isinstance(source, np.ndarray):
        return read_labels(source)
    try:
        array = np.asarray(value)
    except ValueError:
        raise DataError(f"the annotation of {name} has parts of different shapes; expected one shape (H, W)") from None
    if array.dtype.kind not in "biuf" or array.ndim < 2:
        raise DataError(
            f"the annotation of {name} has type {type(value).__name__}, dtype {array.dtype} and shape {array.shape}; "
            "expected a label map (H, W), or instance masks (M, H, W)"
        )
    if array.min(initial=0) < 0 or (array.dtype.kind == "f" and (array % 1).any()):
        raise DataError(
            f"the annotation of {name} has {array.dtype} values from {array.min():g} to {array.max():g}; "
            "expected non-negative integers, neither rescaled by ToTensor nor interpolated"
        )
    return array.astype(np.int64) if array.dtype.kind == "f" else array


def _is_binary(masks: NDArray[Any]) -> bool:
    return masks.dtype == bool or all(((mask == 0) | (mask == mask.max())).all() for mask in masks)


def _get_per_mask_values(target: Mapping[str, Any], key: str, mask_count: int, name: str) -> NDArray[np.int64] | None:
    if (value := target.get(key)) is None:
        return None
    array = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    if array.shape != (mask_count,) or (mask_count and array.dtype.kind not in "biu"):
        raise DataError(
            f"{key!r} of {name} has dtype {array.dtype} and shape {array.shape}; "
            f"expected {mask_count} integers, one per mask"
        )
    return array.astype(np.int64)
