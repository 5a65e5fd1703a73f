from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from support.models import ConvBackbone, QueryGrouper, create_random_model
from support.shapes import create_shapes_image

import slotrae
from slotrae import SlotRAE, SlotRAEError
from slotrae.cli import main
from slotrae.config import SlotConfig
from slotrae.data.images.reader import to_tensor
from slotrae.presets import get_preset


def assert_matches_encode(file, model, size, **options):
    """Return the file's slot count, and how many of those slots are valid."""
    noise = torch.rand(3, *size[::-1], generator=torch.Generator().manual_seed(0))  # no ties between patches
    image = (0.8 * to_tensor(create_shapes_image(1, size)[0]) + 51 * noise).byte()
    session = onnxruntime.InferenceSession(file)
    masks, slots, valid = (
        each[0] for each in session.run(["masks", "slots", "valid"], {"pixels": (image[None] / 255).numpy()})
    )
    scene = model.encode(image, **options)  # which rounds the resized image to bytes
    np.testing.assert_allclose(masks[valid], scene.masks, atol=0.03)
    np.testing.assert_allclose(slots[valid], scene.slots, atol=0.05)
    assert masks[~valid].sum() < 1e-6
    return len(valid), valid.sum()


@pytest.fixture(autouse=True)
def float32_precision(monkeypatch):
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")


def test_the_file_matches_encode_with_an_adaptive_slot_count_and_zoom(tiny_model, tmp_path):
    settings = get_preset("tiny").with_overrides({"slots.split": 0.1, "slots.zoom": 2, "features.grid": 4})
    model = SlotRAE(settings.model, "cpu").eval()
    model.load_weights(tiny_model.get_weights(), tmp_path)
    file = slotrae.export(tmp_path / "masks.onnx", model, (101, 75))
    rows, valid_count = assert_matches_encode(file, model, (101, 75))
    assert 2 <= valid_count < rows == 16
    assert list(tmp_path.iterdir()) == [file] and b"grouper.py" not in file.read_bytes()


def test_the_command_exports_a_real_backbone_with_a_fixed_count_and_noise(offline_backbones, tmp_path, caplog):
    torch.manual_seed(0)
    tiny = get_preset("tiny").model
    recipe = replace(tiny.features, backbone="dinov2-small")
    model = SlotRAE(replace(tiny, features=recipe, slots=SlotConfig(width=32, iterations=1)), "cpu").eval()
    with pytest.MonkeyPatch.context() as patch:  # the test backbone's weights are random, so every load must give these
        patch.setattr("slotrae.nn.features.load_backbone", lambda *_: model.features.backbone)
        model.save_pretrained(tmp_path)
        main(f"export --out {tmp_path}/a.onnx --model {tmp_path} --size 160 90 --slots 3 --seed 5".split())
    assert assert_matches_encode(tmp_path / "a.onnx", model, (160, 90), slots=3, seed=5) == (3, 3)
    assert "holds the weights of the backbone dinov2-small" in caplog.text


def test_custom_modules_are_exported(tmp_path):
    model = create_random_model(backbone=ConvBackbone(), grouper=QueryGrouper(ConvBackbone.width + 12)).eval()
    assert assert_matches_encode(slotrae.export(tmp_path / "a.onnx", model, (32, 32)), model, (32, 32)) == (4, 4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.safetensors", {}, "end it in .onnx"),
        ("a.onnx", {"size": (0, 64)}, "width=0 is out of range"),
        ("a.onnx", {"size": (64, 5000)}, "height=5000 is out of range"),
        ("a.onnx", {"slots": 65}, "slots=65 is out of range"),
    ],
)
def test_an_invalid_argument_is_refused_before_anything_is_written(tiny_model, tmp_path, name, options, message):
    with pytest.raises(SlotRAEError, match=message):
        slotrae.export(tmp_path / name, tiny_model, **options)
    assert not list(tmp_path.iterdir())
