"""Collective operations over the processes that `torchrun` starts. They also work in a single process.

Every process must make the same calls here, in the same order.
"""

import atexit
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from slotrae.errors import SettingsError
from slotrae.runtime import devices

_TIMEOUT = timedelta(hours=2)  # a process may wait while another reads its images from a slow disk


def init_process_group(name: str | torch.device | None) -> torch.device:
    """Join the process group, if `torchrun` started one, and return this process's device."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return devices.choose_device(name)
    if name in (None, "cuda", torch.device("cuda")) and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    device = devices.choose_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif device.type != "cpu":
        raise SettingsError(f"device={device} is invalid for distributed training; expected cuda or cpu")
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    return device


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def is_main_process() -> bool:
    """Whether this is the one process that writes files and reports progress."""
    return get_rank() == 0


def broadcast_from_main[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the main process only, and return its result in every process."""
    results: list[Any] = [function() if is_main_process() else None]
    if get_world_size() > 1:
        dist.broadcast_object_list(results)
    return results[0]


def all_gather[Result](value: Result) -> list[Result]:
    """Every process's value, by rank."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def all_reduce_sum(values: Tensor) -> Tensor:
    """The sum over the processes, in place."""
    if get_world_size() > 1:
        dist.all_reduce(values)
    return values


def all_reduce_any(flag: bool) -> bool:
    return bool(all_reduce_sum(torch.tensor(int(flag))))


def map_distributed[Item, Result](
    function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` to a contiguous part of `items` in each process, and return the results for all items."""
    rank, world_size = get_rank(), get_world_size()
    local_items = items[len(items) * rank // world_size : len(items) * (rank + 1) // world_size]
    return [result for results in all_gather(function(local_items)) for result in results]


def run_with_distributed_map[Item, Result](
    consume: Callable[[Callable[[list[Item]], Iterable[Result]]], object],
    function: Callable[[list[Item]], Iterable[Result]],
) -> None:
    """In the main process, call `consume` with a version of `function` that spreads its items over all processes."""

    def map_round_robin(items: list[Item]) -> Iterator[Result]:
        local_results = iter(function(items[get_rank() :: get_world_size()]))
        for offset in range(0, len(items), get_world_size()):
            results: list[Any] = [None] * get_world_size()
            dist.gather_object(next(local_results, None), results if is_main_process() else None, dst=0)
            yield from results[: len(items) - offset]

    if is_main_process():
        consume(
            function if get_world_size() == 1 else lambda items: map_round_robin(broadcast_from_main(lambda: items))
        )
        broadcast_from_main(lambda: None)
        return
    requested_items: list[Item] | None
    while (requested_items := broadcast_from_main(list)) is not None:
        deque(map_round_robin(requested_items), maxlen=0)
