import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from slotrae.errors import ModelError
from slotrae.nn.perceptual import LPIPS

COLOURS = np.array([[120, 120, 120], [230, 30, 30], [30, 30, 230]], dtype=np.uint8)


@dataclass
class BoxDataset:
    """A COCO export of 96x64 images, each with a red and a blue box in its centre square."""

    root: Path
    labels: dict[str, np.ndarray]

    @property
    def file(self):
        return self.root / "annotations.json"

    def save(self, directory, ending=".labels.png", change=lambda labels: labels):
        """Predictions made by changing the true labels."""
        directory.mkdir(exist_ok=True)
        for name, labels in self.labels.items():
            if ending == ".npy":
                np.save(directory / name, change(labels))
            else:
                Image.fromarray(change(labels)).save(directory / f"{name}{ending}")
        return directory

    def edit(self, change):
        coco = json.loads(self.file.read_text())
        change(coco)
        self.file.write_text(json.dumps(coco))


@pytest.fixture
def box_dataset(tmp_path):
    boxes = BoxDataset(tmp_path / "boxes", {})
    boxes.root.mkdir()
    coco = {"images": [], "annotations": []}
    for index in range(8):
        labels = boxes.labels[f"image{index}"] = np.zeros((64, 96), dtype=np.uint8)
        for label, (left, top) in enumerate([(16 + 4 * index, 4), (52 - 4 * index, 36)], 1):
            labels[top : top + 24, left : left + 24] = label
            outline = [left, top, left + 24, top, left + 24, top + 24, left, top + 24]
            coco["annotations"].append({"image_id": index, "category_id": label, "segmentation": [outline]})
        Image.fromarray(COLOURS[labels]).save(boxes.root / f"image{index}.png")
        coco["images"].append({"id": index, "file_name": f"image{index}.png", "width": 96, "height": 64})
    boxes.file.write_text(json.dumps(coco))
    return boxes


@pytest.fixture(autouse=True)
def no_metric_downloads(monkeypatch):
    """The networks of LPIPS and FID are out of reach, as on a machine that is offline."""

    def raise_model_error():
        raise ModelError("cannot download the trunk")

    def raise_offline_error(*args, **kwargs):
        raise OSError("offline")

    monkeypatch.setattr(LPIPS, "from_pretrained", raise_model_error)
    monkeypatch.setattr(torch.hub, "download_url_to_file", raise_offline_error)
