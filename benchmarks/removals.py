"""Remove fixed annotated objects, each selected by its box, and write the results for judging by eye.

python benchmarks/removals.py coco OUTPUT_DIRECTORY [--half b] [--count 30] [--model M]
"""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import tyro
from PIL import Image, ImageDraw

from slotrae import SlotRAE
from slotrae.data.types import Box
from slotrae.evaluation.edit_cases import hash_item_name
from slotrae.evaluation.items import EvaluationItem
from slotrae.evaluation.selection import select_images
from slotrae.segmentation.geometry import compute_bounding_box

MIN_AREA_FRACTION, MAX_AREA_FRACTION = 0.01, 0.12


def iter_objects(data: Path, half: str | None) -> Iterator[tuple[EvaluationItem, Box]]:
    """Yield one random object of each image that has one of a suitable area, in the order of a hash of the names."""
    for item in sorted(select_images(data, needs_masks=True, half=half, limit=None).items, key=hash_item_name):
        annotations = item.read_annotations()
        fractions = annotations.masks.mean((1, 2))
        is_sized = (fractions >= MIN_AREA_FRACTION) & (fractions <= MAX_AREA_FRACTION)
        if len(indices := np.flatnonzero(is_sized & ~annotations.crowd)):
            index = np.random.default_rng(hash_item_name(item)).choice(indices)
            yield item, compute_bounding_box(torch.from_numpy(annotations.masks[index]))


def main(
    data: Path, output_directory: Path, /, half: str | None = None, count: int = 30, model: str | None = None
) -> None:
    network, durations = SlotRAE.from_pretrained(model), []
    output_directory.mkdir(parents=True, exist_ok=True)
    for item, box in islice(iter_objects(data, half), count):
        scene = network.encode(item.read_image())
        start = time.process_time()
        selection = network.select(scene, box=box)
        selected = time.process_time()
        result = network.render(selection.scene.remove(selection.slot))
        durations.append((selected - start, time.process_time() - selected))
        pair = Image.fromarray(np.hstack([scene.photo, result]))
        ImageDraw.Draw(pair).rectangle(box, outline="yellow")
        pair.save(output_directory / f"{item.name}.png")
    select_seconds, render_seconds = map(median, zip(*durations, strict=True))
    print(f"{len(durations)} objects; median CPU seconds: select {select_seconds:.2f}, render {render_seconds:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
