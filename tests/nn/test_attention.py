import torch

from slotrae import SlotRAE
from slotrae.config import GeneratorConfig
from slotrae.nn.baselines import AutoregressiveDecoder
from slotrae.nn.layers import compute_attention, coordinates
from slotrae.presets import get_preset


def test_bfloat16_attention_is_accurate_with_large_logits():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 50, 16).bfloat16()
    q[..., 0] = k[..., 0] = 20  # adds 100 to every logit, where bfloat16 has a resolution of 0.5
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    with torch.autocast("cpu", torch.bfloat16):
        assert (compute_attention(q, k, v) - expected).norm() < 0.02 * expected.norm()


def test_incremental_decoding_equals_teacher_forcing():
    torch.manual_seed(0)
    config = GeneratorConfig(kind="autoregressive", width=32, depth=2, heads=2, repa_layer=0, head_width=0)
    decoder = AutoregressiveDecoder(config, 8, 6).requires_grad_(False)
    for weight in decoder.parameters():
        weight.normal_(std=0.2)
    arguments = (
        torch.randn(2, 3, 8),
        torch.ones(2, 3, dtype=torch.bool),
        coordinates((3, 4), "cpu").expand(2, -1, -1),
        (3, 4),
    )
    generated = decoder(*arguments)
    torch.testing.assert_close(decoder(*arguments, generated), generated, atol=1e-4, rtol=0)


def test_the_sampler_projects_the_slots_once():
    settings = get_preset("tiny").with_overrides({"generator.conditioning": "cross-attention"})
    model, calls = SlotRAE(settings.model, "cpu"), []
    model.generator.blocks[0].cross_attention.key.register_forward_hook(lambda *_: calls.append(None))
    model.generate_tokens(torch.zeros(1, 3, model.grouper.slot_size), (2, 2), steps=3)
    assert len(calls) == 1
