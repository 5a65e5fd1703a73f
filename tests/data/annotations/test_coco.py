import json
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import ExifTags, Image, ImageOps
from pycocotools import mask as codec

from slotrae.data.annotations import Conventions, find_annotated_dataset, open_annotated_dataset
from slotrae.data.annotations.coco_masks import decode_mask, has_mask
from slotrae.data.annotations.coco_schema import CocoAnnotation
from slotrae.errors import DataError

BOX = [[2, 1, 6, 1, 6, 4, 2, 4]]
BOX_MASK = np.pad(np.ones((3, 4), dtype=bool), ((1, 2), (2, 2)))


def write_coco(
    root, file="annotations.json", image_file="a.jpg", name=None, annotations=({},), encoding="utf-8", **image
):
    """One 8x6 image; each annotation is a box-shaped polygon with the given fields changed."""
    for path in (root / file, root / image_file):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 6)).save(root / image_file, "JPEG")
    coco = {
        "images": [{"id": 0, "file_name": name or image_file, "width": 8, "height": 6} | image],
        "annotations": [{"image_id": 0, "category_id": 0, "segmentation": BOX} | each for each in annotations],
    }
    (root / file).write_text(json.dumps(coco, ensure_ascii=False), encoding=encoding)
    return root


def read_single_annotations(root, **conventions):
    [image] = open_annotated_dataset(root, Conventions(**conventions)).images
    return image.read()


@pytest.mark.parametrize(
    ("file", "image_file", "name"),
    [
        ("annotations/instances_val2017.json", "val2017/a.jpg", "a.jpg"),
        ("annotations/instances_default.json", "images/default/a.jpg", "a.jpg"),
        ("annotations/instances_default.json", "images/a.jpg", "a.jpg"),
        ("result.json", "images/a.jpg", "images\\a.jpg"),
        ("result.json", "images/a.jpg", "..\\..\\label-studio\\media\\upload\\3\\a.jpg"),
        ("annotations.json", "JPEGImages/a.jpg", "JPEGImages/a.jpg"),
        ("valid/_annotations.coco.json", "valid/a.jpg", "a.jpg"),
        ("annotations.json", "A.JPG", "a.jpg"),
        ("annotations.json", unicodedata.normalize("NFD", "café 1.jpg"), "C:\\images\\café 1.jpg"),
    ],
)
def test_each_tools_layout(tmp_path, file, image_file, name):
    write_coco(tmp_path, file, image_file, name)
    for given_path in (tmp_path, tmp_path / file):
        [found] = open_annotated_dataset(given_path).images
        assert found.path.samefile(tmp_path / image_file)
        assert np.array_equal(found.read().masks, [BOX_MASK])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows(tmp_path, encoding):
    assert np.array_equal(
        read_single_annotations(write_coco(tmp_path, image_file="é.jpg", encoding=encoding)).masks, [BOX_MASK]
    )


def test_validation_split_is_chosen_and_other_choices_are_left_to_the_user(tmp_path):
    for file in ("instances_train2017", "instances_val2017", "person_keypoints_val2017"):
        write_coco(tmp_path, f"annotations/{file}.json")
    assert open_annotated_dataset(tmp_path).source.name == "instances_val2017.json"
    write_coco(tmp_path, "annotations/instances_val2014.json")
    with pytest.raises(DataError, match="several annotation files"):
        open_annotated_dataset(tmp_path)


def test_file_names_cannot_escape_the_data_set_directory(tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "outside.jpg")
    for name in ("../outside.jpg", str(tmp_path / "outside.jpg")):
        with pytest.raises(DataError, match="none of the images"):
            open_annotated_dataset(write_coco(tmp_path / "set", name=name))


def test_missing_image_is_not_replaced_by_one_of_another_split(tmp_path):
    write_coco(tmp_path, image_file="train/b.jpg")
    file = write_coco(tmp_path, image_file="val/a.jpg") / "annotations.json"
    coco = json.loads(file.read_text())
    coco["images"].append({"id": 1, "file_name": "val/b.jpg"})
    file.write_text(json.dumps(coco))
    dataset = open_annotated_dataset(file)
    assert [image.path for image in dataset.images] == [tmp_path / "val/a.jpg"]
    assert dataset.left_out["listed photos that are missing"] == 1


def test_categories_are_renumbered_in_id_order(tmp_path):
    annotations = [{"category_id": 1000}, {"category_id": 0}, {"category_id": "7", "iscrowd": 1}]
    read = read_single_annotations(write_coco(tmp_path, annotations=annotations))
    assert (read.classes.tolist(), read.crowd.tolist()) == ([2, 0, 1], [False, False, True])


def test_rectangle_of_two_corners(tmp_path):
    read = read_single_annotations(write_coco(tmp_path, annotations=[{"segmentation": [[6, 4, 2, 1]]}]))
    assert np.array_equal(read.masks, [BOX_MASK])


@pytest.mark.parametrize(("area", "expected"), [(None, 3416), (3416, 3416), ("", 3416), (9716, 9716), (9995.0, 9716)])
def test_two_point_part_is_a_line_unless_the_area_includes_its_rectangle(area, expected):
    parts = [[10, 10, 100, 80], [160, 90, 216, 90, 216, 151, 160, 151]]
    annotation = CocoAnnotation(image_id=0, category_id=0, segmentation=parts, area=area)
    assert decode_mask(annotation, 192, 256).sum() == expected


