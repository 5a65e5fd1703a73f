"""How much slot numbers flicker in a clip with known motion: a pan and a zoom over each of some images.

python benchmarks/flicker.py IMAGE... [--model M] [--frames N] [--slots K] [--fast] [--key-frame-interval N]
"""

import io
import time
from collections.abc import Callable
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from slotrae import SlotRAE, Tracker
from slotrae.data.images.reader import read_image
from slotrae.segmentation.geometry import compute_pairwise_iou
from slotrae.tracking import KEY_FRAME_INTERVAL

SIZE = (320, 240)
Window = np.ndarray  # left, top, right, bottom, in pixels of the image


def compute_windows(image: Image.Image, frames: int) -> list[Window]:
    """From 80% of the largest window that fits, at the top left, to 65% of it at the bottom right."""
    largest = np.array(SIZE) * min(image.width / SIZE[0], image.height / SIZE[1])
    first, last = np.r_[0, 0, 0.8 * largest], np.r_[image.size - 0.65 * largest, image.size]
    return list(np.linspace(first, last, frames))


def render_frame(image: Image.Image, window: Window) -> Image.Image:
    """Compressed, so that frames differ in their noise as a camera's do."""
    image.resize(SIZE, Image.Resampling.BICUBIC, tuple(window)).save(file := io.BytesIO(), "JPEG", quality=80)
    return Image.open(file)


def sample_common_points(before: Tensor, after: Tensor, first: Window, second: Window) -> tuple[Tensor, Tensor]:
    """Two frames' labels (H, W) at the points of the image that both show."""
    x, y = (
        torch.from_numpy(
            (np.interp(np.arange(side) + 0.5, (0, side), second[axis::2]) - first[axis]) / np.ptp(first[axis::2]) * side
        )
        .floor()
        .long()
        for axis, side in enumerate(SIZE)
    )
    columns, rows = (x >= 0) & (x < SIZE[0]), (y >= 0) & (y < SIZE[1])
    return before[y[rows]][:, x[columns]], after[rows][:, columns]


def match_by_overlap(labels: list[Tensor]) -> list[Tensor]:
    """Each frame's slots take the numbers of the last frame's that they overlap best, or else new ones."""
    matched, new_numbers = labels[:1], count(int(labels[0].max()) + 1)
    for frame in labels[1:]:
        old, before = matched[-1].unique(return_inverse=True)
        scores = compute_pairwise_iou(*(F.one_hot(each.flatten()).T.float() for each in (frame, before)))
        pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
        kept = {row: int(old[column]) for row, column in pairs if scores[row, column] > 0}
        matched.append(
            torch.tensor([kept[row] if row in kept else next(new_numbers) for row in range(len(scores))])[frame]
        )
    return matched


def measure_clip(
    model: SlotRAE, image: Image.Image, frames: int, slots: int | None = None, fast: bool = False, **options: int
) -> dict[str, dict[str, float]]:
    """`options` are for the `Tracker`."""
    path = compute_windows(image, frames)
    clip = [render_frame(image, window) for window in path]

    def compute_changed_percentage(labels: list[Tensor], first: int, second: int) -> float:
        before, after = sample_common_points(labels[first], labels[second], path[first], path[second])
        return 100 * (before != after).float().mean().item()

    def score(labels: list[Tensor], seconds: float) -> dict[str, float]:
        return {
            "flicker": float(np.mean([compute_changed_percentage(labels, *pair) for pair in pairwise(range(frames))])),
            "slots": float(np.mean([len(each.unique()) for each in labels])),
            "numbers": len(torch.stack(labels).unique()),
            "ms a frame": 1000 * seconds / frames,
        }

    def time_labeling(compute_labels: Callable[[Image.Image], Tensor]) -> tuple[list[Tensor], float]:
        started = time.process_time()
        return [compute_labels(frame) for frame in clip], time.process_time() - started

    tracker = Tracker(model, slots, fast=fast, **options)
    separate, seconds = time_labeling(lambda frame: model.encode(frame, slots, fast=fast).labels)
    return {
        "separate": score(separate, seconds),
        "matched by overlap": score(match_by_overlap(separate), seconds),
        "carried": score(*time_labeling(lambda frame: tracker.step(frame).labels)),
    }


def main(
    images: list[Path],
    /,
    model: str | None = None,
    frames: int = 25,
    slots: int | None = None,
    fast: bool = False,
    key_frame_interval: int = KEY_FRAME_INTERVAL,
) -> None:
    """Print each method's means over the clips, and its flicker in each. Times are CPU times."""
    loaded = SlotRAE.from_pretrained(model)
    loaded.encode(images[0], slots, fast=fast)  # warm-up
    results = [
        measure_clip(loaded, read_image(image), frames, slots, fast, key_frame_interval=key_frame_interval)
        for image in images
    ]
    for method, scores in results[0].items():
        means = ", ".join(f"{name} {np.mean([each[method][name] for each in results]):.1f}" for name in scores)
        print(f"{method}: {means}; flicker by clip", *(f"{each[method]['flicker']:.1f}" for each in results))


if __name__ == "__main__":
    tyro.cli(main)
