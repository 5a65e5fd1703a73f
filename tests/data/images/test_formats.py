"""Bit depths, photometric interpretations and colour tags, each against the image that a viewer shows."""

import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, PngImagePlugin
from support.shapes import create_shapes_image

from slotrae.data.images.decoder import read_geometry
from slotrae.data.images.raster import Raster
from slotrae.data.images.reader import read_image, read_image_with_source
from slotrae.data.images.writer import write_image
from slotrae.errors import ImageError

IMAGE = create_shapes_image(0, (64, 48))[0]
RGB, GRAY = np.array(IMAGE), np.array(IMAGE.convert("L"))
GRAY_AS_RGB = np.dstack([GRAY] * 3)
ALPHA = np.tile(np.array([0, 128, 255, 255], np.uint8).repeat(16), (48, 1))[..., None]
OVER_WHITE = 255 - (255 - RGB) * (ALPHA / 255)
PALETTE_IMAGE = IMAGE.quantize()
COLORMAP = np.resize(PALETTE_IMAGE.getpalette(), (256, 3)).T.astype(np.uint16) * 257
LAB = np.array(IMAGE.convert("LAB")).view(np.uint8)
RED, RED_IN_P3 = (220, 30, 30), (202, 53, 43)


def rescale(samples, bit_depth):
    return (samples * ((2**bit_depth - 1) / 255)).round().astype(np.uint8 if bit_depth <= 8 else np.uint16)


def get_max_error(image, expected):
    return np.abs(np.array(image, float) - expected).max()


