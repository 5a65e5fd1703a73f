"""One image to score, from a file or from a sample of a map-style data set."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from slotrae.data.annotations import AnnotatedImage, Annotations, Conventions
from slotrae.data.annotations.alignment import ImageGeometry, MaskTransform
from slotrae.data.annotations.samples import read_sample_annotations
from slotrae.data.datasets import read_sample_image
from slotrae.data.images.reader import read_image


@dataclass(frozen=True)
class FileItem:
    name: str  # the stem that `segment` and `reconstruct` give their files
    path: Path
    annotated: AnnotatedImage | None

    @property
    def maskless_count(self) -> int:
        return self.annotated.maskless_count if self.annotated else 0

    def read_image(self) -> Image.Image:
        return read_image(self.path)

    def read_shape(self) -> tuple[int, int]:
        """Return the upright (H, W)."""
        return ImageGeometry.from_file(self.path).size

    def read_annotations(self, resample: MaskTransform = np.asarray) -> Annotations:
        assert self.annotated is not None
        return self.annotated.read(resample)

    def read_annotated_image(self, resample: MaskTransform) -> tuple[Image.Image, Annotations]:
        return self.read_image(), self.read_annotations(resample)


@dataclass(frozen=True)
class SampleItem:
    """Has the methods of `FileItem`."""

    name: str
    index: int
    get_sample: Callable[[int], Any]
    conventions: Conventions
    maskless_count = 0

    def read_image(self) -> Image.Image:
        return read_sample_image(self.get_sample(self.index), self.index)

    def read_shape(self) -> tuple[int, int]:
        return self.read_image().size[::-1]

    def read_annotations(self, resample: MaskTransform = np.asarray) -> Annotations:
        return self.read_annotated_image(resample)[1]

    def read_annotated_image(self, resample: MaskTransform) -> tuple[Image.Image, Annotations]:
        sample = self.get_sample(self.index)  # once, so that a random transform keeps image and masks aligned
        image = read_sample_image(sample, self.index)
        return image, read_sample_annotations(sample, self.index, image.size, resample, self.conventions)


EvaluationItem = FileItem | SampleItem
