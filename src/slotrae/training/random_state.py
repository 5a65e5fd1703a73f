"""Random numbers that depend only on the seed and the step, so that a resumed run equals an uninterrupted one."""

import numpy as np
import torch
from torch import Tensor

from slotrae.training.batch_shard import BatchShard


class StepRandomState:
    """Each sample (B, *shape) is drawn for the whole batch and then sliced, so it is independent of the sharding."""

    def __init__(self, seed: int, step: int, batch_shard: BatchShard, device: torch.device) -> None:
        state = int(np.random.SeedSequence([seed, step]).generate_state(1)[0])
        self.batch_shard, self.device = batch_shard, device
        self.generator = torch.Generator(device).manual_seed(state)

    def uniform(self, *shape: int) -> Tensor:
        values = torch.rand(self.batch_shard.size, *shape, generator=self.generator, device=self.device)
        return values[self.batch_shard.rows]

    def normal(self, *shape: int) -> Tensor:
        values = torch.randn(self.batch_shard.size, *shape, generator=self.generator, device=self.device)
        return values[self.batch_shard.rows]
