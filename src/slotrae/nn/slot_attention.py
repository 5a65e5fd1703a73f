"""Slot Attention (equation 1)."""

import math

import torch
from torch import Tensor, nn

from slotrae.nn.layers import create_mlp, create_zero_linear


class SlotAttention(nn.Module):
    """Iterative attention in which the slots compete for the inputs.

    Args:
        width: D, the channels of the inputs and of the slots.
        iterations: The number of updates.
        last_step_gradient: Whether to backpropagate through the last update only.
        anchored: Whether to initialise the weights so that the masks start equal to `prior`.
    """

    def __init__(self, width: int, iterations: int, last_step_gradient: bool = False, anchored: bool = False) -> None:
        super().__init__()
        self.iterations = iterations
        self.last_step_gradient = last_step_gradient
        self.input_norm = nn.LayerNorm(width)
        self.slot_norm = nn.LayerNorm(width)
        # Anchored slots start as their clusters: the query is zero, and the GRU mostly keeps its state.
        self.query = create_zero_linear(width, width, bias=False) if anchored else nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.from_update = nn.Linear(width, 3 * width)
        self.from_slot = nn.Linear(width, 3 * width)
        self.refine = nn.Sequential(nn.LayerNorm(width), create_mlp(width, 2 * width, width))
        if anchored:
            nn.init.constant_(self.from_slot.bias[width : 2 * width], 2.0)

    def forward(
        self, inputs: Tensor, start: Tensor, prior: Tensor, visible: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Update the slots `iterations` times.

        Args:
            inputs: Encoded tokens, (B, N, D).
            start: The initial slots, (B, K, D).
            prior: Added to the attention logits, (B, K, N) or (B, K, 1); very negative for padding slots.
            visible: The tokens that the slots may read, (B, N); None for all.

        Returns:
            The slots (B, K, D), and masks (B, K, N) that sum to 1 over K.
        """
        inputs = self.input_norm(inputs)
        slots = start
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.last_step_gradient):
            for _ in range(self.iterations - 1):
                slots, _masks = self._update_slots(inputs, slots, prior, visible)
        if self.last_step_gradient:
            slots = slots.detach() + (start - start.detach())  # a straight-through gradient for `start`
        return self._update_slots(inputs, slots, prior, visible)

    def _update_slots(
        self, inputs: Tensor, slots: Tensor, prior: Tensor, visible: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        # The key and value projections are applied on the slots' side: to K vectors, not N.
        queries = self.query(self.slot_norm(slots)) @ self.key.weight  # (B, K, D)
        masks = ((queries @ inputs.mT).float() / math.sqrt(slots.shape[-1]) + prior).softmax(1)  # (B, K, N)
        weights = masks if visible is None else masks * visible[:, None]
        updates = self.value(weights / (weights.sum(-1, keepdim=True) + 1e-6) @ inputs)
        slots = self._apply_gru(updates, slots)
        return slots + self.refine(slots), masks

    def _apply_gru(self, updates: Tensor, slots: Tensor) -> Tensor:
        """nn.GRUCell's arithmetic, which that module would neither autocast on a CPU nor fuse when compiled."""
        reset_a, keep_a, new_a = self.from_update(updates).float().chunk(3, -1)
        reset_b, keep_b, new_b = self.from_slot(slots).float().chunk(3, -1)
        new = torch.tanh(new_a + torch.sigmoid(reset_a + reset_b) * new_b)
        return new + torch.sigmoid(keep_a + keep_b) * (slots - new)
