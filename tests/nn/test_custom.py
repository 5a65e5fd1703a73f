"""Models with a user's own backbone or grouping module."""

import pytest
import torch
from safetensors.torch import load_file
from support.models import ConvBackbone, QueryGrouper, create_random_model
from support.shapes import create_shapes_image

from slotrae import SlotRAE, Tracker
from slotrae.errors import ModelError, SettingsError

IMAGE = create_shapes_image(0, (60, 40))[0]
TOKEN_WIDTH = ConvBackbone.width + 12


@pytest.fixture
def model():
    return create_random_model(backbone=ConvBackbone(), grouper=QueryGrouper(TOKEN_WIDTH))


def test_the_grouper_trains_and_the_backbone_is_frozen(model):
    pixels = torch.rand(2, 3, 30, 17)
    tokens = model.train().extract_tokens(pixels)
    assert torch.equal(tokens, model.extract_tokens(pixels))  # the backbone's dropout is off
    sum(model.compute_losses(tokens).values()).backward()
    assert model.grouper.custom.queries.grad.any()
    assert all(weight.grad is None for weight in model.features.backbone.parameters())


def test_scenes_can_be_edited_and_tracked(model):
    scene = model.encode(IMAGE, slots=5)
    assert len(scene) == 5 and model.render(scene.move(scene.at(9, 9), (30, 20), own_pixels=False)).size == IMAGE.size
    tracker = Tracker(model)
    assert torch.equal(tracker.step(IMAGE).features, tracker.step(IMAGE).features)


def test_saving_stores_the_grouper_and_not_the_backbone(model, tmp_path):
    model.save_pretrained(tmp_path)
    names = load_file(tmp_path / "model.safetensors").keys()
    assert "grouper.custom.queries" in names and not any("backbone" in name for name in names)
    backbone, grouper = ConvBackbone(), QueryGrouper(TOKEN_WIDTH)
    torch.nn.init.zeros_(grouper.queries)
    loaded = SlotRAE.from_pretrained(tmp_path, "cpu", backbone=backbone, grouper=grouper)
    assert loaded.model_id == model.model_id and torch.equal(loaded.encode(IMAGE).slots, model.encode(IMAGE).slots)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"backbone": None}, "custom backbone, but backbone=None"),
        ({"grouper": None}, "custom grouper, but grouper=None"),
        ({"backbone": ConvBackbone(seed=1)}, "backbone=ConvBackbone has the digest"),
        ({"grouper": QueryGrouper(5)}, r"grouper.custom.project.weight: found \(32, 22\), expected \(32, 5\)"),
    ],
)
def test_loading_with_other_modules_is_refused(model, tmp_path, modules, message):
    model.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        SlotRAE.from_pretrained(
            tmp_path, "cpu", **{"backbone": ConvBackbone(), "grouper": QueryGrouper(TOKEN_WIDTH)} | modules
        )


def test_a_model_trained_without_a_custom_module_refuses_one(tiny_run):
    with pytest.raises(ModelError, match=r"trained with features\.backbone='tiny'"):
        SlotRAE.from_pretrained(tiny_run, "cpu", backbone=ConvBackbone())


def set_attributes(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"backbone": ConvBackbone}, "expected an instance of torch.nn.Module"),
        ({"backbone": torch.nn.Identity()}, "backbone.patch_size=None"),
        ({"backbone": set_attributes(ConvBackbone(), width=7)}, r"backbone returned \(1, 63, 10\).*\(1, 63, 7\)"),
        ({"grouper": QueryGrouper(slot_width=9)}, r"grouper returned \[\(1, 4, 9\).*expected \[\(1, 4, 32\)"),
        ({"backbone": (shared := ConvBackbone()), "grouper": set_attributes(QueryGrouper(), dino=shared)}, "shares"),
    ],
)
def test_a_module_that_breaks_its_protocol_is_named(modules, message):
    with pytest.raises(SettingsError, match=message):
        create_random_model(**modules).encode(IMAGE)
