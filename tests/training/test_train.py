import json
import math
import shutil

import pytest
import timm
import torch
from support.shapes import create_shapes_image, write_shapes
from support.training import call_after_step
from timm.models._hub import save_for_hf

import slotrae
from slotrae.errors import ModelError, SettingsError, TrainingError
from slotrae.nn.features import FeatureSpace
from slotrae.training import loop
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.run_directory import RunDirectory


def train(images, out, **options):
    return slotrae.train(images, out, **{"preset": "tiny", "steps": 14, "device": "cpu"} | options)


def get_logged_steps(directory):
    return [(entry["stage"], entry["step"]) for entry in RunDirectory(directory).read_log_entries()]


def test_a_run_leaves_a_model_a_log_previews_and_a_plot_but_no_cache(tiny_run):
    files = {path.name for path in tiny_run.iterdir()} - {"run.lock"}
    assert files == {
        "config.json",
        "model.safetensors",
        "checkpoint.safetensors",
        "run.json",
        "log.jsonl",
        "loss.png",
        "sheets",
    }
    entries = [entry for entry in RunDirectory(tiny_run).read_log_entries() if entry["stage"] == "slots"]
    assert entries[-1]["step"] == 300 and entries[-1]["loss"] < entries[0]["loss"] / 2
    assert (tiny_run / "sheets" / "slots-0000300.jpg").is_file()


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SAVE_INTERVAL_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="not finite by step 3"):
        call_after_step(patch, "slots", 2, lambda trainer: trainer.parameters[0].register_hook(lambda g: g * torch.nan))
        train(shapes_directory, tmp_path, steps=4)
    assert RunDirectory(tmp_path).read_checkpoint().step == 2
    assert all(weight.isfinite().all() for weight in slotrae.SlotRAE.from_pretrained(tmp_path).get_weights().values())
    train(shapes_directory, tmp_path, steps=4)
    slots = [("slots", step) for step in (1, 2, 3, 4)]
    assert get_logged_steps(tmp_path) == [("pixels", 1), ("pixels", 2), ("cues", 1), *slots, ("polish", 1)]


def test_other_settings_or_images_are_rejected_by_name(tmp_path):
    images, out = write_shapes(tmp_path / "images", 4), tmp_path / "run"
    before = train(images, out, steps=2).get_weights()
    with pytest.raises(TrainingError, match=r"slots\.count was 4, now 5; training\.seed was 0, now 3"):
        train(images, out, steps=2, seed=3, settings={"slots.count": 5})
    moved = shutil.copytree(images, tmp_path / "moved")
    torch.testing.assert_close(train(moved, out, steps=2).get_weights(), before, atol=0, rtol=0)
    create_shapes_image(99)[0].save(images / "000.png")
    with pytest.raises(TrainingError, match="photos was 4 files"):
        train(images, out, steps=2)


def test_minutes_become_a_step_count_once(shapes_directory, tmp_path):
    first = train(shapes_directory, tmp_path / "timed", steps=None, minutes=0.03)
    plan = json.loads((tmp_path / "timed" / "run.json").read_text())["plan"]
    assert first.provenance["steps"] == plan["steps"]["slots"] >= 1
    for name in ("checkpoint.safetensors", "config.json", "model.safetensors"):  # as if killed before the first save
        (tmp_path / "timed" / name).unlink()
    repeated = train(shapes_directory, tmp_path / "timed", steps=None, minutes=0.03)
    torch.testing.assert_close(repeated.get_weights(), first.get_weights(), atol=0, rtol=0)


@pytest.mark.parametrize("decoding", [0.0, 0.1])
def test_the_plan_fills_the_time_given_whatever_decoding_costs(shapes_directory, tmp_path, monkeypatch, decoding):
    monkeypatch.setattr("slotrae.training.plan._time_step", lambda *_: 0.05)
    monkeypatch.setattr(FeatureLoader, "measure_seconds_per_image", lambda _: (decoding, 0.01))
    monkeypatch.setattr("slotrae.training.train.run_stages", lambda *_, **__: None)
    train(shapes_directory, tmp_path, steps=None, minutes=60)
    plan = RunDirectory(tmp_path).read_record().plan
    seconds = 0.05 * sum(plan.steps.values()) + 2 * (plan.steps["pixels"] + plan.steps["polish"]) * decoding
    assert 0.85 < (seconds + plan.views * 48 * (decoding + 0.01)) / 3600 < 1


