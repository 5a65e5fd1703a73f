"""The alpha edge of an extracted object: a feather inside its outline, and a matte that removes the old background."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter
from torch import Tensor

from slotrae.data.images.raster import extract_region, split_into_strips
from slotrae.data.types import Size
from slotrae.segmentation.geometry import get_size, resize_and_crop, resize_labels

_Floats = NDArray[np.float32]
_Mask = NDArray[np.bool_]

_FEATHER_RADIUS = 0.7  # the blur radius of an outline, in its own cells
_BANDS_PER_SIDE = 130  # the matte's depth is the image's longer side over this, about the error of a selection
_MIN_BAND, _MAX_BAND_CELLS = 2, 5  # the colour estimates are computed at a resolution where the band has few cells
_CONTRAST_RANGE = (10, 30)  # from no trust in the matte to full trust, in RGB levels above the background's deviation
_POCKET_DEPTH = 4  # in bands: how deep inside an outline a plain background is still recognised
_POCKET_TOLERANCE = 14  # in RGB levels, for a plain background's deviation and for a pixel's difference from it
_ALPHA_RANGE = (0.3, 0.85)  # the mixing ratios that become transparent and opaque; the margins absorb noise


def get_band_width(image_size: Size) -> int:
    """Return how many pixels deep the matte reaches into an object. It reads twice as far outside."""
    return max(_MIN_BAND, round(max(image_size) / _BANDS_PER_SIDE))


def feather_outline(pixels: Image.Image, inside: Tensor) -> None:
    """Limit the alpha of RGBA `pixels` to a feather within `inside` (h, w), and zero transparent pixels, in place."""
    feather = _to_mask_image(inside).filter(ImageFilter.GaussianBlur(_FEATHER_RADIUS))
    # An upsampled outline must fade out by its boundary, or its cells would show as steps.
    floor = 85 if get_size(inside) == pixels.size else 120
    for box in split_into_strips((0, 0, *pixels.size)):
        limit = resize_and_crop(feather, pixels.size, box, Image.Resampling.BILINEAR)
        limit = limit.point(lambda value: max(0, (value - floor) * 255 // (255 - floor)))
        limit = ImageChops.darker(limit, _to_mask_image(resize_labels(inside, pixels.size, box)))
        strip = extract_region(pixels, box)
        strip.putalpha(alpha := ImageChops.darker(limit, strip.getchannel("A")))
        strip.paste(0, mask=alpha.point(lambda value: 255 * (value == 0)))
        pixels.paste(strip, box)


def remove_background(pixels: Image.Image, inside: Tensor, band: int) -> None:
    """Unmix the background from RGBA `pixels` that are up to `band` pixels deep in `inside` (h, w), in place.

    Each is modelled as a mixture of the object's colour further in, and the background's colour outside.
    """
    foreground, background, trust, pockets = _estimate_colors(pixels, inside, band)
    for box in split_into_strips((0, 0, *pixels.size)):
        weight = np.asarray(resize_and_crop(trust, pixels.size, box, Image.Resampling.BILINEAR))
        indices = np.nonzero((weight > 0) & resize_labels(inside, pixels.size, box).numpy())
        if not len(indices[0]):
            continue
        front, back = (
            np.asarray(resize_and_crop(colors, pixels.size, box, Image.Resampling.BILINEAR))[indices].astype(np.float32)
            for colors in (foreground, background)
        )  # (M, 3)
        strip = np.array(extract_region(pixels, box))
        samples = strip[indices].astype(np.float32)  # (M, 4)
        # A distance instead of a projection, so that a third colour stays opaque.
        ratio = _compute_norm(samples[:, :3] - back) / _compute_norm(front - back).clip(1)  # (M, 1)
        alpha = _ramp(ratio, *_ALPHA_RANGE)
        unmixed = back + (samples[:, :3] - back) / ratio.clip(_ALPHA_RANGE[0], 1)
        unmixed = unmixed + (samples[:, :3] - unmixed) * _ramp(ratio, _ALPHA_RANGE[1], _ALPHA_RANGE[1] + 0.05)
        matte = np.hstack([front + (unmixed.clip(0, 255) - front) * alpha, alpha * samples[:, 3:]])
        strip[indices] = (samples + (matte - samples) * (weight[indices][:, None] / 255)).round()
        pixels.paste(Image.fromarray(strip), box)
    for box in split_into_strips((0, 0, *pixels.size)) if pockets.getbbox() else ():
        strip_image = extract_region(pixels, box)
        cleared = resize_and_crop(pockets, pixels.size, box, Image.Resampling.BILINEAR)
        strip_image.putalpha(ImageChops.subtract(strip_image.getchannel("A"), cleared))
        pixels.paste(strip_image, box)


def _estimate_colors(pixels: Image.Image, inside: Tensor, band: int) -> list[Image.Image]:
    """Return the local colours of the object and the background, the matte's weight, and the pockets; downsampled."""
    factor = -(-band // _MAX_BAND_CELLS)
    size, radius = (-(-pixels.width // factor), -(-pixels.height // factor)), band / factor
    samples = np.asarray(pixels.resize(size, Image.Resampling.NEAREST), np.float32)
    colors, is_opaque, mask = samples[..., :3], samples[..., 3] > 250, resize_labels(inside, size).numpy()
    pockets = _find_pockets(colors, is_opaque, mask, radius)
    depth = _compute_depth(mask := mask & ~pockets)
    foreground, has_foreground = _average_locally(colors, (depth > radius) & is_opaque, 1.6 * radius)
    background, deviation = _estimate_background(colors, is_opaque, mask, 1.6 * radius)
    # A part that is too thin for an estimate, or that resembles its background, keeps its pixels.
    trust = _ramp(_compute_norm(foreground - background) - deviation, *_CONTRAST_RANGE) * has_foreground
    trust = trust[..., 0] * _ramp(radius + 1 - depth, 0, max(1, radius / 2))
    pockets = (_compute_depth(~pockets) < 2) & ~mask  # with the cells that the outline only partly covers
    maps = foreground, background, 255 * trust, 255.0 * pockets
    return [Image.fromarray(each.clip(0, 255).round().astype(np.uint8)) for each in maps]


def _find_pockets(colors: _Floats, is_opaque: _Mask, mask: _Mask, radius: float) -> _Mask:
    """Return where a plain background continues into `mask` (h, w), such as the sky under an arm."""
    from scipy.ndimage import binary_propagation  # slow to import, and only edits need it

    max_depth = _POCKET_DEPTH * radius
    background, deviation = _estimate_background(colors, is_opaque, mask, max_depth + 4)
    is_similar = np.maximum(_compute_norm(colors - background), deviation)[..., 0] < _POCKET_TOLERANCE
    # Clipped white is also the colour of many objects, such as a product on a white backdrop.
    is_similar &= mask & (background.min(-1) < 240)
    # Where the colour continues deeper, it is the object's own.
    is_deep = is_similar & (_compute_depth(mask) > max_depth)
    is_similar &= _compute_depth(~is_deep) > 2 * max_depth
    pockets = binary_propagation(~mask, mask=is_similar | ~mask) & mask
    return pockets if 2 * pockets.sum() < mask.sum() else np.zeros_like(mask)


def _estimate_background(colors: _Floats, is_opaque: _Mask, mask: _Mask, radius: float) -> tuple[_Floats, _Floats]:
    """Return the local mean (h, w, 3) outside `mask`, and its standard deviation (h, w, 1); infinite where unknown."""
    is_background = is_opaque & (_compute_depth(~mask) > 1.5)  # the pixels next to the outline are mixed
    moments, is_known = _average_locally(np.dstack([colors, _compute_norm(colors) ** 2]), is_background, radius)
    variance = moments[..., 3:] - _compute_norm(moments[..., :3]) ** 2
    return moments[..., :3], np.where(is_known, np.sqrt(variance.clip(0)), np.float32(np.inf))


def _average_locally(values: _Floats, where: _Mask, radius: float) -> tuple[_Floats, _Mask]:
    """Return the local mean (h, w, C) of `values` over `where`, and where (h, w, 1) it has enough samples."""
    from scipy.ndimage import uniform_filter

    side, weight = 2 * round(radius) + 1, where[..., None].astype(np.float32)
    sums = uniform_filter(np.dstack([values * weight, weight]), (side, side, 1), mode="constant")
    return sums[..., :-1] / sums[..., -1:].clip(1e-4), sums[..., -1:] * side**2 > 2


def _compute_depth(mask: _Mask) -> _Floats:
    """Return each cell's distance (h, w) to the nearest one outside `mask`."""
    from scipy.ndimage import distance_transform_edt

    return np.full(mask.shape, np.inf, np.float32) if mask.all() else distance_transform_edt(mask)


def _to_mask_image(mask: Tensor) -> Image.Image:
    return Image.fromarray(mask.to(torch.uint8).mul_(255).numpy())


def _compute_norm(vectors: _Floats) -> _Floats:
    return np.sqrt(np.einsum("...c,...c->...", vectors, vectors))[..., None]


def _ramp(values: _Floats, start: float, end: float) -> _Floats:
    return ((values - start) / (end - start)).clip(0, 1)
