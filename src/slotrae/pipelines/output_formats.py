"""One writer per output format, shared by the commands and the studio.

To add a format, write its writer and list it in `SEGMENT_FORMATS`; CONTRIBUTING.md has the steps for its flag.
"""

import base64
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from slotrae.data.images.raster import SourceImage
from slotrae.data.images.reader import read_image
from slotrae.data.images.writer import get_max_side, write_image
from slotrae.data.output_names import CUTOUT_SUFFIX, LABELS_SUFFIX, OVERLAY_SUFFIX, RECONSTRUCTION_SUFFIX
from slotrae.data.types import Size
from slotrae.drawing import create_cutout, create_label_image
from slotrae.pipelines.predictions import Prediction
from slotrae.pipelines.summaries import Part, PartReader, SummaryFormat
from slotrae.runtime.files import translate_write_errors
from slotrae.runtime.manifest import FileWriter
from slotrae.scene import Scene
from slotrae.version import __version__

COCO_FILE = "annotations/instances_default.json"
VECTORS_FORMAT_VERSION = 1
_DEFAULT_CATEGORIES = {1: "object"}
_SOURCE_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png", "TIFF": ".tif", "WEBP": ".webp"}


@dataclass(frozen=True)
class FileFormat[Content]:
    """One file per image, `STEM` + `suffix`."""

    suffix: str
    write: Callable[[Content, Size, Path], object]
    """Takes the prediction, the source's width and height, and the path. A scene may have a reduced size."""
    flag: str | None = None
    """The parameter that requests the format. If None, it is always written."""

    def iter_writers(self, prediction: Content, size: Size, source: Path) -> Iterator[tuple[str, FileWriter]]:
        yield self.suffix, partial(self.write, prediction, size)


@dataclass(frozen=True)
class CutoutFormat:
    """One RGBA file per object, `STEM.NUMBER.cutout.png`, from the source at full resolution."""

    flag: str

    def iter_writers(self, prediction: Prediction, size: Size, source: Path) -> Iterator[tuple[str, FileWriter]]:
        image = read_image(source, keep_alpha=True)
        for each in prediction.iter_objects(image.size):
            cutout = create_cutout(image, Image.fromarray(each.mask))
            yield f".{each.number}{CUTOUT_SUFFIX}", partial(write_image, cutout)


OutputFormat = FileFormat[Any] | CutoutFormat | SummaryFormat


def write_labels(scene: Scene, size: Size, path: Path) -> None:
    labels = scene.crop_labels((0, 0, *size)) if size == scene.photo.size else scene.layout
    write_image(create_label_image(labels, size), path)


def write_overlay(prediction: Prediction, size: Size, path: Path) -> None:
    write_jpeg(prediction.scene.overlay(), path)


def write_jpeg(image: Image.Image, path: Path) -> None:
    """Write `image`, reduced if it exceeds JPEG's size limit."""
    if (scale := get_max_side("JPEG") / max(image.size)) < 1:
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    write_image(image, path)


def write_reconstruction(image: Image.Image, size: Size, path: Path) -> None:
    write_image(image.resize(size, Image.Resampling.BICUBIC), path)


def choose_source_suffix(source: SourceImage, size: Size) -> str:
    """Return the suffix of the source's format, or `.png`, which stores all that HEIC, AVIF, GIF and BMP do."""
    file_format = source.metadata.format or ""
    is_writable = file_format in _SOURCE_SUFFIXES and max(size) <= get_max_side(file_format)
    return _SOURCE_SUFFIXES[file_format if is_writable else "PNG"]


def build_coco_part(prediction: Prediction, size: Size) -> Part:
    objects = [
        each.get_attributes() | {"segmentation": each.trace_polygons()} for each in prediction.iter_objects(size)
    ]
    return {"width": size[0], "height": size[1], "objects": objects}