def test_a_compiled_run_trains_what_an_uncompiled_one_does(shapes_directory, tmp_path, monkeypatch):
    """The GPU code path of planning and training, with a compiler that only traces."""
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")
    monkeypatch.setattr(
        "slotrae.data.augmentation.AugmentedViews.get_grid", lambda *_: (8, 8)
    )  # one shape, to trace once
    options = {"steps": 3, "settings": {"training.optimizer": "adam", "training.rate": 1e-4}}
    plain = train(shapes_directory, tmp_path / "plain", **options)
    monkeypatch.setattr(  # without the fallback, which would hide a tracing error
        "slotrae.runtime.compilation.CompiledFunction",
        lambda function, dynamic, mode=None: torch.compile(function, backend="aot_eager", dynamic=dynamic),
    )
    monkeypatch.setattr("slotrae.runtime.compilation.should_compile", lambda *_: True)
    compiled = train(shapes_directory, tmp_path / "compiled", **options)
    assert RunDirectory(tmp_path / "compiled").read_record().plan.compiled
    torch.testing.assert_close(compiled.get_weights(), plain.get_weights(), atol=2e-5, rtol=0)


def test_a_run_may_live_among_its_images_and_lose_its_checkpoint_once_finished(tmp_path, monkeypatch):
    write_shapes(tmp_path, 3)
    first = train(tmp_path, tmp_path, steps=2)
    (tmp_path / "checkpoint.safetensors").unlink()
    monkeypatch.delattr(loop.Trainer, "train_step")
    torch.testing.assert_close(train(tmp_path, tmp_path, steps=2).get_weights(), first.get_weights(), atol=0, rtol=0)


def test_a_run_that_saved_nothing_takes_new_settings(shapes_directory, tmp_path):
    with pytest.raises(TrainingError, match="not finite"):
        train(shapes_directory, tmp_path, settings={"training.rate": 1e30})
    assert train(shapes_directory, tmp_path, steps=2).provenance["steps"] == 2


def test_init_rejects_settings_that_its_weights_do_not_fit(shapes_directory, tiny_run, tmp_path):
    with pytest.raises(SettingsError, match=r"features\.backbone was tiny, now dinov2"):
        train(shapes_directory, tmp_path, init=tiny_run, preset="dinosaur-mlp")


def test_a_backbone_directory_is_found_from_anywhere_and_may_not_change(shapes_directory, tmp_path, monkeypatch):
    def write_backbone():
        shape = {"depth": 1, "embed_dim": 32, "num_heads": 2}
        network = timm.create_model("vit_small_patch14_dinov2", **shape)
        save_for_hf(network, tmp_path / "backbone", model_args=shape, safe_serialization=True)

    write_backbone()
    monkeypatch.chdir(tmp_path)
    train(shapes_directory, "run", steps=1, settings={"features.backbone": "backbone"})
    monkeypatch.chdir(shapes_directory)
    assert slotrae.SlotRAE.from_pretrained(tmp_path / "run").features.backbone.width == 32
    write_backbone()
    with pytest.raises(ModelError, match="not those that this model was trained on"):
        slotrae.SlotRAE.from_pretrained(tmp_path / "run")


def test_cached_features_are_computed_once_across_steps_and_runs(shapes_directory, tmp_path, monkeypatch):
    extract, batch_sizes = FeatureSpace.extract, []
    monkeypatch.setattr(
        FeatureSpace, "extract", lambda self, pixels: batch_sizes.append(len(pixels)) or extract(self, pixels)
    )
    monkeypatch.setattr("slotrae.training.monitor.TrainingMonitor.write_previews", lambda *_: None)
    for seed in (0, 1):
        train(shapes_directory, tmp_path / str(seed), steps=30, seed=seed, cache=tmp_path / "cache")
    assert sum(batch_sizes) == 2 * 48


def test_init_starts_from_a_models_weights_and_settings(shapes_directory, tiny_run, tiny_model, tmp_path):
    copied = slotrae.train(shapes_directory, tmp_path, init=tiny_run, steps=0, device="cpu")
    torch.testing.assert_close(copied.get_weights(), tiny_model.get_weights(), atol=0, rtol=0)


