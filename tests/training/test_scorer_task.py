import pytest
import torch
from support.shapes import create_shapes_image
from support.training import assert_same_weights, call_after_step, run_short_training

from slotrae import SlotRAE

SETTINGS = {"slots.scorer": True, "training.scorer_steps": 1, "features.grid": 8}


def test_the_scorer_is_added_to_a_model_learns_and_is_stored(shapes_directory, tmp_path):
    run_short_training(shapes_directory, tmp_path / "without", {"features.grid": 8})
    settings = SETTINGS | {"training.scorer_steps": 8}
    model = run_short_training(shapes_directory, tmp_path / "with", settings, init=tmp_path / "without")
    image, labels = create_shapes_image(100, objects=1)
    scene = model.encode(image)
    instances = SlotRAE.from_pretrained(tmp_path / "with", "cpu").find_instances(scene, 0)
    assert instances[0].mask.numpy()[labels > 0].mean() > 0.8 and instances[0].mask.numpy()[labels == 0].mean() < 0.1
    assert [each.score for each in model.find_instances(scene, 0)] == [each.score for each in instances]
    with torch.no_grad():
        model.scorer.mlp[-1].weight.neg_(), model.scorer.mlp[-1].bias.neg_()
    assert model.find_instances(scene, 0)[0].box != instances[0].box


@pytest.mark.parametrize("scene_count", [0, 10])
def test_a_resumed_stage_gives_the_same_weights(scene_count, shapes_directory, tmp_path, monkeypatch):
    def interrupt(trainer):
        raise KeyboardInterrupt

    settings = SETTINGS | {"training.cue_scenes": scene_count}
    expected = run_short_training(shapes_directory, tmp_path / "whole", settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("slotrae.training.loop._SAVE_INTERVAL_SECONDS", -1)
        call_after_step(patch, "scorer", 2, interrupt)
        run_short_training(shapes_directory, tmp_path / "resumed", settings)
    assert_same_weights(run_short_training(shapes_directory, tmp_path / "resumed", settings), expected)
    assert expected.scorer.probe.any()
