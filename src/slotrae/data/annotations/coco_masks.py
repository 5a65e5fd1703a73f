"""Turns COCO polygons and run lengths into masks."""

from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from slotrae.data.annotations.coco_schema import CocoAnnotation, RunLengths
from slotrae.errors import DataError
from slotrae.runtime.extras import require_extra

# pycocotools walks every edge pixel by pixel, so a distant vertex or a very long outline would exhaust memory.
_MAX_OVERSHOOT = 10
MAX_PERIMETER = 2_000_000  # pixels, for all the polygons of one object


def import_mask_codec() -> ModuleType:
    with require_extra("eval", "the COCO mask format", DataError):
        from pycocotools import mask
    return mask


def has_mask(annotation: CocoAnnotation) -> bool:
    """False for a box, a point, a line or an empty outline."""
    shape = annotation.segmentation or []
    if isinstance(shape, RunLengths) or any(len(part) > 4 for part in shape):
        return True
    sizes = [(abs(part[2] - part[0]), abs(part[3] - part[1])) for part in shape if len(part) == 4]
    if not sizes or not isinstance(annotation.area, float):
        return bool(sizes)
    area, perimeter = sum(w * h for w, h in sizes), sum(2 * (w + h) for w, h in sizes)
    return abs(annotation.area - area) <= perimeter


def decode_mask(annotation: CocoAnnotation, height: int, width: int) -> NDArray[np.bool_]:
    """(H, W) mask. Raises ValueError when the annotation does not describe an image of that size."""
    shape = annotation.segmentation
    if not isinstance(shape, RunLengths):
        shape = _rasterize(shape or [], annotation.area, height, width)
    if shape.size != (height, width):
        raise ValueError(f"its run lengths are for {shape.size[1]}x{shape.size[0]}, not {width}x{height}")
    # Expanded here because pycocotools does not check that the runs fill the mask.
    runs = _unpack_runs(shape.counts) if isinstance(shape.counts, str) else shape.counts
    if sum(runs) != height * width or min(runs) < 0:
        raise ValueError(f"its run lengths add up to {sum(runs)} pixels, not {height * width}")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


def _rasterize(parts: list[list[float]], stated_area: object, height: int, width: int) -> RunLengths:
    """By COCO's own code, since other rasterisers differ along the outline."""
    codec = import_mask_codec()
    polygons = [_to_polygon(part, max(height, width)) for part in parts if len(part) > 4]
    rectangles = [_to_polygon(part, max(height, width)) for part in parts if len(part) == 4]
    perimeter = sum(map(_compute_perimeter, polygons + rectangles))
    if perimeter > MAX_PERIMETER:
        raise ValueError(f"an outline is longer than {MAX_PERIMETER:,} pixels")
    mask = codec.merge(codec.frPyObjects(polygons + rectangles, height, width))
    if polygons and rectangles:
        # In COCO a two-point part is a line, with no area. It is LabelMe's rectangle only if `area` includes it.
        without_rectangles = codec.merge(codec.frPyObjects(polygons, height, width))
        includes_rectangles = isinstance(stated_area, float) and abs(stated_area - int(codec.area(mask))) < min(
            perimeter, abs(stated_area - int(codec.area(without_rectangles)))
        )
        if not includes_rectangles:
            mask = without_rectangles
    return RunLengths.model_validate(mask)


def _to_polygon(part: list[float], extent: int) -> list[float]:
    if len(part) % 2:
        raise ValueError("a polygon has an odd number of coordinates")
    if max(max(part), -min(part)) > _MAX_OVERSHOOT * extent:
        raise ValueError("a polygon lies far outside the image")
    if len(part) == 4:  # LabelMe writes a rectangle as two corners
        left, top, right, bottom = part
        return [left, top, right, top, right, bottom, left, bottom]
    return part


def _compute_perimeter(polygon: list[float]) -> float:
    corners = np.reshape(polygon, (-1, 2))
    return np.abs(corners - np.roll(corners, 1, axis=0)).max(axis=1).sum()


def _unpack_runs(text: str) -> list[int]:
    """COCO's text form: signed numbers in 5-bit groups, from the fourth on relative to the run two before."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        group = ord(character) - ord("0")
        if not 0 <= group < 64 or shift > 60:
            raise ValueError("its run lengths are not in COCO's text form")
        value |= (group & 31) << shift
        shift += 5
        if not group & 32:
            if group & 16:
                value -= 1 << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
