"""The layouts that keep masks as images: PASCAL VOC and plain label-map directories."""

import numpy as np
import pytest
from PIL import Image

from slotrae.data.annotations import Conventions, find_annotated_dataset, open_annotated_dataset
from slotrae.errors import DataError

LABELS = np.array([[0, 1, 1, 0], [0, 0, 5, 5]], dtype=np.uint8)


def save(path, image=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (4, 2))).save(path)


def add_palette(labels):
    image = Image.fromarray(np.array(labels, dtype=np.uint8))
    image.putpalette([channel for index in range(256) for channel in (index, 9, 255 - index)])
    return image


def write_voc(root):
    save(root / "JPEGImages/a.jpg")
    save(root / "SegmentationObject/a.png", add_palette([[1, 1, 255, 0], [2, 2, 255, 3]]))
    save(root / "SegmentationClass/a.png", add_palette([[15, 15, 255, 0], [3, 3, 0, 15]]))
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_bytes(b"\xef\xbb\xbfa\r\n\r\n")


@pytest.mark.parametrize(
    "given", ["", "VOCdevkit", "VOCdevkit/VOC2012", "VOCdevkit/VOC2012/ImageSets/Segmentation/val.txt"]
)
def test_voc_as_downloaded(tmp_path, given):
    write_voc(tmp_path / "VOCdevkit/VOC2012")
    dataset = open_annotated_dataset(tmp_path / given)
    read = dataset.images[0].read()
    assert read.masks.sum((1, 2)).tolist() == [2, 2, 1]
    assert read.classes.tolist() == [14, 2, 14]
    assert (read.class_void.sum(), read.object_void.sum(), dataset.default_slot_count) == (1, 2, 6)


def test_voc_name_with_a_space(tmp_path):
    write_voc(tmp_path)
    for path in list(tmp_path.glob("*/a.*")):
        path.rename(path.with_stem("a 1"))
    (tmp_path / "ImageSets/Segmentation/val.txt").write_text(" a 1 \n")
    assert [image.path.name for image in open_annotated_dataset(tmp_path).images] == ["a 1.jpg"]


def test_voc_with_a_file_missing(tmp_path):
    write_voc(tmp_path)
    (tmp_path / "SegmentationClass/a.png").unlink()
    with pytest.raises(DataError, match="lists 'a' but"):
        open_annotated_dataset(tmp_path)


@pytest.mark.parametrize(
    ("image_file", "labels"),
    [
        ("images/a.JPG", "masks/a.png"),
        ("Images/0001/00_image.png", "labels/0001/00_segment.png"),
        ("val/0/scene_000.png", "val/0/scene_000_flat.png"),
        ("7_image.png", "7_mask.png"),
    ],
)
def test_label_map_layouts(tmp_path, image_file, labels):
    save(tmp_path / image_file)
    save(tmp_path / labels, Image.fromarray(LABELS))
    save(tmp_path / "unlabelled.png")
    dataset = open_annotated_dataset(tmp_path)
    assert [each.path for each in dataset.images] == [tmp_path / image_file]
    assert dataset.left_out["images without a label map"] == 1


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(LABELS),
        Image.fromarray(LABELS.astype(np.uint16) * 1000),
        Image.fromarray(LABELS).convert("RGBA"),
        Image.fromarray(np.stack([LABELS * 0, LABELS * 40, LABELS], axis=-1)),
        add_palette(LABELS),
    ],
    ids=["grey", "16-bit", "rgba", "colours", "palette"],
)
def test_every_kind_of_png_gives_the_same_masks(tmp_path, image):
    save(tmp_path / "images/a.jpg")
    save(tmp_path / "masks/a.png", image)
    read = open_annotated_dataset(tmp_path).images[0].read()
    assert np.array_equal(read.masks, [LABELS == 1, LABELS == 5])
    assert read.classes is None


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("a.jpg", Image.fromarray(LABELS), "is a JPEG"),
        ("a.png", Image.new("L", (8, 4)), "is 4x2 but its annotation is 8x4"),
        ("a.png", Image.fromarray(np.arange(400, dtype=np.uint16).reshape(20, 20)), "400 different values"),
    ],
)
def test_invalid_label_map_is_named(tmp_path, name, image, message):
    save(tmp_path / "images/a.jpg")
    save(tmp_path / "masks" / name, image)
    with pytest.raises(DataError, match=message):
        open_annotated_dataset(tmp_path).images[0].read()


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_meaning_of_label_255_must_be_stated(tmp_path, mode):
    save(tmp_path / "images/a.jpg")
    save(tmp_path / "masks/a.png", Image.fromarray(LABELS * 51).convert(mode))
    with pytest.raises(DataError, match=r"a\.png has label 255.*--label-255"):
        open_annotated_dataset(tmp_path).images[0].read()
    assert len(open_annotated_dataset(tmp_path, Conventions(label_255="object")).images[0].read().masks) == 2
    read = open_annotated_dataset(tmp_path, Conventions(label_255="ignore")).images[0].read()
    assert np.array_equal(read.masks, [LABELS == 1]) and np.array_equal(read.class_void, LABELS == 5)


@pytest.mark.parametrize(
    ("labels", "object_count"),
    [(np.uint8(255) * (LABELS > 0), 1), (np.stack([LABELS * 0, LABELS * 0, LABELS * 51], axis=-1), 2)],
    ids=["binary", "blue"],
)
def test_255_in_a_binary_mask_or_a_colour_is_an_object(tmp_path, labels, object_count):
    save(tmp_path / "images/a.jpg")
    save(tmp_path / "masks/a.png", Image.fromarray(labels))
    assert len(open_annotated_dataset(tmp_path).images[0].read().masks) == object_count


def test_plain_images_have_no_annotations(tmp_path):
    save(tmp_path / "carnival_mask.jpg")
    assert find_annotated_dataset(tmp_path) is None
    with pytest.raises(DataError, match="found no annotations"):
        open_annotated_dataset(tmp_path)
