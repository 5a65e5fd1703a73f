"""Reads the scored masks that any program saved as COCO JSON."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat

from slotrae.data.annotations.coco_masks import decode_mask, has_mask
from slotrae.data.annotations.coco_schema import CocoAnnotation, CocoId, CocoImage, read_coco_json
from slotrae.errors import DataError
from slotrae.evaluation.items import EvaluationItem, FileItem
from slotrae.runtime.output_policy import fold_case


class _Detection(CocoAnnotation):
    category_id: CocoId = 1
    score: FiniteFloat


class _ResultsFile(BaseModel):
    images: list[CocoImage] = Field(default_factory=list)  # a plain results file has none
    annotations: list[_Detection]


class SavedInstances:
    """A results file, whose image ids are those of the ground truth; or a COCO file with its own list of images."""

    def __init__(self, path: Path) -> None:
        self.path, content = path, read_coco_json(path, _ResultsFile, "results")
        self._detections: defaultdict[str, list[_Detection]] = defaultdict(list)
        for detection in content.annotations:
            if not detection.segmentation:
                raise DataError(f"{path} has no segmentation for image_id={detection.image_id!r}; expected masks")
            self._detections[str(detection.image_id)].append(detection)
        self._images: defaultdict[str, list[tuple[PurePosixPath, CocoImage]]] = defaultdict(list)
        for image in content.images:
            name = PurePosixPath(fold_case(image.file_name.replace("\\", "/")))
            self._images[name.name].append((name, image))

    def check_coverage(self, items: Sequence[EvaluationItem]) -> None:
        """An image may have no detection, but if all have none, the file is for other images."""
        if self._detections and not any(self._find_key(item) in self._detections for item in items):
            raise DataError(
                f"{self.path} has no mask for any scored image; its image_id={min(self._detections)} is not among "
                f"theirs, such as {self._find_key(items[0]) or items[0].name}; expected results for this data set"
            )

    def iter_masks(
        self, item: EvaluationItem, shape: tuple[int, ...], max_count: int
    ) -> Iterator[tuple[NDArray[np.bool_], float]]:
        """Yield the highest-scored masks of `item`, which have `shape` (H, W), with their scores."""
        detections = self._detections.get(self._find_key(item), [])
        for detection in sorted(detections, key=lambda each: -each.score)[:max_count]:
            try:
                mask = decode_mask(detection, *shape) if has_mask(detection) else np.zeros(shape, bool)
            except ValueError as error:
                raise DataError(f"{self.path} has a broken mask on {item.name!r}: {error}; export it again") from error
            yield mask, detection.score

    def _find_key(self, item: EvaluationItem) -> str:
        """Return the image id of `item` in the file, or an empty string if the file does not list it."""
        if self._images and isinstance(item, FileItem):
            path = PurePosixPath(fold_case(item.path.absolute().as_posix()))
            candidates = self._images.get(path.name, [])
            if len(candidates) > 1:
                candidates = [each for each in candidates if path.parts[-len(each[0].parts) :] == each[0].parts]
            if len(candidates) > 1:
                raise DataError(f"{self.path} has several images that may be {item.path}; expected unique file names")
            return str(candidates[0][1].id) if candidates else ""
        if isinstance(item, FileItem) and item.annotated and item.annotated.coco_id is not None:
            return str(item.annotated.coco_id)
        return str(int(item.name)) if item.name.isdecimal() else item.name
