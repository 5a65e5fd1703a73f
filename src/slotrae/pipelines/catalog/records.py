"""What `discover` stores for each image, so that grouping and exporting again need neither the model nor the source."""

import base64
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotrae.data.output_names import DISCOVER_JOB
from slotrae.data.types import Size
from slotrae.drawing import draw_thumbnail
from slotrae.errors import DataError
from slotrae.model import SlotRAE
from slotrae.pipelines.output_formats import FileFormat, OutputFormat, build_coco_part, write_jpeg
from slotrae.pipelines.predictions import InstancePrediction
from slotrae.runtime.digests import compute_tensor_digest
from slotrae.runtime.manifest import MANIFEST_DIRECTORY, Manifest

THUMBNAIL_SIDE = 112
_RECORD_SUFFIX, _IMAGE_SUFFIX = ".json", ".jpg"


class InstanceRecord(NamedTuple):
    annotation: dict[str, Any]
    """COCO's `segmentation`, `bbox` and `area`, with `score` and `slot`."""
    descriptor: str
    """float16, in base64."""
    thumbnail: str
    """A JPEG, in base64."""


class ImageRecord(NamedTuple):
    size: Size
    embedding: str
    """The image's mean token: float16, in base64."""
    instances: list[InstanceRecord]
    """By descending score."""


class CatalogImage(NamedTuple):
    name: str
    """The source's path from the inputs' common directory."""
    stem: str
    digest: str
    """Of the source's content."""


class RecordStore:
    """A private output directory of the batch runner, with a record and an upright sRGB copy of each image."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.state_directory = output_directory / MANIFEST_DIRECTORY / DISCOVER_JOB
        self.directory = self.state_directory / "images"
        self._manifest = Manifest(self.directory)

    def get_image_path(self, stem: str) -> Path:
        return self.directory / f"{stem}{_IMAGE_SUFFIX}"

    def read_record(self, stem: str) -> ImageRecord:
        try:
            size, embedding, instances = json.loads((self.directory / f"{stem}{_RECORD_SUFFIX}").read_bytes())
            return ImageRecord((size[0], size[1]), embedding, [InstanceRecord(*fields) for fields in instances])
        except OSError, ValueError, TypeError:
            raise self.build_outdated_error() from None

    def read_source(self, stem: str) -> tuple[Path, str]:
        """Return the source's path and the digest of its content."""
        entry = self._manifest.read_entry(f"{stem}.{DISCOVER_JOB}")
        if entry is None or (source := self._manifest.get_source(entry)) is None:
            raise self.build_outdated_error()
        return source, entry.source_digest

    def list_sources(self) -> list[Path]:
        """Return the sources of earlier commands that still exist."""
        entries = filter(None, map(self._manifest.read_entry, self._manifest.list_entry_names(DISCOVER_JOB)))
        return [source for source in map(self._manifest.get_source, entries) if source and source.is_file()]

    def build_outdated_error(self) -> DataError:
        return DataError(f"the records in {self.state_directory} are incomplete; run `slotrae discover` again")


@dataclass(frozen=True)
class Catalog:
    """N instances of P images. Polygons and thumbnails stay in `store`."""

    store: RecordStore
    images: list[CatalogImage]
    embeddings: Tensor  # (P, C') float16
    offsets: Tensor  # (P + 1,): image i has the rows from offsets[i] to offsets[i + 1], in the order of its record
    descriptors: Tensor  # (N, C) float16
    boxes: Tensor  # (N, 4): left, top, width, height


def load_catalog(store: RecordStore, names: Mapping[str, str], min_score: float) -> Catalog:
    """Read the instances that reach `min_score`. `names` has each image's name by its stem."""
    images, embeddings, offsets, descriptors, boxes = [], [], [0], [], []
    for stem, name in names.items():
        record = store.read_record(stem)
        instances = [each for each in record.instances if each.annotation["score"] >= min_score]
        images.append(CatalogImage(name, stem, store.read_source(stem)[1]))
        embeddings.append(decode_vector(record.embedding))
        offsets.append(offsets[-1] + len(instances))
        descriptors += [decode_vector(each.descriptor) for each in instances]
        boxes += [each.annotation["bbox"] for each in instances]
    if not descriptors:
        raise DataError(f"none of the {len(images)} images has an instance with min_score={min_score:g}; lower it")
    embedding_table, descriptor_table = (torch.from_numpy(np.stack(rows)) for rows in (embeddings, descriptors))
    return Catalog(store, images, embedding_table, torch.tensor(offsets), descriptor_table, torch.tensor(boxes))


def locate_instance(offsets: Tensor, row: int) -> tuple[int, int]:
    """Return the index of the image that has the instance in `row`, and the instance's index in its record."""
    image_index = int(torch.searchsorted(offsets, row, right=True)) - 1
    return image_index, row - int(offsets[image_index])


def build_record(prediction: InstancePrediction, size: Size) -> ImageRecord:
    records = []
    for instance, annotation in zip(prediction.instances, build_coco_part(prediction, size)["objects"], strict=True):
        thumbnail = io.BytesIO()
        draw_thumbnail(prediction.scene.photo, instance.outline, instance.box, THUMBNAIL_SIDE).save(thumbnail, "JPEG")
        encoded_thumbnail = base64.b64encode(thumbnail.getvalue()).decode()
        records.append(InstanceRecord(annotation, _encode_vector(instance.descriptor), encoded_thumbnail))
    return ImageRecord(size, _encode_vector(prediction.scene.features.mean((0, 1))), records)


def compute_feature_id(model: SlotRAE) -> str:
    """Return a digest of the feature space. Descriptors are comparable only if it is the same."""
    recipe = model.config.features
    backbone = repr((recipe.backbone_digest or recipe.backbone, recipe.layers)).encode()
    return compute_tensor_digest([model.features.mean.float(), model.features.std.float()], backbone)[:16]


def decode_vector(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2")


def _encode_vector(vector: Tensor) -> str:
    return base64.b64encode(vector.numpy().astype("<f2").tobytes()).decode()


RECORD_FORMATS: list[OutputFormat] = [
    FileFormat(
        _RECORD_SUFFIX, lambda prediction, size, path: path.write_text(json.dumps(build_record(prediction, size)))
    ),
    FileFormat(_IMAGE_SUFFIX, lambda prediction, size, path: write_jpeg(prediction.scene.photo, path)),
]
