"""Our time beside a baseline's from the same run: our own modules in eager float32 with no cached features or, for
encoding, the bare `transformers` backbone.

python benchmarks/speed.py starter PHOTOS UNLABELLED   # the default model, on the best device here
python benchmarks/speed.py paper UNLABELLED            # the paper's sizes with random weights, for a GPU
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args
from unittest.mock import patch

import timm
import torch
import transformers
import tyro
from measuring import (
    HEADER,
    Job,
    Timing,
    compare,
    counting_flops,
    forget_earlier_jobs,
    measure,
    ordinary,
    peak_flops,
    peak_memory,
    reset_memory,
    row,
)
from PIL import Image

import slotrae
from slotrae import SlotRAE, presets
from slotrae.data.images.reader import to_tensor
from slotrae.data.photos import find_photos
from slotrae.nn.published_decoder import ViTDecoder
from slotrae.runtime import compilation, devices
from slotrae.training.loop import Trainer

PaperJob = Literal["inference", "streamed", "cached", "starter"]

DEVICE = devices.choose_device()
ON_GPU = DEVICE.type == "cuda"
# A GPU meets each of the four shapes of view three times before its graphs are recorded.
WARM_STEPS, TIMED_STEPS = (16, 40) if ON_GPU else (1, 4)
SHARES = {"pixels": "pixel", "cues": "cue", "polish": "polish"}  # the other stages, and their settings


class _Measured(Exception):
    """Ends a training run that has been timed."""


def model_job(build: Callable[[], SlotRAE], job: Callable[[SlotRAE], object], baseline: bool = False) -> Job:
    model = build()
    if ON_GPU and not baseline:
        model.compile()
    return partial(job, model)


def backbone_job(count: int, side: int, patch_size: int, width: int) -> Job:
    """A DINO of the same size in `transformers`, with random weights. Its pixels are ready on the device."""
    config = transformers.Dinov2WithRegistersConfig(
        hidden_size=width, num_attention_heads=width // 64, image_size=side, patch_size=patch_size
    )
    network = transformers.Dinov2WithRegistersModel(config).eval().to(DEVICE)
    batches = torch.rand(count, 3, side, side, device=DEVICE).split(devices.get_inference_batch_size(DEVICE))
    return torch.inference_mode()(lambda: [network(pixels) for pixels in batches])


def time_training(
    photos: list[Path], preset: str, changes: dict, stage: str = "slots", baseline: bool = False
) -> Timing:
    """A step of one stage in a real run, from the end of one update to the end of the next."""
    forget_earlier_jobs()
    advance, run, ends, found = Trainer.train_step, Trainer.run, [], {}
    changes = changes | {f"training.{share}_steps": int(name == stage) for name, share in SHARES.items()}
    changes |= {"training.views": 0} if baseline else {}

    def watched(trainer: Trainer, batch: object) -> object:
        if trainer.steps != 10_000:  # the plan's trial steps
            return advance(trainer, batch)
        figures = advance(trainer, batch)
        if len(ends) + 1 == WARM_STEPS:
            reset_memory(DEVICE)
        if len(ends) + 1 in (1, WARM_STEPS, WARM_STEPS + TIMED_STEPS):  # between these, Python may run ahead
            devices.synchronize(DEVICE)
        ends.append(time.perf_counter())
        if "counter" in found:
            raise _Measured
        if len(ends) == WARM_STEPS + TIMED_STEPS:
            found["memory"] = peak_memory(DEVICE)
            found["counter"] = stack.enter_context(counting_flops())
        return figures

    with TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "photos").mkdir()
        for number, photo in enumerate(photos):
            Path(folder, "photos", f"{number}{photo.suffix}").symlink_to(photo.resolve())
        stack.enter_context(ordinary() if baseline else nullcontext())
        stack.enter_context(patch.object(compilation, "should_compile", lambda *_: ON_GPU and not baseline))
        stack.enter_context(patch.object(Trainer, "train_step", watched))
        stack.enter_context(patch.object(Trainer, "run", lambda own, hooks: own.task.name != stage or run(own, hooks)))
        started = time.perf_counter()
        try:
            slotrae.train(Path(folder, "photos"), Path(folder, "run"), preset=preset, steps=10_000, settings=changes)
        except _Measured:
            seconds = (ends[-2] - ends[WARM_STEPS - 1]) / TIMED_STEPS
    return Timing(seconds, ends[0] - started, found["memory"], found["counter"].get_total_flops())


def report_inference(
    title: str,
    build: Callable[[], SlotRAE],
    job: Callable[[SlotRAE], object],
    items: int = 1,
    baseline: Callable[[], Job] | None = None,
) -> None:
    ours = partial(model_job, build, job)
    print(row(title, *compare(ours, baseline or partial(ours, baseline=True), DEVICE), DEVICE, items), flush=True)


def report_training(title: str, *arguments: object) -> Timing:
    ours = time_training(*arguments)
    print(row(title, ours, time_training(*arguments, baseline=True), DEVICE), flush=True)
    return ours


def introduce() -> None:
    precision = devices.get_precision(DEVICE)
    print(f"{devices.get_hardware_name(DEVICE)}: {peak_flops(DEVICE) / 1e12:.2f} TFLOP/s in {precision}")
    print(HEADER)


def starter(
    photos: Path, unlabelled: Path, /, model: str | None = None, stages: tuple[str, ...] = tuple(SHARES)
) -> None:
    """Times are for each photo, or each step. The training steps take the `unlabelled` photos."""
    paths, build = find_photos([photos])[:32], partial(SlotRAE.from_pretrained, model)
    introduce()
    for title, chosen in (("a folder", paths), ("one photo", paths[:1])):
        encode, bare = (
            partial(SlotRAE.encode, photos=chosen, fast=True),
            partial(backbone_job, len(chosen), 224, 14, 384),
        )
        report_inference(f"Encode {title} at 224 px", build, encode, len(chosen), bare)
    for title, fast, chosen in (
        ("a folder", False, paths[:8]),
        ("a folder, fast", True, paths[:16]),
        ("one photo", False, paths[:1]),
    ):
        report_inference(f"Reconstruct {title}", build, partial(rebuild, chosen, fast=fast), len(chosen))
    batch, training = 128 if ON_GPU else 32, find_photos([unlabelled])[:32]
    report_training(f"Training step of the slots, batch {batch}", training, "starter", {"training.batch": batch})
    for stage in stages:
        report_training(f"Training step of the {stage}", training, "starter", {}, stage)


def rebuild(photos: list, model: SlotRAE, fast: bool = False, steps: int | None = None) -> None:
    model.render(model.encode(photos, fast=fast), steps)


def group(pixels: torch.Tensor, model: SlotRAE) -> None:
    with torch.no_grad(), devices.autocast(DEVICE):
        model(pixels)


def report_alone(title: str, timing: Timing) -> None:
    share = timing.flops / timing.seconds / peak_flops(DEVICE)
    cells = f"{1000 * timing.seconds:.1f} ms | {timing.first:.0f} s | {timing.memory / 2**30:.1f} GiB | {share:.0%}"
    print(f"| {title} | {cells} |", flush=True)


def paper(
    photos: Path, /, batch: int = 64, preset: str = "paper", jobs: tuple[PaperJob, ...] = get_args(PaperJob)
) -> None:
    """Times are for a whole batch. `--preset paper-small --batch 2` rehearses this on a CPU."""
    paths, create = find_photos([photos])[: 4 * batch], timm.create_model
    patch("timm.create_model", lambda name, pretrained, **rest: create(name, **rest)).start()
    patch("slotrae.nn.backbone.download_file", lambda repo_id, *_, **options: Path(repo_id)).start()
    patch("slotrae.nn.backbone.read_state_dict", lambda path: create(path.name).state_dict()).start()
    patch("slotrae.nn.published_decoder.load_vit_decoder", create_random_decoder).start()
    print(f"{devices.get_hardware_name(DEVICE)}, {devices.get_precision(DEVICE)}")
    print("| Job | Time | First call | Peak memory | Share of peak |\n|---|---|---|---|---|")
    if "inference" in jobs:
        report_paper_inference(paths, batch, preset)
    streamed = {"training.batch": batch, "training.views": 0, "training.tokens": 0}
    if "streamed" in jobs:
        report_alone(f"Training step from files, batch {batch}", time_training(paths, preset, streamed))
    if "cached" in jobs:
        cached = streamed | {"training.views": 4, "training.tokens": 64}
        report_alone("The same with cached features and 64 tokens", time_training(paths, preset, cached))
    if "starter" in jobs:
        timing = time_training(paths, "starter", {"training.batch": 2 * batch})
        report_alone(f"`starter` training step, batch {2 * batch}", timing)


def create_random_decoder(*_: object) -> ViTDecoder:
    with DEVICE:
        return ViTDecoder(768, 1152, 28, 16, 4096).requires_grad_(False)


def report_paper_inference(paths: list[Path], batch: int, preset: str) -> None:
    model = SlotRAE(presets.get_preset(preset).model).eval()
    if ON_GPU:
        model.compile()
    side = model.input_size
    for size in (1, batch):
        images = [Image.open(paths[n % len(paths)]).convert("RGB").resize((side, side)) for n in range(size)]
        pixels = (torch.stack(list(map(to_tensor, images))) / 255).to(DEVICE)
        for title, job in {
            f"Reconstruction, 20 steps, batch {size}": partial(rebuild, images, model, steps=20),
            f"Slots and masks, batch {size}": partial(group, pixels, model),
            "The same from images to scenes, on the host": partial(model.encode, images),
        }.items():
            report_alone(title, measure(job, DEVICE))


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"starter": starter, "paper": paper})
