"""Selects the images to score, and names them."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Any

from slotrae.data.annotations import Conventions, find_annotated_dataset, open_annotated_dataset
from slotrae.data.datasets import MapDataset, get_sample, is_dataset
from slotrae.data.output_names import compute_output_stems
from slotrae.data.photos import find_photos
from slotrae.errors import DataError
from slotrae.evaluation.items import EvaluationItem, FileItem, SampleItem
from slotrae.runtime.files import PathArgument


@dataclass(frozen=True)
class ImageSelection:
    source: str
    items: Sequence[EvaluationItem]
    input_files: Sequence[Path] = ()  # of the whole data set, whatever `half` and `limit` select
    default_slot_count: int | None = None
    left_out: Mapping[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()


def select_images(
    data: PathArgument | MapDataset,
    needs_masks: bool,
    half: str | None,
    limit: int | None,
    conventions: Conventions | None = None,
) -> ImageSelection:
    if not isinstance(data, str | os.PathLike):
        return _select_samples(data, half, limit, conventions or Conventions())
    root = Path(data)
    dataset = open_annotated_dataset(root, conventions) if needs_masks else find_annotated_dataset(root)
    paths = [image.path for image in dataset.images] if dataset else find_photos(root)
    all_items = (
        FileItem(unicodedata.normalize("NFC", stem), path, dataset.images[index] if dataset else None)
        for index, (stem, path) in enumerate(zip(compute_output_stems(paths), paths, strict=True))
    )
    items = _filter_items(all_items, half, limit)
    if dataset is None:
        return ImageSelection(str(root), items, paths)
    input_files = [dataset.source, *paths, *dataset.label_files]
    notes = dataset.notes if needs_masks else ()
    return ImageSelection(str(dataset.source), items, input_files, dataset.default_slot_count, dataset.left_out, notes)


def get_half(name: str) -> str:
    """Return "a" or "b" from `name` alone, so that adding or reordering files moves none to the other half."""
    return "ab"[hashlib.sha256(name.encode(errors="surrogateescape")).digest()[0] % 2]


def _select_samples(
    dataset: MapDataset, half: str | None, limit: int | None, conventions: Conventions
) -> ImageSelection:
    source = type(dataset).__name__
    if not is_dataset(dataset):
        raise DataError(f"data is a {source} of paths; expected one directory or annotation file, or a data set")
    lock = Lock()

    def get_sample_with_lock(index: int) -> Any:
        with lock:  # data sets are written for worker processes, and need not be thread-safe
            return get_sample(dataset, index)

    items = (SampleItem(str(index), index, get_sample_with_lock, conventions) for index in range(len(dataset)))
    return ImageSelection(f"{source} of length {len(dataset)}", _filter_items(items, half, limit))


def _filter_items(items: Iterable[EvaluationItem], half: str | None, limit: int | None) -> list[EvaluationItem]:
    selected = list(islice((item for item in items if half in (None, get_half(item.name))), limit))
    if not selected:
        raise DataError(f"half={half!r} selects none of the images; score the whole data set")
    return selected
