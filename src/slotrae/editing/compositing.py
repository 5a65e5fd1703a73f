"""Writes a rendered edit back into the source image's own samples: its bit depth, colour space and alpha."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from slotrae.data.images.color_profiles import is_srgb
from slotrae.data.images.raster import CHANNEL_COUNTS, Raster, SourceImage, convert_samples, split_into_strips, to_array
from slotrae.data.types import Box
from slotrae.editing.rendering import compute_opacities
from slotrae.scene import Scene
from slotrae.scene.layers import Layer
from slotrae.segmentation.geometry import compute_bounding_box, get_size, resize_and_crop, scale_box
from slotrae.segmentation.refinement import LAYOUT_SIDE


def apply_to_source(scene: Scene, rendered: Image.Image, local: bool = True, in_place: bool = False) -> SourceImage:
    """Return `scene.source` with the pixels that `rendered`, the result of `model.render`, changed.

    `in_place` saves a copy of the samples, and leaves `scene` unusable.
    """
    source = scene.source
    if source.raster is None or (local and not scene.edited_layout.any()):
        return source
    raster = source.raster
    if raster.color_space == "gray" and any(map(_has_color, scene.layers)):
        source = SourceImage(source.metadata.model_copy(update={"icc_profile": None, "cicp": None}))
        raster = _convert_gray_to_rgb(raster)
    elif not in_place:
        raster = replace(raster, samples=raster.samples.copy())
    window = (0, 0, *raster.size)
    if local:
        window = scale_box(compute_bounding_box(scene.edited_layout), get_size(scene.edited_layout), raster.size)
    alpha_fill = _inpaint_alpha(scene, raster) if raster.has_alpha else None
    for box in split_into_strips(window):
        strip, colors = raster.crop(box).samples, np.asarray(rendered.crop(box))
        changed = (colors != np.asarray(scene.photo.crop(box))).any(-1)
        if alpha_fill:
            old_alpha = convert_samples(strip[..., -1], np.uint8)
            alpha = _composite_alpha(scene, box, old_alpha, *alpha_fill)
            alpha_changed = alpha != old_alpha
            strip[..., -1][alpha_changed] = convert_samples(alpha, strip.dtype)[alpha_changed]
            colors, changed = _remove_white_matte(colors, alpha), changed | alpha_changed
        np.copyto(
            strip[..., : CHANNEL_COUNTS[raster.color_space]], raster.convert_from_srgb(colors), where=changed[..., None]
        )
    return replace(source, raster=raster)


def _has_color(layer: Layer) -> bool:
    sample = np.asarray(
        layer.pixels.resize([min(side, LAYOUT_SIDE) for side in layer.pixels.size], Image.Resampling.NEAREST)
    )
    return bool(np.ptp(sample[..., :3], axis=-1).max() > 2)  # profile conversion tints grey by a level or two


def _convert_gray_to_rgb(raster: Raster) -> Raster:
    samples = raster.samples[..., [0, 0, 0, 1] if raster.has_alpha else [0, 0, 0]]
    if not is_srgb(raster.icc_profile):  # a grey profile is invalid for RGB samples
        samples[..., :3] = convert_samples(to_array(raster.to_srgb(keep_alpha=True))[..., :3], samples.dtype)
    return Raster(samples, "rgb", raster.bit_depth)


def _inpaint_alpha(scene: Scene, raster: Raster) -> tuple[Image.Image, Image.Image]:
    """Return the alpha that belongs in holes, from the nearest pixel outside them, and its opacity; at layout size."""
    from scipy.ndimage import distance_transform_edt  # slow to import, and only edits need it

    holes, _ = compute_opacities(scene)
    rows, columns = (
        ((np.arange(count) + 0.5) * side / count).astype(int)
        for count, side in zip(holes.shape, raster.samples.shape[:2], strict=True)
    )
    alpha = convert_samples(raster.samples[rows[:, None], columns, -1], np.uint8)
    if holes.any() and not holes.all():
        alpha = alpha[tuple(distance_transform_edt(holes.numpy() > 0, return_distances=False, return_indices=True))]
    return Image.fromarray(alpha), Image.fromarray(holes.mul(255).to(torch.uint8).numpy())


def _composite_alpha(
    scene: Scene, box: Box, old_alpha: NDArray[np.uint8], fill: Image.Image, fill_opacity: Image.Image
) -> NDArray[np.uint8]:
    fill, fill_opacity = (
        resize_and_crop(image, scene.photo.size, box, Image.Resampling.BILINEAR) for image in (fill, fill_opacity)
    )
    alpha = Image.composite(fill, Image.fromarray(old_alpha), fill_opacity)
    for layer in scene.layers:
        alpha.paste(255, mask=layer.render_rgba(box).getchannel("A"))
    return np.where(scene.crop_edited_region(box).numpy(), np.asarray(alpha), old_alpha)


def _remove_white_matte(colors: NDArray[np.uint8], alpha: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Invert the compositing over white that the model's input went through."""
    opacity = alpha[..., None].astype(np.float32) / 255
    straight = 255 - (255 - colors) / opacity.clip(1 / 255)
    return np.where(opacity > 0, straight, 255).clip(0, 255).round().astype(np.uint8)
