"""Short training runs, fault injection, and forked processes that do not import torch again."""

import multiprocessing
import os
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image

import slotrae
from slotrae.training.loop import Trainer

FORK_CONTEXT = multiprocessing.get_context("fork")
SMALL_SETTINGS = {
    "features.grid": 4,
    "training.tokens": 12,
    "training.batch": 5,
    "training.pixel_batch": 3,
    "training.pixel_window": 2,
    "training.pixel_steps": 0.5,
    "training.cue_steps": 0.5,
    "training.polish_steps": 0.5,
}
ADVERSARIAL_SETTINGS = {"training.perceptual_weight": 1, "training.adversarial_weight": 0.5}
RENDERER_SETTINGS = {
    "slots.glimpse_depth": 1,
    "pixel_decoder.inpainting": True,
    "training.renderer_steps": 1,
    "training.feature_weight": 0.25,
}


def write_blurred_images(directory, count):
    """Images with no two patches alike, so that rounding cannot break a tie between clusters."""
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        colours = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
        Image.fromarray(colours).resize((48, 48), Image.Resampling.BICUBIC).save(directory / f"{seed:03d}.png")
    return directory


def run_short_training(images, out, settings=None, **options):
    options = {"preset": "tiny", "steps": 6, "device": "cpu"} | options
    return slotrae.train(images, out, settings=SMALL_SETTINGS | (settings or {}), **options)


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(first.get_weights(), second.get_weights(), atol=tolerance, rtol=0)


def call_after_step(monkeypatch, stage, step, action):
    train_step = Trainer.train_step

    def train_step_with_action(trainer, batch):
        metrics = train_step(trainer, batch)
        if (trainer.task.name, trainer.step) == (stage, step):
            action(trainer)
        return metrics

    monkeypatch.setattr(Trainer, "train_step", train_step_with_action)


@contextmanager
def start_processes(*functions):
    """Start a process for each function. Any that is still running after the block is killed."""
    processes = [FORK_CONTEXT.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def run_processes(*functions):
    with start_processes(*functions) as processes:
        for process in processes:
            process.join(300)
        return [process.exitcode for process in processes]


def run_distributed(world_size, function, directory):
    """The exit codes of `function(rank)` in `world_size` processes that rendezvous through a file."""
    rendezvous = directory / "rendezvous"
    rendezvous.unlink(missing_ok=True)

    def run_rank(rank):
        os.environ["WORLD_SIZE"] = str(world_size)
        torch.distributed.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=world_size)
        function(rank)

    return run_processes(*(lambda rank=rank: run_rank(rank) for rank in range(world_size)))
