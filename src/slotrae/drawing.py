"""Overlays, label images, cutouts, thumbnails and contact sheets."""

import colorsys
import math
from collections.abc import Sequence
from itertools import batched

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps
from torch import Tensor

from slotrae.data.images.raster import extract_region
from slotrae.data.types import Box
from slotrae.segmentation.geometry import clip_box, get_box_size, resize_labels

PALETTE_SIZE = 254
_OUTLINE_INDEX = 255
# Hues a golden angle apart, in three shades, for contrast between slots. Then gray for label -1, and white.
_SHADES = ((0.85, 1.0), (1.0, 0.7), (0.55, 1.0))
PALETTE = [
    round(255 * value)
    for number in range(PALETTE_SIZE)
    for value in colorsys.hsv_to_rgb(number * 0.381966 % 1, *_SHADES[number // 3 % 3])
] + [128, 128, 128, 255, 255, 255]


def draw_overlay(image: Image.Image, labels: Tensor) -> Image.Image:
    """Return `image` with each slot tinted and outlined. `labels` (H, W) may be smaller than `image`."""
    labels = labels.cpu()
    outline = torch.zeros_like(labels, dtype=torch.bool)
    for offset in range(1, max(2, round(max(labels.shape) / 320) + 1)):
        outline[offset:] |= labels[offset:] != labels[:-offset]
        outline[:, offset:] |= labels[:, offset:] != labels[:, :-offset]
    indices = torch.where(labels < 0, PALETTE_SIZE, labels.int() % PALETTE_SIZE).masked_fill(outline, _OUTLINE_INDEX)
    tint = Image.fromarray(indices.byte().numpy())
    tint.putpalette(PALETTE)
    opacity = Image.fromarray(np.where(outline.numpy(), 255, 105).astype(np.uint8))
    tint, opacity = (layer.resize(image.size, Image.Resampling.NEAREST) for layer in (tint, opacity))
    return Image.composite(tint.convert("RGB"), image, opacity)


def create_label_image(labels: Tensor, size: tuple[int, int]) -> Image.Image:
    """Return `labels` (h, w) as an 8-bit image of `size` (width, height), with one slot number per pixel."""
    return Image.fromarray(resize_labels(labels.byte(), size).numpy())


def create_cutout(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Return the part of an RGB or RGBA `image` under `mask` as RGBA, cropped to the mask's bounding box.

    Pixels that are transparent in the result are black, so that they carry no hidden content.
    """
    box = mask.getbbox() or (0, 0, *mask.size)
    mask = extract_region(mask, box)
    cutout = Image.new("RGBA", mask.size)
    cutout.paste(extract_region(image, box), mask=mask)
    if image.mode == "RGBA":
        cutout.paste(0, mask=cutout.getchannel("A").point(lambda alpha: 255 * (alpha == 0)))
    return cutout


def draw_thumbnail(image: Image.Image, mask: Tensor, box: Box, side: int) -> Image.Image:
    """Return a square crop around `box`, over which `mask` (h, w) is stretched. The rest is dimmed, for context."""
    extent = round(1.15 * max(get_box_size(box))) + 2
    corner = ((box[0] + box[2] - extent) // 2, (box[1] + box[3] - extent) // 2)

    def place_layer(layer: Image.Image, layer_box: Box, source_box: Box | None = None) -> Image.Image:
        left, top, right, bottom = (
            round((value - corner[axis % 2]) * side / extent) for axis, value in enumerate(layer_box)
        )
        size, canvas = (max(1, right - left), max(1, bottom - top)), Image.new(layer.mode, (side, side))
        canvas.paste(layer.resize(size, Image.Resampling.BILINEAR, source_box, reducing_gap=2), (left, top))
        return canvas

    window = clip_box((*corner, corner[0] + extent, corner[1] + extent), image.size)
    crop, alpha = place_layer(image, window, window), place_layer(Image.fromarray(mask.numpy()).convert("L"), box)
    thumbnail = crop.point(lambda value: 24 + value // 3)
    thumbnail.paste("white", mask=alpha.filter(ImageFilter.MaxFilter(3)))
    thumbnail.paste(crop, mask=alpha)
    return thumbnail


def draw_captioned_grid(cells: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    """Arrange square images of one size, each under its caption, in rows of at least six."""
    rows = [
        sheet([[image for _, image in row]], [caption for caption, _ in row], cells[0][1].width)
        for row in batched(cells, max(6, math.isqrt(len(cells))), strict=False)
    ]
    canvas = Image.new("RGB", (rows[0].width, len(rows) * rows[0].height), "white")
    for index, row in enumerate(rows):
        canvas.paste(row, (0, index * row.height))
    return canvas


def sheet(rows: Sequence[Sequence[Image.Image]], titles: Sequence[str], width: int = 300) -> Image.Image:
    """Arrange images in a contact sheet.

    Args:
        rows: The images of each row, one per title.
        titles: The heading of each column.
        width: The column width in pixels. Each image is scaled to fit a square of this side.

    Returns:
        An RGB image with a white background.
    """
    gap, header_height = 6, 30
    cells = [[ImageOps.contain(image, (width, width)) for image in row] for row in rows]
    heights = [max(cell.height for cell in row) + gap for row in cells]
    canvas = Image.new("RGB", (len(titles) * (width + gap) + gap, header_height + sum(heights)), "white")
    draw = ImageDraw.Draw(canvas)
    for column, title in enumerate(titles):
        left = gap + column * (width + gap)
        draw.text((left + width / 2, header_height / 2), title, "black", ImageFont.load_default(16), anchor="mm")
        for row_index, row in enumerate(cells):
            top = header_height + sum(heights[:row_index])
            canvas.paste(row[column], (left + (width - row[column].width) // 2, top))
    return canvas
