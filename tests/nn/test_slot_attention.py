import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from slotrae.config import SlotConfig
from slotrae.nn.grouper import Grouper
from slotrae.nn.slot_attention import SlotAttention


def test_one_iteration_is_equation_one():
    torch.manual_seed(0)
    module, inputs, start = SlotAttention(8, iterations=1), torch.randn(2, 10, 8), torch.randn(2, 3, 8)
    gru = nn.GRUCell(8, 8)
    gru.weight_ih, gru.bias_ih = module.from_update.weight, module.from_update.bias
    gru.weight_hh, gru.bias_hh = module.from_slot.weight, module.from_slot.bias

    normed = module.input_norm(inputs)
    attention = (module.query(module.slot_norm(start)) @ module.key(normed).mT / 8**0.5).softmax(1)
    updates = attention / attention.sum(-1, keepdim=True) @ module.value(normed)
    expected = gru(updates.flatten(0, 1), start.flatten(0, 1)).view(2, 3, 8)

    slots, masks = module(inputs, start, torch.zeros(2, 3, 1))
    torch.testing.assert_close(masks, attention)
    torch.testing.assert_close(slots, expected + module.refine(expected))


@given(st.permutations(range(4)), st.integers(0, 3))
def test_slots_follow_the_order_of_their_starts_and_ignore_padding(order, padding):
    torch.manual_seed(0)
    grouper = Grouper(SlotConfig(width=8, glimpse=3), 6, 6)
    tokens, start = torch.randn(1, 12, 6), torch.randn(1, 4 + padding, 8)
    unpadded = grouper(tokens, (3, 4), torch.ones(1, 4, dtype=torch.bool), start=start[:, :4])
    start[:, :4] = start[:, order]
    padded = grouper(tokens, (3, 4), torch.arange(4 + padding)[None] < 4, start=start)
    torch.testing.assert_close(padded.slots[:, :4], unpadded.slots[:, order], atol=1e-4, rtol=0)
    torch.testing.assert_close(padded.masks[:, :4], unpadded.masks[:, order])
    assert not padded.masks[:, 4:].any()