def test_one_bad_image_is_reported_and_skipped(tmp_path, caplog):
    images = write_shapes(tmp_path / "images", 3)
    (images / "001.png").write_bytes(b"not an image")
    assert train(images, tmp_path / "run", steps=2).provenance["photos"] == 2
    assert "skipped: " in caplog.text and "001.png" in caplog.text


def test_collapsed_slots_raise_a_warning(shapes_directory, tmp_path, caplog):
    frozen = {"slots.anchor": 1e-6, "training.rate": 1e-9}
    train(shapes_directory, tmp_path, steps=2, settings=frozen)
    assert "all slots share every patch; train for longer" in caplog.text


def test_a_directory_holding_a_model_is_left_alone(shapes_directory, tiny_model, tmp_path):
    tiny_model.save_pretrained(tmp_path / "model")
    with pytest.raises(TrainingError, match=r"but no run\.json"):
        train(shapes_directory, tmp_path / "model")


@pytest.mark.parametrize(("settings", "is_frozen"), [({"slots.zoom": 2}, True), ({"training.cue_steps": 1}, False)])
def test_tuning_on_few_images_keeps_the_cues_unless_asked(
    shapes_directory, tiny_run, tiny_model, tmp_path, settings, is_frozen
):
    tuned = slotrae.train(shapes_directory, tmp_path, init=tiny_run, steps=2, settings=settings, device="cpu")
    assert torch.equal(tuned.grouper.cue_network.out.weight, tiny_model.grouper.cue_network.out.weight) == is_frozen


def test_a_small_run_does_not_pass_its_frozen_masks_on(shapes_directory, tiny_run, tmp_path, monkeypatch):
    first = slotrae.train(shapes_directory, tmp_path / "few", init=tiny_run, steps=1, device="cpu")
    monkeypatch.setattr("slotrae.training.settings._MIN_IMAGES_TO_TUNE_CUES", 48)
    second = slotrae.train(shapes_directory, tmp_path / "many", init=tmp_path / "few", steps=2, device="cpu")
    assert not torch.equal(second.grouper.cue_network.out.weight, first.grouper.cue_network.out.weight)


def test_a_run_prints_its_settings_and_logs_attention_entropy(shapes_directory, tmp_path, caplog):
    caplog.set_level("INFO", "slotrae")
    uniform = {"slots.anchor": 1e-6, "training.rate": 1e-9, "training.count_spread": 0, "training.hole_share": 0}
    train(shapes_directory, tmp_path, steps=2, settings=uniform)
    assert "slots.count=4 " in caplog.text and "training.steps=2 " in caplog.text
    (entry,) = (entry for entry in RunDirectory(tmp_path).read_log_entries() if entry["stage"] == "slots")
    assert entry["attention_entropy"] == pytest.approx(math.log(4), abs=1e-3)
    assert entry["loss"] == pytest.approx(entry["diffusion"] + entry["repa"] + entry["anchor"])


def test_the_users_files_in_the_output_directory_are_kept(shapes_directory, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(ModelError, match="not slotrae's"):
        train(shapes_directory, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]
    (tmp_path / "run.json").unlink()
    (tmp_path / "features-v2-notes").mkdir()
    train(shapes_directory, tmp_path, steps=1)
    assert (tmp_path / "features-v2-notes").is_dir()


@pytest.mark.parametrize("settings", [{"training.pixel_steps": "1e308"}, {"training.count_spread": 10**30}], ids=str)
def test_a_setting_that_would_overflow_is_rejected(shapes_directory, tmp_path, settings):
    with pytest.raises(SettingsError, match="less than or equal to"):
        train(shapes_directory, tmp_path, settings=settings)


def test_a_model_too_large_to_allocate_is_a_slotrae_error(shapes_directory, tiny_model, tmp_path, monkeypatch):
    tiny_model.save_pretrained(tmp_path / "model")
    monkeypatch.setattr("slotrae.network.Grouper", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TrainingError, match="CPU ran out of memory"):
        train(shapes_directory, tmp_path / "run")
    with pytest.raises(ModelError, match="cannot build the model"):
        slotrae.SlotRAE.from_pretrained(tmp_path / "model")
