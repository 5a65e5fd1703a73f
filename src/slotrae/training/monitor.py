"""Progress reports during a run: preview sheets, the loss plot, and warnings about collapsed slots."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from slotrae.data.augmentation import AugmentedViews
from slotrae.data.images.reader import to_image
from slotrae.data.photos import RUN_PLOT_FILE, RUN_SHEETS_DIRECTORY
from slotrae.drawing import sheet
from slotrae.model import SlotRAE
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN
from slotrae.runtime.files import atomic_write
from slotrae.training.run_directory import USABLE_STAGES

log = logging.getLogger(__name__)

_IMAGE_COUNT = 6
_SHEET_COUNT = 10  # for each stage
_NON_LOSS_KEYS = ("stage", "step", "seconds", "loss", "gradient_norm", "attention_entropy")


class TrainingMonitor:
    def __init__(self, directory: Path, model: SlotRAE, views: AugmentedViews) -> None:
        self.directory, self.model = directory, model
        indices = range(0, len(views), -(-len(views) // _IMAGE_COUNT))
        self.images = [to_image(pixels / 255) for pixels in views.load_pixels(0, indices, PIXELS_PER_TOKEN)]
        self.written_sheets: set[tuple[str, int]] = set()
        self.warned: set[str] = set()

    def write_previews(self, stage: str, step: int, steps: int, entries: list[dict[str, Any]]) -> None:
        if entries:  # the log may have been deleted
            self._write_loss_plot(entries)
        if (sheet_key := (stage, _SHEET_COUNT * step // steps)) in self.written_sheets:
            return
        self.written_sheets.add(sheet_key)
        scenes = self.model.encode(self.images, self.model.config.slots.count, fast=True)
        decoded = self.model.decode([scene.features for scene in scenes])
        columns = {"image": self.images, "from its features": [to_image(pixels) for pixels in decoded]}
        if stage != "pixels":
            columns["objects"] = [scene.overlay() for scene in scenes]
        if stage in USABLE_STAGES:
            columns["from its slots"] = self.model.render(scenes)
        if stage == "slots" and 3 * step >= steps:  # slots need many steps to differentiate
            collapse = detect_collapse(torch.stack([scene.masks.flatten(1) for scene in scenes]))
            if collapse and collapse not in self.warned:
                self.warned.add(collapse)
                log.warning("the slots have collapsed at step %d: %s", step, collapse)
        with atomic_write(self.directory / RUN_SHEETS_DIRECTORY / f"{stage}-{step:07d}.jpg") as path:
            sheet(list(zip(*columns.values(), strict=True)), list(columns), 256).save(path, quality=90)

    def _write_loss_plot(self, entries: Sequence[dict[str, Any]]) -> None:
        stages = list(dict.fromkeys(entry["stage"] for entry in entries))
        figure = Figure(figsize=(5 * len(stages), 3.5), layout="constrained")
        for axes, stage in zip(figure.subplots(1, len(stages), squeeze=False)[0], stages, strict=True):
            rows = [entry for entry in entries if entry["stage"] == stage]
            for name in (name for name in rows[0] if name not in _NON_LOSS_KEYS):
                axes.plot([row["step"] for row in rows], [row.get(name) for row in rows], label=name, marker=",")
            axes.set(title=stage, xlabel="step", ylabel="loss", yscale="log")
            axes.legend()
        with atomic_write(self.directory / RUN_PLOT_FILE) as path:
            figure.savefig(path)


def detect_collapse(masks: Tensor) -> str | None:
    """How the masks (B, K, N) of several different images have collapsed, and what to try; None if they have not."""
    image_count, slots, _ = masks.shape
    if slots == 1:
        return None
    if masks.amax(1).mean() < 1 / slots + 0.1 * (1 - 1 / slots):
        return "all slots share every patch; train for longer, or set slots.start=clusters and slots.anchor=20"
    assignments = F.one_hot(masks.argmax(1), slots).float()  # (B, N, K)
    if assignments.mean(1).amax(-1).mean() > 0.97:
        return "one slot takes the whole image; lower training.rate, lengthen training.warmup, or narrow slots.width"
    comembership = (assignments @ assignments.mT).flatten(
        1
    )  # which pairs of patches share a slot, whichever slot that is
    if (
        image_count > 1
        and (torch.corrcoef(comembership).nan_to_num().sum() - image_count) / (image_count * (image_count - 1)) > 0.85
    ):
        return "the masks ignore the image; use more varied images, or set slots.start=clusters and slots.anchor=20"
    return None
