"""An image's samples at their own bit depth and in their own colour space, and conversion to and from 8-bit sRGB."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from slotrae.data.images.color_profiles import get_builtin_profile, is_srgb
from slotrae.data.images.metadata import ImageMetadata
from slotrae.data.types import Box, Size
from slotrae.errors import ImageError

ColorSpace = Literal["gray", "rgb", "cmyk", "lab"]

CHANNEL_COUNTS: dict[ColorSpace, int] = {"gray": 1, "rgb": 3, "cmyk": 4, "lab": 3}
STRIP_PIXELS = 2**19  # bounds the temporary arrays of full-resolution work


@dataclass(frozen=True, eq=False)
class Raster:
    samples: NDArray[Any]
    """(H, W, C), upright, with any straight alpha last. uint8 and uint16 span their full range, and floats 0..1."""
    color_space: ColorSpace
    bit_depth: int
    """As stored in the file, such as 12 for samples that are scaled to uint16 here."""
    icc_profile: bytes | None = None

    @property
    def size(self) -> Size:
        return self.samples.shape[1], self.samples.shape[0]

    @property
    def has_alpha(self) -> bool:
        return self.samples.shape[2] > CHANNEL_COUNTS[self.color_space]

    def crop(self, box: Box) -> Raster:
        """Return a view that shares its samples with this raster."""
        left, top, right, bottom = box
        return replace(self, samples=self.samples[top:bottom, left:right])

    def to_srgb(self, keep_alpha: bool = False) -> Image.Image:
        """Return 8-bit sRGB. Transparency is composited over white, or returned as RGBA with `keep_alpha`."""
        image = Image.new("RGBA" if keep_alpha and self.has_alpha else "RGB", self.size, "white")
        for box in split_into_strips((0, 0, *self.size)):
            samples = self.crop(box).samples
            colors = self._convert_to_srgb(samples[..., : CHANNEL_COUNTS[self.color_space]])
            alpha = Image.fromarray(convert_samples(samples[..., -1], np.uint8)) if self.has_alpha else None
            if keep_alpha and alpha:
                colors.putalpha(alpha)
            image.paste(colors, box, None if keep_alpha else alpha)
        return image

    def convert_from_srgb(self, colors: NDArray[np.uint8]) -> NDArray[Any]:
        """Return sRGB `colors` (h, w, 3) in this raster's colour space and dtype."""
        if profile := self._get_conversion_profile():
            colors = _transform_colors(
                colors,
                get_builtin_profile("srgb"),
                profile,
                colorspace="rgb",
                outcolorspace=self.color_space,
                outdtype=np.uint16,
            ).reshape(*colors.shape[:2], -1)
        elif self.color_space != "rgb":
            colors = to_array(Image.fromarray(colors).convert("L" if self.color_space == "gray" else "CMYK"))
        return convert_samples(colors, self.samples.dtype)

    def _convert_to_srgb(self, colors: NDArray[Any]) -> Image.Image:
        if profile := self._get_conversion_profile():
            colors = colors if colors.dtype.kind == "u" else convert_samples(colors, np.uint16)
            converted = _transform_colors(
                colors[..., 0] if self.color_space == "gray" else colors,
                profile,
                get_builtin_profile("srgb"),
                colorspace=self.color_space,
                outcolorspace="rgb",
                outdtype=np.uint8,
            )
            return Image.fromarray(converted)
        return to_pillow(convert_samples(colors, np.uint8), self.color_space).convert("RGB")

    def _get_conversion_profile(self) -> bytes | None:
        if self.color_space == "lab":
            return get_builtin_profile("lab4")
        return None if is_srgb(self.icc_profile) else self.icc_profile


@dataclass(frozen=True, eq=False)
class SourceImage:
    """What an image file holds beyond its 8-bit sRGB pixels."""

    metadata: ImageMetadata = field(default_factory=ImageMetadata)
    raster: Raster | None = None
    """None for opaque 8-bit sRGB, whose samples are those pixels."""

    @property
    def has_alpha(self) -> bool:
        return self.raster is not None and self.raster.has_alpha


def split_into_strips(box: Box) -> Iterator[Box]:
    """Yield the rows of `box` in strips of about `STRIP_PIXELS`."""
    left, top, right, bottom = box
    row_count = max(1, STRIP_PIXELS // (right - left))
    for row in range(top, bottom, row_count):
        yield left, row, right, min(row + row_count, bottom)


def convert_samples(
    samples: NDArray[Any], dtype: DTypeLike, source_bits: int | None = None, target_bits: int | None = None
) -> NDArray[Any]:
    """Rescale `samples` (H, W, ...) to `dtype`. The bit counts are for integers that use less than their dtype."""
    dtype = np.dtype(dtype)
    source_max, target_max = _get_max_value(samples.dtype, source_bits), _get_max_value(dtype, target_bits)
    if samples.dtype == dtype and source_max == target_max:
        return samples
    converted = np.empty(samples.shape, dtype)
    for _, top, _, bottom in split_into_strips((0, 0, samples.shape[1], samples.shape[0])):
        scaled = (samples[top:bottom].astype(np.float32) * (target_max / source_max)).clip(0, target_max)
        converted[top:bottom] = scaled if dtype.kind == "f" else scaled.round()
    return converted


def unpremultiply(samples: NDArray[Any]) -> None:
    """Convert (H, W, C) `samples` with associated alpha to straight alpha, in place."""
    for _, top, _, bottom in split_into_strips((0, 0, samples.shape[1], samples.shape[0])):
        strip = convert_samples(samples[top:bottom], np.float32)
        colors = strip[..., :-1] / strip[..., -1:].clip(1e-6)
        samples[top:bottom, :, :-1] = convert_samples(colors, samples.dtype)


def extract_region(image: Image.Image, box: Box) -> Image.Image:
    """Like `image.crop(box)` for a mode without a palette, but not subject to Pillow's pixel limit."""
    left, top, right, bottom = box
    region = Image.new(image.mode, (right - left, bottom - top))
    region.paste(image, (-left, -top))
    return region


def to_array(image: Image.Image) -> NDArray[Any]:
    """Return (H, W, C) samples. Unlike `np.array`, this never holds a second copy."""
    first_pixel = np.atleast_3d(np.asarray(image.crop((0, 0, 1, 1))))
    samples = np.empty((image.height, image.width, first_pixel.shape[2]), first_pixel.dtype.newbyteorder("="))
    for box in split_into_strips((0, 0, *image.size)):
        samples[box[1] : box[3]] = np.atleast_3d(np.asarray(image.crop(box)))
    return samples


def to_pillow(samples: NDArray[np.uint8], color_space: ColorSpace) -> Image.Image:
    """Return `samples` (H, W, C) as L, LA, RGB, RGBA or CMYK, without colour conversion."""
    mode = "CMYK" if color_space == "cmyk" else ("L", "LA", "RGB", "RGBA")[samples.shape[2] - 1]
    return Image.frombytes(mode, (samples.shape[1], samples.shape[0]), np.ascontiguousarray(samples).data)


def _transform_colors(colors: NDArray[Any], source: bytes, target: bytes, **formats: Any) -> NDArray[Any]:
    try:
        return imagecodecs.cms_transform(colors, source, target, planar=False, **formats)
    except imagecodecs.CmsError:
        raise ImageError("the ICC profile is corrupt or cannot be inverted; convert the image to sRGB") from None


def _get_max_value(dtype: np.dtype[Any], bit_count: int | None) -> int:
    return 1 if dtype.kind in "fb" else 2 ** (bit_count or 8 * dtype.itemsize) - 1
