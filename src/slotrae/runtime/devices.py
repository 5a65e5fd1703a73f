"""Device selection, precision, transfers and timing."""

import os
import platform
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slotrae.errors import SettingsError, summarize_error

DeviceArgument = str | torch.device | None


def choose_device(name: DeviceArgument = None) -> torch.device:
    """Return the device called `name`, or the best one available."""
    try:
        device = torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise SettingsError(
            f"cannot use the device {name!r} ({summarize_error(error)}); try cpu, cuda or mps"
        ) from None


def has_onednn(device: torch.device) -> bool:
    """Whether oneDNN, PyTorch's CPU kernel library, has fast kernels for `device`."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and "avx2" in _get_cpu_capabilities()


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # oneDNN's own test follows ONEDNN_MAX_CPU_ISA, but also accepts processors on which it emulates bfloat16.
    return (
        has_onednn(device) and "avx512_bf16" in _get_cpu_capabilities() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _get_cpu_capabilities() -> set[str]:
    return {name for name, present in torch.cpu.get_capabilities().items() if present}


def get_precision(device: torch.device) -> str:
    """Return SLOTRAE_PRECISION, or else the fastest precision that `device` has."""
    choices = ["bfloat16"] * has_native_bfloat16(device) + ["int8"] * has_onednn(device) + ["float32"]
    if (chosen := os.environ.get("SLOTRAE_PRECISION") or choices[0]) not in choices:
        raise SettingsError(f"SLOTRAE_PRECISION={chosen} is unavailable on {device}; expected {' or '.join(choices)}")
    return chosen


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """int8 applies only to the backbone's linear layers; everything else then runs in float32."""
    return torch.bfloat16 if get_precision(device) == "bfloat16" else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=get_compute_dtype(device) == torch.bfloat16)


class skip_init(TorchFunctionMode):
    """Modules built in this context skip their random initialisation, so every weight must then be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_, nn.init.normal_):
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def get_inference_batch_size(device: torch.device) -> int:
    """Images per batch. A few saturate a CPU, and more overflow its cache."""
    return 4 if device.type == "cpu" else 64


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, without waiting for queued CUDA work as a plain copy does."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_asynchronous(device: torch.device) -> bool:
    """Whether operations are queued, so that reading a value on the host waits for all earlier ones."""
    return device.type != "cpu"


def synchronize(device: torch.device) -> None:
    if is_asynchronous(device):
        torch.accelerator.synchronize(device)


def measure_time[Result](function: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """Return the result of `function` and its duration in seconds, including the work that it queued on `device`."""
    synchronize(device)
    started = time.perf_counter()
    result = function()
    synchronize(device)
    return result, time.perf_counter() - started


def get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {device.type}, {torch.get_num_threads()} thread(s)"
