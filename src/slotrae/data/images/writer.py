"""Writes an image with as much of its source's samples and metadata as the output format can store."""

import io
import logging
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import Image, PngImagePlugin

from slotrae.data.images.color_profiles import is_srgb
from slotrae.data.images.decoder import MAX_SIDE
from slotrae.data.images.metadata import ImageMetadata
from slotrae.data.images.netpbm import write_ppm
from slotrae.data.images.pillow_files import import_heic_codec
from slotrae.data.images.raster import ColorSpace, Raster, SourceImage, convert_samples, to_array, to_pillow
from slotrae.data.types import Size
from slotrae.errors import ImageError, SettingsError, summarize_error

log = logging.getLogger(__name__)

DEFAULT_QUALITY = 92
_PNG_HEADER_BYTES = 33  # the signature and IHDR


@dataclass(frozen=True)
class _Capabilities:
    max_side: int = 65_535
    max_bit_depth: int = 8
    has_alpha: bool = False
    color_spaces: tuple[ColorSpace, ...] = ()
    """Those that it stores with an ICC profile and EXIF tags. Empty for a format that gets plain sRGB."""


_FORMATS = {
    "PNG": _Capabilities(MAX_SIDE, 16, True, ("gray", "rgb")),
    "TIFF": _Capabilities(MAX_SIDE, 64, True, ("gray", "rgb", "cmyk", "lab")),
    "JPEG": _Capabilities(65_500, 8, False, ("gray", "rgb", "cmyk")),
    "WEBP": _Capabilities(16_383, 8, True, ("rgb",)),
    "AVIF": _Capabilities(16_384, 8, True, ("gray", "rgb")),  # libavif decodes at most 16,384 x 16,384
    "HEIF": _Capabilities(16_384, 12, True, ("gray", "rgb")),
    **dict.fromkeys(("GIF", "TGA"), _Capabilities(has_alpha=True)),
    **dict.fromkeys(("QOI", "JPEG2000"), _Capabilities(MAX_SIDE, has_alpha=True)),
    **dict.fromkeys(("BMP", "DIB", "PPM"), _Capabilities(MAX_SIDE)),
    "PDF": _Capabilities(65_500),  # it embeds a JPEG
    "PCX": _Capabilities(65_534),
    "ICO": _Capabilities(256, has_alpha=True),
}
_UNSUPPORTED_FORMATS = ("BLP", "BUFR", "GRIB", "HDF5", "ICNS", "MSP", "PALM", "WMF", "XBM")  # no RGB, or fixed sizes


def check_image_format(path: Path, longest_side: int = 1) -> str:
    """Return Pillow's name for the format of `path`, if that can be written and holds `longest_side` pixels."""
    suffix = path.suffix.lower()
    if suffix in (".heic", ".heif", ".hif"):
        import_heic_codec()
        file_format = "HEIF"
    else:
        file_format = Image.registered_extensions().get(suffix, "").replace("MPO", "JPEG")
        if file_format not in Image.SAVE or file_format in _UNSUPPORTED_FORMATS:
            raise SettingsError(f"cannot tell an image format from the name {path}; end it in .png or .jpg")
    if longest_side > (max_side := get_max_side(file_format)):
        raise ImageError(
            f"cannot write a side of {longest_side:,} pixels as {suffix}, whose limit is {max_side:,}; use .png or .tif"
        )
    return file_format


def get_max_side(file_format: str) -> int:
    return _FORMATS.get(file_format, _Capabilities()).max_side


def write_image(image: Image.Image, path: Path, source: SourceImage | None = None) -> None:
    """Write to `path` in the format of its suffix. The caller makes the write atomic.

    `source` supplies the metadata, and its raster, if any, is written instead of the 8-bit sRGB `image`.
    """
    file_format = check_image_format(path, max(image.size))
    with path.open("wb") as file:
        encode_image(image, file, file_format, source)


def encode_image(image: Image.Image, file: IO[bytes], file_format: str, source: SourceImage | None = None) -> None:
    """As `write_image`, to an open file."""
    pixels, metadata = _fit_to_format(image, source, file_format) if source else (image, ImageMetadata(lossless=False))
    try:
        options = _get_save_options(file_format, metadata, image.size)
        if file_format == "TIFF":
            from slotrae.data.images.tiff import write_tiff  # slow to import

            write_tiff(_to_raster(pixels), metadata, file)
        elif file_format == "HEIF":
            _write_heic(_to_raster(pixels), file, options)
        elif isinstance(pixels, Image.Image):
            pixels.save(file, file_format, **options)
        elif pixels.samples.dtype == np.uint8:
            to_pillow(pixels.samples, pixels.color_space).save(file, file_format, **options)
        elif file_format == "PNG":
            _write_16_bit_png(pixels, file, options)
        else:
            write_ppm(pixels, file)
    except (OSError, ValueError, RuntimeError) as error:
        if getattr(error, "errno", None):  # the file system's error, not the encoder's
            raise
        cause = f"cannot encode {image.width}x{image.height} pixels as {file_format} ({summarize_error(error)})"
        raise ImageError(f"{cause}; use .png or .tif") from None


