"""TIFF through tifffile, since Pillow misreads or refuses many bit depths and photometric interpretations."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from slotrae.data.images.metadata import EXIF_ERRORS, ImageMetadata, build_metadata
from slotrae.data.images.raster import CHANNEL_COUNTS, ColorSpace, Raster, convert_samples, unpremultiply
from slotrae.errors import ImageError

_COLOR_SPACES: dict[int, ColorSpace] = {
    PHOTOMETRIC.MINISWHITE: "gray",
    PHOTOMETRIC.MINISBLACK: "gray",
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.PALETTE: "rgb",
    PHOTOMETRIC.SEPARATED: "cmyk",
    PHOTOMETRIC.CIELAB: "lab",
    PHOTOMETRIC.ICCLAB: "lab",
}
_PHOTOMETRICS = {"gray": "minisblack", "rgb": "rgb", "cmyk": "separated", "lab": "cielab"}
_MAX_SAMPLES_PER_PIXEL = 8
_BUFFER_BYTES = 2**24  # of compressed data at a time; tifffile's default is 16 times as much


@contextmanager
def open_first_page(file: IO[bytes]) -> Iterator[tifffile.TiffPage]:
    with tifffile.TiffFile(file) as container:
        if not container.pages:
            raise ValueError("the TIFF has no image directory")
        yield container.pages.first


def needs_libtiff(page: tifffile.TiffPage) -> bool:
    """Whether Pillow must decode `page`: tifffile neither upsamples nor converts YCbCr."""
    return page.photometric == PHOTOMETRIC.YCBCR or page.compression == tifffile.COMPRESSION.OJPEG


def read_tiff_raster(page: tifffile.TiffPage) -> Raster:
    """Decode `page` in its stored orientation."""
    if page.photometric not in _COLOR_SPACES:
        name = getattr(page.photometric, "name", page.photometric)
        raise ImageError(f"TIFF photometric interpretation {name} is not supported; convert the image to RGB")
    color_space, is_indexed = _COLOR_SPACES[page.photometric], page.photometric == PHOTOMETRIC.PALETTE
    channel_count = 1 if is_indexed else CHANNEL_COUNTS[color_space]
    if not channel_count <= page.samplesperpixel <= _MAX_SAMPLES_PER_PIXEL or page.imagedepth != 1:
        raise ImageError(f"TIFF shape {page.shape} is invalid for a {color_space} image; convert it to RGB")
    dtype, bit_depth = page.dtype, page.bitspersample
    if dtype is None or not (dtype.kind in "bf" or (dtype.kind == "u" and dtype.itemsize <= 2)):
        raise ImageError(
            f"cannot tell the scale of {dtype or bit_depth} TIFF samples; "
            "convert them to unsigned integers of up to 16 bits, or floats in 0..1"
        )
    if not isinstance(bit_depth, int):  # RGB565, which tifffile rescales
        bit_depth = 8 * dtype.itemsize
    planes = page.asarray(squeeze=False, buffersize=_BUFFER_BYTES)[:, 0]  # (separate, H, W, contiguous)
    stored = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    if dtype.kind == "f" and not (stored.min() > -0.01 and stored.max() < 1.01):
        raise ImageError(
            f"cannot tell the scale of {dtype} TIFF samples from {stored.min():g} to {stored.max():g}; "
            "tone-map them to 0..1"
        )

    extra_samples = list(page.extrasamples[: page.samplesperpixel - channel_count])
    if not extra_samples and color_space == "rgb" and page.samplesperpixel == 4:  # as OpenCV writes RGBA
        extra_samples = [EXTRASAMPLE.UNASSALPHA]
    alpha_index = next((index for index, kind in enumerate(extra_samples) if kind != EXTRASAMPLE.UNSPECIFIED), None)
    channels = [*range(channel_count), *([] if alpha_index is None else [channel_count + alpha_index])]
    stored = stored if len(channels) == stored.shape[2] else stored[..., channels]
    samples = convert_samples(stored, np.uint8 if dtype.kind == "b" else dtype, bit_depth)
    if is_indexed:
        colors = _read_palette(page)[stored[..., 0].astype(np.uint16)]
        samples = np.dstack([colors, convert_samples(samples[..., 1:], colors.dtype)])
        bit_depth = 8 * colors.itemsize
    elif page.photometric == PHOTOMETRIC.MINISWHITE:
        samples[..., 0] = (1 if dtype.kind == "f" else np.iinfo(samples.dtype).max) - samples[..., 0]
    elif page.photometric == PHOTOMETRIC.CIELAB:
        _toggle_lab_sign(samples)
    if alpha_index is not None and extra_samples[alpha_index] == EXTRASAMPLE.ASSOCALPHA:
        unpremultiply(samples)
    return Raster(samples, color_space, max(8, bit_depth), page.iccprofile)


def read_tiff_metadata(file: IO[bytes], page: tifffile.TiffPage, is_transposed: bool) -> ImageMetadata:
    exif = Image.Exif()
    exif.endian, exif.bigtiff = page.parent.byteorder, page.parent.is_bigtiff
    with suppress(*EXIF_ERRORS):
        exif.load_from_fp(file, page.offset)
        if page.shaped_description or page.imagej_description or page.is_ome:  # it describes the file's layout
            del exif[270]
    return build_metadata(exif, page.tags.valueof("XMP"), is_transposed, format="TIFF")


def write_tiff(raster: Raster, metadata: ImageMetadata, file: IO[bytes]) -> None:
    samples = raster.samples
    options: dict[str, Any] = {"compression": "zlib", "compressionargs": {"level": 1}, "predictor": True}
    if samples.dtype == np.uint16 and raster.bit_depth < 16:  # tifffile does not compress packed integers
        samples = convert_samples(samples, np.uint16, target_bits=raster.bit_depth)
        options = {"bitspersample": raster.bit_depth}
    if raster.color_space == "lab":
        _toggle_lab_sign(samples := samples.copy())
    if metadata.dpi:
        options |= {"resolution": metadata.dpi, "resolutionunit": "inch"}
    tags: list[Any] = []  # all in the main directory, as TIFF/EP allows: tifffile writes no EXIF directory
    for tag, value in metadata.exif.items():
        if isinstance(value, str):
            tags.append((tag, "s", 0, value.encode("latin-1"), True))
        else:
            tags.append((tag, "2I" if isinstance(value, tuple) else "H", 1, value, True))
    tifffile.imwrite(
        file,
        samples[..., 0] if samples.shape[2] == 1 else samples,
        photometric=_PHOTOMETRICS[raster.color_space],
        planarconfig=None if samples.shape[2] == 1 else "contig",
        extrasamples=["unassalpha"] if raster.has_alpha else None,
        iccprofile=metadata.icc_profile,
        extratags=tags,
        metadata=None,
        software=False,
        buffersize=_BUFFER_BYTES,
        **options,
    )


def _read_palette(page: tifffile.TiffPage) -> NDArray[Any]:
    """Return (N, 3) colours, as uint8 if that is all that the 16-bit entries hold."""
    palette = np.asarray(page.colormap, np.uint16).T
    if palette.max() < 256:  # libtiff also reads such a palette as 8-bit
        return palette.astype(np.uint8)
    is_8_bit = not (palette % 256).any() or not (palette % 257).any()
    return (palette >> 8).astype(np.uint8) if is_8_bit else palette


def _toggle_lab_sign(samples: NDArray[Any]) -> None:
    """TIFF stores a* and b* signed, and ICC with an offset."""
    samples[..., 1:3] ^= 1 << (8 * samples.itemsize - 1)
