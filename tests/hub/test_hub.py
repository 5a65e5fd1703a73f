"""Saving, loading and sharing models. The hub is a mock or a cache made here: no test may open a connection."""

import errno
import json
import shutil
import socket
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import timm
import torch
from huggingface_hub import ModelCard, constants
from hypothesis import given, settings
from safetensors.torch import save, save_file
from support.mutations import mutated_json

from slotrae import SlotRAE
from slotrae.config import ModelConfig, PixelDecoderConfig
from slotrae.errors import ModelError, OutputError, SettingsError
from slotrae.hub import storage
from slotrae.nn.backbone import BACKBONES, REVISIONS
from slotrae.nn.published_decoder import PublishedDecoder
from slotrae.presets import get_preset
from slotrae.runtime.downloads import download_file

FILES = {"config.json", "model.safetensors", "README.md"}


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    def fail_on_connection(*arguments, **options):
        pytest.fail("attempted a network connection")

    monkeypatch.setattr(socket, "getaddrinfo", fail_on_connection)
    monkeypatch.setattr(socket.socket, "connect", fail_on_connection)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "usual-cache"))
    monkeypatch.chdir(tmp_path)


def create_model(seed=0, **overrides):
    torch.manual_seed(seed)
    return SlotRAE(get_preset("tiny").with_overrides(overrides).model, "cpu")


def assert_loads_model(source, model, **options):
    loaded = SlotRAE.from_pretrained(source, "cpu", **options)
    assert loaded.config == model.config
    torch.testing.assert_close(loaded.get_weights(), model.get_weights(), atol=0, rtol=0)


def create_snapshot(cache, repo_id, revision="main", commit="a" * 40):
    """Create and return the directory of a revision in the hub's cache."""
    root = Path(cache, "models--" + repo_id.replace("/", "--"))
    for directory in (root / "refs", root / "snapshots" / commit):
        directory.mkdir(parents=True, exist_ok=True)
    (root / "refs" / revision).write_text(commit)
    return root / "snapshots" / commit


@pytest.fixture
def api(monkeypatch):
    """A hub of one repository, kept in the directory `remote`, that checks each call's signature."""

    def upload(folder_path, **options):
        shutil.copytree(folder_path, "remote", dirs_exist_ok=True)
        return SimpleNamespace(commit_url="the commit")

    api_class = create_autospec(huggingface_hub.HfApi)
    api = api_class.return_value
    api.api_class = api_class
    api.create_repo.return_value = SimpleNamespace(repo_id="me/slots")
    api.file_exists.side_effect = lambda repo_id, name, revision: Path("remote", name).exists()
    api.hf_hub_download.side_effect = lambda repo_id, name, revision: f"remote/{name}"
    api.upload_folder.side_effect = upload
    monkeypatch.setattr(huggingface_hub, "HfApi", api_class)
    return api


def test_card_has_the_hubs_metadata_and_no_local_path(tmp_path):
    model = create_model()
    model.provenance = {"photos": 6133, "init": str(tmp_path), "data": str(tmp_path)}
    for backbone, base in [("dinov2-small", f"timm/{BACKBONES['dinov2-small']}"), (str(tmp_path), None)]:
        model.config = replace(model.config, features=replace(model.config.features, backbone=backbone))
        model.save_pretrained(tmp_path / "model")
        card = ModelCard.load(tmp_path / "model/README.md")
        assert (card.data.library_name, card.data.base_model) == ("slotrae", base)
        assert "6133" in card.text and tmp_path.name not in card.content


@pytest.mark.parametrize("edit", [lambda text: "Mine.", lambda text: text.replace("Splits", "Cuts"), "{}More.".format])
def test_user_edited_card_is_kept_locally_and_on_hub(api, edit):
    model = create_model()
    model.save_pretrained("model", push_to_hub=True)
    for card in (Path("model/README.md"), Path("remote/README.md")):
        card.write_text(edited_text := edit(card.read_text()))
        model.save_pretrained("model")
        model.push_to_hub("me/slots")
        assert card.read_text() == edited_text


def test_pushed_model_loads_again_and_every_option_reaches_the_hub(api):
    model, commit = create_model(), {"revision": "v2", "create_pr": True, "commit_message": "Better"}
    assert model.push_to_hub("slots", token="made-up", private=True, **commit) == "the commit"
    api.api_class.assert_called_once_with(token="made-up")
    api.create_repo.assert_called_once_with("slots", private=True, exist_ok=True)
    api.create_branch.assert_called_once_with("me/slots", branch="v2", exist_ok=True)
    assert api.upload_folder.call_args.kwargs.items() >= (commit | {"repo_id": "me/slots"}).items()
    assert_loads_model("remote", model)


