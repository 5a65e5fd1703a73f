"""What earlier releases wrote must still open. `write_fixtures` makes the newest format's files."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.training import call_after_step, run_short_training, write_blurred_images
from torch.nn.utils import parameters_to_vector

import slotrae
from slotrae.training.run_directory import FORMAT_VERSION, RunDirectory
from slotrae.training.settings import resolve_settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = range(1, FORMAT_VERSION + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_model_opens_and_renders(version):
    model = slotrae.SlotRAE.from_pretrained(FIXTURES / f"format-{version}/model", "cpu")
    scene = model.encode(FIXTURES / f"format-{version}/photos/000.png")
    assert len(scene) == 4 and model.render(scene).size == (48, 48)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_resumes_to_its_end(version, tmp_path):
    directory = shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy")
    run = RunDirectory(directory / "run")
    request, before = json.loads((run.directory / "run.json").read_text())["request"], run.read_log_entries()
    settings = {name: value for name, value in request.items() if "." in name}  # the preset may have moved on
    model = slotrae.train(directory / "photos", run.directory, preset="tiny", settings=settings, device="cpu")
    assert model.provenance["finished"] and run.read_log_entries()[: len(before)] == before
    assert [(entry["stage"], entry["step"]) for entry in run.read_log_entries()[len(before) :]] == [
        ("slots", 6),
        ("polish", 3),
    ]


def test_the_files_of_release_0_1_give_that_releases_results(tmp_path, monkeypatch):
    """Commit 12fd766 wrote them, under SLOTRAE_PRECISION=float32; `model` is the same run, uninterrupted."""
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")
    directory = shutil.copytree(FIXTURES / "release-0.1", tmp_path / "copy")
    expected = load_file(directory / "expected.safetensors")
    model = slotrae.SlotRAE.from_pretrained(directory / "model", "cpu")
    torch.testing.assert_close(model.encode(directory / "photos/000.png").slots, expected["slots"], atol=1e-4, rtol=0)

    run = RunDirectory(directory / "run")
    assert run.read_checkpoint()[:2] == ("slots", 3) and list(run.directory.glob("features-v1-*"))
    settings = {name: value for name, value in run.read_record().request.items() if "." in name}
    resumed = slotrae.train(directory / "photos", run.directory, preset="tiny", settings=settings, device="cpu")
    assert resumed.config.features.version == model.config.features.version == 1
    assert resolve_settings("tiny", None, {}).model.features.version == 2
    assert resumed.provenance["finished"] and not list(run.directory.glob("features-*"))
    actual, final = (
        parameters_to_vector(t for _, t in sorted(each.get_weights().items())) for each in (resumed, model)
    )
    assert (actual - final).norm() < 0.002 * final.norm()  # the release rounded its features to float16


def write_fixtures():
    """PYTHONPATH=tests python -m training.test_formats"""
    directory = FIXTURES / f"format-{FORMAT_VERSION}"
    shutil.rmtree(directory, ignore_errors=True)
    images = write_blurred_images(directory / "photos", 3)
    settings = {"slots.width": 8, "slots.cues": 4, "slots.glimpse": 2, "slots.glimpse_channels": 1}
    settings |= {"generator.width": 8, "generator.depth": 1, "pixel_decoder.width": 8, "pixel_decoder.channels": 1}
    run_short_training(images, directory / "model", settings)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_step(patch, "slots", 3, lambda _: os.kill(os.getpid(), signal.SIGINT))
        run_short_training(images, directory / "run", settings)
    for path in [*directory.glob("model/*"), *directory.glob("run/*")]:
        is_run_file = path.parent.name == "run" and path.name in ("run.json", "checkpoint.safetensors", "log.jsonl")
        if not (is_run_file or path.name in ("config.json", "model.safetensors")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    write_fixtures()
