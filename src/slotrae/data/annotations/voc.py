"""PASCAL VOC's segmentation layout."""

from functools import partial
from pathlib import Path

import numpy as np

from slotrae.data.annotations.alignment import ImageGeometry
from slotrae.data.annotations.label_files import read_labels
from slotrae.data.annotations.records import AnnotatedDataset, AnnotatedImage, Annotations
from slotrae.errors import DataError

VOID = 255
DEFAULT_SLOT_COUNT = 6


def find_voc_split(path: Path) -> Path | None:
    """Return the split list: `path` itself, or the val list of the VOC directory at or under it."""
    if path.is_file():
        return path if path.suffix.lower() == ".txt" else None
    patterns = ("SegmentationObject", "VOC*/SegmentationObject", "VOCdevkit/VOC*/SegmentationObject")
    roots = sorted(found.parent for pattern in patterns for found in path.glob(pattern))
    if len(roots) > 1:
        raise DataError(f"{path} holds several VOC sets ({', '.join(root.name for root in roots)}); pass one of them")
    if not roots:
        return None
    split = roots[0] / "ImageSets" / "Segmentation" / "val.txt"
    if not split.is_file():
        raise DataError(f"{split} does not exist; pass the list of names to score, from {split.parent}")
    return split


def open_voc(split: Path) -> AnnotatedDataset:
    """The images named in `split`, a list in ImageSets/Segmentation."""
    root = split.absolute().parent.parent.parent
    if not (root / "SegmentationObject").is_dir():
        raise DataError(f"{split} is not in a VOC directory; keep the list in ImageSets/Segmentation")
    lines = split.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    names = sorted({line.strip() for line in lines} - {""})
    if not names:
        raise DataError(f"{split} is empty; list one image name per line")
    files = {path.stem: path for path in (root / "JPEGImages").glob("*")}
    images, label_files = [], []
    for name in names:
        objects, classes = (
            root / directory / f"{name}.png" for directory in ("SegmentationObject", "SegmentationClass")
        )
        for required_path in (files.get(name, root / "JPEGImages" / f"{name}.jpg"), objects, classes):
            if not required_path.is_file():
                raise DataError(
                    f"{split} lists {name!r} but {required_path} does not exist; unpack the whole VOC archive"
                )
        images.append(AnnotatedImage(files[name], partial(_decode_annotations, objects, classes)))
        label_files += [objects, classes]
    return AnnotatedDataset(split, images, default_slot_count=DEFAULT_SLOT_COUNT, label_files=label_files)


def _decode_annotations(object_file: Path, class_file: Path, geometry: ImageGeometry) -> Annotations:
    objects, classes = read_labels(object_file), read_labels(class_file)
    transform_objects, transform_classes = (
        geometry.get_mask_transform(objects.shape),
        geometry.get_mask_transform(classes.shape),
    )
    if objects.shape != classes.shape or max(objects.max(), classes.max()) > VOID:
        raise DataError(f"{object_file} and {class_file} are not VOC's palette PNGs; use the files as downloaded")
    votes = np.bincount((objects * 256 + classes).ravel(), minlength=256 * 256).reshape(256, 256)  # (object, class)
    label_ids = 1 + np.flatnonzero(votes[1:VOID].any(axis=1))
    objects = transform_objects(objects)
    return Annotations(
        masks=objects == label_ids[:, None, None],
        classes=votes[label_ids, 1:VOID].argmax(axis=1),
        crowd=np.zeros(len(label_ids), dtype=bool),
        class_void=transform_classes(classes) == VOID,
        object_void=objects == VOID,
    )
