"""Opens an image file and decodes it upright, with the library that reads its samples and colour tags exactly."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile

from slotrae.data.images import color_profiles
from slotrae.data.images.color_profiles import Cicp
from slotrae.data.images.metadata import EXIF_ERRORS, ImageMetadata, extract_metadata
from slotrae.data.images.netpbm import decode_ppm
from slotrae.data.images.pillow_files import import_heic_codec, open_pillow_file, read_prefix
from slotrae.data.images.raster import ColorSpace, Raster, convert_samples, to_array, unpremultiply
from slotrae.data.types import Size
from slotrae.errors import ImageError, summarize_error
from slotrae.runtime.files import PathArgument

MAX_PIXELS = 210_000_000  # phones take 200 megapixels
MAX_SIDE = 1_000_000  # libpng's limit

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPS = (5, 6, 7, 8)
_DECODER_ERRORS = (*EXIF_ERRORS, EOFError, RuntimeError, LookupError, ArithmeticError, ImageCms.PyCMSError)


class DecodedImage(NamedTuple):
    pixels: Image.Image | Raster
    """A PIL image if the file is opaque 8-bit sRGB, and so needs no conversion."""
    size: Size
    """Of the file, upright. `pixels` may be a smaller draft."""
    metadata: ImageMetadata | None


@contextmanager
def open_image(source: PathArgument | io.BytesIO) -> Iterator[Image.Image]:
    """Yield an image as stored and not yet decoded. Errors in opening or decoding it become `ImageError`."""
    with open_binary(source) as file:
        yield _open_with_pillow(file)


@contextmanager
def open_binary(source: PathArgument | io.BytesIO) -> Iterator[IO[bytes]]:
    """Yield `source` as an open file, inside `translate_errors`."""
    with (
        translate_errors("the image" if isinstance(source, io.BytesIO) else source),
        nullcontext(source) if isinstance(source, io.BytesIO) else Path(source).open("rb") as file,
    ):
        yield file


@contextmanager
def translate_errors(name: object) -> Iterator[None]:
    """Raise each decoder's errors as one `ImageError` that names the image."""
    try:
        yield
    except FileNotFoundError:
        raise ImageError(f"{name} does not exist; check the path") from None
    except IsADirectoryError, PermissionError:  # Windows raises the second for a directory
        if Path(str(name)).is_dir():
            advice = "pass an image file, or list the directory with slotrae.data.photos.find_photos"
            raise ImageError(f"{name} is a directory; {advice}") from None
        raise ImageError(f"{name} may not be read; check its permissions") from None
    except Image.DecompressionBombError:
        raise ImageError(f"{name} exceeds Pillow's pixel limit for its format; convert it to PNG or JPEG") from None
    except ImageError as error:
        raise ImageError(f"{name}: {error}") from None
    except _DECODER_ERRORS as error:
        raise ImageError(f"{name} is not a readable image ({summarize_error(error)}); save or fetch it again") from None


def check_size(size: Size) -> None:
    width, height = size
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageError(f"{width}x{height} is outside 1 to {MAX_PIXELS:,} pixels; resize it")
    if max(size) > MAX_SIDE:
        raise ImageError(f"{width}x{height} has a side of more than {MAX_SIDE:,} pixels; resize or crop it")


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the metadata is absent or corrupt."""
    with suppress(*EXIF_ERRORS):
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    return 1


def get_upright_size(image: Image.Image) -> Size:
    is_transposed = get_orientation(image) in _AXIS_SWAPS and image.format != "TIFF"  # a TIFF's size is upright
    return (image.height, image.width) if is_transposed else image.size


def read_geometry(path: PathArgument | io.BytesIO) -> tuple[Size, int]:
    """Return a file's upright size and its EXIF orientation."""
    with open_binary(path) as file:
        if read_prefix(file, 4) not in _TIFF_SIGNATURES:
            image = _open_with_pillow(file)
            return get_upright_size(image), get_orientation(image)
        from slotrae.data.images import tiff  # slow to import

        with tiff.open_first_page(file) as page:
            size, tag = (page.imagewidth, page.imagelength), int(page.tags.valueof("Orientation", 1))
            check_size(size)
            return size[::-1] if tag in _AXIS_SWAPS else size, tag


def read_side_lengths(path: PathArgument) -> list[int]:
    """Return the two sides, sorted. Unlike `read_geometry`, this never decodes a PNG to look for its orientation."""
    with open_binary(path) as file:
        size = None if read_prefix(file, 4) in _TIFF_SIGNATURES else _open_with_pillow(file).size
    return sorted(size or read_geometry(path)[0])