def _to_raster(pixels: Image.Image | Raster) -> Raster:
    if isinstance(pixels, Raster):
        return pixels
    return Raster(to_array(pixels), "gray" if pixels.mode in ("L", "LA") else "rgb", 8)


def _fit_to_format(
    image: Image.Image, source: SourceImage, file_format: str
) -> tuple[Image.Image | Raster, ImageMetadata]:
    """Convert what `file_format` cannot store, with one warning that lists it."""
    capabilities, raster, metadata = _FORMATS.get(file_format, _Capabilities()), source.raster, source.metadata
    pixels: Image.Image | Raster = image
    losses = ["metadata"] if not capabilities.color_spaces and (metadata.exif or metadata.png_text) else []
    if raster:
        if file_format == "PPM" and raster.bit_depth > 8 and not raster.has_alpha and is_srgb(raster.icc_profile):
            capabilities = replace(capabilities, max_bit_depth=16, color_spaces=("gray", "rgb"))
        drops_alpha = raster.has_alpha and not capabilities.has_alpha
        if drops_alpha and convert_samples(raster.samples[..., -1], np.uint8).min() < 255:
            losses.append("transparency")
        if raster.bit_depth > capabilities.max_bit_depth:
            losses.append(f"{raster.bit_depth}-bit samples")
        if drops_alpha or raster.color_space not in capabilities.color_spaces:
            pixels = raster.to_srgb(keep_alpha=capabilities.has_alpha)
            metadata = metadata.model_copy(update={"icc_profile": None, "cicp": None})
            if raster.color_space in ("cmyk", "lab") or not is_srgb(raster.icc_profile):
                losses.append("colour space")
        else:
            dtype = np.uint8 if min(raster.bit_depth, capabilities.max_bit_depth) == 8 else np.uint16
            pixels = (
                raster if file_format == "TIFF" else replace(raster, samples=convert_samples(raster.samples, dtype))
            )
    if losses:
        log.warning("%s output drops the source's %s; use .tif to keep everything", file_format, ", ".join(losses))
    return pixels, metadata


def _get_save_options(file_format: str, metadata: ImageMetadata, size: Size) -> dict[str, Any]:
    options: dict[str, Any] = {"icc_profile": metadata.icc_profile, "exif": metadata.build_exif(), "dpi": metadata.dpi}
    options = {name: value for name, value in options.items() if value} | {"quality": DEFAULT_QUALITY}
    match file_format:
        case "PNG":
            chunks = PngImagePlugin.PngInfo()
            for keyword, text in metadata.png_text.items():
                chunks.add_text(keyword, text)
            if metadata.cicp:
                chunks.add(b"cICP", bytes([*metadata.cicp, 0, 1]))  # RGB, full range
            options |= {"pnginfo": chunks, "compress_level": 1, "compress_type": zlib.Z_RLE}
        case "JPEG" if metadata.jpeg_tables:
            del options["quality"]  # it would scale the tables
            options |= {"qtables": metadata.jpeg_tables, "subsampling": metadata.jpeg_subsampling or 0}
        case "WEBP" if metadata.lossless:
            options |= {"lossless": True, "exact": True, "quality": 25, "method": 1}  # here these two set the effort
        case "HEIF" if metadata.cicp:
            options |= {"icc_profile": None, "matrix_coefficients": 6, "full_range_flag": 1}
            options["color_primaries"], options["transfer_characteristics"] = metadata.cicp
        case "ICO":
            options["sizes"] = [size]
    return options


def _write_16_bit_png(raster: Raster, file: IO[bytes], options: dict[str, Any]) -> None:
    """Pillow writes no 16-bit colour and imagecodecs no EXIF, so the metadata chunks come from a one-pixel PNG."""
    Image.new("L", (1, 1)).save(template := io.BytesIO(), "PNG", **options)
    chunks = template.getvalue()[_PNG_HEADER_BYTES : template.getvalue().rindex(b"IDAT") - 4]
    encoded = memoryview(imagecodecs.png_encode(np.ascontiguousarray(raster.samples), 1, strategy=zlib.Z_RLE))
    file.writelines([encoded[:_PNG_HEADER_BYTES], chunks, encoded[_PNG_HEADER_BYTES:]])


def _write_heic(raster: Raster, file: IO[bytes], options: dict[str, Any]) -> None:
    samples = raster.samples
    mode = ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]
    if samples.dtype != np.uint8:
        bit_depth = 10 if raster.bit_depth <= 10 else 12
        samples = convert_samples(samples, np.uint16, target_bits=bit_depth)
        mode = f"{'I' if mode == 'L' else mode};{bit_depth}"
    import_heic_codec().encode(mode, raster.size, samples.tobytes(), file, **options)
