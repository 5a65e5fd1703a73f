"""The catalog as labelled data sets: COCO, and YOLO segmentation."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import yaml
from torch import Tensor

from slotrae.data.annotations.polygons import join_polygons
from slotrae.data.output_names import YOLO_DIRECTORY
from slotrae.pipelines.catalog.groups_file import Category
from slotrae.pipelines.catalog.records import Catalog
from slotrae.pipelines.catalog.split import TRAIN, VAL
from slotrae.pipelines.output_formats import write_coco
from slotrae.pipelines.summaries import Part

log = logging.getLogger(__name__)

YOLO_FILE = f"{YOLO_DIRECTORY}/data.yaml"


class LabelledDataset:
    """`group_ids` (N,) has each instance's group, and `categories` the category of each group that is exported."""

    def __init__(self, catalog: Catalog, group_ids: Tensor, categories: Mapping[int, Category]) -> None:
        self._catalog, self._group_ids, self._categories = catalog, group_ids, categories
        self._names = dict(sorted(set(categories.values())))

    def write_coco(self, path: Path) -> None:
        write_coco(path, self._read_parts, self._names)

    def write_yolo(self, sides: Sequence[str], directory: Path) -> Iterator[str]:
        """Write the images, their labels and `data.yaml`, and yield their paths relative to `directory`."""
        for side in set(sides):
            for kind in ("images", "labels"):
                (directory / YOLO_DIRECTORY / kind / side).mkdir(parents=True)
        class_indices = {category_id: index for index, category_id in enumerate(self._names)}
        for image, side, (_, part) in zip(self._catalog.images, sides, self._read_parts(), strict=True):
            stored_image = self._catalog.store.get_image_path(image.stem)
            _link_file(stored_image, directory / (name := f"{YOLO_DIRECTORY}/images/{side}/{stored_image.name}"))
            yield name
            with (directory / (name := f"{YOLO_DIRECTORY}/labels/{side}/{image.stem}.txt")).open("w") as file:
                for entry in part["objects"]:
                    coordinates = join_polygons(entry["segmentation"]) / (part["width"], part["height"])
                    text = " ".join(f"{value:.6f}" for value in coordinates.ravel().tolist())
                    file.write(f"{class_indices[entry['category_id']]} {text}\n")
            yield name
        if VAL not in sides:
            log.warning("%s validates on its training images: too few are distinct for a val split", YOLO_FILE)
        # Without `path`, Ultralytics resolves these from the file's own directory, so the data set can be moved.
        paths = {TRAIN: f"images/{TRAIN}", VAL: f"images/{VAL if VAL in sides else TRAIN}"}
        content = paths | {"names": dict(enumerate(self._names.values()))}
        (directory / YOLO_FILE).write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), "utf-8")
        yield YOLO_FILE

    def _read_parts(self) -> Iterator[tuple[str, Part]]:
        offsets = self._catalog.offsets.tolist()
        for index, image in enumerate(self._catalog.images):
            (width, height), _, instances = self._catalog.store.read_record(image.stem)
            group_ids = self._group_ids[offsets[index] : offsets[index + 1]].tolist()
            objects = [
                {"category_id": self._categories[group_id].id, "group": group_id, **instance.annotation}
                for group_id, instance in zip(group_ids, instances, strict=False)  # the others are below `min_score`
                if group_id in self._categories
            ]
            yield image.name, {"width": width, "height": height, "objects": objects}


def _link_file(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:  # FAT and some network file systems have no hard links
        source.copy(target)
