"""Turns masks into COCO polygons: flat lists of x, y, with the origin at the top left corner of the first pixel."""

from collections.abc import Sequence

import contourpy
import numpy as np
from numpy.typing import NDArray

from slotrae.data.types import Box

Polygon = list[int]
_Ring = NDArray[np.float64]  # (V, 2) vertices, without a repetition of the first
_MIN_HOLE_SIDE = 8  # in multiples of the tolerance
_CONTOUR_LEVEL = 0.49  # below 0.5, so that pixels that touch diagonally are connected


def trace_polygons(mask: NDArray[np.bool_], box: Box, tolerance: float = 0) -> list[Polygon]:
    """Return a polygon for each connected component of `mask` (h, w), which is stretched over `box`.

    COCO has no holes, so each is joined to its outline by a cut of zero width. With `tolerance=0` the polygons follow
    the pixels' edges exactly; otherwise they deviate by at most that many pixels of `mask`, and omit holes
    that are only a few times wider.
    """
    generator = contourpy.contour_generator(z=np.pad(mask, 1), fill_type=contourpy.FillType.OuterOffset)
    scale = np.subtract(box[2:], box[:2]) / mask.shape[::-1]
    polygons = []
    for points, offsets in zip(*generator.filled(_CONTOUR_LEVEL, 2), strict=True):
        outline, *holes = np.split(points, offsets[1:-1])
        holes = [hole for hole in holes if np.ptp(hole, 0).max() > _MIN_HOLE_SIDE * tolerance]
        rings = [_simplify_ring(_convert_to_corners(ring), tolerance) for ring in (outline, *holes)]
        vertices = np.ceil(_join_rings(rings) * scale - 0.5) + box[:2]  # where nearest-neighbor resizing puts the edges
        polygons.append(vertices.astype(int).ravel().tolist())
    return polygons


def join_polygons(polygons: Sequence[Polygon]) -> _Ring:
    """Return one ring for a format that has one polygon per object."""
    return _join_rings([np.reshape(polygon, (-1, 2)).astype(float) for polygon in polygons])


def contains_point(polygons: Sequence[Polygon], x: float, y: float) -> bool:
    """Whether the center of the pixel at `x`, `y` is inside, by the even-odd rule."""
    starts = join_polygons(polygons) - np.floor([x, y]) - 0.5
    ends = np.roll(starts, -1, 0)
    is_crossing = (starts[:, 1] > 0) != (ends[:, 1] > 0)
    is_to_the_right = (starts[:, 0] * ends[:, 1] - starts[:, 1] * ends[:, 0]) * ends[:, 1] > 0
    return bool(np.count_nonzero(is_crossing & is_to_the_right) % 2)


def _convert_to_corners(contour: _Ring) -> _Ring:
    """Replace the midpoints of pixel edges, which marching squares returns, with the corners where the edges turn."""
    midpoints = np.round(2 * contour[:-1]) / 2 - 0.5
    corners = midpoints + np.sign(np.roll(midpoints, -1, 0) - midpoints) * (midpoints % 1)
    steps = corners - np.roll(corners, 1, 0)
    return corners[(steps != np.roll(steps, -1, 0)).any(1)]


def _simplify_ring(ring: _Ring, tolerance: float) -> _Ring:
    """The Douglas-Peucker algorithm. A ring that would lose its area is returned as it is."""
    if not tolerance:
        return ring
    points = np.append(ring, ring[:1], 0) @ np.array([1, 1j])
    kept = np.array([0, np.abs(points - points[0]).argmax(), len(ring)])
    while True:  # splits all spans at once
        lengths = np.diff(kept)
        offsets, chords = points[:-1] - points[kept[:-1]].repeat(lengths), np.diff(points[kept]).repeat(lengths)
        distances = np.abs(offsets - chords * (offsets / np.where(chords, chords, 1)).real.clip(0, 1))
        farthest = np.lexsort((distances, kept[:-1].repeat(lengths)))[kept[1:] - 1]
        if not len(farthest := farthest[distances[farthest] > tolerance]):
            return ring[kept[:-1]] if len(kept) > 4 else ring
        kept = np.union1d(kept, farthest)


def _join_rings(rings: Sequence[_Ring]) -> _Ring:
    """Insert each further ring at the vertex that is nearest to its first."""
    joined = rings[0]
    for ring in rings[1:]:
        index = int(np.square(joined - ring[0]).sum(1).argmin())
        joined = np.concatenate([joined[: index + 1], ring, ring[:1], joined[index:]])
    return joined
