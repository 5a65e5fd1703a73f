"""Faster layers for frozen networks: weights are converted once, and not at every call."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.runtime import devices

_TYPICAL_ROW_COUNT = 1024
_RANGE_BYTES = 8  # two float32 values
_CONV_OPTIONS = [
    "in_channels",
    "out_channels",
    "kernel_size",
    "stride",
    "padding",
    "dilation",
    "groups",
    "padding_mode",
]


def cast_to_compute_dtype(module: nn.Module, device: torch.device) -> None:
    """Cast the linear and convolutional layers to the dtype that autocast would."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            layer.to(devices.get_compute_dtype(device))


def optimize_backbone(backbone: nn.Module, device: torch.device) -> None:
    """Replace the submodules that are linear layers, most of a CPU's work, with the fastest kernel for `device`."""
    packed_class = Int8Linear if devices.get_precision(device) == "int8" else PackedLinear
    replacement: nn.Linear | nn.Conv2d
    for name, layer in list(backbone.named_modules()):
        if type(layer) is nn.Linear:
            layer.to(devices.get_compute_dtype(device))
            if not devices.has_onednn(device):
                continue
            replacement = packed_class(layer.in_features, layer.out_features, device="meta")
        elif type(layer) is nn.Conv2d:
            replacement = ExactConv2d(**{option: getattr(layer, option) for option in _CONV_OPTIONS}, device="meta")
        else:
            continue
        replacement.weight, replacement.bias = layer.weight, layer.bias
        backbone.set_submodule(name, replacement.train(layer.training))


class ExactConv2d(nn.Conv2d):
    """Skips autocast. The patch embedding is 1% of the work, but rounding it doubles the features' error."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


class PackedLinear(nn.Linear):
    """Caches a copy of its frozen weights in the layout of oneDNN, PyTorch's CPU kernel library."""

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad:  # an optimiser may change it in place
            vars(self).pop("kernel", None)
        elif x.is_cpu and not (x.requires_grad or torch.compiler.is_compiling()):
            return self.kernel(x)
        return super().forward(x)

    @cached_property
    def kernel(self) -> Callable[[Tensor], Tensor]:
        dtype, device = self.weight.dtype, self.weight.device
        if not (dtype == torch.float32 or (dtype == torch.bfloat16 and devices.has_native_bfloat16(device))):
            return super().forward
        packed, bias = torch.ops.mkldnn._reorder_linear_weight(self.weight, _TYPICAL_ROW_COUNT), self.bias
        return lambda x: torch.ops.mkldnn._linear_pointwise(x.to(packed.dtype), packed, bias, "none", [], "")

    def _apply(self, *arguments: Any, **options: Any) -> Any:  # `to` and the like
        vars(self).pop("kernel", None)
        return super()._apply(*arguments, **options)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        vars(self).pop("kernel", None)
        super()._load_from_state_dict(*arguments, **options)

    def __getstate__(self) -> dict[str, Any]:  # oneDNN's tensors cannot be copied
        return {name: value for name, value in super().__getstate__().items() if name != "kernel"}


class Int8Linear(PackedLinear):
    """Multiplies in int8. Each token has its own quantisation range, because DINO has a few outlier tokens."""

    @cached_property
    def kernel(self) -> Callable[[Tensor], Tensor]:
        if self.weight.dtype != torch.float32:  # the user cast the model, and expects that dtype's arithmetic
            return partial(nn.Linear.forward, self)
        # AVX2 adds the products of two neighbours in 16 bits, so each pair of weights has to fit a byte too.
        weight = self.weight
        largest = torch.cat([weight, weight[:, ::2] + weight[:, 1::2]], 1).abs().amax(1)
        scales = largest.clamp(min=1e-12) / 127
        levels = (weight / scales[:, None]).round()
        padded = F.pad(levels.to(torch.int8), (0, _RANGE_BYTES))
        packed, zeros = torch.ops.onednn.qlinear_prepack(padded, None), torch.zeros_like(scales).long()
        sums, bias = levels.sum(1) * scales, torch.zeros_like(scales) if self.bias is None else self.bias.float()

        def multiply(x: Tensor) -> Tensor:
            # One fused pass quantises each row and appends its step and minimum, which the zero padding ignores.
            codes = torch.ops.quantized.embedding_bag_byte_prepack(x.flatten(0, -2).float())
            step, low = codes[:, -_RANGE_BYTES:].contiguous().view(torch.float32).split(1, 1)
            product = torch.ops.onednn.qlinear_pointwise(
                codes, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
            )
            return torch.addcmul(bias, product, step, out=product).addcmul_(low, sums).unflatten(0, x.shape[:-1])

        return multiply
