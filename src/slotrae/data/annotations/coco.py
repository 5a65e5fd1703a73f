"""COCO as downloaded, and as CVAT, Label Studio, LabelMe and Roboflow export it."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

import numpy as np

from slotrae.data.annotations.alignment import ImageGeometry
from slotrae.data.annotations.coco_masks import decode_mask, has_mask
from slotrae.data.annotations.coco_schema import CocoAnnotation, CocoId, CocoImage, read_coco_file
from slotrae.data.annotations.records import AnnotatedDataset, AnnotatedImage, Annotations
from slotrae.data.photos import find_photos
from slotrae.errors import DataError
from slotrae.runtime.manifest import Manifest
from slotrae.runtime.output_policy import fold_case

MAX_OBJECTS = 5000  # per image

_ANNOTATION_PATTERNS = (
    "annotations/instances*.json",
    "instances*.json",
    "*coco.json",
    "*/_annotations.coco.json",
    "annotations.json",
    "result.json",
)


def find_coco_file(path: Path) -> Path | None:
    """Return `path` if it is a JSON file, or the directory's annotation file, preferring the validation split."""
    if path.is_file():
        return path if path.suffix.lower() == ".json" else None
    found = sorted({file for name in _ANNOTATION_PATTERNS for file in path.glob(name) if not file.name.startswith(".")})
    found = [
        file for file in found if not Manifest(path).is_own_file(file)
    ]  # slotrae's predictions are not ground truth
    validation = [file for file in found if "val" in file.relative_to(path).as_posix().lower()]
    candidates = validation or found
    if len(candidates) > 1:
        names = ", ".join(str(file.relative_to(path)) for file in candidates)
        raise DataError(f"{path} holds several annotation files ({names}); pass the one to score")
    return candidates[0] if candidates else None


def open_coco(file: Path) -> AnnotatedDataset:
    """Return the images of a COCO file, sorted by path."""
    coco = read_coco_file(file)
    _check_unique(file, "image id", [image.id for image in coco.images])
    by_image: defaultdict[CocoId, list[CocoAnnotation]] = defaultdict(list)
    for annotation in coco.annotations:
        by_image[annotation.image_id].append(annotation)
    # Category 0 may be a real class, so ids are only an order, never a label value.
    categories = sorted({each.category_id for each in coco.annotations}, key=lambda id_: (isinstance(id_, str), id_))
    class_indices = {category: index for index, category in enumerate(categories)}

    finder = _ImageFinder(file)
    images = []
    for image, path in zip(coco.images, finder.find_paths([image.file_name for image in coco.images]), strict=True):
        if path:
            annotations = by_image.pop(image.id, [])
            masked = [annotation for annotation in annotations if has_mask(annotation)]
            if len(masked) > MAX_OBJECTS:
                raise DataError(
                    f"{file} has {len(masked):,} masks on {image.file_name!r}, more than {MAX_OBJECTS:,}; "
                    "cut the image into tiles"
                )
            decode = partial(_decode_annotations, file, image, masked, class_indices)
            images.append(AnnotatedImage(path, decode, len(annotations) - len(masked), coco_id=image.id))
    if not images:
        example = f", such as {coco.images[0].file_name!r}," if coco.images else ""
        raise DataError(f"none of the images of {file}{example} is under {finder.root}; put them there")
    _check_unique(file, "image file", [image.path for image in images])

    left_out = {
        "listed photos that are missing": len(coco.images) - len(images),
        "annotations of missing photos": sum(map(len, by_image.values())),
    }
    has_masks = any(has_mask(each) and each.image_id not in by_image for each in coco.annotations)
    notes = []
    if count := sum(bool(each.iscrowd) and each.is_from_cvat for each in coco.annotations):
        notes.append(f"{count} annotations are CVAT's masks, where iscrowd=1 only means RLE; each is read as an object")
    images.sort(key=lambda image: image.path)
    return AnnotatedDataset(file, images, has_masks, left_out=left_out, notes=notes)


def _check_unique(file: Path, description: str, values: Sequence[object]) -> None:
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise DataError(f"{file} lists the {description} {str(value)!r} {count} times; each must be unique")


class _ImageFinder:
    """Resolves a `file_name` to a file inside the data set's directory."""

    def __init__(self, file: Path) -> None:
        directory = file.absolute().parent
        self.root = directory.parent if directory.name.lower() == "annotations" else directory
        split = file.stem.removeprefix("instances_")
        self.directories = [self.root / split, self.root / "images" / split, self.root, self.root / "images"]

    def find_paths(self, file_names: Sequence[str]) -> list[Path | None]:
        """For each name, the file at that path, or else the one with that base name; None if it is missing."""
        names = [PurePosixPath(file_name.replace("\\", "/")) for file_name in file_names]
        paths = [self._find_by_path(name) for name in names]
        # Once any path resolves, a file of the same name in an unlisted directory belongs to another split.
        directories = {path.parent for path in paths if path}
        return [path or self._find_by_base_name(name, directories) for name, path in zip(names, paths, strict=True)]

    def _find_by_path(self, name: PurePosixPath) -> Path | None:
        if not name.is_absolute() and ".." not in name.parts:
            for directory in self.directories:
                if os.path.isfile(directory / name):  # noqa: PTH113 (`Path.is_file` raises on a name that is too long)
                    return directory / name
        return None

    def _find_by_base_name(self, name: PurePosixPath, directories: set[Path]) -> Path | None:
        matches = self._by_base_name.get(fold_case(name.name), [])
        matches = [path for path in matches if not directories or path.parent in directories]
        if len(matches) > 1:
            raise DataError(f"{str(name)!r} may be {matches[0]} or {matches[1]}; write its path from {self.root}")
        return matches[0] if matches else None

    @cached_property
    def _by_base_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for path in find_photos([self.root]):
            files[fold_case(path.name)].append(path)
        return files


def _decode_annotations(
    file: Path,
    image: CocoImage,
    annotations: Sequence[CocoAnnotation],
    class_indices: Mapping[CocoId, int],
    geometry: ImageGeometry,
) -> Annotations:
    size = (image.height, image.width) if image.height and image.width else geometry.get_annotated_size()
    transform = geometry.get_mask_transform(size)
    try:
        masks = [transform(decode_mask(annotation, *size)) for annotation in annotations]
    except ValueError as error:
        raise DataError(f"{file} has a broken mask on {image.file_name!r}: {error}; export it again") from error
    return Annotations(
        masks=np.stack(masks) if masks else transform(np.zeros(size, dtype=bool))[None][:0],
        classes=np.array([class_indices[annotation.category_id] for annotation in annotations], dtype=np.int64),
        crowd=np.array([annotation.is_crowd for annotation in annotations], dtype=bool),
    )
