"""`slotrae train`."""

import os
from pathlib import Path
from typing import Annotated

from tyro.conf import UseAppendAction, arg

import slotrae
from slotrae.cli.flags import Device
from slotrae.errors import SettingsError


def train(
    data: Path,
    /,
    out: Path,
    preset: Annotated[str | None, arg(metavar="NAME")] = None,
    steps: Annotated[int | None, arg(metavar="N")] = None,
    minutes: Annotated[float | None, arg(metavar="M")] = None,
    seed: Annotated[int | None, arg(metavar="S")] = None,
    init: Annotated[str | None, arg(metavar="MODEL")] = None,
    init_grouper: Annotated[str | None, arg(metavar="MODEL")] = None,
    set: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="NAME=VALUE")] = (),
    cache: Annotated[Path | None, arg(metavar="DIR")] = None,
    device: Device = None,
    tensorboard: bool = False,
) -> None:
    """Train a complete model on a directory of unlabeled images. The same command resumes.

    Args:
        data: A directory of images or of WebDataset shards, or a quoted pattern such as 'train-{000..127}.tar'.
        out: The output directory for the run and its model.
        preset: starter (the default), sharp, paper, paper-small, tiny, dinosaur-mlp, dinosaur-transformer or
            slot-attention.
        steps: Training steps; by default the preset's.
        minutes: A time budget, instead of steps.
        seed: The seed of the weights, the order of the images and the noise.
        init: A model to initialize the weights from, such as `starter`.
        init_grouper: A model whose masks to keep, while a new renderer is trained; for --preset sharp.
        set: Override one setting, such as training.batch=16. May be repeated.
        cache: A directory for cached backbone features, to share between runs.
        tensorboard: Also log to OUT/tensorboard.
    """
    if malformed := [override for override in set if "=" not in override]:
        raise SettingsError(f"--set {malformed[0]} has no value; expected NAME=VALUE")
    settings = dict(override.split("=", 1) for override in set)
    slotrae.train(
        data,
        out,
        preset=preset,
        steps=steps,
        minutes=minutes,
        seed=seed,
        init=init,
        init_grouper=init_grouper,
        settings=settings,
        cache=cache,
        device=device,
        tensorboard=tensorboard,
    )
    if os.environ.get("RANK", "0") == "0":  # once, under torchrun
        print(out)