TIFF_CASES = {
    "gray 1": (GRAY > 100, {"photometric": "minisblack"}, (GRAY_AS_RGB > 100) * 255),
    "gray 4": (rescale(GRAY, 4), {"bitspersample": 4}, rescale(GRAY_AS_RGB, 4) * 17),
    **{f"gray {bits}": (rescale(GRAY, bits), {"bitspersample": bits}, GRAY_AS_RGB) for bits in (10, 12, 14)},
    "white is zero 1": (GRAY <= 100, {"photometric": "miniswhite"}, (GRAY_AS_RGB > 100) * 255),
    "white is zero 16": (~rescale(GRAY, 16), {"photometric": "miniswhite"}, GRAY_AS_RGB),
    "white is zero float": (1 - GRAY / 255, {"photometric": "miniswhite"}, GRAY_AS_RGB),
    "rgb 12": (rescale(RGB, 12), {"bitspersample": 12, "photometric": "rgb"}, RGB),
    "rgb 16 big-endian lzw": (rescale(RGB, 16), {"byteorder": ">", "compression": "lzw"}, RGB),
    "rgb planar": (rescale(RGB, 16).transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "rgb tiled bigtiff": (RGB, {"tile": (16, 16), "bigtiff": True}, RGB),
    **{f"rgb float{bits}": ((RGB / 255).astype(f"float{bits}"), {"photometric": "rgb"}, RGB) for bits in (16, 32, 64)},
    "straight alpha": (rescale(np.dstack([RGB, ALPHA]), 16), {"extrasamples": ["unassalpha"]}, OVER_WHITE),
    "associated alpha": (
        rescale(np.dstack([RGB * (ALPHA / 255), ALPHA]), 16),
        {"extrasamples": ["assocalpha"]},
        OVER_WHITE,
    ),
    "unspecified channel": (np.dstack([RGB, ALPHA]), {"extrasamples": ["unspecified"]}, RGB),
    "palette": (np.array(PALETTE_IMAGE), {"photometric": "palette", "colormap": COLORMAP}, RGB),
    "cmyk 16": (rescale(np.array(IMAGE.convert("CMYK")), 16), {"photometric": "separated"}, RGB),
    "cielab": (LAB, {"photometric": "cielab"}, RGB),
    "ycbcr": (np.array(IMAGE.convert("YCbCr")), {"photometric": "ycbcr", "compression": "zlib"}, RGB),
}


@pytest.mark.parametrize("name", TIFF_CASES)
def test_tiff_is_read_as_displayed_and_rewritten_without_loss(tmp_path, name):
    samples, options, expected = TIFF_CASES[name]
    tifffile.imwrite(tmp_path / "in.tif", samples, **options)
    image, source = read_image_with_source(tmp_path / "in.tif")
    assert get_max_error(image, expected) <= (4 if name in ("cielab", "ycbcr") else 1)
    assert read_geometry(tmp_path / "in.tif") == (IMAGE.size, 1)
    write_image(image, tmp_path / "out.tif", source)
    assert np.array_equal(read_image(tmp_path / "out.tif"), image)
    if name.startswith(("gray 1", "rgb 1", "rgb float", "straight", "cmyk", "cielab")) and name != "gray 1":
        assert np.array_equal(tifffile.imread(tmp_path / "out.tif"), samples)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_matches_pillow(tmp_path, orientation):
    tifffile.imwrite(tmp_path / "a.tif", RGB, extratags=[(274, "H", 1, orientation, True)])
    expected = Image.open(io.BytesIO((tmp_path / "a.tif").read_bytes())).convert("RGB")
    assert np.array_equal(read_image(tmp_path / "a.tif"), expected)
    assert read_geometry(tmp_path / "a.tif") == (expected.size, orientation)


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (RGB.astype(np.float32), {"photometric": "rgb"}, r"float32 TIFF samples from \d+ to \d+"),
        (GRAY.astype(np.int16), {}, "int16 TIFF samples"),
        (GRAY, {"photometric": "cfa"}, "photometric interpretation CFA"),
    ],
)
def test_unsupported_tiff_names_the_cause(tmp_path, samples, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", samples, **options)
    with pytest.raises(ImageError, match=cause):
        read_image(tmp_path / "a.tif")


def test_12_bit_jpeg_2000_keeps_its_depth():
    image, source = read_image_with_source(io.BytesIO(imagecodecs.jpeg2k_encode(rescale(RGB, 12), bitspersample=12)))
    assert np.array_equal(image, RGB) and source.raster.bit_depth == 12


def test_12_bit_jpeg_names_the_cause():
    with pytest.raises(ImageError, match="12-bit JPEG"):
        read_image(io.BytesIO(imagecodecs.jpeg8_encode(rescale(RGB, 12), bitspersample=12)))


def encode_tagged(file_format, color, bit_depth, primaries, transfer):
    samples = rescale(np.full((64, 64, 3), color), bit_depth)
    if file_format == "png":
        return io.BytesIO(imagecodecs.png_encode(samples, primaries=primaries, transfer=transfer))
    if file_format == "avif":
        tags = {"primaries": primaries, "transfer": transfer}
        return io.BytesIO(imagecodecs.avif_encode(samples, bitspersample=bit_depth, **tags))
    mode, tags = "RGB" if bit_depth == 8 else f"RGB;{bit_depth}", {"transfer_characteristics": transfer}
    pillow_heif.encode(mode, (64, 64), samples.tobytes(), file := io.BytesIO(), color_primaries=primaries, **tags)
    return file


@pytest.mark.parametrize(
    ("file_format", "bit_depth"), [("heic", 8), ("heic", 10), ("avif", 8), ("avif", 12), ("png", 8), ("png", 16)]
)
def test_display_p3_codes_are_converted_and_kept(tmp_path, file_format, bit_depth):
    image, source = read_image_with_source(encode_tagged(file_format, RED_IN_P3, bit_depth, 12, 13))
    assert get_max_error(image, RED) <= 4
    assert source.raster.bit_depth == bit_depth
    write_image(image, tmp_path / f"a.{file_format}", source)
    image, source = read_image_with_source(tmp_path / f"a.{file_format}")
    assert get_max_error(image, RED) <= 6
    assert get_max_error(source.raster.samples / (1 if source.raster.bit_depth == 8 else 257), RED_IN_P3) <= 3
    assert source.raster.bit_depth == (8 if file_format == "avif" else bit_depth)


@pytest.mark.parametrize(("transfer", "signal"), [(16, 0.38), (18, 0.38)])
def test_hdr_grey_card_is_mid_grey(transfer, signal):
    """ITU-R BT.2408 puts an 18% grey card at 38% of the signal, which is 26 of 203 nits: sRGB level 100."""
    assert get_max_error(read_image(encode_tagged("png", 255 * signal, 16, 9, transfer)), 100) <= 2


def test_unknown_colour_codes_name_the_cause():
    with pytest.raises(ImageError, match="transfer characteristics 9"):
        read_image(encode_tagged("png", RED, 8, 1, 9))


@pytest.mark.parametrize(("mode", "gamma", "expected"), [("RGB", 1.0, 188), ("L", 1.0, 188), ("RGB", 0.45455, 128)])
def test_png_gamma_is_applied(mode, gamma, expected):
    (chunks := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", round(gamma * 100_000)))
    Image.new(mode, (8, 8), "#808080").save(file := io.BytesIO(), "PNG", pnginfo=chunks)
    assert get_max_error(read_image(file), expected) <= 1


def test_a_profile_without_a_transform_names_the_cause():
    profile = imagecodecs.cms_profile("displayp3").replace(b"rXYZ", b"????")
    with pytest.raises(ImageError, match="ICC profile is corrupt"):
        Raster(RGB, "rgb", 8, profile).convert_from_srgb(RGB)


def test_exif_adobe_rgb_is_applied():
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    Image.new("RGB", (8, 8), (144, 255, 60)).save(file := io.BytesIO(), "JPEG", exif=exif, quality=100)
    assert get_max_error(read_image(file), (0, 255, 0)) <= 12


@pytest.mark.parametrize(("mode", "key"), [("I;16", 700), ("L", 70), ("RGB", (70, 70, 70)), ("1", 0)])
def test_png_transparent_colour_key(mode, key):
    Image.new(mode, (8, 8), key).save(file := io.BytesIO(), "PNG", transparency=key)
    assert get_max_error(read_image(file), 255) == 0


def test_png_with_long_xmp_is_read():
    (chunks := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<a/>" * 2**20, zip=True)
    IMAGE.save(file := io.BytesIO(), "PNG", pnginfo=chunks)
    assert np.array_equal(read_image_with_source(file)[0], RGB)


def test_mpo_gives_its_first_frame(tmp_path):
    IMAGE.save(tmp_path / "a.mpo", save_all=True, append_images=[Image.new("RGB", IMAGE.size)])
    assert np.abs(np.array(read_image(tmp_path / "a.mpo"), int) - RGB).mean() < 5


def test_directory_has_a_specific_error_message(tiny_model, tmp_path):
    with pytest.raises(ImageError, match=r"is a directory.*find_photos"):
        tiny_model.encode(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "limit"), [(".webp", 16_383), (".avif", 16_384), (".jpg", 65_500), (".gif", 65_535)]
)
def test_each_side_limit_is_exact(tmp_path, suffix, limit):
    write_image(Image.new("RGB", (limit, 2)), tmp_path / f"a{suffix}")
    assert read_image(tmp_path / f"a{suffix}").size == (limit, 2)
    with pytest.raises(ImageError, match=f"limit is {limit:,}"):
        write_image(Image.new("RGB", (2, limit + 1)), tmp_path / f"b{suffix}")
    assert not (tmp_path / f"b{suffix}").exists()


@pytest.mark.parametrize("max_value", [1023, 40_000, 65_535])
@pytest.mark.parametrize("is_plain", [False, True])
def test_ppm_above_8_bits_is_read_and_written_without_loss(tmp_path, caplog, max_value, is_plain):
    stored = np.random.default_rng(0).integers(0, max_value + 1, (5, 7, 3))
    body = f"# comment\n{' '.join(map(str, stored.flat))}".encode() if is_plain else stored.astype(">u2").tobytes()
    header = f"P{3 if is_plain else 6}\n# comment\n7 5\n{max_value}\n".encode()
    image, source = read_image_with_source(io.BytesIO(header + body))
    assert np.array_equal(source.raster.samples, (stored * (65_535 / max_value)).round())
    assert get_max_error(image, stored * (255 / max_value)) < 0.51
    write_image(image, tmp_path / "out.ppm", source)
    assert np.array_equal(read_image_with_source(tmp_path / "out.ppm")[1].raster.samples, source.raster.samples)
    assert not caplog.records
    with pytest.raises(ImageError, match="not a readable image"):
        read_image(io.BytesIO(header + body[:-20]))
