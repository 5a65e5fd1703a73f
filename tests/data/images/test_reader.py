import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps
from support.shapes import create_shapes_image

from slotrae.data.annotations.alignment import ImageGeometry
from slotrae.data.images.decoder import MAX_PIXELS
from slotrae.data.images.reader import compute_grid, read_image, read_reduced_image
from slotrae.errors import ImageError

REFERENCE = create_shapes_image(0, (60, 40))[0]
ARRAY = np.array(REFERENCE)
GREY = np.array(REFERENCE.convert("L"))
FORMATS = ["jpg", "png", "webp", "tiff", "avif", "heic"]

pillow_heif.register_heif_opener()


def save_rotated(path, image=REFERENCE):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif.tobytes())


def save_rotated_with_invalid_tag(path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    REFERENCE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def save_with_profile(path):
    REFERENCE.save(path, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())


def build_modified_srgb_profile(*swaps):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for old, new in [("built-in".encode("utf-16-be"), "changed ".encode("utf-16-be")), *swaps]:
        profile = profile.replace(old, new)
    return profile


def save_with_bgr_profile(path, mode="RGB"):
    """Stored as BGR, with a profile that says so."""
    profile = build_modified_srgb_profile((b"rXYZ", b"????"), (b"bXYZ", b"rXYZ"), (b"????", b"bXYZ"))
    stored = Image.fromarray(ARRAY[..., ::-1])
    (stored.quantize() if mode == "P" else stored.convert(mode)).save(path, icc_profile=profile)


def get_mean_error(image, expected):
    return np.abs(np.array(image, int) - np.array(expected)).mean()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("rotated.png", save_rotated),
        ("rotated.tiff", save_rotated),
        ("faulty-tag.png", save_rotated_with_invalid_tag),
        ("damaged-metadata.png", lambda path: REFERENCE.save(path, exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")),
        ("profile.png", save_with_profile),
        ("cmyk.tiff", REFERENCE.convert("CMYK").save),
        ("palette.gif", REFERENCE.quantize().save),
        ("opaque.png", REFERENCE.convert("RGBA").save),
        ("Café 1.PNG", REFERENCE.save),
    ],
)
def test_file_variants_decode_to_the_reference(tmp_path, name, save):
    save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), ARRAY)


@pytest.mark.parametrize("name", ["deep.png", "deep.tiff", "deep.ppm"])
def test_sixteen_bits_are_scaled_not_clipped(tmp_path, name):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(np.array(read_image(tmp_path / name))[..., 0], GREY)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    REFERENCE.save(tmp_path / "phone.jpg", exif=exif)
    assert np.array_equal(
        read_image(tmp_path / "phone.jpg"), ImageOps.exif_transpose(Image.open(tmp_path / "phone.jpg"))
    )


def test_an_iphone_image_is_read_whatever_its_name(tmp_path):
    pillow_heif.from_pillow(REFERENCE).save(tmp_path / "IMG_1.jpg", quality=95)
    assert get_mean_error(read_image(tmp_path / "IMG_1.jpg"), ARRAY) < 5
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ImageError, match=r"IMG_1\.jpg: HEIC needs .*\[heic\]"):
        patch.setitem(sys.modules, "pillow_heif", None)
        read_image(tmp_path / "IMG_1.jpg")


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_rotated_image_is_upright_in_every_format_and_at_every_size(tmp_path, suffix):
    image, path = create_shapes_image(0, (243, 162))[0], tmp_path / f"phone.{suffix}"
    save_rotated(path, image)
    assert get_mean_error(read_image(path), image) < 5
    reduced, size = read_reduced_image(path, 60 * 40)
    assert (reduced.size, size, ImageGeometry.from_file(path).size) == ((61, 41), (243, 162), (162, 243))
    assert get_mean_error(reduced, image.reduce(4)) < 8


