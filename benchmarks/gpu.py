"""Everything that needs a GPU, as one command that resumes. Each job's output goes to `OUT/JOB.log`.

python benchmarks/gpu.py UNLABELLED COCO --out gpu
python benchmarks/gpu.py UNLABELLED COCO --out gpu --rehearse --jobs renderer paper   # minutes, on a CPU
"""

import shlex
import subprocess
import sys
from pathlib import Path
from typing import Literal, get_args

import tyro

from slotrae.data.photos import find_photos

Job = Literal["tests", "commands", "renderer", "speed", "paper"]
Command = list[object]

ROOT = Path(__file__).parents[1]
SLOTRAE: Command = [sys.executable, "-m", "slotrae"]
# The `paper` preset at its smallest published size. No published pixel decoder is needed to score masks.
PAPER_SETTINGS = {
    "features.backbone": "dinov2-small-registers",
    "generator.size": "S",
    "pixel_decoder.published": "",
    "training.pixel_steps": 0,
    "training.views": 4,
    "training.rate": 4e-4,
}


def format_settings(settings: dict[str, object]) -> Command:
    return [word for name, value in settings.items() for word in ("--set", f"{name}={value}")]


def list_commands(
    job: Job, images: Path, coco: Path, out: Path, rehearse: bool, renderer_steps: int, paper_steps: int
) -> list[Command]:
    first, second, *others = find_photos([images])[:16]
    evaluate = [*SLOTRAE, "evaluate", coco, *(["--limit", 6] if rehearse else [])]
    image_metrics = ["--image-metrics", "psnr", "ssim", "lpips", "resnet"]
    match job:
        case "tests":
            return [[sys.executable, "-m", "pytest", ROOT / "tests"]]
        case "commands":
            return [
                [*SLOTRAE, "info"],
                [*SLOTRAE, "demo", "--out", out / "demo"],
                [*SLOTRAE, "segment", *others, "--out", out / "segment", "--coco", "--cutouts", "--vectors"],
                [*SLOTRAE, "reconstruct", *others, "--out", out / "reconstruct"],
                [
                    *SLOTRAE,
                    "edit",
                    first,
                    "--remove",
                    "128,128",
                    "--add",
                    f"{second}:128,128",
                    "--out",
                    out / "edit.png",
                ],
                [*SLOTRAE, "train", first.parent, "--out", out / "default", "--steps", 10],
                [*evaluate, "--tasks", "discovery", "reconstruction", "efficiency", "probe", *image_metrics],
                [*SLOTRAE, "export", "--out", out / "masks.onnx"],
            ]
        case "renderer":
            train = [*SLOTRAE, "train", images, "--out", out / job, "--preset", "sharp", "--init-grouper", "starter"]
            length = ["--steps", 4, "--set", "training.pixel_batch=2"] if rehearse else ["--steps", renderer_steps]
            score = ["--tasks", "reconstruction", "--half", "b", *image_metrics]
            return [[*train, *length], [*evaluate, "--model", out / job, *score]]
        case "speed":
            small = ["--preset", "paper-small", "--batch", 2] if rehearse else []
            return [[sys.executable, ROOT / "benchmarks" / "speed.py", "paper", images, *small]]
        case "paper":
            train = [
                *SLOTRAE,
                "train",
                images,
                "--out",
                out / job,
                "--preset",
                "paper",
                *format_settings(PAPER_SETTINGS),
            ]
            length = ["--steps", 2, "--set", "training.batch=2"] if rehearse else ["--steps", paper_steps]
            return [[*train, *length], [*evaluate, "--model", out / job]]


def main(
    images: Path,
    coco: Path,
    /,
    out: Path,
    jobs: tuple[Job, ...] = get_args(Job),
    renderer_steps: int = 12_000,
    paper_steps: int = 6_000,
    rehearse: bool = False,
) -> None:
    """Run the jobs that have not yet succeeded in `out`. An interrupted training run continues from its checkpoint."""
    out.mkdir(parents=True, exist_ok=True)
    failed_jobs = []
    for job in jobs:
        if (marker := out / f"{job}.done").exists():
            continue
        with (out / f"{job}.log").open("a", buffering=1) as log:
            exit_codes = []
            for command in list_commands(job, images, coco, out, rehearse, renderer_steps, paper_steps):
                words = list(map(str, command))
                print("$", shlex.join(words), file=log)
                exit_codes.append(subprocess.run(words, stdout=log, stderr=log, check=False).returncode)
        if any(exit_codes):
            failed_jobs.append(job)
        else:
            marker.touch()
    if failed_jobs:
        sys.exit(f"these jobs failed: {', '.join(failed_jobs)}; see their logs in {out}")


if __name__ == "__main__":
    tyro.cli(main, config=(tyro.conf.FlagCreatePairsOff,))
