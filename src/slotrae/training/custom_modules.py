"""What a run needs in order to train with the user's own backbone and grouping module."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from slotrae.config import Settings, TrainingConfig
from slotrae.nn.custom import BackboneProtocol, GrouperProtocol, configure_custom_modules
from slotrae.training import distributed


class CustomModules(NamedTuple):
    backbone: BackboneProtocol | None = None
    grouper: GrouperProtocol | None = None

    def configure(self, settings: Settings) -> Settings:
        """Record the modules in `settings`, and disable the settings that they replace."""
        return Settings(configure_custom_modules(settings.model, *self), self.configure_training(settings.training))

    def configure_training(self, training: TrainingConfig) -> TrainingConfig:
        """A custom grouper has no clusters, which the anchor loss and the holes need."""
        return training if self.grouper is None else replace(training, anchor_weight=0.0, hole_share=0.0)

    def describe(self) -> dict[str, str | None]:
        """Identify each module's architecture. A grouper's initial weights are left out: a checkpoint replaces them."""
        return {name: None if module is None else _describe_module(module) for name, module in self._asdict().items()}


@contextmanager
def prepare_custom_step(module: nn.Module, seed: int, step: int, device: torch.device) -> Iterator[None]:
    """Put `module` in training mode and seed PyTorch's global generators, for one step.

    A custom grouper may sample noise or update running statistics, and a resumed run must repeat both exactly.
    """
    step_seed = int(np.random.SeedSequence([seed, step, 1 + distributed.get_rank()]).generate_state(1)[0])
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(step_seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(step_seed)
        module.train()
        try:
            yield
        finally:
            module.eval()


def _describe_module(module: object) -> str:
    architecture = re.sub(r"0x[0-9a-fA-F]+", "", repr(module))  # memory addresses differ between processes
    return f"{type(module).__name__} with digest {hashlib.sha256(architecture.encode()).hexdigest()[:16]}"