@pytest.mark.parametrize("size", [(20, 20), (1, 1), (9000, 1), (3, 9000), (99, 99), (1700, 1700)])
def test_a_reduced_image_keeps_its_shape_and_the_pixels_asked_for(tmp_path, size):
    Image.new("RGB", size).save(tmp_path / "a.jpg")
    reduced, original_size = read_reduced_image(tmp_path / "a.jpg", 2500)
    assert original_size == size and min(2500, size[0] * size[1]) <= reduced.width * reduced.height <= 10_000
    assert min(reduced.size) == pytest.approx(min(size) * max(reduced.size) / max(size), abs=1)


@pytest.mark.parametrize(("suffix", "mode"), [*((suffix, "RGB") for suffix in FORMATS), ("png", "P"), ("png", "RGBA")])
def test_a_colour_profile_is_applied(tmp_path, suffix, mode):
    save_with_bgr_profile(tmp_path / f"a.{suffix}", mode)
    assert get_mean_error(read_image(tmp_path / f"a.{suffix}"), ARRAY) < 6 < get_mean_error(ARRAY[..., ::-1], ARRAY) / 2


@pytest.mark.parametrize(("name", "mode"), [("a.jpg", "CMYK"), ("a.jpg", "L"), ("a.png", "LA"), ("a.tiff", "LAB")])
def test_other_colour_modes(tmp_path, name, mode):
    REFERENCE.convert(mode).save(tmp_path / name)
    assert get_mean_error(read_image(tmp_path / name), GREY[..., None] if mode in ("L", "LA") else ARRAY) < 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory in use from /proc")
def test_too_many_pixels_are_rejected_within_a_memory_limit(tmp_path):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    for side in (15_000, 60_000):  # one that Pillow lets through, and one that it does not
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        (tmp_path / f"{side}.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(99))))
    script = """
import pathlib, resource, sys, pytest
from slotrae import SlotRAEError
from slotrae.data.annotations.label_files import read_labels
from slotrae.data.images.reader import read_image, read_reduced_image
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**27,) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    for read in (read_image, read_labels, lambda path: read_reduced_image(path, 1000)):
        print(pytest.raises(SlotRAEError, read, path).value)
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=300)
    assert result.stdout.count(f"{MAX_PIXELS:,} pixels") == 6, result.stderr


def test_a_file_of_unknown_scale_is_rejected_by_name(tmp_path):
    Image.fromarray(GREY.astype(np.int32)).save(tmp_path / "counts.tiff")
    with pytest.raises(ImageError, match=r"counts\.tiff: cannot tell the scale"):
        read_image(tmp_path / "counts.tiff")


def test_transparent_pixels_are_white_whatever_they_hide():
    assert read_image(Image.new("RGBA", (4, 4), (200, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "source",
    [
        ARRAY,
        ARRAY / 255,
        ARRAY.transpose(2, 0, 1),
        ARRAY.astype(np.uint16) * 257,
        torch.tensor(ARRAY).movedim(2, 0) / 255,
    ],
)
def test_arrays_and_tensors_in_the_usual_layouts(source):
    assert np.array_equal(read_image(source), ARRAY)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((3, 8, 3), np.uint8), "colour axis"),
        (np.zeros((2, 3, 8, 8), np.uint8), "list for a batch"),
        (ARRAY.astype(float), "scale"),
        (ARRAY / 127.5 - 1, "scale"),
        (np.full((8, 8, 3), np.nan), "scale"),
        (42, "not an image"),
        ("no/such.jpg", "does not exist"),
    ],
)
def test_ambiguous_input_is_rejected_with_the_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        read_image(source)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("fraction", [0, 0.05, 0.67, 0.9])
def test_a_truncated_file_is_rejected(tmp_path, suffix, fraction):
    path = tmp_path / f"cut.{suffix}"
    create_shapes_image(0, (300, 300))[0].save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(ImageError, match=r"cut\.\w+ is not a readable image"):
        read_image(path)


@given(st.integers(1, 20_000), st.integers(1, 20_000))
def test_the_grid_is_bounded_and_follows_the_images_shape(width, height):
    rows, columns = compute_grid(width / height, 16)
    assert 200 <= rows * columns <= 256 or max(width / height, height / width) > 20
    assert min(rows, columns) >= 1 and rows * columns <= 256
    if 1 / 6 < width / height < 6:
        assert columns / rows == pytest.approx(width / height, rel=0.17)
