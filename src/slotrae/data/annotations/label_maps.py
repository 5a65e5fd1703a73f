"""Directories with one label map per image, the usual layout of MOVi and ClevrTex."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slotrae.data.annotations.alignment import ImageGeometry
from slotrae.data.annotations.label_files import read_labels
from slotrae.data.annotations.records import AnnotatedDataset, AnnotatedImage, Annotations
from slotrae.data.photos import find_photos
from slotrae.errors import DataError
from slotrae.runtime.output_policy import fold_case

_LABEL_WORDS = r"masks?|labels?|segments?|segmentations?|seg|annotations?|flat"
_IMAGE_WORDS = r"images?|imgs?|photos?|rgb"
_LABEL_MARK = re.compile(rf"(^|/)({_LABEL_WORDS})/|[_-]({_LABEL_WORDS})$")
_ANY_MARK = re.compile(rf"(?<![^/])({_LABEL_WORDS}|{_IMAGE_WORDS})/|[_-]({_LABEL_WORDS}|{_IMAGE_WORDS})$")


def open_label_maps(root: Path) -> AnnotatedDataset | None:
    """Pair files whose paths differ only by a directory or suffix such as `images`, `masks` or `_flat`."""
    images: defaultdict[str, list[Path]] = defaultdict(list)
    label_maps: defaultdict[str, list[Path]] = defaultdict(list)
    for path in find_photos([root]):
        name = fold_case(path.relative_to(root).with_suffix("").as_posix())
        (label_maps if _LABEL_MARK.search(name) else images)[_ANY_MARK.sub("", name)].append(path)

    label_files = [path for paths in label_maps.values() for path in paths]
    pairs = []
    for key in sorted(images.keys() & label_maps.keys()):
        for candidates in (images[key], label_maps[key]):
            if len(candidates) > 1:
                raise DataError(f"{candidates[0]} and {candidates[1]} stand for the same image; keep one of them")
        pairs.append(AnnotatedImage(images.pop(key)[0], partial(_decode_annotations, label_maps.pop(key)[0])))
    left_out = {"images without a label map": len(images), "label maps without a photo": len(label_maps)}
    return AnnotatedDataset(root, pairs, left_out=left_out, label_files=label_files) if pairs else None


def _decode_annotations(path: Path, geometry: ImageGeometry) -> Annotations:
    return split_label_map(read_labels(path), geometry, path)


def split_label_map(labels: NDArray[np.integer], geometry: ImageGeometry, name: object) -> Annotations:
    """Return one object per non-zero value of `labels` (H, W)."""
    label_ids = np.unique(labels[labels != 0])
    if geometry.conventions.label_255 is None and len(label_ids) > 1 and label_ids[-1] == 255:
        raise DataError(
            f"{name} has label 255 beside other labels, so it may be an object or mark pixels to ignore; "
            "pass --label-255 object or --label-255 ignore"
        )
    labels = geometry.get_mask_transform(labels.shape)(labels)
    void = None
    if geometry.conventions.label_255 == "ignore":
        label_ids, void = label_ids[label_ids != 255], labels == 255
    masks = labels == label_ids[:, None, None]
    return Annotations(masks, classes=None, crowd=np.zeros(len(label_ids), dtype=bool), class_void=void)
