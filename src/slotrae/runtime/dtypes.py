"""Running modules that were written for float32 weights and autocast, after `Module.to` has cast their weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# PyTorch does not promote the operands of these functions.
_WEIGHTED_FUNCTIONS = (F.linear, F.conv2d)
_PROMOTED_FUNCTIONS = (F.layer_norm, F.scaled_dot_product_attention, torch.matmul, Tensor.matmul, Tensor.__matmul__)


@contextmanager
def use_weight_dtype(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Compute layers in `dtype`. Under a 16-bit `dtype`, norms and what is outside autocast stay in float32."""
    is_16_bit = dtype.itemsize == 2
    with torch.autocast(device.type, dtype if is_16_bit else None, is_16_bit), _MatchOperandDtypes(dtype):
        yield


class _MatchOperandDtypes(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.float and self.dtype == torch.float64:  # the modules call it to gain precision
            return args[0].double()
        if func in _WEIGHTED_FUNCTIONS and len(args) > 1:
            args = (args[0].to(args[1].dtype), *args[1:])
        elif func in _PROMOTED_FUNCTIONS:
            dtype = reduce(torch.promote_types, (each.dtype for each in (*args, *kwargs.values()) if _is_float(each)))
            args = [each.to(dtype) if _is_float(each) else each for each in args]
            kwargs = {name: each.to(dtype) if _is_float(each) else each for name, each in kwargs.items()}
        return func(*args, **kwargs)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
