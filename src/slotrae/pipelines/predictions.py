"""A scene with the objects that the output formats export: its slots, or its instances."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from slotrae.data.annotations.polygons import Polygon, trace_polygons
from slotrae.data.types import Size
from slotrae.errors import SettingsError
from slotrae.model import SlotRAE
from slotrae.runtime import thread_pools
from slotrae.scene import Scene
from slotrae.segmentation.geometry import resize_labels, scale_box
from slotrae.segmentation.instances import DEFAULT_MIN_SCORE, Instance

# Of the square root of an instance's area. An exact outline has too many vertices to correct in a labelling tool.
_RELATIVE_TOLERANCE = 0.015


class ExportedObject(NamedTuple):
    """A slot or an instance, at the size of the source."""

    number: int
    """The slot's number, or the instance's index."""
    slot: int
    score: float
    vector: Tensor
    mask: NDArray[np.bool_]  # (H, W)
    trace_polygons: Callable[[], list[Polygon]]

    def get_attributes(self) -> dict[str, Any]:
        """Return `slot`, `score`, and COCO's `bbox` (left, top, width, height) and `area`."""
        columns, rows = (np.flatnonzero(self.mask.any(axis)).tolist() for axis in (0, 1))
        box = [columns[0], rows[0], columns[-1] + 1 - columns[0], rows[-1] + 1 - rows[0]]
        return {"slot": self.slot, "score": round(self.score, 4), "bbox": box, "area": int(np.count_nonzero(self.mask))}


@dataclass(frozen=True)
class SlotPrediction:
    scene: Scene
    scores: Mapping[int, float]
    """By slot number. Empty if no requested format lists objects."""

    def iter_objects(self, size: Size) -> Iterator[ExportedObject]:
        """Yield each slot that is visible at `size`. Only one mask of that size is in memory at a time."""
        layout = self.scene.layout
        labels = resize_labels(layout.byte(), size).contiguous().numpy()
        for slot, vector in zip(self.scene.numbers, self.scene.slots, strict=True):
            if (mask := labels == slot).any():
                trace = partial(trace_polygons, (layout == slot).numpy(), (0, 0, *size))
                yield ExportedObject(slot, slot, self.scores[slot], vector, mask, trace)


@dataclass(frozen=True)
class InstancePrediction:
    scene: Scene
    instances: Sequence[Instance]

    def iter_objects(self, size: Size) -> Iterator[ExportedObject]:
        """Yield each instance, scaled to `size`."""
        for index, instance in enumerate(self.instances):
            box = scale_box(instance.box, instance.image_size, size)
            mask = replace(instance, box=box, image_size=size).mask.numpy()
            tolerance = max(1, _RELATIVE_TOLERANCE * int(instance.outline.count_nonzero()) ** 0.5)
            trace = partial(trace_polygons, instance.outline.numpy(), box, tolerance)
            yield ExportedObject(index, instance.slot, instance.score, instance.descriptor, mask, trace)


Prediction = SlotPrediction | InstancePrediction


def predict_slots(model: SlotRAE, scenes: Sequence[Scene]) -> list[SlotPrediction]:
    return list(map(SlotPrediction, scenes, thread_pools.map_prefetched(model.score_slots, scenes), strict=True))


def predict_instances(model: SlotRAE, scenes: Sequence[Scene], min_score: float) -> list[InstancePrediction]:
    instances = thread_pools.map_prefetched(partial(model.find_instances, min_score=min_score), scenes)
    return list(map(InstancePrediction, scenes, instances, strict=True))


def resolve_min_score(min_score: float | None) -> float:
    """Check `min_score` before a model is loaded, and replace None with the default."""
    if min_score is None:
        return DEFAULT_MIN_SCORE
    if not (isinstance(min_score, Real) and 0 <= min_score <= 1):
        raise SettingsError(f"min_score={min_score!r} is out of range; expected a number from 0 to 1")
    return float(min_score)
