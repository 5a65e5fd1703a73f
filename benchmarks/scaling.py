"""How training's time and memory grow with the number of images. Linux only.

python benchmarks/scaling.py IMAGES [--copies 1 10] [--shards] [--grid 8]
"""

import os
import re
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

from slotrae.data.photos import find_photos

# The steps are few, so the plan would stream. This one caches a view, as that of a real run does.
_TRAIN = """
import dataclasses, sys
import slotrae.training.train as train
plan = train.make_plan
train.make_plan = lambda *arguments: dataclasses.replace(plan(*arguments), views=1)
train.train(sys.argv[1], sys.argv[2], preset="tiny", steps=20, device="cpu", settings={"features.grid": sys.argv[3]})
"""


def write_copy(images: list[Path], destination: Path, shards: bool) -> None:
    names = {f"{index:08d}{image.suffix}": image.resolve() for index, image in enumerate(images)}
    if shards:
        with tarfile.open(destination.with_suffix(".tar"), "w", dereference=True) as archive:
            for name, image in names.items():
                archive.add(image, name)
        return
    destination.mkdir()
    for name, image in names.items():
        (destination / name).symlink_to(image)


def measure_training(data: Path, out: Path, grid: int) -> tuple[float, float]:
    """CPU seconds, and the peak of anonymous memory in MiB. Pages of files are left out: the kernel can drop those."""
    started, peak = sum(os.times()[2:4]), 0
    with subprocess.Popen([sys.executable, "-c", _TRAIN, data, out, str(grid)]) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, int(found[1]))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return sum(os.times()[2:4]) - started, peak / 1024


def measure_scaling(images: Path, /, copies: tuple[int, ...] = (1, 10), shards: bool = False, grid: int = 8) -> None:
    """Train the tiny preset for a few steps on so many copies of the images, loose or with a shard for each copy."""
    found = find_photos(images)
    print("| Images | CPU seconds | Peak anonymous memory |\n|---|---|---|")
    for count in copies:
        with TemporaryDirectory() as directory:
            (data := Path(directory) / "data").mkdir()
            for copy in range(count):
                write_copy(found, data / f"{copy:04d}", shards)
            seconds, memory = measure_training(data, Path(directory) / "run", grid)
        print(f"| {count * len(found):,} | {seconds:.0f} | {memory:.0f} MiB |", flush=True)


if __name__ == "__main__":
    tyro.cli(measure_scaling)
