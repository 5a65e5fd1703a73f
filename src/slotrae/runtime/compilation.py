"""When and how `torch.compile` is applied. PyTorch caches its work on disk, so a second run starts sooner."""

import platform
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from slotrae.runtime.cuda_graphs import GraphReplayer

_MIN_SECONDS_TO_COMPILE = 180


class CompiledFunction:
    """`torch.compile(function)`, which warns and runs eagerly if no compiler works on this machine."""

    def __init__(self, function: Callable[..., Any], dynamic: bool, mode: str | None = None) -> None:
        self.function: Callable[..., Any] = function.function if isinstance(function, CompiledFunction) else function
        self._options = dynamic, mode
        self._compiled = torch.compile(self.function, dynamic=dynamic, mode=mode)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self.function, *self._options)  # so that a copied module calls its own weights

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():  # an enclosing function is being traced
            return self.function(*arguments, **options)
        with torch._dynamo.config.patch(suppress_errors=True):
            return self._compiled(*arguments, **options)


def should_compile(seconds: float, device: torch.device) -> bool:
    """Whether compiling saves more time than it takes, for a job that runs for `seconds` uncompiled."""
    # On a CPU the time goes into matrix products, which compiling does not accelerate.
    return device.type == "cuda" and platform.system() == "Linux" and seconds > _MIN_SECONDS_TO_COMPILE


def compile_step[Function: Callable[..., Any]](step: Function) -> Function:
    """Fuse a function of fixed shapes and replay it as a CUDA graph, without which a small model idles the GPU."""
    return compile_static(step, mode="reduce-overhead")


def compile_static[Function: Callable[..., Any]](function: Function, mode: str | None = None) -> Function:
    return cast(Function, CompiledFunction(function, dynamic=False, mode=mode))


def compile_with_cuda_graphs(module: nn.Module) -> None:
    """Compile a network's blocks once for all input shapes and, on CUDA, record one graph for each shape."""
    compile_blocks(module)
    module.forward = GraphReplayer(module.forward)


def compile_blocks(module: nn.Module, dynamic: bool = True) -> None:
    """Compile each repeated block once, which is many times faster than compiling a whole network."""
    for stack in module.modules():
        if isinstance(blocks := getattr(stack, "blocks", None), nn.ModuleList | nn.Sequential):
            for block in blocks:
                block.forward = CompiledFunction(block.forward, dynamic)
