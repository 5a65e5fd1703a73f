"""Reads predictions that any program saved, and crops them to the scored square."""

import unicodedata
from collections import defaultdict
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotrae.data.annotations.label_files import MAX_LABELS, check_label_count, read_labels
from slotrae.data.images.reader import read_image
from slotrae.data.output_names import LABELS_SUFFIX, RECONSTRUCT_JOB, RECONSTRUCTION_SUFFIX, SEGMENT_JOB
from slotrae.errors import DataError, ImageError
from slotrae.evaluation.crops import Size, compute_slot_labels, crop_image, crop_labels
from slotrae.evaluation.items import EvaluationItem, FileItem
from slotrae.evaluation.protocols import ResizeFilter, ScoringProtocol
from slotrae.runtime.files import compute_file_digest
from slotrae.runtime.manifest import Manifest, ManifestEntry


class SavedPredictions:
    """A directory with one prediction per image. `covers` says whether they show the image or its centre square."""

    job_name: ClassVar[str]
    own_suffix: ClassVar[str]
    other_suffixes: ClassVar[tuple[str, ...]]

    def __init__(self, directory: Path, covers: str | None) -> None:
        if not directory.is_dir():
            raise DataError(f"{directory} is not a directory; expected a directory of saved predictions")
        self.directory, self.covers = directory, covers
        self._files: defaultdict[str, list[str]] = defaultdict(list)
        for path in sorted(directory.iterdir()):
            self._files[unicodedata.normalize("NFC", path.stem) + path.suffix.lower()].append(path.name)
        self._manifest = Manifest(directory)
        self._entries: dict[str, ManifestEntry] = {}  # by stem
        self._stems_by_digest: defaultdict[str, list[str]] = defaultdict(list)
        for entry_name in self._manifest.list_entry_names(self.job_name):
            stem = unicodedata.normalize("NFC", entry_name.rpartition(".")[0])
            if stem + self.own_suffix in self._files and (entry := self._manifest.read_entry(entry_name)):
                self._entries[stem] = replace(entry, parts={})  # `parts` may hold large COCO annotations
                self._stems_by_digest[entry.source_digest].append(stem)

    def find_file(self, item: EvaluationItem) -> Path:
        """Return the file that slotrae wrote for `item`, or else the only file with its name."""
        stem = self._find_stem(item) if isinstance(item, FileItem) and self._entries else item.name
        names = self._files.get(stem + self.own_suffix) or [
            name for suffix in self.other_suffixes for name in self._files.get(stem + suffix, [])
        ]
        if not names:
            expected = f"{stem}{self.own_suffix} or {stem}{self.other_suffixes[0]}"
            raise DataError(f"{self.directory} has no {expected}; expected a prediction for every scored image")
        if len(names) > 1:
            raise DataError(f"{self.directory} has both {names[0]} and {names[1]}; expected one prediction per image")
        if isinstance(item, FileItem) and (self.directory / names[0]).samefile(item.path):
            raise DataError(f"{item.path} is the image itself; expected a directory of saved predictions")
        return self.directory / names[0]

    def _find_stem(self, item: FileItem) -> str:
        """Look `item` up in the job records by content, since images in different directories may share a stem."""
        if (digest := compute_file_digest(item.path)) is None:
            raise ImageError(f"{item.path} cannot be read; check its permissions")
        if stems := self._stems_by_digest.get(digest):
            is_same_file = (self._manifest.matches_source(self._entries[stem], item.path) for stem in stems)
            return next(compress(stems, is_same_file), stems[0])
        if entry := self._entries.get(item.name):
            raise DataError(
                f"{self.directory / (item.name + self.own_suffix)} was computed from "
                f"{self._manifest.get_source(entry) or 'a file'}, whose content then differed from {item.path}; "
                f"run `slotrae {self.job_name}` on that image, or copy the predictions elsewhere to match them by name"
            )
        return item.name

    def get_covered_shape(self, item: EvaluationItem, path: Path, size: Size) -> Size:
        """Return the (H, W) of the region that a prediction of `size` shows."""
        description = f"{path} is {size[1]}x{size[0]}"
        if self.covers == "crop":
            if size[0] != size[1]:
                raise DataError(f"{description}, so it is not the centre square; pass --covers photo for whole images")
            return size
        image_shape = item.read_shape()
        if self.covers is None and size != image_shape:
            raise DataError(
                f"{description} but its image is {image_shape[1]}x{image_shape[0]}; "
                "pass --covers crop if it shows the centre square, or --covers photo if it shows the whole image"
            )
        return image_shape


class SavedMasks(SavedPredictions):
    job_name, own_suffix, other_suffixes = SEGMENT_JOB, LABELS_SUFFIX, (".png", ".npy")

    def read(self, item: EvaluationItem, protocol: ScoringProtocol) -> NDArray[np.int64]:
        """(S, S) slot numbers from 0."""
        path = self.find_file(item)
        saved = _read_array(path) if path.suffix.lower() == ".npy" else read_labels(path)
        covered_shape = self.get_covered_shape(item, path, (saved.shape[-2], saved.shape[-1]))
        if saved.ndim == 3:
            return compute_slot_labels(torch.from_numpy(saved.astype(np.float32)), protocol, covered_shape)
        labels = crop_labels(saved, protocol, covered_shape).astype(np.int64)
        if labels.min() < 0 or labels.max() >= MAX_LABELS:
            return np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
        return labels


class SavedReconstructions(SavedPredictions):
    job_name, own_suffix, other_suffixes = RECONSTRUCT_JOB, RECONSTRUCTION_SUFFIX, (".png", ".jpg", ".jpeg", ".webp")

    def read(self, item: EvaluationItem, side: int, resize: ResizeFilter) -> Tensor:
        """(3, side, side) in 0..1."""
        path = self.find_file(item)
        try:
            image = read_image(path)
        except ImageError as error:  # skipping it would bias the scores
            raise DataError(str(error)) from error
        return crop_image(image, side, resize, self.get_covered_shape(item, path, (image.height, image.width)))


def _read_array(path: Path) -> NDArray[Any]:
    try:
        # Mapping the file checks its header against its length before any memory is taken, and never unpickles.
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {path} as an array of numbers ({error}); write it with numpy.save") from error
    is_labels = array.ndim == 2 and array.dtype.kind in "biu"
    # Channels-last maps would otherwise pass as h slots on a w x K grid.
    is_maps = array.ndim == 3 and array.dtype.kind in "biuf" and 1 < len(array) <= min(MAX_LABELS, *array.shape[1:])
    if not array.size or not (is_labels or is_maps):
        raise DataError(
            f"{path} holds {array.dtype} of shape {array.shape}; "
            "save (H, W) integer labels, or (K, H, W) maps with K from 2 to the shorter side"
        )
    if is_labels:
        check_label_count(array, path)
    elif not np.isfinite(array).all():
        raise DataError(f"{path} holds NaN or infinite values; check the model that wrote it")
    return array
