import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

from slotrae.config import FeatureRecipe
from slotrae.errors import ModelError
from slotrae.nn.backbone import BACKBONES, Dino, load_backbone
from slotrae.nn.features import FeatureSpace

SMALL = {"depth": 2, "embed_dim": 32, "num_heads": 2}


def test_every_name_is_a_published_model():
    assert set(BACKBONES.values()) <= set(timm.list_pretrained())


@pytest.mark.parametrize(
    ("name", "patch"), [("dinov2-small", 14), ("dinov2-small-registers", 14), ("dinov3-small", 16)]
)
def test_each_family_loads_from_a_folder_and_gives_frozen_patch_features(tmp_path, name, patch):
    stand_in = timm.create_model(BACKBONES[name], dynamic_img_size=True, **SMALL).eval()
    save_for_hf(stand_in, tmp_path, model_args=SMALL, safe_serialization=True)
    backbone = load_backbone(str(tmp_path)).train()
    pixels = torch.randn(2, 3, 4 * patch, 12 * patch)

    # A fresh final norm has no scale or shift, so the library's own output is the reference.
    torch.testing.assert_close(backbone(pixels), stand_in.forward_features(pixels)[:, -48:])
    assert not backbone.network.training and not backbone(pixels).requires_grad
    assert not torch.allclose(load_backbone(str(tmp_path), layers=2)(pixels), backbone(pixels))


@pytest.mark.parametrize("name", ["dinov2-small", "dinov2-small-registers"])
@pytest.mark.parametrize("grid", [(3, 5), (37, 37)])
def test_dinov2_equals_timms_implementation(tmp_path, monkeypatch, name, grid):
    torch.manual_seed(0)
    reference = timm.create_model(BACKBONES[name], dynamic_img_size=True, depth=3, embed_dim=128, num_heads=2)
    for weight in reference.requires_grad_(False).parameters():
        weight.normal_(std=0.2)
    save_file(reference.state_dict(), path := tmp_path / "model.safetensors")
    monkeypatch.setattr("slotrae.nn.backbone.download_file", lambda *_: path)
    actual, expected = load_backbone(name, layers=2), Dino(reference, layers=2)
    pixels = torch.randn(2, 3, 14 * grid[0], 14 * grid[1])
    torch.testing.assert_close(actual(pixels), expected(pixels), atol=1e-4, rtol=0)
    assert list(actual.state_dict()) == list(expected.state_dict())  # feature caches are keyed in this order


def test_dinov2_weights_with_missing_tensors_are_rejected(tmp_path, monkeypatch):
    save_file({"cls_token": torch.zeros(1)}, path := tmp_path / "model.safetensors")
    monkeypatch.setattr("slotrae.nn.backbone.download_file", lambda *_: path)
    with pytest.raises(ModelError, match=r"cannot load the backbone dinov2-small .*; delete .*model\.safetensors"):
        load_backbone("dinov2-small")


def test_an_unreachable_backbone_is_one_line_with_the_cure(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise OSError("401 Client Error.\nCannot access gated repo")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(ModelError, match=r"^cannot download .*dinov3.* \(401 Client Error\); .*auth login.*$"):
        load_backbone("dinov3-base", access={"cache_dir": tmp_path})


def test_a_convolutional_network_is_refused_as_such(tmp_path):
    save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    with pytest.raises(ModelError, match="not a Vision Transformer"):
        load_backbone(str(tmp_path))


def test_version_2_rounds_the_rope_periods_of_dinov3(tmp_path):
    torch.manual_seed(0)
    reference = timm.create_model(BACKBONES["dinov3-small"], **SMALL).eval()
    for block in reference.blocks:  # or the blocks of an untrained network have almost no effect
        block.gamma_1.data.fill_(1)
        block.attn.qkv.weight.data.mul_(20)
    save_for_hf(reference, tmp_path, model_args=SMALL, safe_serialization=True)
    pixels = torch.randn(1, 3, 64, 64)
    old, new = (load_backbone(str(tmp_path), version=version)(pixels) for version in (1, 2))
    torch.testing.assert_close(old, reference.forward_features(pixels)[:, -16:])
    reference.rope.periods = reference.rope.periods.bfloat16().float()
    torch.testing.assert_close(new, reference.forward_features(pixels)[:, -16:])
    assert (old - new).abs().max() > 1e-4


def test_version_2_adds_the_last_layers_spatial_mean_to_a_layer_sum(tmp_path):
    network = timm.create_model(BACKBONES["dinov2-small"], **SMALL)
    save_for_hf(network, tmp_path, model_args=SMALL, safe_serialization=True)
    pixels = torch.randn(2, 3, 28, 42)
    last, old, new = (
        load_backbone(str(tmp_path), layers, version=version)(pixels) for layers, version in ((1, 2), (2, 1), (2, 2))
    )
    torch.testing.assert_close(last, load_backbone(str(tmp_path))(pixels))
    torch.testing.assert_close(new, old + last.mean(1, keepdim=True))


def test_an_unknown_backbone_lists_the_known_ones():
    with pytest.raises(ModelError, match="dinov2-small-registers"):
        load_backbone("dino-small")


def test_tokens_are_standardised_and_carry_the_photos_colours():
    space, pixels = FeatureSpace(FeatureRecipe("tiny", colour_cells=2)), torch.rand(8, 3, 4, 6)
    raw = space.extract(pixels.repeat_interleave(4, 2).repeat_interleave(4, 3))
    space.fit(raw)
    tokens = space.standardise(raw)
    torch.testing.assert_close(space.get_semantic_channels(tokens).std((0, 1)), torch.ones(24))
    torch.testing.assert_close(space.restore(tokens), raw)
    torch.testing.assert_close(space.get_thumbnail(tokens, (2, 3)), pixels)