@pytest.mark.parametrize(
    ("area", "expected"), [(6461, True), (0, False), (40841, False)], ids=["box", "line", "circle"]
)
def test_lone_two_point_part_is_a_mask_only_with_a_rectangles_area(area, expected):
    assert has_mask(CocoAnnotation(image_id=0, category_id=0, segmentation=[[10, 10, 100, 80]], area=area)) == expected


def test_run_lengths_are_column_major():
    annotation = CocoAnnotation(image_id=0, category_id=0, segmentation={"size": [4, 4], "counts": [5, 2, 9]})
    assert np.argwhere(decode_mask(annotation, 4, 4)).tolist() == [[1, 1], [2, 1]]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=8), fill=st.nothing()), st.integers(1, 40))
def test_run_lengths_written_by_pycocotools_are_read_back(mask, scale):
    mask = mask.repeat(scale, axis=0)
    counts = codec.encode(np.asfortranarray(mask, dtype=np.uint8))["counts"].decode()
    annotation = CocoAnnotation(image_id=0, category_id=0, segmentation={"size": mask.shape, "counts": counts})
    assert np.array_equal(decode_mask(annotation, *mask.shape), mask)


def test_unscorable_annotations_are_counted(tmp_path):
    annotations = [{}, {"segmentation": []}, {"segmentation": [[1, 1]]}, {"segmentation": None}, {"image_id": 9}]
    dataset = open_annotated_dataset(write_coco(tmp_path, annotations=annotations))
    assert (len(dataset.images[0].read().masks), dataset.images[0].maskless_count) == (1, 3)
    assert dataset.left_out["annotations of missing photos"] == 1


def test_boxes_alone_give_images_but_no_masks(tmp_path):
    write_coco(tmp_path, annotations=[{"segmentation": []}] * 2)
    assert find_annotated_dataset(tmp_path).images[0].read().masks.shape == (0, 6, 8)
    with pytest.raises(DataError, match=r"only boxes \(2 annotations"):
        open_annotated_dataset(tmp_path)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_masks_annotated_as_stored_are_rotated(tmp_path, orientation):
    mask = np.zeros((6, 8), dtype=bool)
    mask[:2, :3] = True
    write_coco(tmp_path, image_file="a.png", annotations=[{"segmentation": [[0, 0, 3, 2]]}])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(mask).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as stored:
        assert np.array_equal(read_single_annotations(tmp_path).masks, [np.asarray(ImageOps.exif_transpose(stored))])


@pytest.mark.parametrize(
    ("orientation", "size", "stated_size"),
    [(2, (8, 6), (8, 6)), (3, (8, 6), (8, 6)), (4, (8, 6), (8, 6)), (6, (8, 8), (8, 8)), (6, (8, 6), (None, None))],
)
def test_ambiguous_mask_orientation_must_be_stated(tmp_path, orientation, size, stated_size):
    width, height = stated_size
    write_coco(tmp_path, image_file="a.png", annotations=[{"segmentation": [[0, 0, 3, 2]]}], width=width, height=height)
    image, exif = Image.new("1", size), Image.Exif()
    image.paste(1, (0, 0, 3, 2))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.png", exif=exif)
    with pytest.raises(DataError, match=f"EXIF orientation {orientation}.*--mask-orientation"):
        read_single_annotations(tmp_path)
    with Image.open(tmp_path / "a.png") as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))
    assert np.array_equal(read_single_annotations(tmp_path, mask_orientation="stored").masks, [expected])
    [upright] = read_single_annotations(tmp_path, mask_orientation="upright").masks
    assert upright.shape == expected.shape and upright[:2, :3].all() and upright.sum() == 6


def test_masks_annotated_upright_are_not_rotated(tmp_path):
    write_coco(tmp_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (6, 8)).save(tmp_path / "a.jpg", exif=exif)
    assert np.array_equal(read_single_annotations(tmp_path).masks, [BOX_MASK])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 10**6, "height": 10**6}, "is 8x6 but its annotation is 1000000x1000000"),
        ({"annotations": [{"segmentation": [[0, 0, 1e12, 0, 5, 5]]}]}, "far outside"),
        ({"annotations": [{"segmentation": [[0, 0, 4, 0, 5]]}]}, "odd number"),
        ({"annotations": [{"segmentation": [[0, 0, float("nan"), 0, 5, 5]]}]}, "annotations.0.segmentation"),
        ({"annotations": [{"segmentation": {"size": [6, 8], "counts": [5, 2]}}]}, "add up to 7 pixels"),
        ({"annotations": [{"segmentation": {"size": [6, 8], "counts": "52"}}]}, "add up to 7 pixels"),
        ({"annotations": [{"segmentation": {"size": [8, 6], "counts": [48]}}]}, "are for 6x8"),
        ({"file_name": None}, "images.0.file_name"),
    ],
)
def test_broken_annotation_is_named(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        read_single_annotations(write_coco(tmp_path, **changes))


@pytest.mark.parametrize("text", ["", "{", "[]", '{"images": []}'])
def test_other_files_are_rejected(tmp_path, text):
    (tmp_path / "annotations.json").write_text(text)
    with pytest.raises(DataError, match=r"annotations\.json"):
        open_annotated_dataset(tmp_path)


def test_missing_extra_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    with pytest.raises(DataError, match=r"pip install .*\[eval\]"):
        read_single_annotations(write_coco(tmp_path))
