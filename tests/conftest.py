from pathlib import Path

import pytest
import timm
import torch
from hypothesis import settings
from support.shapes import write_shapes

import slotrae
from slotrae.nn import backbone, features
from slotrae.nn.backbone import BACKBONES

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture
def offline_backbones(monkeypatch):
    """Backbones with their real widths and random weights, cut to the blocks that the recipe reads."""
    create, load = timm.create_model, features.load_backbone

    def load_random_backbone(name, layers, *arguments):
        def create_model(name, pretrained, pretrained_cfg_overlay=None, **options):
            return create(name, depth=layers, **options)

        monkeypatch.setattr(timm, "create_model", create_model)
        monkeypatch.setattr(backbone, "read_state_dict", lambda _: create(BACKBONES[name], depth=layers).state_dict())
        return load(name, layers, *arguments)

    monkeypatch.setattr("slotrae.nn.backbone.download_file", lambda *_, **__: Path("model.safetensors"))
    monkeypatch.setattr(features, "load_backbone", load_random_backbone)


@pytest.fixture
def build_meta_model(offline_backbones, monkeypatch):
    """Builds a model of any size at no cost, on the meta device."""
    monkeypatch.setattr("slotrae.runtime.devices.choose_device", lambda _: torch.device("meta"))

    def build(config):
        with torch.device("meta"):
            return slotrae.SlotRAE(config)

    return build


@pytest.fixture(scope="session")
def shapes_directory(tmp_path_factory):
    """A directory of synthetic images. Tests must not change it."""
    return write_shapes(tmp_path_factory.mktemp("photos"), 48)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, shapes_directory):
    directory = tmp_path_factory.mktemp("run")
    slotrae.train(shapes_directory, directory, preset="tiny", device="cpu")
    return directory


@pytest.fixture(scope="session")
def tiny_model(tiny_run):
    return slotrae.SlotRAE.from_pretrained(tiny_run, "cpu")