def test_save_with_push_uploads_user_card_and_no_other_file(api):
    Path("model").mkdir()
    for name in ("README.md", "notes.txt"):
        Path("model", name).write_text("Mine.")
    create_model().save_pretrained("model", push_to_hub=True, repo_id="me/slots")
    assert {file.name for file in Path("remote").iterdir()} == FILES
    assert Path("remote/README.md").read_text() == "Mine."


def test_failed_push_reports_cause(api):
    model = create_model()
    with pytest.raises(SettingsError, match="no option privat;"):
        model.push_to_hub("me/slots", privat=True)
    with pytest.raises(SettingsError, match="add push_to_hub=True"):
        model.save_pretrained("model", repo_id="me/slots")
    api.create_repo.side_effect = OSError("401 Unauthorized")
    with pytest.raises(ModelError, match=r"401 Unauthorized.*hf auth login"):
        model.push_to_hub("me/slots")
    model.save_pretrained("backbone")
    model.config = replace(model.config, features=replace(model.config.features, backbone="backbone"))
    with pytest.raises(ModelError, match="needs backbone, which is a local path"):
        model.push_to_hub("me/slots")
    assert api.create_repo.call_count == 1 and not api.upload_folder.called


def test_download_options_reach_the_hub(monkeypatch):
    create_model().save_pretrained(commit := "c" * 40)
    download = create_autospec(huggingface_hub.hf_hub_download, side_effect=lambda _, name, **__: f"{commit}/{name}")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    options = {"token": "made-up", "cache_dir": "cache", "force_download": True}
    assert_loads_model("me/slots", create_model(), revision="v2", **options)
    assert [call.kwargs["revision"] for call in download.call_args_list] == ["v2", commit]
    assert all(call.kwargs.items() >= options.items() for call in download.call_args_list)


def test_access_options_reach_the_backbone_and_the_published_decoder(offline_backbones, monkeypatch):
    overrides = {"features.backbone": "dinov2-small-registers", "pixel_decoder.published": "rae-dinov2-small"}
    create_model(**overrides).save_pretrained("model")
    download = create_autospec(huggingface_hub.hf_hub_download, return_value="missing")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("slotrae.nn.backbone.download_file", download_file)
    options = {"token": "made-up", "cache_dir": "cache", "local_files_only": False}
    model = SlotRAE.from_pretrained("model", "cpu", revision="v2", **options)
    model.features.load_backbone()  # as `export` does
    with pytest.raises(ModelError, match="cannot read weights from missing"):
        model.decode([torch.zeros(4, 4, model.features.width)])
    pinned = "c04b5193082a8d5b0c4856c7937384a48136c5de"
    assert [call.kwargs["revision"] for call in download.call_args_list] == [pinned, pinned, None]
    assert all(call.kwargs.items() >= options.items() for call in download.call_args_list)
    model.save_pretrained("again")
    assert not any(b"made-up" in file.read_bytes() for file in Path("again").iterdir())


def test_local_files_only_holds_for_a_decoder_that_is_loaded_later():
    model = create_model()
    model.save_pretrained("backbone")  # any directory with weights, so that the decoder accepts the recipe
    recipe = replace(model.config.features, backbone="backbone")
    config = PixelDecoderConfig("rae-dinov2-small")
    decoder = PublishedDecoder(config, recipe, 24, lambda tokens: tokens, {"local_files_only": True})
    with pytest.raises(ModelError, match="not cached, and local_files_only"):
        decoder.load(model.device)


def test_hub_id_loads_although_its_owner_is_also_a_local_directory():
    create_model().save_pretrained(create_snapshot("cache", "me/mine"))
    Path("me").mkdir()
    assert_loads_model("me/mine", create_model(), cache_dir="cache", local_files_only=True)


def test_each_cached_revision_loads_without_the_network():
    options = {"cache_dir": "cache", "local_files_only": True}
    for seed, revision in enumerate(["main", "v2"]):
        create_model(seed).save_pretrained(create_snapshot("cache", "me/slots", revision, str(seed) * 40))
    assert_loads_model("me/slots", create_model(0), **options)
    assert_loads_model("me/slots", create_model(1), revision="v2", **options)
    with pytest.raises(ModelError, match="no model directory me/slots; as a hub id: cannot download"):
        SlotRAE.from_pretrained("me/slots", revision="v3", **options)


@pytest.mark.parametrize(("backbone", "cache_dir"), [("dinov2-small", None), ("dinov2-small-registers", "cache")])
def test_cached_backbone_loads_without_network_access(monkeypatch, backbone, cache_dir):
    network = timm.create_model(name := BACKBONES[backbone], depth=1)
    with monkeypatch.context() as patch:
        patch.setattr("slotrae.nn.backbone.download_file", lambda *_: Path("unused"))
        patch.setattr("slotrae.nn.backbone.read_state_dict", lambda _: network.state_dict())
        model = create_model(**{"features.backbone": backbone})
    model.save_pretrained("model")
    with pytest.raises(ModelError, match="not cached, and local_files_only"):
        SlotRAE.from_pretrained("model", cache_dir=cache_dir, local_files_only=True)
    directory = create_snapshot(
        cache_dir or constants.HF_HUB_CACHE, f"timm/{name}", commit=REVISIONS.get(backbone, "a" * 40)
    )
    save_file(network.state_dict(), directory / "model.safetensors")
    loaded = SlotRAE.from_pretrained("model", "cpu", cache_dir=cache_dir)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("write", ["write_text", "write_bytes"], ids=["settings", "weights"])
