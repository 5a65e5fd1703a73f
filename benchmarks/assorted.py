"""Write images of random aspect ratios and of 0.1 to 12 megapixels, log-uniformly.

python benchmarks/assorted.py coco DIR     # DIR/images and, from an annotated set, DIR/masks
"""

from pathlib import Path

import numpy as np
import tyro
from PIL import Image

from slotrae.data.images.reader import read_image
from slotrae.data.types import Size
from slotrae.evaluation.selection import select_images
from slotrae.runtime.thread_pools import map_prefetched


def save_noisy_jpeg(image: Image.Image, size: Size, path: Path) -> None:
    noise = np.random.default_rng(0).integers(-3, 4, (size[1], size[0], 1), np.int16)  # gives a camera's file size
    Image.fromarray((image.resize(size) + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)


def main(data: Path, out: Path, /, count: int = 1000) -> None:
    items = select_images(data, needs_masks=False, half=None, limit=None).items

    def write_image(index: int) -> None:
        item, generator = items[index % len(items)], np.random.default_rng(index)
        image = read_image(item.path)
        area, aspect = 1e5 * 120 ** generator.random(), image.width / image.height * 1.6 ** generator.uniform(-1, 1)
        size = round((area * aspect) ** 0.5), round((area / aspect) ** 0.5)
        save_noisy_jpeg(image, size, out / "images" / f"{index:06}.jpg")
        if item.annotated:
            labels = np.zeros(image.size[::-1], np.uint8)
            for label, mask in enumerate(item.annotated.read().masks, 1):
                labels[mask] = label
            Image.fromarray(labels).resize(size, Image.Resampling.NEAREST).save(out / "masks" / f"{index:06}.png")

    for directory in ("images", "masks") if items[0].annotated else ("images",):
        (out / directory).mkdir(parents=True)
    list(map_prefetched(write_image, range(count)))


if __name__ == "__main__":
    tyro.cli(main)
