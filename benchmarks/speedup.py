"""The speed-up over another version of slotrae, each with its own starter and defaults.

git worktree add ../baseline 12fd766
python benchmarks/speedup.py ../baseline/src coco/val2017

The two versions take turns, so that a busy spell of the machine affects both. Times are CPU times, on one thread.
"""

import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, get_args

import tyro

Job = Literal["segment", "reconstruct", "video", "start"]
CURRENT_SOURCE = Path(__file__).parents[1] / "src"


def select_source(source: Path) -> None:
    """Initialise a worker process."""
    sys.path.insert(0, str(source))
    bytes(31 << 20)  # raises malloc's trim threshold, as the command does in both versions


@cache
def load_warm_model() -> Any:
    from PIL import Image

    import slotrae

    model = slotrae.SlotRAE.from_pretrained(device="cpu")
    model.render(slotrae.Tracker(model).step(Image.new("RGB", (64, 48))))
    return model


def time_function(name: str, path: Path) -> float:
    """Return the seconds of `slotrae.segment` or `slotrae.reconstruct` on `path`, with a loaded model."""
    import slotrae

    function, model = getattr(slotrae, name), load_warm_model()
    with TemporaryDirectory() as out:
        started = time.process_time()
        function(path, out, model)
        return time.process_time() - started


def write_clip(image_path: Path, frame_count: int, path: Path) -> None:
    """Write the clip of `flicker.py` as a video."""
    from flicker import SIZE, compute_windows, render_frame

    from slotrae.data.images.reader import read_image
    from slotrae.data.video import open_video_writer

    image = read_image(image_path)
    with open_video_writer(path, SIZE, Fraction(25)) as add_frame:
        for index, window in enumerate(compute_windows(image, frame_count)):
            add_frame(render_frame(image, window), index / 25)


def time_cold_start(source: Path, image_path: Path) -> float:
    """Return the seconds of `slotrae segment` on one image in a new process, from after `import torch` to its end."""
    program = "import time, torch; {0}; from slotrae.cli import main; main(); {0}".format("print(time.process_time())")
    with TemporaryDirectory() as out:
        command = [sys.executable, "-c", program, "segment", image_path, "--out", out, "--device", "cpu"]
        environment = os.environ | {"PYTHONPATH": str(source)}
        first, *_, last = subprocess.run(command, env=environment, capture_output=True, check=True).stdout.split()
    return float(last) - float(first)


def print_row(title: str, turns: list[list[float]], item_count: int = 1) -> None:
    """`turns` has the baseline's seconds and this version's, for each round."""
    baseline, current = (statistics.fmean(seconds) / item_count for seconds in zip(*turns, strict=True))
    ratios = [first / second for first, second in turns]
    cells = f"{baseline:.2f} s | {current:.2f} s | {baseline / current:.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {title} | {cells} |", flush=True)


def main(
    baseline: Path,
    images: Path,
    /,
    jobs: tuple[Job, ...] = get_args(Job),
    rounds: int = 2,
    image_count: int = 10,
    frame_count: int = 25,
) -> None:
    """Each round uses other images.

    Args:
        baseline: The directory that holds the other version's `slotrae` package.
        images: A directory of images.
    """
    paths, sources = sorted(images.iterdir()), [baseline.resolve(), CURRENT_SOURCE]
    if not (baseline / "slotrae").is_dir() or len(paths) < rounds * image_count:
        raise SystemExit(f"expected a slotrae package in {baseline}, and {rounds * image_count} images in {images}")
    os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context, select_source, (source,)) for source in sources]

    def time_round(job: Job, index: int) -> list[float]:
        if job == "start":
            return [time_cold_start(source, paths[index]) for source in sources]
        with TemporaryDirectory() as directory:
            if job == "video":
                workers[1].submit(write_clip, paths[index], frame_count, path := Path(directory, "clip.mp4")).result()
            else:
                path = Path(directory)
                for image_path in paths[index * image_count : (index + 1) * image_count]:
                    shutil.copy(image_path, path)
            name = "segment" if job == "video" else job
            return [worker.submit(time_function, name, path).result() for worker in workers]

    rows = {
        "segment": ("`segment` on a directory, each image", image_count),
        "reconstruct": ("`reconstruct` on a directory, each image", image_count),
        "video": ("`segment` on a video, each frame", frame_count),
        "start": ("`segment` on one image, beyond importing torch", 1),
    }
    print("| Job | Baseline | This version | Speed-up | In single rounds |\n|---|---|---|---|---|")
    for job in jobs:
        title, item_count = rows[job]
        print_row(title, [time_round(job, index) for index in range(rounds)], item_count)


if __name__ == "__main__":
    tyro.cli(main)
