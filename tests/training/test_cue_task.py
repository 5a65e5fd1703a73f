"""The cues stage on pasted scenes."""

import os
import signal

import pytest
import torch
from support.shapes import write_shapes
from support.training import assert_same_weights, call_after_step, run_distributed, run_short_training

import slotrae
from slotrae.data.augmentation import AugmentedViews
from slotrae.data.photos import find_photos
from slotrae.errors import SettingsError
from slotrae.nn.cues import CueNetwork
from slotrae.nn.features import FeatureSpace
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.pseudo_labeler import PseudoLabeler
from slotrae.training.run_directory import RunDirectory
from slotrae.training.scene_composer import PASTED_OBJECTNESS
from slotrae.training.scene_loader import SceneLoader

pytestmark = pytest.mark.usefixtures("offline_training")

SCENE_SETTINGS = {"training.cue_scenes": 20, "training.cue_steps": 3, "training.rate": 1e-3, "features.grid": 8}


@pytest.fixture(scope="module")
def initial_run(offline_training, shapes_directory, tmp_path_factory):
    run_short_training(shapes_directory, directory := tmp_path_factory.mktemp("initial"))
    return directory


@pytest.fixture(scope="module")
def initial_model(initial_run):
    return slotrae.SlotRAE.from_pretrained(initial_run, "cpu")


def test_cached_masks_cover_the_objects_in_the_tokens(shapes_directory, initial_model, tmp_path):
    loader = FeatureLoader(initial_model, AugmentedViews(find_photos(shapes_directory), 8))
    loader.cache_path = tmp_path
    scenes = SceneLoader(loader, PseudoLabeler(initial_model.features))
    scenes.cache_scenes(16, 12)
    tokens, grid, masks, objectness = scenes.read_scenes(list(range(16)))
    torch.testing.assert_close(masks.sum(1), torch.ones(16, 64))
    colors = torch.nn.functional.avg_pool2d(initial_model.features.get_thumbnail(tokens, grid), 2).flatten(2)
    is_colored = colors.amax(1) > 0.5
    pasted_coverage = (masks * (objectness == PASTED_OBJECTNESS)[..., None]).sum(1)
    assert is_colored.float().mean() < 0.5 and is_colored[pasted_coverage > 0.9].float().mean() > 0.9


@pytest.mark.parametrize("is_tuning", [False, True])
def test_an_interrupted_run_resumes_exactly_without_its_cache(shapes_directory, initial_run, tmp_path, is_tuning):
    options = {"settings": SCENE_SETTINGS, "init": initial_run if is_tuning else None}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_step(patch, "cues", 9, lambda _: os.kill(os.getpid(), signal.SIGINT))
        run_short_training(shapes_directory, tmp_path / "resumed", cache=tmp_path / "cache", **options)
    resumed, expected = (run_short_training(shapes_directory, tmp_path / name, **options) for name in ("resumed", "b"))
    assert_same_weights(resumed, expected)


def test_processes_share_the_scenes_and_get_the_same_cues(shapes_directory, tmp_path):
    def train(name):
        return run_short_training(shapes_directory, tmp_path / name, SCENE_SETTINGS | {"training.stages": "cues"})

    assert run_distributed(2, lambda _: train("distributed"), tmp_path) == [0, 0]
    assert_same_weights(train("distributed"), train("single"), tolerance=2e-4)


def test_a_second_run_reads_the_scenes_from_the_cache(shapes_directory, initial_run, tmp_path, monkeypatch):
    options = {
        "settings": SCENE_SETTINGS | {"training.stages": "cues"},
        "init": initial_run,
        "cache": tmp_path / "cache",
    }
    expected = run_short_training(shapes_directory, tmp_path / "first", **options)
    monkeypatch.setattr(FeatureSpace, "extract", None)
    assert_same_weights(run_short_training(shapes_directory, tmp_path / "second", **options), expected)


@pytest.mark.parametrize("length", [{"steps": 1}, {"steps": None, "minutes": 0.01}], ids=str)
def test_a_short_run_on_one_image_composes_few_scenes(tmp_path, length):
    images, cache = write_shapes(tmp_path / "images", 1), tmp_path / "cache"
    model = run_short_training(images, tmp_path / "run", {"training.cue_scenes": 4000}, cache=cache, **length)
    [scene_file] = cache.glob("*/scenes-*.features")
    assert model.provenance["finished"] and int(scene_file.name.split("-")[1]) <= 50


def test_only_the_selected_stages_run_and_init_does_not_inherit_them(
    shapes_directory, initial_run, initial_model, tmp_path
):
    first = run_short_training(shapes_directory, tmp_path / "first", {"training.stages": "cues"}, init=initial_run)
    before, after = initial_model.get_weights(), first.get_weights()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all(name.startswith("grouper.cue_network.") for name in changed)
    slotrae.train(shapes_directory, tmp_path / "second", init=tmp_path / "first", device="cpu")
    steps = RunDirectory(tmp_path / "second").read_record().plan.steps
    assert (steps["pixels"], steps["slots"], steps["polish"]) == (3, 6, 3)


def test_an_unknown_stage_is_rejected(shapes_directory, tmp_path):
    with pytest.raises(SettingsError, match=r"training\.stages=cue is invalid; expected some of pixels,cues,"):
        run_short_training(shapes_directory, tmp_path, {"training.stages": "cue"})


def test_init_adds_a_center_head_and_does_not_remove_one(shapes_directory, initial_run, tmp_path):
    settings = SCENE_SETTINGS | {"slots.cue_centers": True, "training.stages": "cues", "training.cue_steps": 10}
    run_short_training(shapes_directory, tmp_path / "added", settings | {"training.rate": 1e-2}, init=initial_run)
    first, *_, last = RunDirectory(tmp_path / "added").read_log_entries()
    assert last["center"] < 0.7 * first["center"]
    with pytest.raises(SettingsError, match=r"slots\.cue_centers was True, now False"):
        run_short_training(shapes_directory, tmp_path / "removed", init=tmp_path / "added")


def test_an_untrained_center_head_does_not_change_the_pseudo_labels(initial_model):
    network, grown = initial_model.grouper.cue_network, CueNetwork(initial_model.features.width, 16, has_centers=True)
    grown.load_state_dict(network.state_dict(), strict=False)
    tokens = initial_model.extract_tokens(torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
    expected, actual = (
        PseudoLabeler(initial_model.features, each).predict_masks(tokens.flatten(1, 2), (8, 8), 4)
        for each in (network, grown)
    )
    assert torch.equal(actual, expected)
