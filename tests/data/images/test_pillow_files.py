import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from support.shapes import create_shapes_image

from slotrae.data.images.raster import extract_region
from slotrae.data.images.reader import read_image, read_image_with_source, read_reduced_image
from slotrae.data.images.writer import write_image
from slotrae.errors import ImageError

IMAGE = create_shapes_image(0, (640, 480))[0]


def test_importing_reading_and_writing_change_no_setting_of_pillow(tmp_path):
    script = """
import pathlib, sys
from PIL import Image, PngImagePlugin
Image.init()
def get_settings():
    return Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, dict(Image.OPEN), dict(Image.EXTENSION)
expected = get_settings()
from slotrae.data.images.reader import read_image
from slotrae.data.images.writer import write_image
write_image(Image.new("RGB", (64, 48), "red"), pathlib.Path(sys.argv[1]))
assert read_image(sys.argv[1]).getpixel((63, 47))[0] > 250
assert get_settings() == expected
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "a.heic"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "bmp", "ppm", "avif", "heic", "jp2"])
def test_image_above_pillows_limit_is_read(tmp_path, monkeypatch, suffix):
    write_image(IMAGE, path := tmp_path / f"large.{suffix}")
    expected = read_image(path), read_reduced_image(path, 80 * 60)[0]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    tolerance = 2 if suffix == "avif" else 0  # another decoder converts from YUV
    for actual, reference in zip((read_image(path), read_reduced_image(path, 80 * 60)[0]), expected, strict=True):
        assert np.abs(np.array(actual, int) - np.array(reference)).mean() <= tolerance


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_image_above_pillows_limit_is_edited(tiny_model, tmp_path, monkeypatch):
    IMAGE.save(tmp_path / "large.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", IMAGE.width * IMAGE.height // 20)
    monkeypatch.setattr("slotrae.data.images.raster.STRIP_PIXELS", 2000)
    scene = tiny_model.encode(tmp_path / "large.jpg", slots=2)
    slot = scene.at(5, 5)
    assert scene.cut_out(slot).width > 320
    assert tiny_model.render(scene.move(slot, to=(300, 200))).size == IMAGE.size


def test_format_that_keeps_pillows_limit_names_the_cause(tmp_path, monkeypatch):
    IMAGE.save(tmp_path / "large.webp")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(ImageError, match="Pillow's pixel limit"):
        read_image(tmp_path / "large.webp")


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA"])
def test_extract_region_equals_crop_above_pillows_limit(monkeypatch, mode):
    image, box = IMAGE.convert(mode), (-5, 20, 600, 500)
    expected = image.crop(box)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert np.array_equal(extract_region(image, box), expected)


def test_png_metadata_above_pillows_chunk_limit_is_kept():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(2**21)
    xmp = f'<a xmlns:dc="http://purl.org/dc/elements/1.1/"><dc:creator>Ada</dc:creator>{" " * 2**21}</a>'
    (chunks := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    chunks.add_text("Raw profile type 8bim", "0" * 2**21, zip=True)
    IMAGE.save(file := io.BytesIO(), "PNG", pnginfo=chunks, icc_profile=profile)
    image, source = read_image_with_source(file)
    assert np.array_equal(image, IMAGE)
    assert (source.metadata.icc_profile, list(source.metadata.exif.values())) == (profile, ["Ada"])
