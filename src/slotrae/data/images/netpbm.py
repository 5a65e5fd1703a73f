"""PPM with more than 8 bits per sample, which Pillow reads at 8 bits and cannot write."""

import re
from typing import IO

import numpy as np

from slotrae.data.images.raster import Raster, convert_samples, split_into_strips
from slotrae.data.types import Size


def decode_ppm(content: bytes, offset: int, size: Size, max_value: int) -> Raster:
    """Decode a P3 or P6 file whose samples start at `offset`, with `max_value` above 255."""
    width, height = size
    count = 3 * width * height
    if content.startswith(b"P3"):
        stored = np.fromstring(re.sub(rb"#[^\r\n]*", b"", content[offset:]), np.uint16, sep=" ")[:count]
    else:
        stored = np.frombuffer(content, ">u2", count, offset)
    rows, samples = stored.reshape(height, width, 3), np.empty((height, width, 3), np.uint16)
    for _, top, _, bottom in split_into_strips((0, 0, *size)):
        samples[top:bottom] = (rows[top:bottom] * (65535 / max_value)).round().clip(0, 65535)
    return Raster(samples, "rgb", max_value.bit_length() if (max_value + 1).bit_count() == 1 else 16)


def write_ppm(raster: Raster, file: IO[bytes]) -> None:
    """Write opaque grey or RGB samples as P5 or P6."""
    bit_depth, (width, height) = min(raster.bit_depth, 16), raster.size
    file.write(f"P{5 if raster.color_space == 'gray' else 6}\n{width} {height}\n{2**bit_depth - 1}\n".encode())
    for box in split_into_strips((0, 0, width, height)):
        file.write(convert_samples(raster.crop(box).samples, np.uint16, target_bits=bit_depth).astype(">u2").tobytes())
