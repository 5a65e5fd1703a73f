"""Whatever a file holds, our parsers give a sound result or one of our own errors."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.mutations import corrupted_bytes, mutated_json

from slotrae.data.annotations import coco, coco_schema, open_annotated_dataset
from slotrae.data.annotations.coco_masks import decode_mask
from slotrae.data.annotations.coco_schema import CocoAnnotation
from slotrae.data.annotations.label_files import MAX_LABELS, read_labels
from slotrae.errors import DataError

SHAPES = ([[2, 1, 6, 1, 6, 4]], {"size": [6, 8], "counts": [5, 2, 41]}, {"size": [6, 8], "counts": "52Y1"})
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 6}],
    "annotations": [{"image_id": 1, "category_id": 1, "iscrowd": 0, "segmentation": shape} for shape in SHAPES],
}


def read_coco(record, size=(8, 6)):
    with tempfile.TemporaryDirectory() as name:
        Image.new("L", size).save(Path(name, "a.png"))
        Path(name, "annotations.json").write_text(json.dumps(record))
        return [image.read() for image in open_annotated_dataset(Path(name)).images]


def label_file(mode, kind):
    Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8) // 9).convert(mode).save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_unmutated_file_is_valid():
    assert read_coco(COCO)[0].masks.shape == (3, 6, 8)


@settings(max_examples=200)
@given(mutated_json(COCO))
@example(COCO | {"images": [{"id": 1, "file_name": "x" * 5000}]})
@example(COCO | {"images": [{"id": 1, "file_name": "a\0.png"}]})
def test_coco_files(record):
    try:
        assert all(read.masks.shape == (len(read.classes), 6, 8) for read in read_coco(record))
    except DataError as error:
        assert "\n" not in str(error)


@settings(max_examples=200)
@given(st.text("0123456789:;@ANOPQ_`ao", max_size=6) | st.text() | st.lists(st.integers(0, 12) | st.integers(0)))
def test_run_lengths(counts):
    annotation = CocoAnnotation(image_id=0, category_id=0, segmentation={"size": [3, 4], "counts": counts})
    try:
        assert decode_mask(annotation, 3, 4).shape == (3, 4)
    except ValueError as error:
        assert str(error).startswith("its run lengths")


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.one_of(corrupted_bytes(label_file(mode, kind)) for mode in ("P", "RGB", "I;16") for kind in ("PNG", "TIFF")))
def test_label_files(content):
    with tempfile.TemporaryDirectory() as name:
        Path(name, "a.png").write_bytes(content)
        try:
            labels = read_labels(Path(name, "a.png"))
            assert labels.ndim == 2 and len(np.unique(labels)) <= MAX_LABELS
        except DataError as error:
            assert "a.png" in str(error)


def test_excessive_perimeter_is_rejected_before_rasterization():
    zigzag = {"image_id": 1, "category_id": 1, "segmentation": [[0, 0, 1999, 5] * 1000]}
    with pytest.raises(DataError, match="outline is longer than"):
        read_coco({"images": [{"id": 1, "file_name": "a.png"}], "annotations": [zigzag]}, (2000, 6))


def test_too_many_objects_are_rejected():
    with pytest.raises(DataError, match="more than 5,000"):
        read_coco(COCO | {"annotations": COCO["annotations"][:1] * (coco.MAX_OBJECTS + 1)})


def test_too_large_a_file_is_rejected_unread(tmp_path):
    with (tmp_path / "annotations.json").open("wb") as file:
        file.truncate(coco_schema.MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match="larger than 2 GiB"):
        open_annotated_dataset(tmp_path)
