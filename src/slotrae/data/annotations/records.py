"""The records that every data set layout is read into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slotrae.data.annotations.alignment import ImageGeometry, MaskTransform
from slotrae.data.annotations.conventions import Conventions


@dataclass(frozen=True)
class Annotations:
    """One image's objects, as annotated: they may overlap, and no scoring rule has been applied."""

    masks: NDArray[np.bool_]  # (M, H, W)
    classes: NDArray[np.int64] | None  # (M,) class ids; None if the data set has no classes
    crowd: NDArray[np.bool_]  # (M,)
    class_void: NDArray[np.bool_] | None = None  # (H, W) label 255 of VOC's class PNG, or of a label map
    object_void: NDArray[np.bool_] | None = None  # (H, W) label 255 of VOC's object PNG


@dataclass(frozen=True)
class AnnotatedImage:
    """An image whose masks are decoded on demand."""

    path: Path
    decode: Callable[[ImageGeometry], Annotations]
    maskless_count: int = 0  # annotations that are only a box, a point or a line
    conventions: Conventions = field(default_factory=Conventions)
    coco_id: int | str | None = None  # by which a COCO results file refers to the image

    def read(self, resample: MaskTransform = np.asarray) -> Annotations:
        """Return masks aligned with the upright image. `resample` is applied mask by mask, to bound memory."""
        return self.decode(ImageGeometry.from_file(self.path, resample, self.conventions))


@dataclass(frozen=True)
class AnnotatedDataset:
    """Annotated images, and a count of everything in the source that is not among them."""

    source: Path
    images: Sequence[AnnotatedImage]
    has_masks: bool = True
    default_slot_count: int | None = None
    left_out: Mapping[str, int] = field(default_factory=dict)  # counts, by description
    label_files: Sequence[Path] = ()
    notes: Sequence[str] = ()
