"""Runs the stages of a plan in order, from the checkpoint if there is one."""

import logging
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from slotrae.config import TrainingConfig
from slotrae.errors import TrainingError
from slotrae.hub import storage
from slotrae.model import SlotRAE
from slotrae.training import distributed
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.loop import Trainer, TrainerCallbacks, TrainingTask
from slotrae.training.monitor import TrainingMonitor
from slotrae.training.plan import TrainingPlan
from slotrae.training.run_directory import STAGES, USABLE_STAGES, Checkpoint, RunDirectory
from slotrae.training.slot_task import SlotTask
from slotrae.training.tensorboard_logger import TensorBoardLogger

log = logging.getLogger(__name__)


def run_stages(
    plan: TrainingPlan,
    tasks: list[TrainingTask],
    loader: FeatureLoader,
    run: RunDirectory,
    cache_path: Path,
    config: TrainingConfig,
    start_time: float,
    fit_statistics: bool,
    tensorboard: bool,
) -> None:
    """`start_time` is on `time.monotonic`'s clock. `fit_statistics` is false if the model already has them."""
    model = loader.model
    checkpoint = _restore_checkpoint(run, model)
    start_time -= checkpoint.seconds if checkpoint else 0
    loader.cache_features(cache_path, plan.views)
    if fit_statistics and not checkpoint:
        loader.fit_statistics()
    for task in tasks:
        task.step_count = plan.steps[task.name]
    monitor = TrainingMonitor(run.directory, model, loader.views)

    def save_checkpoint(trainer: Trainer) -> None:
        stage, seconds = trainer.task.name, time.monotonic() - start_time
        if stage in USABLE_STAGES:
            model.provenance |= {
                "steps": trainer.step if stage == plan.main_stage else plan.steps[plan.main_stage],
                "seconds": round(seconds, 1),
                "finished": trainer.task is tasks[-1] and trainer.step == trainer.steps,
            }
        if not distributed.is_main_process():
            return
        if stage in USABLE_STAGES:  # the model first, so that it is never behind the checkpoint
            storage.write_model(run.directory, model.config, model.provenance, model.get_weights(), int8=False)
        run.save(Checkpoint(stage, trainer.step, seconds, model.get_weights(), trainer.get_state()))
        if trainer.step:
            with torch.compiler.set_stance("force_eager"):  # otherwise each preview shape is compiled
                monitor.write_previews(stage, trainer.step, trainer.steps, run.read_log_entries())

    def write_log_entry(entry: dict[str, Any]) -> None:
        entry = entry | {"seconds": round(time.monotonic() - start_time, 1)}
        if isinstance(task, SlotTask):
            entry["attention_entropy"] = task.pop_attention_entropy()
        if distributed.is_main_process():
            run.log(entry)
        if logger:
            logger.log(entry)

    with TensorBoardLogger(run) if tensorboard and distributed.is_main_process() else nullcontext() as logger:
        for task in tasks:
            if checkpoint and STAGES.index(task.name) < STAGES.index(checkpoint.stage):
                continue
            trainer = Trainer(task, config, task.step_count)
            if checkpoint and task.name == checkpoint.stage:
                trainer.restore(checkpoint.step, checkpoint.optimizer)
                checkpoint.optimizer.clear()
            if trainer.step < trainer.steps:
                task.prepare()
                trainer.run(TrainerCallbacks(write_log_entry, save_checkpoint))
            else:
                save_checkpoint(trainer)


def _restore_checkpoint(run: RunDirectory, model: SlotRAE) -> Checkpoint | None:
    checkpoint = run.read_checkpoint()
    if len(set(distributed.all_gather((run.read_record() is None, checkpoint and checkpoint[:3])))) > 1:
        raise TrainingError(
            f"{run.directory} is not the same directory on every machine; put it on a shared file system"
        )
    if checkpoint is None and run.has_model():
        raise TrainingError(
            f"{run.directory} has a model but no checkpoint to resume from; train into a new directory with "
            f"--init {run.directory}, or delete {storage.CONFIG_FILE} and {storage.WEIGHTS_FILE} to start again"
        )
    distributed.broadcast_from_main(lambda: run.rewind_log(checkpoint))
    if checkpoint:
        model.load_weights(checkpoint.weights, run.checkpoint_path)
        checkpoint.weights.clear()
        if distributed.is_main_process():
            log.info("resuming %s at step %d of the %s stage", run.directory, checkpoint.step, checkpoint.stage)
    return checkpoint
