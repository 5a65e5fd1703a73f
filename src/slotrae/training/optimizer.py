"""AdamW, Muon for the matrices, and the learning-rate schedule."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from slotrae.config import TrainingConfig
from slotrae.runtime.devices import get_compute_dtype


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al., 2024), scaled to AdamW's update size so that both share a learning rate.

    `torch.optim.Muon` would change the results: it rejects convolution kernels, and always orthogonalises in bfloat16,
    one matrix at a time. This class batches the matrices of each shape, in the device's compute dtype.
    """

    def __init__(self, matrices: list[Tensor], rate: float, weight_decay: float, momentum: float = 0.95) -> None:
        self.momentum = momentum
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices, rate = group["params"], group["lr"]
            gradients = torch.stack([_get_gradient(matrix) for matrix in matrices]).flatten(
                2
            )  # one row per output channel
            state = self.state[matrices[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            momentum = state["momentum"].lerp_(gradients, 1 - self.momentum)
            update = _orthogonalise(gradients.lerp_(momentum, self.momentum))
            torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
            updates = update.float().unflatten(2, matrices[0].shape[1:]).unbind()
            torch._foreach_add_(matrices, updates, alpha=-0.2 * rate * max(update.shape[1:]) ** 0.5)


def _get_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps that bring the singular values of each of (M, rows, columns) near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(get_compute_dtype(matrices.device))
    x = x.mT.contiguous() if is_tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


def build_optimizers(
    module: nn.Module, config: TrainingConfig, momentum: float = 0.95, rate_scale: float = 1.0
) -> list[torch.optim.Optimizer]:
    """The `lr` in each optimiser's `defaults` is its peak learning rate."""
    rate = rate_scale * config.rate
    weights = [layer.weight for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    matrix_ids = {id(weight) for weight in weights if config.optimizer == "muon" and min(weight.shape[:2]) >= 32}
    parameters: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in parameters if id(parameter) in matrix_ids]
    other_parameters = [parameter for parameter in parameters if id(parameter) not in matrix_ids]
    if not matrices:
        return [torch.optim.AdamW(other_parameters, rate, weight_decay=config.weight_decay, fused=True)]
    return [
        torch.optim.AdamW(other_parameters, rate, betas=(min(momentum, 0.9), 0.95), weight_decay=0, fused=True),
        Muon(matrices, rate, config.weight_decay, momentum),
    ]


def get_learning_rate(config: TrainingConfig, step: int, steps: int) -> float:
    """A linear warm-up; then a tenfold exponential decay, or a linear one to zero over the second half."""
    warmup = min(1.0, (step + 1) / max(1.0, config.warmup * steps))
    decay = 0.1 ** (step / steps) if config.decay == "exponential" else min(1.0, 2 * (1 - step / steps))
    return config.rate * warmup * decay
