"""Third-party weight files: each loader on its real file, and the reader on malformed ones."""

import hashlib
import io
import os
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from skimage import data
from torch_fidelity import feature_extractor_inceptionv3 as fidelity

from slotrae.errors import ModelError
from slotrae.evaluation.inception import load_inception
from slotrae.nn import perceptual
from slotrae.nn.backbone import BACKBONES, REVISIONS, load_backbone
from slotrae.runtime.downloads import download_file
from slotrae.runtime.weight_files import read_state_dict


def require_file(repo_id, filename, revision):
    try:
        return download_file(repo_id, filename, revision)
    except ModelError as error:
        pytest.skip(str(error))


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@pytest.fixture(scope="module")
def astronaut():
    return torch.from_numpy(data.astronaut()[:256, :256]).permute(2, 0, 1)[None] / 255


def test_lpips_with_its_real_weights_gives_the_reference_value(astronaut):
    require_file(*perceptual.TRUNK)
    distance = perceptual.LPIPS.from_pretrained()(astronaut, astronaut.roll(2, -1))
    assert distance.item() == pytest.approx(0.1132, abs=2e-4)  # from the lpips package


def test_resnet_distance_with_its_real_weights_equals_timm(astronaut):
    import timm

    reference = timm.create_model("resnet18", checkpoint_path=require_file(*perceptual.RESNET)).eval()
    mean, std = (torch.tensor(reference.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    actual = perceptual.ResNetDistance.from_pretrained().embed(astronaut)[-1]
    torch.testing.assert_close(actual, reference.forward_features((astronaut - mean) / std))


def test_the_default_backbone_with_its_real_weights_gives_the_released_features(astronaut):
    name = "dinov2-small-registers"
    require_file(f"timm/{BACKBONES[name]}", "model.safetensors", REVISIONS[name])
    features = load_backbone(name)(astronaut[..., :224, :224])
    assert features[0, 100, :4].tolist() == pytest.approx([0.394, -0.671, 0.2273, 0.4775], abs=1e-3)


def test_inception_loads_its_real_file():
    if not Path(torch.hub.get_dir(), "checkpoints", Path(fidelity.URL_INCEPTION_V3).name).exists():
        pytest.skip("the Inception weights are not installed; one evaluation with FID downloads them")
    assert load_inception(torch.device("cpu"))(torch.rand(1, 3, 32, 32)).shape == (1, 2048)


def test_inception_downloads_verifies_and_loads_a_pre_zip_file(tmp_path, monkeypatch, capsys):
    torch.save({}, empty := io.BytesIO())
    with monkeypatch.context() as patch:
        patch.setattr(fidelity.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        expected = fidelity.FeatureExtractorInceptionV3("random", ["2048"], io.BytesIO(empty.getvalue()))
    path = save_legacy(expected.state_dict(), tmp_path / "weights-00000000.pth")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(fidelity, "URL_INCEPTION_V3", path.as_uri())
    with pytest.raises(ModelError, match="invalid hash"):
        load_inception(torch.device("cpu"))

    path = path.rename(tmp_path / f"weights-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    monkeypatch.setattr(fidelity, "URL_INCEPTION_V3", path.as_uri())
    image = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    assert torch.equal(load_inception(torch.device("cpu"))(image / 255), expected(image)[0])
    assert not capsys.readouterr().out


def test_pre_zip_files_keep_dtypes_strides_and_shared_storage(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    expected = OrderedDict(matrix=matrix, transposed=matrix.T, row=matrix[1], half=matrix.half(), count=torch.tensor(7))
    torch.testing.assert_close(read_state_dict(save_legacy(expected, tmp_path / "old.pth")), dict(expected))


@pytest.mark.parametrize("save", [save_legacy, torch.save])
def test_a_callable_in_a_file_is_never_called(tmp_path, save):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    save({"weight": CreatesDirectory()}, tmp_path / "weights.pth")
    with pytest.raises(ModelError, match="cannot read weights"):
        read_state_dict(tmp_path / "weights.pth")
    assert not (tmp_path / "created").exists()


def test_every_truncation_of_a_pre_zip_file_is_an_error(tmp_path):
    path = save_legacy({"weight": torch.ones(4)}, tmp_path / "weights.pth")
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ModelError):
            read_state_dict(path)
