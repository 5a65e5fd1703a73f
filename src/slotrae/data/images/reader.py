"""Reads a file, PIL image, array or tensor as the upright 8-bit sRGB image that a viewer displays."""

import io
import math
from collections.abc import Callable
from dataclasses import replace
from os import PathLike

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from slotrae.data.images.color_profiles import is_srgb
from slotrae.data.images.decoder import (
    DecodedImage,
    build_raster,
    check_size,
    decode_file,
    decode_pillow_image,
    open_binary,
    translate_errors,
)
from slotrae.data.images.metadata import ImageMetadata
from slotrae.data.images.raster import Raster, SourceImage
from slotrae.data.types import Grid, Size
from slotrae.errors import ImageError
from slotrae.runtime.files import PathArgument

ImageSource = str | PathLike[str] | io.BytesIO | Image.Image | np.ndarray | Tensor


def read_image(source: ImageSource, at_least: int | None = None, *, keep_alpha: bool = False) -> Image.Image:
    """Read a path, file content, PIL image, array or tensor as 8-bit sRGB.

    `at_least` lets a JPEG decode smaller, down to that side. With `keep_alpha`, an image that has transparency is
    returned as RGBA instead of composited over white.
    """
    return _read(source, (lambda _: (at_least, at_least)) if at_least else None, keep_alpha=keep_alpha)[0]


def read_image_with_source(source: ImageSource) -> tuple[Image.Image, SourceImage]:
    """Return `read_image(source)`, and the samples and metadata that it leaves out."""
    image, (pixels, _, metadata) = _read(source, with_metadata=True)
    raster = pixels if isinstance(pixels, Raster) else None
    if raster and raster.samples.shape[2] == 3 and (raster.color_space, raster.bit_depth) == ("rgb", 8):
        raster = None if is_srgb(raster.icc_profile) else raster
    if raster and isinstance(source, np.ndarray | Tensor):  # the caller may reuse its buffer
        raster = replace(raster, samples=raster.samples.copy())
    return image, SourceImage(metadata or ImageMetadata(), raster)


def read_reduced_image(path: PathArgument, pixels: int) -> tuple[Image.Image, Size]:
    """Return an image reduced by an integer factor to 1 to 4 times `pixels`, and its original upright size."""

    def get_factor(size: Size) -> int:
        return max(1, min(math.isqrt(size[0] * size[1] // pixels), *size))

    image, decoded = _read(path, lambda size: (size[0] // get_factor(size), size[1] // get_factor(size)))
    return image.reduce(get_factor(image.size)), decoded.size


def to_tensor(image: Image.Image) -> Tensor:
    """Convert an RGB image to a (3, H, W) uint8 tensor."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """Convert (3, H, W) `pixels` in 0..1 to an RGB image."""
    return Image.fromarray(pixels.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).cpu().numpy())


def compute_grid(aspect: float, side: int) -> Grid:
    """Return a grid of about `side` x `side` square cells for an image with `aspect` = width / height."""
    short = max(1, round(side / math.sqrt(max(aspect, 1 / aspect))))
    long = min(side * side // short, round(short * max(aspect, 1 / aspect)) + 1)
    return (short, long) if aspect >= 1 else (long, short)


def resize_to_grid(
    image: Image.Image, grid: Grid, cell: int, box: tuple[float, float, float, float] | None = None
) -> Tensor:
    """Resize `image`, or `box` in it, to a (3, rows * cell, columns * cell) uint8 tensor."""
    return to_tensor(image.resize((grid[1] * cell, grid[0] * cell), Image.Resampling.BICUBIC, box, reducing_gap=3))


def _read(
    source: ImageSource,
    draft_size: Callable[[Size], Size] | None = None,
    keep_alpha: bool = False,
    with_metadata: bool = False,
) -> tuple[Image.Image, DecodedImage]:
    if isinstance(source, np.ndarray | Tensor):
        raster = _convert_array(source)
        check_size(raster.size)
        return raster.to_srgb(keep_alpha), DecodedImage(raster, raster.size, None)
    if not isinstance(source, str | PathLike | io.BytesIO | Image.Image):
        raise ImageError(
            f"a value of type {type(source).__name__} is not an image; expected a path, PIL image, array or tensor"
        )
    if isinstance(source, Image.Image):
        with translate_errors("the image"):
            decoded = decode_pillow_image(source, with_metadata=with_metadata)
            return _convert_to_srgb(decoded.pixels, keep_alpha), decoded
    with open_binary(source) as file:
        decoded = decode_file(file, draft_size, with_metadata)
        return _convert_to_srgb(decoded.pixels, keep_alpha), decoded


def _convert_to_srgb(pixels: Image.Image | Raster, keep_alpha: bool) -> Image.Image:
    image = pixels.to_srgb(keep_alpha) if isinstance(pixels, Raster) else pixels.convert("RGB")
    image.info = {}  # derived images must not inherit an ICC profile or a GPS position
    return image


def _convert_array(source: np.ndarray | Tensor) -> Raster:
    if isinstance(source, Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    array = source[..., None] if source.ndim == 2 else source
    channels_first, channels_last = (array.ndim == 3 and array.shape[axis] in (1, 3, 4) for axis in (0, -1))
    if (channels_first == channels_last and source.ndim != 2) or not array.size:
        raise ImageError(
            f"cannot tell the colour axis of shape {source.shape}; pass (H, W, 3), (3, H, W), or a list for a batch"
        )
    return build_raster(array if channels_last else array.transpose(1, 2, 0))
