"""Model-free edits, which show what the detector alone would accept. Regions are (H, W) booleans."""

import math
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from slotrae.errors import ModelError
from slotrae.runtime.extras import require_extra

GREY = (128, 128, 128)
MAX_BIHARMONIC_PIXELS = 50_000  # the sparse solver's time and memory grow faster than the region


def fill_grey(image: Image.Image, region: NDArray[np.bool_]) -> Image.Image:
    return Image.composite(Image.new("RGB", image.size, GREY), image, Image.fromarray(region))


def fill_shifted_copy(image: Image.Image, region: NDArray[np.bool_]) -> Image.Image:
    """Fill `region` from a shifted copy of `image`, by the shortest shift that minimises self-overlap."""
    steps = ([round(side * quarters / 4) for quarters in (0, 1, -1, 2)] for side in image.size)
    x, y = min(product(*steps), key=lambda by: ((np.roll(region, by, (1, 0)) & region).sum(), math.hypot(*by)))
    return Image.composite(ImageChops.offset(image, x, y), image, Image.fromarray(region))


def fill_biharmonic(image: Image.Image, region: NDArray[np.bool_]) -> Image.Image:
    """Reads no pixel inside `region`. A region above MAX_BIHARMONIC_PIXELS is solved at a reduced resolution."""
    with require_extra("eval", "biharmonic inpainting", ModelError):
        from skimage.restoration import inpaint_biharmonic
    factor = max(1, math.ceil(math.sqrt(region.sum() / MAX_BIHARMONIC_PIXELS)))
    mask = Image.fromarray(region)
    # `reduce` averages disjoint blocks, so masking each block that touches the region leaves none of it visible.
    unknown = np.asarray(mask.convert("F").reduce(factor)) > 0
    solution = inpaint_biharmonic(np.asarray(image.reduce(factor)), unknown, channel_axis=-1)
    filled = Image.fromarray((solution * 255).round().astype(np.uint8))
    filled = filled.resize(image.size, box=(0, 0, image.width / factor, image.height / factor))
    return Image.composite(filled, image, mask)