def decode_file(
    file: IO[bytes], draft_size: Callable[[Size], Size] | None = None, with_metadata: bool = False
) -> DecodedImage:
    """Decode the first frame. `draft_size` maps the stored size to the minimum that a JPEG or HEIC may decode to."""
    if read_prefix(file, 4) in _TIFF_SIGNATURES:
        from slotrae.data.images import tiff  # slow to import

        with tiff.open_first_page(file) as page:
            check_size((page.imagewidth, page.imagelength))
            if not tiff.needs_libtiff(page):
                tag = page.tags.valueof("Orientation", 1)
                metadata = tiff.read_tiff_metadata(file, page, tag in _AXIS_SWAPS) if with_metadata else None
                raster = _orient_raster(tiff.read_tiff_raster(page), tag)
                return _attach_profile(raster, raster.size, metadata, raster.icc_profile)
    image = _open_with_pillow(file)
    stored_size = image.size
    if image.format == "PPM" and image.mode == "RGB":
        _, _, offset, arguments = image.tile[0]
        if isinstance(arguments, tuple) and (max_value := arguments[-1]) > 255:
            raster = decode_ppm(read_prefix(file), offset, stored_size, max_value)
            return DecodedImage(raster, stored_size, ImageMetadata(format="PPM") if with_metadata else None)
    if draft_size and image.format in ("JPEG", "HEIF"):
        upright = get_upright_size(image)
        image.draft(None, draft_size(stored_size))
        return decode_pillow_image(image, file, with_metadata)._replace(size=upright)
    return decode_pillow_image(image, file, with_metadata)


def decode_pillow_image(image: Image.Image, file: IO[bytes] | None = None, with_metadata: bool = False) -> DecodedImage:
    """Decode `image`. With its `file`, this also reads what Pillow drops, and may close `image`."""
    check_size(image.size)
    header = _read_header(image, file) if file else {}
    if not (image.format == "AVIF" and header.get("needs_codec")):
        image.load()  # first, because Pillow transposes a TIFF as it loads, and a PNG's metadata may come last
    tag = get_orientation(image)
    metadata = extract_metadata(image, tag in _AXIS_SWAPS) if with_metadata else None
    if metadata and file and image.format == "WEBP":
        metadata = metadata.model_copy(update={"lossless": b"VP8L" in read_prefix(file)})
    profile, cicp = _find_color_tags(image, header)
    pixels: Image.Image | Raster
    if file and header.get("needs_codec"):
        file_format = image.format
        image.im = Image.new(image.mode, (1, 1)).im  # frees Pillow's 8-bit samples; `close` would close `file`
        pixels = _orient_raster(_decode_with_codec(file_format, read_prefix(file), header["bit_depth"]), tag)
    elif image.mode in ("RGB", "P") and not image.has_transparency_data and not _needs_conversion(profile):
        # Not `ImageOps.exif_transpose`, which rewrites every tag and fails on the faulty ones that some cameras store.
        pixels = image.transpose(_TRANSPOSITIONS[tag]) if tag in _TRANSPOSITIONS else image
    else:
        pixels = _orient_raster(_convert_to_raster(image), tag)
    return _attach_profile(pixels, pixels.size, metadata, profile, cicp)


def build_raster(samples: NDArray[Any], bit_depth: int | None = None) -> Raster:
    """Wrap grey or RGB `samples` (H, W, C), which use `bit_depth` bits of their dtype."""
    dtype = samples.dtype
    if not (dtype.kind == "u" and dtype.itemsize <= 2) and not (
        dtype.kind == "f" and samples.min() > -0.01 and samples.max() < 1.01
    ):
        raise ImageError(
            f"cannot tell the scale of {dtype} values from {samples.min():g} to {samples.max():g}; "
            "pass uint8, uint16, or floats in 0..1"
        )
    samples = convert_samples(samples, dtype.newbyteorder("="), bit_depth)
    return Raster(samples, "gray" if samples.shape[2] < 3 else "rgb", bit_depth or 8 * dtype.itemsize)


def _open_with_pillow(file: IO[bytes]) -> ImageFile.ImageFile:
    image = open_pillow_file(file)
    check_size(image.size)
    return image


