"""Masks as editors and scripts save them."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from PIL.ExifTags import Base

from slotrae.data.object_masks import pair_masks, read_object_mask
from slotrae.errors import ImageError

SIZE = (64, 48)
MASK = np.zeros(SIZE[::-1], bool)
MASK[8:24, 16:56] = True


def paint_mask(inside, outside, dtype=np.uint8):
    return np.where(MASK[..., None], np.atleast_1d(inside), np.atleast_1d(outside)).astype(dtype).squeeze()


def create_palette_mask():
    image = Image.fromarray(paint_mask(1, 0))
    image.putpalette([0, 0, 0, 128, 0, 0])
    return image


def create_partly_painted_mask():
    samples = paint_mask((255, 255), (0, 255))
    samples[30:] = (255, 0)
    return samples


def create_label_mask():
    labels = paint_mask(1, 0)
    labels[8:12, 16:20] = 5
    return labels


def save_oriented(image, path, orientation):
    exif = Image.Exif()
    exif[Base.Orientation] = orientation
    image.save(path, exif=exif)
    return path


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("one-bit.png", MASK),
        ("one-bit.tif", MASK),
        ("binary.png", paint_mask(255, 0)),
        ("zero-one.png", paint_mask(1, 0)),
        ("zero-one-16.png", paint_mask(1, 0, np.uint16)),
        ("float.tif", paint_mask(0.9, 0.1, np.float32)),
        ("labels.png", create_label_mask()),
        ("grey.png", paint_mask(110, 20)),
        ("lossy.jpg", paint_mask((255, 255, 255), (0, 0, 0))),
        ("blue.png", paint_mask((0, 0, 255), (0, 0, 0))),
        ("palette.png", create_palette_mask()),
        ("opaque.png", paint_mask((255, 255, 255, 255), (0, 0, 0, 255))),
        ("black-stroke.png", paint_mask((0, 0, 0, 255), (255, 255, 255, 0))),
        ("translucent-stroke.png", paint_mask((255, 0, 0, 100), (0, 0, 0, 0))),
        ("partly-painted.png", create_partly_painted_mask()),
    ],
)
def test_each_encoding_gives_the_same_mask(tmp_path, name, mask):
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(tmp_path / name)
    assert np.array_equal(read_object_mask(tmp_path / name, SIZE), MASK)


@pytest.mark.parametrize("mask", [MASK, MASK.astype(int), torch.from_numpy(MASK).float(), Image.fromarray(MASK)])
def test_a_mask_in_memory_is_read(mask):
    assert np.array_equal(read_object_mask(mask, SIZE), MASK)


def test_a_soft_edge_is_cut_at_half_its_height():
    blurred = Image.fromarray(paint_mask(255, 0)).filter(ImageFilter.GaussianBlur(1.5))
    assert np.array_equal(read_object_mask(blurred, SIZE)[16], MASK[16])


def test_a_mask_of_a_rotated_image_is_read_upright_stored_or_tagged(tmp_path):
    stored = Image.fromarray(np.rot90(paint_mask(255, 0)))
    image = save_oriented(stored, tmp_path / "a.jpg", 6)
    stored.save(tmp_path / "stored.png")
    save_oriented(stored, tmp_path / "tagged.png", 6)
    Image.fromarray(MASK).save(tmp_path / "upright.png")
    for name in ("stored", "tagged", "upright"):
        assert np.array_equal(read_object_mask(tmp_path / f"{name}.png", image), MASK)


def test_a_half_turn_needs_the_mask_orientation(tmp_path):
    image = save_oriented(Image.new("RGB", SIZE), tmp_path / "a.jpg", 3)
    Image.fromarray(MASK).save(path := tmp_path / "a.png")
    with pytest.raises(ImageError, match="--mask-orientation upright"):
        read_object_mask(path, image)
    assert np.array_equal(read_object_mask(path, image, "upright"), MASK)
    assert np.array_equal(read_object_mask(path, image, "stored"), MASK[::-1, ::-1])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK.T, "is 48x64; expected 64x48"),
        (np.zeros_like(MASK), "selects no pixel"),
        (np.ones_like(MASK), "selects every pixel"),
        (Image.new("RGBA", SIZE, (255, 255, 255, 0)), "selects no pixel"),
    ],
)
def test_an_unusable_mask_is_refused(mask, message):
    with pytest.raises(ImageError, match=message):
        read_object_mask(mask, SIZE)


def test_images_that_share_a_stem_are_paired_by_subdirectory(tmp_path):
    root, masks = tmp_path / "images", tmp_path / "masks"
    for name in ("x/a.png", "B.png", "c.png", "c.tif"):
        (masks / name).parent.mkdir(parents=True, exist_ok=True)
        (masks / name).touch()
    pairs, unpaired = pair_masks([root / name for name in ("x/a.jpg", "y/a.jpg", "y/b.jpg", "c.jpg")], root, masks)
    assert pairs == {root / "x/a.jpg": masks / "x/a.png", root / "y/b.jpg": masks / "B.png"}
    assert "has no mask" in unpaired[root / "y/a.jpg"] and "has 2 masks" in unpaired[root / "c.jpg"]


def test_a_directory_is_not_a_mask(tmp_path):
    with pytest.raises(ImageError, match="is a directory; expected a file"):
        read_object_mask(tmp_path, (4, 4))
