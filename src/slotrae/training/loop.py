"""The training loop, which runs any `TrainingTask`."""

import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from slotrae.config import TrainingConfig
from slotrae.errors import TrainingError
from slotrae.runtime import compilation, devices
from slotrae.training import distributed
from slotrae.training.batch_shard import BatchShard
from slotrae.training.custom_modules import prepare_custom_step
from slotrae.training.error_handling import translate_memory_errors
from slotrae.training.optimizer import build_optimizers, get_learning_rate

_LOG_INTERVAL_STEPS = 10
_SAVE_INTERVAL_SECONDS = 120
_AUXILIARY_PREFIX = "scaffold."  # of the auxiliary module's keys in a checkpoint


class TrainingTask(ABC):
    """The data, the trained modules and the losses of one stage."""

    name: str
    batch_shard: BatchShard
    module: nn.Module  # what is trained
    auxiliary_module = nn.Module()  # also trained and checkpointed, but not part of the model
    step_fraction = 1.0  # of the run's steps
    step_count = 0  # set once the run is planned
    reads_views = True  # so caching them may pay
    learning_rate_scale = 1.0
    runs_custom_grouper = False  # which may sample noise, or leave some of its parameters unused

    def prepare(self) -> None:  # noqa: B027
        """Set-up that depends on the results of the earlier stages."""

    def estimate_preparation_cost(self, step_count: int) -> float:
        """The work of `prepare` for a stage of `step_count` steps, in backbone passes over one image."""
        return 0.0

    def compile(self) -> None:
        compilation.compile_blocks(self.module)

    def build_optimizers(self, trained: nn.Module, config: TrainingConfig) -> list[torch.optim.Optimizer]:
        """`trained` holds `module` and `auxiliary_module`."""
        return build_optimizers(trained, config)

    @abstractmethod
    def iter_batches(self, steps: range) -> Iterator[Any]: ...

    @abstractmethod
    def build_examples(self, batch: Any, step: int) -> Any:
        """Compute all that is random or depends on other images, as a named tuple of tensors with one row per image."""

    @abstractmethod
    def compute_losses(self, examples: Any) -> dict[str, Tensor]:
        """The losses of a micro-batch of `examples`. Their mean, weighted by row count, is the whole batch's loss."""


class _Objective(nn.Module):
    """Wraps a task as a module, for DistributedDataParallel."""

    def __init__(self, task: TrainingTask) -> None:
        super().__init__()
        self.task, self.trained = task, nn.ModuleList([task.module, task.auxiliary_module])

    def forward(self, examples: Any) -> dict[str, Tensor]:
        return self.task.compute_losses(examples)


class TrainerCallbacks(NamedTuple):
    log: Callable[[dict[str, Any]], None]
    save: Callable[[Trainer], None]


