"""Converts a budget of steps or minutes into a plan, which is computed once and stored in `run.json`."""

import math
import time
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial

from torch import nn

from slotrae.config import TrainingConfig
from slotrae.data.augmentation import ASPECT_RATIOS
from slotrae.runtime import compilation, devices
from slotrae.training import distributed
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.loop import Trainer, TrainingTask

_MAX_CACHING_FRACTION = 0.3  # of a time budget, for caching views beyond the first
_EPOCHS_PER_VIEW = 4  # the number of uses that makes a view worth caching
_OVERHEAD_FRACTION = 0.07  # checkpoints, sheets and loading


@dataclass(frozen=True)
class TrainingPlan:
    steps: dict[str, int]  # for each task
    views: int  # 0 streams the features
    compiled: bool

    @property
    def main_stage(self) -> str:
        """The stage whose steps a model's provenance counts. If the slots' stage has none, it is the longest."""
        return "slots" if self.steps["slots"] else max(self.steps, key=self.steps.__getitem__)


def make_plan(
    tasks: list[TrainingTask], loader: FeatureLoader, config: TrainingConfig, deadline: float | None, capacity: int
) -> TrainingPlan:
    """`deadline` is on `time.monotonic`'s clock, or None to train `config.steps`; `capacity` is free disk in bytes."""
    device, image_count = loader.model.device, len(loader.views)
    fractions = {task.name: task.step_fraction for task in tasks}
    tasks = [task for task in tasks if task.step_fraction]
    decoded_per_step = (fractions.get("pixels", 0) + fractions.get("polish", 0)) * config.pixel_batch
    viewing_fractions = {task.name: task.step_fraction for task in tasks if task.reads_views}
    images_per_step = config.batch * sum(viewing_fractions.get(name, 0) for name in ("slots", "cues"))
    images_per_step += decoded_per_step
    views = min(config.views, int(0.8 * capacity / loader.get_bytes_per_view())) if images_per_step else 0
    steps, compiled = float(config.steps), False

    def measure_costs() -> tuple[float, float]:
        """Seconds for one image's features, and for one slots step plus its fraction of the other tasks' steps."""
        decoding, extracting = (
            seconds / distributed.get_world_size() for seconds in loader.measure_seconds_per_image()
        )
        per_step = sum(
            fractions[task.name] * _time_step(task, config, len(ASPECT_RATIOS) if compiled else 1) for task in tasks
        )
        # The pixel decoder reads its images again even when their features are cached.
        return decoding + extracting, per_step + decoded_per_step * decoding

    if deadline is not None or compilation.should_compile(math.inf, device):
        trained = nn.ModuleList(part for task in tasks for part in (task.module, task.auxiliary_module))
        weights = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
        per_image, per_step = measure_costs()
        seconds = steps * per_step if deadline is None else deadline - time.monotonic()
        if compiled := distributed.broadcast_from_main(lambda: compilation.should_compile(seconds, device)):
            compile_run(tasks, loader)
            per_image, per_step = measure_costs()
        trained.load_state_dict(weights)  # undo the timed steps

    if deadline is None:
        epochs = steps * images_per_step / image_count
        views = min(views, math.ceil(epochs / _EPOCHS_PER_VIEW)) if epochs > 1 else 0
    else:
        seconds = (deadline - time.monotonic()) * (1 - _OVERHEAD_FRACTION)
        views = min(views, max(1, int(_MAX_CACHING_FRACTION * seconds / (image_count * per_image))))
        streamed_steps = _count_steps(tasks, seconds, per_step + images_per_step * per_image, per_image)
        remaining_seconds = seconds - views * image_count * per_image
        cached_steps = _count_steps(tasks, remaining_seconds, per_step, per_image) if views else 0
        steps, views = max(1, streamed_steps, cached_steps), views if cached_steps > max(1, streamed_steps) else 0
    plan = TrainingPlan(
        {name: math.ceil(fraction * int(steps)) for name, fraction in fractions.items()}, views, compiled
    )
    return distributed.broadcast_from_main(lambda: plan)  # each process has timed the steps separately


def compile_run(tasks: list[TrainingTask], loader: FeatureLoader) -> None:
    compilation.compile_blocks(loader.model.features.backbone)
    for task in tasks:
        if task.step_fraction:
            task.compile()


def _count_steps(tasks: list[TrainingTask], seconds: float, per_step: float, per_image: float) -> int:
    """The most steps that fit in `seconds`, together with the tasks' preparation for them."""

    def estimate_seconds(steps: int) -> float:
        passes = sum(task.estimate_preparation_cost(math.ceil(task.step_fraction * steps)) for task in tasks)
        return steps * per_step + passes * per_image

    return bisect_right(range(1, 2**40), seconds, key=estimate_seconds)


def _time_step(task: TrainingTask, config: TrainingConfig, grid_count: int) -> float:
    """Seconds to train on a batch whose shape has been seen. A compiled task warms up on each grid."""
    trainer, seconds = Trainer(task, config, 1 + 3 * grid_count), []
    for batch in list(task.iter_batches(range(grid_count))):
        seconds += [devices.measure_time(partial(trainer.train_step, batch), trainer.device)[1] for _ in range(3)]
    return min(seconds)
