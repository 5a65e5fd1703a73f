"""The centre square of an image, of a label map and of soft maps: short side resized, then cropped."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import to_tensor
from slotrae.errors import ImageError
from slotrae.evaluation.protocols import ResizeFilter, ScoringProtocol

Size = tuple[int, int]  # (H, W)

MAX_ASPECT = 20


def crop_image(image: Image.Image, side: int, resize: ResizeFilter, covers: Size | None = None) -> Tensor:
    """Return (3, side, side) in 0..1. `covers` is the original (H, W), if `image` was resized from it."""
    resized, window = _compute_centre_window(covers or (image.height, image.width), side)
    pixels = to_tensor(image)[None].float().div_(255)
    pixels = F.interpolate(pixels, resized, mode=resize.mode, antialias=resize.antialias)
    return pixels[0, :, *window].clamp(0, 1)


def crop_labels(labels: NDArray[Any], protocol: ScoringProtocol, covers: Size | None = None) -> NDArray[Any]:
    """(H, W) labels to (S, S) at the protocol's mask size."""
    height, width = labels.shape
    resized, window = _compute_centre_window(covers or (height, width), protocol.mask_size)
    rows = _compute_source_indices(height, resized[0], protocol.label_filter)[window[0]]
    columns = _compute_source_indices(width, resized[1], protocol.label_filter)[window[1]]
    if labels.flags.f_contiguous:  # COCO masks are column-major; indexing the contiguous axis last is faster
        return labels.T[columns].T[rows]
    return labels[rows].take(columns, axis=1)


def compute_slot_labels(maps: Tensor, protocol: ScoringProtocol, covers: Size = (1, 1)) -> NDArray[np.int64]:
    """(K, h, w) soft maps to (S, S) slot numbers: resized first, and only then the argmax."""
    resized, window = _compute_centre_window(covers, protocol.mask_size)
    maps = F.interpolate(maps[None].float(), resized, mode="bilinear", align_corners=False)[0, :, *window]
    return maps.max(dim=0).indices.numpy()  # several times faster than argmax over a leading dimension


def _compute_centre_window(size: Size, side: int) -> tuple[Size, tuple[slice, slice]]:
    """Return `size` scaled to a short side of `side`, rounded down, and the slices of its centre square."""
    if max(size) > MAX_ASPECT * min(size):
        raise ImageError(f"a {size[1]}x{size[0]} image is too narrow for its centre square to be scored; crop it")
    height, width = (side * length // min(size) for length in size)
    top, left = round((height - side) / 2), round((width - side) / 2)
    return (height, width), (slice(top, top + side), slice(left, left + side))


@lru_cache(maxsize=256)
def _compute_source_indices(length: int, resized: int, label_filter: str) -> NDArray[np.intp]:
    """Return the source index of each resized pixel, with the rounding of the library `label_filter`."""
    if label_filter == "pillow":
        ramp = Image.fromarray(np.arange(length, dtype=np.int32)[None])
        return np.asarray(ramp.resize((resized, 1), Image.Resampling.NEAREST))[0].astype(np.intp)
    if label_filter == "opencv":
        return np.minimum(np.arange(resized) * (1 / (resized / length)), length - 1).astype(np.intp)
    indices = torch.arange(length, dtype=torch.float32)[None, None]
    return F.interpolate(indices, resized, mode="nearest-exact")[0, 0].numpy().astype(np.intp)