class Trainer:
    def __init__(self, task: TrainingTask, config: TrainingConfig, steps: int) -> None:
        self.task, self.config, self.steps = task, config, steps
        self.step = 0
        objective = _Objective(task)
        self.parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        self.optimizers = task.build_optimizers(objective, config)
        self.objective: nn.Module = objective
        if distributed.get_world_size() > 1:
            self.objective = DistributedDataParallel(objective, find_unused_parameters=task.runs_custom_grouper)
        self.micro_batches = task.batch_shard.split_micro_batches(config.micro_batch)

    def backward(self, batch: Any) -> dict[str, Tensor]:
        """Accumulate the whole batch's gradient in the parameters, and return this process's part of the losses."""
        with torch.no_grad(), devices.autocast(self.device):
            examples = self.task.build_examples(batch, self.step)
        for parameter in self.parameters if len(self.micro_batches) > 1 else ():
            parameter.grad = torch.zeros_like(parameter)  # otherwise it is a buffer that a CUDA graph overwrites
        metrics: dict[str, Tensor] = {}
        for rows, weight in self.micro_batches:
            torch.compiler.cudagraph_mark_step_begin()
            micro_batch = examples._make(v[rows] if isinstance(v, Tensor) and v.ndim else v for v in examples)
            with (
                self._sync_gradients(rows == self.micro_batches[-1][0]),
                translate_memory_errors(rows.stop - rows.start),
            ):
                with devices.autocast(self.device):
                    losses = self.objective(micro_batch)
                total = torch.stack(list(losses.values())).sum()
                for name, value in {"loss": total, **losses}.items():
                    metrics[name] = metrics.get(name, 0) + weight * value.detach()
                (weight * total).backward()
        return metrics

    def train_step(self, batch: Any) -> dict[str, Tensor]:
        """One update. The metrics stay on the device, which avoids a synchronisation."""
        custom_step = prepare_custom_step(self.task.module, self.config.seed, self.step, self.device)
        with custom_step if self.task.runs_custom_grouper else nullcontext():
            metrics = self.backward(batch)
        metrics["gradient_norm"] = nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=self.device.type != "mps")
        for optimizer in self.optimizers:
            rate_scale = self.task.learning_rate_scale * (optimizer.defaults["lr"] / self.config.rate)
            for group in optimizer.param_groups:
                group["lr"] = rate_scale * get_learning_rate(self.config, self.step, self.steps)
            optimizer.step()
            optimizer.zero_grad()
        self.step += 1
        return metrics

    def run(self, callbacks: TrainerCallbacks) -> None:
        """Train to the last step. Ctrl-C and SIGTERM save first, then raise KeyboardInterrupt."""
        history: list[dict[str, Tensor]] = []
        last_save_time = time.monotonic()
        progress = tqdm(
            desc=self.task.name,
            total=self.steps,
            initial=self.step,
            unit="step",
            mininterval=1,
            disable=not distributed.is_main_process(),
        )
        with _defer_stop_signals() as stop_event, progress:
            for batch in self.task.iter_batches(range(self.step, self.steps)):
                history.append(self.train_step(batch))
                progress.update()
                should_save = distributed.all_reduce_any(
                    stop_event.is_set()
                    or self.step == self.steps
                    or time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS
                )
                if should_save or self.step % _LOG_INTERVAL_STEPS == 0:
                    means = self._compute_finite_means(history)  # before any save, so no checkpoint holds NaN
                    history.clear()
                    callbacks.log({"stage": self.task.name, "step": self.step, **means})
                    progress.set_postfix(loss=f"{means['loss']:.4f}", refresh=False)
                if should_save:
                    callbacks.save(self)
                    last_save_time = time.monotonic()
                    if distributed.all_reduce_any(stop_event.is_set()):
                        raise KeyboardInterrupt

    def get_state(self) -> dict[str, Tensor]:
        return self.task.auxiliary_module.state_dict(prefix=_AUXILIARY_PREFIX) | {
            f"{index}.{parameter}.{name}": value
            for index, optimizer in enumerate(self.optimizers)
            for parameter, values in optimizer.state_dict()["state"].items()
            for name, value in values.items()
        }

    def restore(self, step: int, state: dict[str, Tensor]) -> None:
        self.step = step
        nested: list[dict[int, dict[str, Tensor]]] = [{} for _ in self.optimizers]
        self.task.auxiliary_module.load_state_dict(
            {name: state[_AUXILIARY_PREFIX + name] for name in self.task.auxiliary_module.state_dict()}
        )
        for key, value in state.items():
            if not key.startswith(_AUXILIARY_PREFIX):
                index, parameter, name = key.split(".")
                nested[int(index)].setdefault(int(parameter), {})[name] = value
        for optimizer, values in zip(self.optimizers, nested, strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": values})

    def _sync_gradients(self, is_last: bool) -> AbstractContextManager[None]:
        """The processes average their gradients only in the last backward pass of a step."""
        if isinstance(self.objective, DistributedDataParallel) and not is_last:
            return self.objective.no_sync()
        return nullcontext()

    def _compute_finite_means(self, history: list[dict[str, Tensor]]) -> dict[str, float]:
        local_means = torch.stack([torch.stack([metrics[name] for metrics in history]).mean() for name in history[0]])
        global_means = distributed.all_reduce_sum(local_means) / distributed.get_world_size()
        means = dict(zip(history[0], global_means.tolist(), strict=True))
        if not all(map(math.isfinite, means.values())):
            raise TrainingError(
                f"the loss of the {self.task.name} stage was not finite by step {self.step}; the last good checkpoint, "
                f"if any, is kept. Start a new run with a lower training.rate than {self.config.rate:g}"
            )
        return means


@contextmanager
def _defer_stop_signals() -> Iterator[threading.Event]:
    """Make SIGINT and SIGTERM set an event. A signal more than 2 s after the first interrupts immediately."""
    stop_event, first_signal_time = threading.Event(), math.inf

    def handle_signal(*_: object) -> None:
        nonlocal first_signal_time
        first_signal_time = min(first_signal_time, time.monotonic())
        stop_event.set()
        if time.monotonic() - first_signal_time > 2:
            raise KeyboardInterrupt

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {signum: signal.signal(signum, handle_signal) for signum in signals}
    try:
        yield stop_event
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler)
