"""Reads images with object masks: COCO, PASCAL VOC, labelling tools' exports and label-map directories."""

from dataclasses import replace
from pathlib import Path

from slotrae.data.annotations.coco import find_coco_file, open_coco
from slotrae.data.annotations.conventions import Conventions
from slotrae.data.annotations.label_maps import open_label_maps
from slotrae.data.annotations.records import AnnotatedDataset, AnnotatedImage, Annotations
from slotrae.data.annotations.voc import find_voc_split, open_voc
from slotrae.errors import DataError

__all__ = [
    "AnnotatedDataset",
    "AnnotatedImage",
    "Annotations",
    "Conventions",
    "find_annotated_dataset",
    "open_annotated_dataset",
]


def find_annotated_dataset(path: Path, conventions: Conventions | None = None) -> AnnotatedDataset | None:
    """Open `path` (a directory, COCO file or VOC split list), or return None if it has no annotations."""
    dataset = _open_layout(path)
    if dataset is None or conventions is None:
        return dataset
    return replace(dataset, images=[replace(image, conventions=conventions) for image in dataset.images])


def _open_layout(path: Path) -> AnnotatedDataset | None:
    if not path.exists():
        raise DataError(f"{path} does not exist; pass a data set's directory or its annotation file")
    if split := find_voc_split(path):
        return open_voc(split)
    if file := find_coco_file(path):
        return open_coco(file)
    return open_label_maps(path) if path.is_dir() else None


def open_annotated_dataset(path: Path, conventions: Conventions | None = None) -> AnnotatedDataset:
    """Like `find_annotated_dataset`, but raise `DataError` if there are no masks."""
    dataset = find_annotated_dataset(path, conventions)
    if dataset is None:
        raise DataError(
            f"found no annotations in {path}; pass a COCO .json file, a PASCAL VOC directory, "
            "or a directory with images/NAME.jpg and masks/NAME.png"
        )
    if not dataset.has_masks:
        box_count = sum(image.maskless_count for image in dataset.images)
        found = (
            f"only boxes ({box_count} annotations, none with a mask)" if box_count else "no annotations of its images"
        )
        raise DataError(f"{dataset.source} holds {found}; masks are scored against polygons or RLE, so export those")
    return dataset