def _read_header(image: Any, file: IO[bytes]) -> dict[str, Any]:
    """Return what Pillow does not apply: `bit_depth`, `cicp`, and whether the samples therefore need another codec."""
    if image.format == "PNG":
        chunks = read_prefix(file, image.tile[0].offset if image.tile else 33)
        bit_depth = chunks[24]
        # Pillow rescales grey of 2 or 4 bits, but not its transparent value.
        has_unscaled_key = bit_depth < 8 and image.mode == "L" and "transparency" in image.info
        header: dict[str, Any] = {"bit_depth": max(8, bit_depth), "needs_codec": bit_depth > 8 or has_unscaled_key}
        if b"cICP" in chunks and (info := imagecodecs.png_info(chunks))["primaries"] is not None:
            if not info["fullrange"]:
                raise ImageError("PNG with narrow-range cICP is not supported; convert the image to full range")
            header["cicp"] = int(info["primaries"]), int(info["transfer"])
        return header
    if image.format == "JPEG2000" and image.mode in ("LA", "RGB", "RGBA"):
        bit_depth = imagecodecs.jpeg2k_info(read_prefix(file))["bitspersample"]
        return {"bit_depth": bit_depth, "needs_codec": bit_depth > 8}
    exceeds_limit = False
    if image.format == "AVIF":
        exceeds_limit = 0 < (Image.MAX_IMAGE_PIXELS or 0) // 2 < image.width * image.height  # of Pillow's decoder
        info = imagecodecs.avif_info(read_prefix(file))
        bit_depth, cicp = info["bitspersample"], (int(info["primaries"]), int(info["transfer"]))
    elif image.format == "HEIF":
        nclx = image.info.get("nclx_profile")
        bit_depth, cicp = image.info["bit_depth"], nclx and (nclx["color_primaries"], nclx["transfer_characteristics"])
    else:
        return {}
    has_profile = bool(image.info.get("icc_profile"))  # in these two formats an ICC profile takes precedence
    return {"bit_depth": bit_depth, "needs_codec": bit_depth > 8 or exceeds_limit, "cicp": not has_profile and cicp}


def _decode_with_codec(file_format: str | None, content: bytes, bit_depth: int) -> Raster:
    if file_format == "PNG":
        samples = imagecodecs.png_decode(content)
    elif file_format == "JPEG2000":
        samples = imagecodecs.jpeg2k_decode(content)
    elif file_format == "AVIF":
        samples = imagecodecs.avif_decode(content, index=0)
    else:
        container = import_heic_codec().open_heif(io.BytesIO(content), convert_hdr_to_8bit=False, hdr_to_16bit=False)
        raster = build_raster(np.atleast_3d(container), bit_depth)
        if container.premultiplied_alpha:
            unpremultiply(raster.samples)
        return raster
    return build_raster(np.atleast_3d(samples), bit_depth)


def _find_color_tags(image: Image.Image, header: dict[str, Any]) -> tuple[bytes | None, Cicp | None]:
    """Return the ICC profile that the file's colour tags amount to, and the H.273 codes if they define it."""
    info = image.info
    color_space = "gray" if image.mode != "P" and Image.getmodebase(image.mode) == "L" else "rgb"
    if cicp := header.get("cicp"):
        profile = color_profiles.build_cicp_profile(cicp, color_space)
        return profile, cicp if profile else None
    if info.get("icc_profile"):
        return info["icc_profile"], None
    if image.format == "PNG" and "srgb" not in info and ("gamma" in info or "chromaticity" in info):
        return color_profiles.build_png_profile(info.get("gamma"), info.get("chromaticity"), color_space), None
    with suppress(*EXIF_ERRORS):  # cameras mark Adobe RGB in EXIF, and embed no profile
        if b"R03" in (info.get("exif") or b"") and image.getexif().get_ifd(ExifTags.IFD.Interop).get(1) == "R03":
            return color_profiles.get_builtin_profile("adobergb"), None
    return None, None


def _needs_conversion(profile: bytes | None) -> bool:
    if not profile or color_profiles.get_profile_color_space(profile) != "rgb":
        return False
    return not color_profiles.is_srgb(profile)


def _attach_profile(
    pixels: Image.Image | Raster,
    size: Size,
    metadata: ImageMetadata | None,
    profile: bytes | None,
    cicp: Cicp | None = None,
) -> DecodedImage:
    color_space: ColorSpace = pixels.color_space if isinstance(pixels, Raster) else "rgb"
    if not isinstance(profile, bytes) or color_profiles.get_profile_color_space(profile) != color_space:
        profile = cicp = None  # viewers, too, ignore a corrupt profile, or one left behind by a change of mode
    if isinstance(pixels, Raster):
        pixels = replace(pixels, icc_profile=profile)
    return DecodedImage(pixels, size, metadata and metadata.model_copy(update={"icc_profile": profile, "cicp": cicp}))


def _convert_to_raster(image: Image.Image) -> Raster:
    if image.mode == "CMYK":
        return Raster(to_array(image), "cmyk", 8)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to 8 bits, not scale them
        samples = to_array(image)
        tags = getattr(image, "tag_v2", {})
        bit_depth = tags.get(ExifTags.Base.BitsPerSample, [None])[0]
        raster = build_raster(
            samples.astype(np.uint16) if image.format == "PPM" and image.mode == "I" else samples, bit_depth
        )
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero
            return replace(raster, samples=~raster.samples if samples.dtype.kind == "u" else 1 - raster.samples)
        return raster
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode += "A" if image.has_transparency_data else ""
    return build_raster(to_array(image if image.mode == mode else image.convert(mode)))


def _orient_raster(raster: Raster, tag: int) -> Raster:
    samples = raster.samples.swapaxes(0, 1) if tag in _AXIS_SWAPS else raster.samples
    rows, columns = (slice(None, None, -1 if tag in flipped else 1) for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return replace(raster, samples=samples[rows, columns])
