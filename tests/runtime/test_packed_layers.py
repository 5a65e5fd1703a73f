import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.shapes import create_shapes_image

from slotrae import SlotRAE
from slotrae.errors import SettingsError
from slotrae.presets import get_preset
from slotrae.runtime import devices, packed_layers

CPU = torch.device("cpu")
requires_avx2 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 is for AVX2")


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        (["avx2", "avx512_bf16", "onednn_bf16"], "bfloat16"),
        (["avx2", "avx512_bf16"], "int8"),
        (["avx2", "avx_vnni"], "int8"),
        (["neon"], "float32"),
    ],
)
def test_the_precision_follows_the_processor(capabilities, expected, monkeypatch):
    monkeypatch.delenv("SLOTRAE_PRECISION", raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: "onednn_bf16" in capabilities)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities, True))
    assert devices.get_precision(CPU) == expected
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")
    assert devices.get_precision(CPU) == "float32"


def test_an_unknown_precision_is_refused(monkeypatch):
    monkeypatch.setenv("SLOTRAE_PRECISION", "fp32")
    with pytest.raises(SettingsError, match="float32"):
        devices.get_precision(CPU)


@requires_avx2
@given(st.integers(0, 2**16), st.integers(1, 9), st.booleans())
def test_int8_is_accurate_beside_an_outlier_token(seed, tokens, bias):
    torch.manual_seed(seed)
    layer = packed_layers.Int8Linear(64, 48, bias).requires_grad_(False)
    x = torch.randn(2, tokens + 1, 64) + torch.randn(2, tokens + 1, 1)
    x[0, 0] *= 1000
    x[1, 0] = 3  # a token with no range
    expected = torch.nn.functional.linear(x, layer.weight, layer.bias)
    assert ((layer(x) - expected).norm(dim=-1) < 0.03 * expected.norm(dim=-1)).all()


@requires_avx2
def test_int8_does_not_overflow_on_a_processor_with_only_avx2():
    program = """
import torch
from slotrae.runtime.packed_layers import Int8Linear
layer = Int8Linear(64, 32, bias=False).requires_grad_(False)
layer.weight[:16], layer.weight[16:] = 1, -1
x = torch.ones(40, 64)
x[:, 0] = 0
torch.testing.assert_close(layer(x), x @ layer.weight.T, rtol=0.01, atol=0)
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)


@requires_avx2
@pytest.mark.parametrize("backbone", ["dinov2-small-registers", "dinov3-small"])
@pytest.mark.parametrize(("precision", "error"), [("", 0.015), ("float32", 1e-5), ("int8", 0.03)])
def test_an_optimised_backbone_agrees_with_timms_and_can_be_copied(
    backbone, precision, error, offline_backbones, monkeypatch
):
    def encode():
        torch.manual_seed(0)
        model = SlotRAE(get_preset("tiny").with_overrides({"features.backbone": backbone}).model, CPU)
        for name, weight in model.features.backbone.named_parameters():
            if "gamma" in name:  # untrained, these would all but switch the blocks off
                weight.fill_(1)
        return model, model.encode(image).features

    image = create_shapes_image(1)[0]
    monkeypatch.setenv("SLOTRAE_PRECISION", precision)
    model, features = encode()
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")
    with monkeypatch.context() as patch:
        patch.setattr(packed_layers, "optimize_backbone", lambda *_: None)
        _, expected = encode()
    monkeypatch.setenv("SLOTRAE_PRECISION", precision)
    assert any("kernel" in vars(layer) for layer in model.modules())
    assert (features - expected).norm() < error * expected.norm()
    assert torch.equal(copy.deepcopy(model).encode(image).features, features)


@requires_avx2
def test_packed_weights_follow_loading_and_conversion():
    layer, other = (packed_layers.PackedLinear(8, 4).requires_grad_(False) for _ in range(2))
    x = torch.randn(3, 8)
    layer(x)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))
    assert "kernel" not in vars(layer.to("meta"))


@requires_avx2
def test_a_replaced_layer_keeps_its_parameters_and_can_be_unfrozen(monkeypatch):
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")
    original, x = torch.nn.Linear(8, 4).requires_grad_(False), torch.ones(3, 8)
    packed_layers.optimize_backbone(network := torch.nn.Sequential(original), CPU)
    assert type(original) is torch.nn.Linear and type(network[0]) is packed_layers.PackedLinear
    network(x)  # caches the packed weights
    network.requires_grad_(True)(x).sum().backward()
    torch.optim.SGD(network.parameters(), 1).step()
    torch.testing.assert_close(network.requires_grad_(False)(x), original(x))
