import pytest
import torch
from diffusers.models.autoencoders.autoencoder_rae import RAEDecoder
from safetensors.torch import save_file

from slotrae import SlotRAE
from slotrae.config import FeatureRecipe, PixelDecoderConfig
from slotrae.errors import ModelError
from slotrae.nn.published_decoder import PublishedDecoder, load_vit_decoder

ORIGINAL_NAMES = {
    "to_q": "attention.query",
    "to_k": "attention.key",
    "to_v": "attention.value",
    "to_out.0": "output.dense",
}


@pytest.fixture(scope="module")
def oracle():
    torch.manual_seed(0)
    decoder = RAEDecoder(
        hidden_size=24,
        decoder_hidden_size=768,
        decoder_num_hidden_layers=2,
        decoder_num_attention_heads=12,
        decoder_intermediate_size=64,
    ).requires_grad_(False)
    for weight in decoder.parameters():
        weight.add_(0.02 * torch.randn_like(weight))
    features = torch.randn(1, 256, 24)
    return decoder, features, decoder.unpatchify(decoder(features).logits)


@pytest.fixture(scope="module")
def original_state(oracle):
    state = {"decoder_pos_embed": oracle[0].decoder_pos_embed}
    for key, weight in oracle[0].state_dict().items():
        for diffusers_name, original in ORIGINAL_NAMES.items():
            key = key.replace(diffusers_name, original)
        state[key] = weight
    return state


def create_decoder(name, backbone, path, width=24):
    return PublishedDecoder(PixelDecoderConfig(name, str(path)), FeatureRecipe(backbone), width, lambda x: 2 * x)


def test_diffusers_files_match_diffusers(oracle, tmp_path):
    decoder, features, expected = oracle
    state = {f"decoder.{key}": weight for key, weight in decoder.state_dict().items()} | {"encoder_mean": torch.ones(3)}
    save_file(state, tmp_path / "model.safetensors")
    torch.testing.assert_close(
        load_vit_decoder(str(tmp_path / "model.safetensors"))(features), expected, atol=1e-4, rtol=0
    )


def test_original_files_match_diffusers_in_each_generations_output_range(oracle, original_state, tmp_path, monkeypatch):
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")
    _, features, expected = oracle
    torch.save(original_state, tmp_path / "decoder.pt")
    tokens = features.view(1, 16, 16, 24) / 2
    raev2 = create_decoder("raev2-dinov3-base", "dinov3-base", tmp_path / "decoder.pt")
    rae = create_decoder("rae-dinov2-base", "dinov2-base-registers", tmp_path / "decoder.pt")
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    torch.testing.assert_close(raev2(tokens), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(rae(tokens), expected * std + mean, atol=1e-4, rtol=0)
    assert raev2(tokens[:, :5]).shape == (1, 3, 80, 256)
    monkeypatch.delenv("SLOTRAE_PRECISION")
    default = create_decoder("raev2-dinov3-base", "dinov3-base", tmp_path / "decoder.pt")
    assert (default(tokens) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("missing", ["decoder_layers.1.output.dense.bias", "decoder_norm.weight"])
def test_a_missing_key_is_an_error(original_state, tmp_path, missing):
    torch.save({key: weight for key, weight in original_state.items() if key != missing}, tmp_path / "decoder.pt")
    with pytest.raises(ModelError, match="not a complete RAE decoder"):
        load_vit_decoder(str(tmp_path / "decoder.pt"))


def test_a_decoder_for_other_features_is_rejected(original_state, tiny_run, tmp_path):
    with pytest.raises(ModelError, match="takes the last layer of dinov2-small-registers"):
        create_decoder("rae-dinov2-small", "dinov2-small", "unread.pt")
    with pytest.raises(ModelError, match="takes the last layer of dinov3-base"):
        SlotRAE.from_pretrained(tiny_run, decoder="raev2-dinov3-base")
    torch.save(original_state, tmp_path / "decoder.pt")
    with pytest.raises(ModelError, match="takes 24 channels and the backbone gives 768"):
        create_decoder("raev2-dinov3-base", "dinov3-base", tmp_path / "decoder.pt", 768).load(torch.device("cpu"))
