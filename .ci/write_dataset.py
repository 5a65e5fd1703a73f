"""Write a small COCO data set from the sample images: python write_dataset.py SAMPLE_DIRECTORY OUTPUT_DIRECTORY."""

import json
import sys
from itertools import product
from pathlib import Path

from PIL import Image, ImageOps

SIDE = 256
POLYGON = [64, 64, 192, 64, 192, 192, 64, 192]  # arbitrary: CI checks that scores are numbers, not their values


def write_dataset(sample_directory: Path, output_directory: Path) -> None:
    (output_directory / "images").mkdir(parents=True)
    images, annotations = [], []
    for index, (sample, offset) in enumerate(product(sorted(sample_directory.glob("*.jpg")), (0, 0.3, 0.7, 1))):
        file_name = f"images/{index}.png"
        with Image.open(sample) as image:
            ImageOps.fit(image, (SIDE, SIDE), centering=(offset, offset)).save(output_directory / file_name)
        images.append({"id": index, "file_name": file_name, "width": SIDE, "height": SIDE})
        annotations.append({"image_id": index, "category_id": 1, "segmentation": [POLYGON]})
    (output_directory / "annotations.json").write_text(json.dumps({"images": images, "annotations": annotations}))


if __name__ == "__main__":
    write_dataset(Path(sys.argv[1]), Path(sys.argv[2]))
