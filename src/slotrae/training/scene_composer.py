"""Synthetic training scenes, in which the instances are known because they were pasted.

Pseudo-labels merge similar objects that touch, and miss small ones. A scene has both with correct labels: objects are
pasted beside similar ones, and a mosaic shrinks four images whose labels were computed at full size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps

from slotrae.data.types import Box
from slotrae.segmentation.geometry import filter_maximum

PASTED_OBJECTNESS = 1.0
MIN_OBJECTNESS = 0.6  # of a segment that counts as an object
_MOSAIC_PROBABILITY = 0.3
_BESIDE_PROBABILITY = 0.7  # that an object is pasted beside a similar one, and not at a random position
_COPY_PROBABILITY = 0.2  # that the similar object is the same one
_BEHIND_PROBABILITY = 0.4
_NEIGHBOR_COUNT = 12  # "similar" is one of this many nearest images or objects
_MIN_CUTOUT_FRACTION = 0.015  # of its image; smaller segments have unreliable outlines
_MAX_SURROUNDING_OBJECTNESS = 0.35
_MIN_SIZE, _MAX_SIZE = 0.09, 0.6  # of a pasted object's box, as the geometric mean of its sides over the scene's side


class SourceImage(NamedTuple):
    """A pseudo-labelled image with K segments."""

    image: Image.Image
    labels: NDArray[np.int16]  # (H, W)
    objectness: NDArray[np.float32]  # (K,)
    descriptors: NDArray[np.float32]  # (K, C) unit vectors


class PastedScene(NamedTuple):
    image: Image.Image
    labels: NDArray[np.int16]  # (H, W) indices into `objectness`; a segment may be hidden entirely
    objectness: list[float]


class _Instance(NamedTuple):
    """An object in a scene."""

    label: int
    box: Box
    descriptor: NDArray[np.float32]


class _Cutout(NamedTuple):
    image: Image.Image  # RGBA
    descriptor: NDArray[np.float32]


class SceneComposer:
    """Composes square scenes of `side` pixels. A scene depends only on `sources` and its index."""

    def __init__(self, sources: Sequence[SourceImage], side: int) -> None:
        self.sources, self.side = sources, side
        self.cutouts = [cutout for source in sources for cutout in _extract_cutouts(source)]
        self.cutout_descriptors = np.array([cutout.descriptor for cutout in self.cutouts])
        sums = np.array([source.objectness @ source.descriptors for source in sources])
        self.source_descriptors = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-6)

    def compose_scene(self, index: int) -> PastedScene:
        rng, side, first = np.random.default_rng(index), self.side, index % len(self.sources)
        scene = PastedScene(Image.new("RGB", (side, side)), np.zeros((side, side), np.int16), [])
        tiles: list[tuple[int, Box]] = [(first, (0, 0, side, side))]
        if is_mosaic := rng.random() < _MOSAIC_PROBABILITY:
            x, y = (side * rng.uniform(0.35, 0.65, 2)).astype(int).tolist()
            similar = rng.permutation(_find_nearest(self.source_descriptors, self.source_descriptors[first]))
            boxes = [(0, 0, x, y), (x, 0, side, y), (0, y, x, side), (x, y, side, side)]
            tiles = list(zip(np.resize(similar, 4).tolist(), boxes, strict=True))
        instances = [each for source, box in tiles for each in _draw_tile(scene, self.sources[source], box, rng)]
        for _ in range(rng.integers(1, 4 if is_mosaic else 7) if self.cutouts else 0):
            instances.append(self._paste_object(scene, instances, rng))
        return scene

    def _paste_object(self, scene: PastedScene, instances: list[_Instance], rng: np.random.Generator) -> _Instance:
        side, anchor = self.side, None
        anchors = [each for each in instances if _MIN_SIZE < _measure_box(each.box) / side < 1.3 * _MAX_SIZE]
        if anchors and rng.random() < _BESIDE_PROBABILITY:
            anchor = anchors[rng.integers(len(anchors))]
            similar = _find_nearest(self.cutout_descriptors, anchor.descriptor)
            cutout = self.cutouts[similar[0] if rng.random() < _COPY_PROBABILITY else rng.choice(similar)]
            size = np.clip(_measure_box(anchor.box) / side * math.exp(rng.uniform(-0.45, 0.15)), _MIN_SIZE, _MAX_SIZE)
        else:
            cutout = self.cutouts[rng.integers(len(self.cutouts))]
            size = _MIN_SIZE * (0.75 * _MAX_SIZE / _MIN_SIZE) ** rng.random()
        scale = min(1.5, size * side / math.sqrt(math.prod(cutout.image.size)))
        width, height = (max(1, round(scale * length)) for length in cutout.image.size)
        resized = cutout.image.resize((width, height), Image.Resampling.BICUBIC)
        x, y = _sample_center(anchor.box, width, height, side, rng) if anchor else side * rng.uniform((0.1, 0.2), 0.9)
        left, top = round(x - width / 2), round(y - height / 2)

        layer = Image.new("RGBA", scene.image.size)
        layer.paste(ImageOps.mirror(resized) if rng.random() < 0.5 else resized, (left, top))
        alpha = np.array(layer.getchannel("A"))
        if anchor and rng.random() < _BEHIND_PROBABILITY:
            alpha[scene.labels == anchor.label] = 0
        scene.image.paste(layer, mask=Image.fromarray(alpha))
        scene.labels[alpha > 127] = label = len(scene.objectness)
        scene.objectness.append(PASTED_OBJECTNESS)
        return _Instance(label, (left, top, left + width, top + height), cutout.descriptor)


def _draw_tile(scene: PastedScene, source: SourceImage, box: Box, rng: np.random.Generator) -> list[_Instance]:
    """Fill `box` of `scene` with a random crop of `source`, and return the objects in it."""
    left, top, right, bottom = box
    size, source_size = np.array([right - left, bottom - top]), np.array(source.image.size)
    extent = size * (source_size / size).min() * rng.uniform(0.8, 0.999)
    origin = rng.random(2) * (source_size - extent)
    crop = (*origin.tolist(), *(origin + extent).tolist())
    image = source.image.resize(size.tolist(), Image.Resampling.BICUBIC, crop)
    labels = np.asarray(Image.fromarray(source.labels).resize(size.tolist(), Image.Resampling.NEAREST, crop))
    if rng.random() < 0.5:
        image, labels = ImageOps.mirror(image), labels[:, ::-1]
    offset = len(scene.objectness)
    scene.image.paste(image, box)
    scene.labels[top:bottom, left:right] = labels + offset
    scene.objectness.extend(source.objectness.tolist())
    return [
        _Instance(offset + label, object_box, source.descriptors[label])
        for label in np.flatnonzero(source.objectness > MIN_OBJECTNESS).tolist()
        if (object_box := Image.fromarray(scene.labels == offset + label).getbbox())
    ]


def _extract_cutouts(source: SourceImage) -> list[_Cutout]:
    """The compact objects that are whole: mostly surrounded by background, and truncated only at the bottom."""
    cutouts, objectness = [], source.objectness[source.labels]
    for label in np.flatnonzero(source.objectness > MIN_OBJECTNESS):
        mask = source.labels == label
        if (area := mask.sum()) < _MIN_CUTOUT_FRACTION * mask.size:
            continue
        alpha = Image.fromarray(mask).convert("L")
        box = alpha.getbbox() or (0, 0, *alpha.size)
        border_length = mask[0].sum() + mask[:, [0, -1]].sum()
        is_compact = area > 0.35 * _measure_box(box) ** 2 and border_length < 0.4 * math.sqrt(area)
        if is_compact and objectness[filter_maximum(mask, 2) & ~mask].mean() < _MAX_SURROUNDING_OBJECTNESS:
            image = source.image.crop(box)
            # Smoothed and slightly eroded, since a pseudo-label's outline is ragged and includes some background.
            smoothed = alpha.crop(box).filter(ImageFilter.GaussianBlur(2))
            image.putalpha(smoothed.point(lambda value: min(255, max(0, 4 * (value - 120)))))
            cutouts.append(_Cutout(image, source.descriptors[label]))
    return cutouts


def _sample_center(anchor: Box, width: int, height: int, side: int, rng: np.random.Generator) -> NDArray[np.float64]:
    """The center (x, y) of an object that overlaps or nearly touches `anchor`, usually on the same ground line."""
    left, top, right, bottom = anchor
    center = np.array([(left + right) / 2, bottom - height / 2])
    reach = np.array([right - left + width, bottom - top + height]) / 2 * rng.uniform(0.5, 1.2)
    angle = rng.uniform(0, 2 * math.pi) if rng.random() < 0.25 else rng.normal(math.pi * rng.integers(2), 0.15)
    offset = reach * (math.cos(angle), math.sin(angle))
    is_outside = np.abs(center + offset - side / 2) > 0.48 * side
    return (center + np.where(is_outside, -offset, offset)).clip(0, side)


def _find_nearest(descriptors: NDArray[np.float32], query: NDArray[np.float32]) -> NDArray[np.intp]:
    return np.argsort(-(descriptors @ query), kind="stable")[:_NEIGHBOR_COUNT]


def _measure_box(box: Box) -> float:
    """The geometric mean of the sides."""
    return math.sqrt((box[2] - box[0]) * (box[3] - box[1]))
