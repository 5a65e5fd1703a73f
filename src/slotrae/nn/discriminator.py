"""A patch discriminator: small heads on the feature maps that the LPIPS loss already computes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Discriminator(nn.Module):
    def __init__(self, widths: Sequence[int], hidden: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, hidden, stride, stride),
                nn.LeakyReLU(0.2),
                nn.Conv2d(hidden, hidden, 3, padding=1),
                nn.LeakyReLU(0.2),
                nn.Conv2d(hidden, 1, 1),
            )
            for width, stride in zip(widths, strides, strict=True)
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Logits (B, 1, h, w), high where unit-length features (B, C, H, W) appear to be a real image's."""
        return [head(maps * maps.shape[1] ** 0.5).float() for head, maps in zip(self.heads, features, strict=True)]

    def compute_losses(self, fakes: list[Tensor], reals: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The generator's loss maps (B, 1, h, w), and this network's own.

        Each holds the other side's weights constant, so one backward pass trains both.
        """
        constants = {name: weight.detach() for name, weight in self.named_parameters()}
        generator_losses = [F.softplus(-logits) for logits in torch.func.functional_call(self, constants, (fakes,))]
        pairs = zip(self([maps.detach() for maps in fakes]), self(reals), strict=True)
        return generator_losses, [F.softplus(fake) + F.softplus(-real) for fake, real in pairs]
