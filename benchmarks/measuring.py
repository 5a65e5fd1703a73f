"""Timing a job beside its baseline, with peak memory and the share of what the hardware can multiply."""

import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from slotrae.runtime import devices, packed_layers, thread_pools
from slotrae.runtime.cuda_graphs import GraphReplayer

Job = Callable[[], object]

HEADER = "| Job | Ours | Baseline | Ratio | First call | Peak memory | Share of peak |\n|---|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Timing:
    seconds: float
    first: float = 0
    memory: int = 0
    flops: float = 0


@contextmanager
def eager() -> Iterator[None]:
    """One batch at a time, in this thread, with nothing packed or compiled."""
    plain = patch.object(packed_layers.PackedLinear, "forward", torch.nn.Linear.forward)
    unrecorded = patch.object(GraphReplayer, "__call__", lambda self, *args, **kwargs: self.function(*args, **kwargs))
    with (
        plain,
        unrecorded,
        patch.object(thread_pools, "get_batch_worker_count", lambda _: 1),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


@contextmanager
def ordinary() -> Iterator[None]:
    """Eager float32, for building a baseline's model and for running it."""
    with patch.dict(os.environ, SLOTRAE_PRECISION="float32"), eager():
        yield


@contextmanager
def counting_flops() -> Iterator[FlopCounterMode]:
    """With the kernels that the counter knows."""
    with eager(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        yield counter


def forget_earlier_jobs() -> None:
    """Their compiled code would shorten the next job's first call, and their memory count in its peak."""
    torch.compiler.reset()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def reset_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    """Bytes that PyTorch holds on a GPU, its graphs' included, or of the whole process on a CPU under Linux."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(job: Job, device: torch.device) -> Timing:
    """The median of at least five calls, over at least a second."""
    first = devices.measure_time(job, device)[1]
    job()
    reset_memory(device)
    durations, started = [], time.perf_counter()
    while len(durations) < 5 or time.perf_counter() - started < 1:
        durations.append(devices.measure_time(job, device)[1])
    memory = peak_memory(device)
    with counting_flops() as counter:
        job()
    return Timing(statistics.median(durations), first, memory, counter.get_total_flops())


def compare(ours: Callable[[], Job], baseline: Callable[[], Job], device: torch.device) -> tuple[Timing, Timing]:
    """Build both jobs, and take the medians of calls in turn, so that a busy spell of the machine hits both alike."""
    forget_earlier_jobs()
    job = ours()
    alone = measure(job, device)
    with ordinary():
        other = baseline()
        other()
    turns, started = [], time.perf_counter()
    while len(turns) < 5 or time.perf_counter() - started < 5:
        seconds = devices.measure_time(job, device)[1]
        with ordinary():
            turns.append((seconds, devices.measure_time(other, device)[1]))
    seconds, other_seconds = map(statistics.median, zip(*turns, strict=True))
    return replace(alone, seconds=seconds), Timing(other_seconds)


@cache
def peak_flops(device: torch.device) -> float:
    """Of one large frozen linear layer, in the precision that slotrae uses here."""
    side, dtype = 3072 if device.type == "cpu" else 8192, devices.get_compute_dtype(device)
    layer = torch.nn.Sequential(torch.nn.Linear(side, side, bias=False, device=device)).requires_grad_(False)
    packed_layers.optimize_backbone(layer, device)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(devices.measure_time(lambda: layer(matrix), device)[1] for _ in range(20))


def row(job: str, ours: Timing, baseline: Timing, device: torch.device, items: int = 1) -> str:
    cells = [
        job,
        f"{1000 * ours.seconds / items:.1f} ms",
        f"{1000 * baseline.seconds / items:.1f} ms",
        f"{baseline.seconds / ours.seconds:.2f}",
        f"{ours.first:.2f} s",
        f"{ours.memory / 2**30:.2f} GiB",
        f"{ours.flops / ours.seconds / peak_flops(device):.0%}",
    ]
    return f"| {' | '.join(cells)} |"
