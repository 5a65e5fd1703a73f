"""What discovery scoring costs: time beside that of computing the masks, and memory as the set grows.

python benchmarks/scoring.py time DATA [--model M] [--limit N]
python benchmarks/scoring.py memory
"""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tyro
from PIL import Image

from slotrae.evaluation import PROTOCOLS, evaluate
from slotrae.evaluation.context import TaskResult, iter_loaded_batches
from slotrae.evaluation.crops import crop_image
from slotrae.evaluation.efficiency import get_peak_process_memory
from slotrae.evaluation.selection import select_images
from slotrae.model import SlotRAE


def measure_time(data: Path, /, model: str | None = None, limit: int = 96, rounds: int = 2) -> None:
    """Time a whole evaluation against reading the same images and computing their masks."""
    loaded = SlotRAE.from_pretrained(model)
    items = select_images(data, needs_masks=True, half=None, limit=limit).items
    resize = PROTOCOLS["oclf"].image_filter
    evaluate(data, loaded, limit=2)  # warm-up

    masks, totals = [], []
    for _ in range(rounds):
        start = time.perf_counter()
        for pixels in iter_loaded_batches(
            items, lambda item: crop_image(item.read_image(), loaded.input_size, resize), TaskResult(), "masks"
        ):
            loaded.encode(pixels, loaded.config.slots.count, fast=True)
        middle = time.perf_counter()
        evaluate(data, loaded, limit=limit)
        masks.append(middle - start)
        totals.append(time.perf_counter() - middle)
    print(f"{len(items)} images on {loaded.device}: masks {min(masks):.2f} s, masks and scores {min(totals):.2f} s")
    print(f"scoring adds {min(totals) / min(masks) - 1:.1%}")


def measure_memory(counts: tuple[int, int] = (500, 5000)) -> None:
    """Peak memory of scoring saved masks on synthetic data sets of two sizes, each in a fresh process."""
    peaks = []
    for count in counts:
        with TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as executor:
            _write_dataset(Path(directory), count)
            peaks.append(executor.submit(_measure_peak_memory, Path(directory)).result())
        print(f"{count} images: {peaks[-1] / 1e6:.0f} MB")
    print(f"growth {peaks[1] / peaks[0] - 1:.1%}")


def _write_dataset(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for directory in ("data/images", "data/masks", "predicted"):
        (root / directory).mkdir(parents=True)
        for index in range(count):
            blocks = generator.integers(0, 8, (6, 8), dtype=np.uint8)
            Image.fromarray(blocks.repeat(20, 0).repeat(20, 1)).save(root / directory / f"{index}.png")


def _measure_peak_memory(root: Path) -> int:
    evaluate(root / "data", masks=root / "predicted")
    peak = get_peak_process_memory()
    if peak is None:
        raise SystemExit("this system does not report peak memory")
    return peak


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"time": measure_time, "memory": measure_memory})
