"""CPU time and peak memory of the commands, each in a fresh process.

python benchmarks/commands.py start IMAGES  # imports, one image from cold, large images against small
python benchmarks/commands.py scale IMAGES  # each job, from one image to a thousand
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import tyro
from PIL import Image, ImageDraw

SLOTRAE = ("-m", "slotrae")
Job = Literal["segment", "reconstruct", "select", "edit", "discover", "search", "evaluate", "train"]


def run_python(*arguments: object) -> tuple[float, float]:
    """The CPU seconds and peak GiB of Python with these arguments. `OUT` stands for a new directory.

    Linux counts a child's peak memory from its parent's, so this script imports no torch until it is done with that.
    """
    with TemporaryDirectory() as out:
        command = [sys.executable, *(re.sub("^OUT", out, str(argument)) for argument in arguments)]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"failed: {' '.join(command)}")
        return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def measure_best(title: str, *arguments: object) -> float:
    seconds, memory = min(run_python(*arguments) for _ in range(3))
    print(f"| {title} | {seconds:.2f} s | {memory:.2f} GiB |", flush=True)
    return seconds


def measure_startup(images: Path, /, count: int = 24) -> None:
    paths = sorted(images.iterdir())[:count]
    measure_best("`import slotrae`", "-c", "import slotrae")
    measure_best("`slotrae --help`", *SLOTRAE, "--help")
    imports = measure_best("`import torch`", "-c", "import torch")
    cold = measure_best("`segment`, one image", *SLOTRAE, "segment", paths[0], "--out", "OUT")
    from assorted import save_noisy_jpeg

    each = []
    for size in ((640, 480), (4000, 3000)):
        with TemporaryDirectory() as directory:
            for index, path in enumerate(paths):
                save_noisy_jpeg(Image.open(path).convert("RGB"), size, Path(directory, f"{index}.jpg"))
            title = f"`segment`, {len(paths)} images of {size[0]}x{size[1]}"
            each.append((measure_best(title, *SLOTRAE, "segment", directory, "--out", "OUT") - cold) / (len(paths) - 1))
    print(f"\nA cold start takes {cold / imports:.2f} times the imports")
    print(f"Each further image takes {each[0]:.2f} s, and one of 12 megapixels {each[1] / each[0]:.2f} times that")


def measure_scaling(
    data: Path,
    /,
    counts: tuple[int, ...] = (1, 100, 1000),
    jobs: tuple[Job, ...] = get_args(Job),
    model: str | None = None,
) -> None:
    """Each job on the first `counts` images of `data`. `evaluate` needs the masks that `assorted.py` writes."""
    paths = sorted((data / "images" if (data / "images").is_dir() else data).iterdir())
    print("| Job | Images | CPU time | Peak memory |\n|---|---|---|---|")
    for count in counts:
        with TemporaryDirectory() as name:
            _link_inputs(paths[:count], data, directory := Path(name))
            for job in jobs:
                if job == "search" and not (directory / "discovered").exists():
                    run_python(*_get_arguments("discover", directory, model))
                seconds, memory = run_python(*_get_arguments(job, directory, model))
                print(f"| {job} | {len(paths[:count])} | {seconds:.1f} s | {memory:.2f} GiB |", flush=True)


def select_centres(images: Path, /, model: str | None = None) -> None:
    """Encode each image, and select the object at its centre. No command does only that."""
    from slotrae import SlotRAE

    loaded = SlotRAE.from_pretrained(model)
    for path in sorted(images.iterdir()):
        loaded.select(loaded.encode(path), [_get_centre(path)])


def _link_inputs(paths: list[Path], data: Path, directory: Path) -> None:
    """Fill `directory` with the images, their annotations, and for `edit` an ellipse over a twelfth of each image."""
    for name in ("set/images", "set/masks", "holes"):
        (directory / name).mkdir(parents=True)
    for path in paths:
        (directory / "set/images" / path.name).symlink_to(path.resolve())
        if (mask := data / "masks" / f"{path.stem}.png").exists():
            (directory / "set/masks" / mask.name).symlink_to(mask.resolve())
        with Image.open(path) as image:
            hole = Image.new("1", image.size)
        ImageDraw.Draw(hole).ellipse([side * share for share in (1 / 3, 2 / 3) for side in hole.size], 1)
        hole.save(directory / "holes" / f"{path.stem}.png")


def _get_arguments(job: Job, directory: Path, model: str | None) -> tuple[object, ...]:
    paths, options = sorted((images := directory / "set/images").iterdir()), ("--model", model) if model else ()
    if job == "select":
        return __file__, job, images, *options
    if job == "train":  # one step for each 20 images
        return *SLOTRAE, job, images, "--steps", -(-len(paths) // 20), "--out", "OUT"
    arguments = {
        "edit": (images, "--remove-mask", directory / "holes", "--out", "OUT"),
        "discover": (images, "--out", directory / "discovered"),
        "search": (directory / "discovered", "{}:{},{}".format(paths[0], *_get_centre(paths[0]))),
        "evaluate": (images.parent,),
    }.get(job, (images, "--out", "OUT"))
    return *SLOTRAE, job, *arguments, *options


def _get_centre(path: Path) -> tuple[int, int]:
    with Image.open(path) as image:
        return image.width // 2, image.height // 2


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"start": measure_startup, "scale": measure_scaling, "select": select_centres})
