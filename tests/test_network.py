"""The differentiable tensor interface."""

import numpy as np
import pytest
import torch
from support.models import PAPER_LIKE, create_random_model
from support.shapes import create_shapes_image

from slotrae import SlotRAE
from slotrae.errors import SettingsError

BASELINE = PAPER_LIKE | {"generator.repa_layer": 0, "training.tokens": 0}
ARCHITECTURES = {
    "clusters": {"slots.zoom": 2, "slots.split": 0.1},
    "inpainting": {"pixel_decoder.inpainting": True, "pixel_decoder.width": 64, "slots.glimpse_depth": 1},
    "paper": PAPER_LIKE,
    "autoregressive": BASELINE | {"generator.kind": "autoregressive"},
    "broadcast": BASELINE | {"generator.kind": "broadcast", "slots.encoder": "cnn"},
}


def create_pixels(*size):
    return torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))


def reconstruct_pixels(model, pixels):
    tokens, slots, _, valid = model(pixels)
    return model.decode_tokens(model.generate_tokens(slots, tokens.shape[1:3], valid), pixels.shape[2:])


@pytest.mark.parametrize(("size", "grid"), [((32, 48), (4, 6)), ((37, 50), (5, 6)), ((1, 3), (1, 1))])
def test_forward_returns_a_named_tuple_for_any_image_size(size, grid):
    model, pixels = create_random_model(), create_pixels(*size)
    encoding, count = model(pixels), min(4, grid[0] * grid[1])
    assert encoding._fields == ("tokens", "slots", "masks", "valid")
    assert [tuple(tensor.shape) for tensor in encoding] == [
        (2, *grid, model.features.width),
        (2, count, model.grouper.slot_size),
        (2, count, *grid),
        (2, count),
    ]
    assert reconstruct_pixels(model, pixels).shape == pixels.shape


def test_the_tensor_interface_agrees_with_encode_and_render(tiny_model, monkeypatch):
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")
    image = create_shapes_image(0)[0]
    scene, pixels = tiny_model.encode(image), torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255
    torch.testing.assert_close(tiny_model(pixels).slots[0], scene.slots)
    expected = torch.from_numpy(np.array(tiny_model.render(scene))).permute(2, 0, 1) / 255
    assert (reconstruct_pixels(tiny_model, pixels)[0] - expected).abs().mean() < 0.005


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_results_and_gradients_follow_the_models_dtype(architecture, dtype):
    model, pixels = create_random_model(ARCHITECTURES[architecture]).to(dtype), create_pixels(21, 30).requires_grad_()
    reconstruction = reconstruct_pixels(model, pixels)
    assert reconstruction.dtype == model(pixels).slots.dtype == dtype
    (reconstruction.mean() + sum(model.compute_losses(model.extract_tokens(pixels)).values())).backward()
    for tensor in (pixels, model.grouper.attention.value.weight, model.generator.out.weight):
        assert tensor.grad.isfinite().all() and tensor.grad.any()
    scene = model.encode(create_shapes_image(0, (40, 32))[0], slots=3)
    assert scene.slots.dtype == scene.features.dtype == torch.float32
    assert model.render(scene.remove(scene.at(0, 0)), steps=1).size == (40, 32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("backbone", ["dinov2-small-registers", "dinov3-small"])
def test_a_cast_backbone_computes_nearly_the_same_tokens(backbone, dtype, offline_backbones):
    model, pixels = create_random_model({"features.backbone": backbone}), create_pixels(30, 45)
    expected = model.extract_tokens(pixels)
    assert (model.to(dtype).extract_tokens(pixels).float() - expected).norm() < 0.02 * expected.norm()


def test_a_bfloat16_model_finds_the_same_masks_and_can_be_saved(tiny_run, tiny_model, tmp_path):
    model, image = SlotRAE.from_pretrained(tiny_run, "cpu").bfloat16(), create_shapes_image(0, objects=2)[0]
    assert (model.encode(image, 3).labels == tiny_model.encode(image, 3).labels).float().mean() > 0.98
    model.save_pretrained(tmp_path)
    loaded = SlotRAE.from_pretrained(tmp_path, "cpu")
    assert loaded.dtype == torch.float32 and torch.equal(
        loaded.generator.out.weight, model.generator.out.weight.float()
    )


@pytest.mark.parametrize(
    ("overrides", "names"),
    [
        ({}, {"diffusion", "repa", "anchor"}),
        (PAPER_LIKE, {"diffusion", "repa"}),
        (ARCHITECTURES["broadcast"], {"reconstruction"}),
    ],
)
def test_a_users_optimiser_lowers_the_loss(overrides, names):
    model = create_random_model(overrides)
    tokens, optimizer = model.extract_tokens(create_pixels(32, 32)), torch.optim.Adam(model.parameters(), 3e-3)
    totals = []
    for _ in range(15):
        losses = model.compute_losses(tokens, generator=torch.Generator().manual_seed(0))
        optimizer.zero_grad()
        (total := sum(losses.values())).backward()
        optimizer.step()
        totals.append(total.item())
    assert losses.keys() == names and totals[-1] < 0.8 * totals[0]


def test_the_loss_draws_new_noise_unless_given_a_seeded_generator():
    model = create_random_model()
    tokens = model.extract_tokens(create_pixels(32, 32))
    generators = [None, None, torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)]
    losses = [model.compute_losses(tokens, generator=generator)["diffusion"] for generator in generators]
    assert losses[0] != losses[1] and losses[2] == losses[3]


def test_tokens_outside_free_are_kept():
    model = create_random_model()
    tokens, slots, _, _ = model(create_pixels(32, 32))
    free = torch.eye(4, dtype=torch.bool).expand(2, 4, 4)
    assert torch.equal((model.generate_tokens(slots, (4, 4), known=tokens, free=free) != tokens).any(-1), free)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(torch.rand(3, 32, 32)), r"pixels has shape \(3, 32, 32\).*expected \(B, 3, H, W\)"),
        (lambda model: model(create_pixels(8, 8).byte()), "dtype torch.uint8"),
        (lambda model: model(create_pixels(8, 8), slots=0), "slots=0"),
        (lambda model: model(create_pixels(32, 32), zoomed=create_pixels(48, 64)), "integer upscaling"),
        (lambda model: model.compute_losses(create_pixels(32, 32)), r"tokens has shape .*expected \(B, h, w, 36\)"),
        (lambda model: model.generate_tokens(torch.rand(1, 4, 9), (4, 4)), r"slots has shape \(1, 4, 9\)"),
        (lambda model: model.generate_tokens(torch.rand(1, 4, 101), (4, 4), free=torch.ones(1, 4, 4)), "known=None"),
    ],
)
def test_an_invalid_argument_is_named(call, message):
    with pytest.raises(SettingsError, match=message):
        call(create_random_model())
