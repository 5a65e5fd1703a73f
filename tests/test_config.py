from dataclasses import asdict

import pytest
import torch

from slotrae.config import ModelConfig, parse_record
from slotrae.errors import SettingsError
from slotrae.nn.denoiser import Denoiser
from slotrae.presets import PRESETS, expand_size, get_preset


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_builds_and_round_trips(name, build_meta_model):
    config = get_preset(name).model
    model = build_meta_model(config)
    assert {key.split(".")[0] for key in model.get_weights()} >= {"features", "grouper", "generator"}
    assert parse_record(ModelConfig, asdict(config)) == config


def test_the_paper_preset_is_its_appendix():
    flat = get_preset("paper").to_flat_dict()
    expected = {
        "features.backbone": "dinov3-base",
        "slots.count": 7,
        "slots.width": 768,
        "slots.iterations": 3,
        "generator.depth": 12,
        "generator.width": 768,
        "generator.heads": 12,
        "generator.head_heads": 16,
        "diffusion.objective": "ddpm",
        "diffusion.steps": 20,
        "training.steps": 500_000,
        "training.batch": 64,
        "training.rate": 1e-4,
    }
    assert {name: flat[name] for name in expected} == expected
    assert flat["training.warmup"] * flat["training.steps"] == 10_000


@pytest.mark.parametrize(("size", "millions"), [("S", 60), ("B", 252), ("L", 470)])
def test_denoiser_sizes_match_the_published_counts(size, millions):
    config = get_preset("paper").with_overrides(expand_size({"generator.size": size})).model
    with torch.device("meta"):
        denoiser = Denoiser(config.generator, config.slots, 768)
    assert sum(weight.numel() for weight in denoiser.parameters()) / 1e6 == pytest.approx(millions, rel=0.1)


def test_text_is_converted_to_each_settings_type():
    changed = get_preset("tiny").with_overrides(
        {"slots.count": "9", "training.rate": "2e-4", "slots.last_step_gradient": "false"}
    )
    assert (changed.model.slots.count, changed.training.rate, changed.model.slots.last_step_gradient) == (
        9,
        2e-4,
        False,
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("slots.cuont", 3, "no setting 'slots.cuont'"),
        ("slots.count", 0, "slots.count=0"),
        ("slots.count", 65, "slots.count=65"),
        ("training.rate", "nan", "training.rate='nan'"),
        ("generator.width", 50, "multiple of 8"),
        ("slots.start", "gaussian", "needs slots.start=clusters"),
        ("generator.depth", 100_000, "generator.depth=100000 .* equal to 64"),
        ("generator.head_depth", 65, "generator.head_depth=65"),
        ("generator.width", 2**16, "generator.width=65536 .* equal to 4096"),
        ("slots.iterations", 100_000, "slots.iterations=100000"),
        ("slots.glimpse", 1000, "slots.glimpse=1000"),
        ("pixel_decoder.depth", 100_000, "pixel_decoder.depth=100000"),
        ("pixel_decoder.channels", 4096, "pixel_decoder.channels=4096"),
        ("training.renderer_steps", 1, "training.renderer_steps=1.0 needs slots.glimpse_depth above 0"),
        ("diffusion.objective", "edm", "'ddpm' or 'flow'"),
    ],
)
def test_an_invalid_setting_is_named_in_one_line(name, value, message):
    with pytest.raises(SettingsError, match=message) as error_info:
        get_preset("tiny").with_overrides({name: value})
    assert "\n" not in str(error_info.value)