def test_old_model_survives_a_full_disk(monkeypatch, write):
    def fill_disk(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    create_model().save_pretrained("model")
    monkeypatch.setattr(Path, write, fill_disk)
    with pytest.raises(OutputError, match="No space"):
        create_model(1, **{"slots.iterations": 1}).save_pretrained("model")
    assert {file.name for file in Path("model").iterdir()} == FILES
    assert_loads_model("model", create_model())


def test_save_interrupted_between_files_leaves_new_model_loadable(monkeypatch, caplog):
    create_model().save_pretrained("model")
    new, rename = create_model(1, **{"slots.iterations": 1}), Path.move
    monkeypatch.setattr(Path, "move", lambda path, to: None if to.name == storage.CONFIG_FILE else rename(path, to))
    new.save_pretrained("model")
    assert_loads_model("model", new)
    assert "is left from another model" in caplog.text


def test_edited_config_takes_effect(caplog):
    create_model().save_pretrained("model")
    record = json.loads(Path("model/config.json").read_text())
    record["model"]["diffusion"]["steps"] = 9
    Path("model/config.json").write_text(json.dumps(record))
    assert storage.read_config(Path("model"))[0].diffusion.steps == 9 and not caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", b'{"architecture": "vit"}'),
        ("config.json", b'{"format_version": 1}'),
        ("config.json", b"// not JSON"),
        ("model.safetensors", save({"weight": torch.ones(1)})),
    ],
)
def test_foreign_file_is_not_overwritten(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(ModelError, match=f"{name} is not slotrae's"):
        create_model().save_pretrained(".")
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {name: content}


def test_saving_below_a_file_raises_output_error():
    Path("file").touch()
    with pytest.raises(OutputError, match="not a directory"):
        create_model().save_pretrained("file/model")


def test_weights_with_zeroed_bytes_are_refused():
    create_model().save_pretrained("model")
    content = bytearray(Path("model", storage.WEIGHTS_FILE).read_bytes())
    content[-4096:] = bytes(4096)
    Path("model", storage.WEIGHTS_FILE).write_bytes(content)
    with pytest.raises(ModelError, match="do not match their SHA-256"):
        SlotRAE.from_pretrained("model")


def test_saving_after_compile_writes_the_unrounded_weights(monkeypatch):
    monkeypatch.setattr("slotrae.runtime.devices.get_compute_dtype", lambda _: torch.bfloat16)
    monkeypatch.setattr("slotrae.runtime.compilation.compile_with_cuda_graphs", lambda _: None)
    model = create_model()
    model.save_pretrained("before")
    for _ in range(2):
        model.compile()
        assert model.generator.out.weight.dtype == torch.bfloat16
        model.save_pretrained("after")
        assert Path("after", storage.WEIGHTS_FILE).read_bytes() == Path("before", storage.WEIGHTS_FILE).read_bytes()


def test_truncated_weights_are_rejected():
    create_model().save_pretrained("model")
    content = Path("model", storage.WEIGHTS_FILE).read_bytes()
    for byte_count in (0, 5, 100, len(content) // 2, len(content) - 1):
        Path("model", storage.WEIGHTS_FILE).write_bytes(content[:byte_count])
        with pytest.raises(ModelError, match=r"model\.safetensors is missing or corrupt"):
            SlotRAE.from_pretrained("model")


@pytest.mark.parametrize("replaced", [storage.CONFIG_FILE, storage.WEIGHTS_FILE])
def test_either_file_in_a_newer_format_is_refused(monkeypatch, replaced):
    create_model().save_pretrained("model")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", storage.FORMAT_VERSION + 1)
        create_model().save_pretrained("newer")
    shutil.copy(Path("newer", replaced), "model")
    with pytest.raises(ModelError, match="upgrade slotrae"):
        SlotRAE.from_pretrained("model")


@settings(max_examples=100)
@given(mutated_json(json.loads((storage.STARTER_DIRECTORY / storage.CONFIG_FILE).read_text())))
def test_any_config_gives_valid_settings_or_model_error(record):
    with tempfile.TemporaryDirectory() as name:
        Path(name, storage.CONFIG_FILE).write_text(json.dumps(record))
        try:
            config, provenance = storage.read_config(Path(name))
            assert isinstance(config, ModelConfig) and isinstance(provenance, dict)
        except ModelError as error:
            assert storage.CONFIG_FILE in str(error)