def write_coco(path: Path, read_parts: PartReader, categories: Mapping[int, str] = _DEFAULT_CATEGORIES) -> None:
    """Ids start at 1, because CVAT reads category 0 as no label. An object may have its own `category_id`."""
    header = {
        "info": {"description": "Objects found by slotrae", "version": __version__},
        "licenses": [],
        "categories": [{"id": id_, "name": name, "supercategory": ""} for id_, name in categories.items()],
    }
    images = (
        {"id": image_id, "file_name": name, "width": part["width"], "height": part["height"]}
        for image_id, (name, part) in enumerate(read_parts(), 1)
    )
    objects = ((image_id, entry) for image_id, (_, part) in enumerate(read_parts(), 1) for entry in part["objects"])
    annotations = (
        {"id": annotation_id, "image_id": image_id, "category_id": 1, "iscrowd": 0, **entry}
        for annotation_id, (image_id, entry) in enumerate(objects, 1)
    )
    with path.open("w") as file:
        file.write(json.dumps(header).removesuffix("}"))
        _write_json_array(file, "images", images)
        _write_json_array(file, "annotations", annotations)
        file.write("}\n")


def create_coco_image_directory(output_directory: Path) -> None:
    """Datumaro refuses a COCO file without this directory, even if it is empty."""
    with translate_write_errors(output_directory):
        if not os.path.lexists(path := output_directory / "images"):
            path.mkdir()


def build_vectors_part(prediction: Prediction, size: Size) -> Part:
    objects, vectors = [], []
    for each in prediction.iter_objects(size):
        objects.append(each.get_attributes())
        vectors.append(each.vector.float().numpy())
    encoded = base64.b64encode(np.array(vectors, "<f4").tobytes()).decode()
    return {"size": size, "objects": objects, "width": max(map(len, vectors), default=0), "vectors": encoded}


def write_vectors(path: Path, read_parts: PartReader) -> None:
    names, sizes, tables, scores, width = [], [], [], [], 0
    for index, (name, part) in enumerate(read_parts()):
        names.append(name)
        sizes.append(part["size"])
        rows = [[index, entry["slot"], entry["area"], *entry["bbox"]] for entry in part["objects"]]
        tables.append(np.array(rows, np.int64).reshape(-1, 7))
        scores += [entry["score"] for entry in part["objects"]]
        width = max(width, part["width"])
    table = np.concatenate(tables)
    columns = {"photo": table[:, 0], "slot": table[:, 1], "areas": table[:, 2], "boxes": table[:, 3:]}
    columns["scores"] = np.array(scores, np.float32)
    np.savez(path, format_version=VECTORS_FORMAT_VERSION, names=names, sizes=sizes, **columns)  # type: ignore[arg-type]
    # The vectors may not fit in memory, so they are appended to the archive one image at a time.
    with zipfile.ZipFile(path, "a") as archive, archive.open("vectors.npy", "w", force_zip64=True) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(table), width)}
        np.lib.format.write_array_header_1_0(file, header)
        for _, part in read_parts():
            file.write(base64.b64decode(part["vectors"]))


def _write_json_array(file: IO[str], key: str, items: Iterable[Any]) -> None:
    file.write(f',\n"{key}": [')
    for index, item in enumerate(items):
        file.write(("," if index else "") + "\n" + json.dumps(item))
    file.write("]")


SEGMENT_FORMATS: list[OutputFormat] = [
    FileFormat(LABELS_SUFFIX, lambda prediction, size, path: write_labels(prediction.scene, size, path)),
    FileFormat(OVERLAY_SUFFIX, write_overlay),
    CutoutFormat(flag="cutouts"),
    SummaryFormat(COCO_FILE, build_coco_part, write_coco, flag="coco"),
    SummaryFormat("slots.npz", build_vectors_part, write_vectors, flag="vectors"),
]
RECONSTRUCT_FORMATS: list[OutputFormat] = [FileFormat(RECONSTRUCTION_SUFFIX, write_reconstruction)]
