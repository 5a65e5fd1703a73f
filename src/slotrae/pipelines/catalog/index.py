"""The search index: every instance's descriptor, memory-mapped and searched exactly."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from slotrae.errors import DataError
from slotrae.pipelines.catalog.grouping import Grouping, center_descriptors
from slotrae.pipelines.catalog.groups_file import Category
from slotrae.pipelines.catalog.records import Catalog, InstanceRecord, RecordStore, locate_instance
from slotrae.runtime.files import atomic_write

_INDEX_FILE = "index.safetensors"
_CHUNK_ROWS = 16_384


def write_index(catalog: Catalog, grouping: Grouping, group_ids: Tensor, categories: Mapping[int, Category]) -> None:
    vectors = torch.empty_like(catalog.descriptors)
    for target, chunk in zip(vectors.split(_CHUNK_ROWS), catalog.descriptors.split(_CHUNK_ROWS), strict=True):
        target.copy_(center_descriptors(chunk, grouping.mean))
    tensors = {
        "vectors": vectors,
        "mean": grouping.mean,
        "group_ids": group_ids,
        "boxes": catalog.boxes,
        "offsets": catalog.offsets,
        # As tensors, because parsing a list of that many strings would take longer than the search.
        "stems": _pack_strings([os.fsencode(image.stem) for image in catalog.images]),
        "digests": _pack_strings([image.digest.encode() for image in catalog.images]),
    }
    names = json.dumps({group_id: category.name for group_id, category in categories.items()})
    with atomic_write(catalog.store.state_directory / _INDEX_FILE) as path:
        save_file(tensors, path, {"feature_id": grouping.feature_id, "names": names})


class SearchIndex:
    def __init__(self, store: RecordStore) -> None:
        self._store, path = store, Path(store.state_directory, _INDEX_FILE)
        if not path.is_file():
            raise DataError(
                f"{store.output_directory} has no index; expected the --out of a finished `slotrae discover`"
            )
        try:
            with safe_open(path, "pt") as file:
                self._tensors, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()
        except SafetensorError:
            raise store.build_outdated_error() from None
        self.feature_id: str = metadata["feature_id"]
        self._names: dict[str, str] = json.loads(metadata["names"])

    def find_images(self, digest: str) -> list[int]:
        """Return the indices of the images with this content."""
        return np.flatnonzero(self._get_strings("digests") == digest.encode()).tolist()

    def get_stem(self, image_index: int) -> str:
        return os.fsdecode(bytes(self._get_strings("stems")[image_index]))

    def get_group(self, row: int) -> tuple[int, str | None]:
        """Return the id of an instance's group, and its category's name unless it is dropped."""
        group_id = int(self._tensors["group_ids"][row])
        return group_id, self._names.get(str(group_id))

    def read_instance(self, row: int) -> tuple[Path, InstanceRecord]:
        """Return an instance with the path of its image."""
        image_index, instance_index = locate_instance(self._tensors["offsets"], row)
        instances = self._store.read_record(stem := self.get_stem(image_index)).instances[instance_index:]
        if not instances or instances[0].annotation["bbox"] != self._tensors["boxes"][row].tolist():
            raise self._store.build_outdated_error()  # an unfinished `discover` has replaced the record
        return self._store.read_source(stem)[0], instances[0]

    def find_nearest(self, descriptor: Tensor, count: int, excluded_images: list[int]) -> dict[int, float]:
        """Return the cosine similarity of the `count` nearest instances by their rows, in descending order."""
        query, offsets = center_descriptors(descriptor, self._tensors["mean"]), self._tensors["offsets"]
        similarities = (self._tensors["vectors"] @ query.half()).float()
        for image_index in excluded_images:
            similarities[offsets[image_index] : offsets[image_index + 1]] = -torch.inf
        values, rows = similarities.topk(min(count, int(similarities.isfinite().count_nonzero())))
        return dict(zip(rows.tolist(), values.tolist(), strict=True))

    def _get_strings(self, name: str) -> np.ndarray:
        table = self._tensors[name].numpy()
        return table.view(f"S{table.shape[1]}")[:, 0]


def _pack_strings(strings: list[bytes]) -> Tensor:
    """Return (P, L) bytes, padded with zeros."""
    return torch.from_numpy(np.array(strings)[:, None].view(np.uint8))
