from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from flicker import measure_clip
from support.shapes import create_shapes_image
from support.videos import BLUE, GREEN, RED, create_colour_model, draw_squares

from slotrae import Scene, SlotRAE, Tracker, tracking
from slotrae.errors import SettingsError
from slotrae.presets import get_preset


@pytest.fixture
def model():
    return create_colour_model()


def test_squares_keep_their_numbers_as_they_pass_each_other(model):
    tracker, observed = Tracker(model), set()
    for left in range(0, 104, 8):
        scene = tracker.step(draw_squares((RED, left, 4), (BLUE, 104 - left, 36)))
        observed.add((scene.at(left + 12, 16), scene.at(116 - left, 48), scene.at(64, 32)))
    assert len(observed) == 1 and len(set(*observed)) == 3 and tracker.shot == 0


def test_an_object_that_enters_gets_a_new_number_even_where_another_just_left(model):
    tracker = Tracker(model)
    first, second = (tracker.step(draw_squares((RED, 8, 8), (colour, 80, 24))) for colour in (BLUE, GREEN))
    assert second.at(20, 20) == first.at(20, 20) and second.at(60, 60) == first.at(60, 60)
    assert second.at(92, 36) not in first.numbers and first.at(92, 36) not in second.numbers


@pytest.mark.parametrize(
    ("missing_frame_count", "keeps_number"),
    [(tracking.MAX_MISSING_FRAMES, True), (tracking.MAX_MISSING_FRAMES + 1, False)],
)
def test_a_number_survives_max_missing_frames(model, missing_frame_count, keeps_number):
    both, tracker = draw_squares((RED, 8, 8), (BLUE, 80, 24)), Tracker(model)
    scenes = [tracker.step(frame) for frame in (both, *[draw_squares((RED, 8, 8))] * missing_frame_count, both)]
    assert (scenes[-1].at(92, 36) == scenes[0].at(92, 36)) == keeps_number


@pytest.mark.parametrize(
    "after", [draw_squares((BLUE, 8, 8), ground=(250, 250, 120)), draw_squares((RED, 8, 8), size=(64, 96))]
)
def test_a_cut_resets_the_tracks(model, after):
    tracker = Tracker(model)
    first, second = tracker.step(draw_squares((RED, 8, 8))), tracker.step(after)
    assert tracker.shot == 1 and not set(first.numbers) & set(second.numbers)
    assert torch.equal(second.masks, model.encode(after).masks)


def test_slot_numbers_wrap_around(model, monkeypatch):
    monkeypatch.setattr(tracking, "SLOT_NUMBER_COUNT", 7)
    tracker, frames = Tracker(model, slots=2), [draw_squares((RED, 8, 8)), draw_squares((RED, 8, 8), size=(64, 96))]
    *_, scene = (tracker.step(frame) for frame in frames * 2)
    assert scene.numbers == (0, 6) == tuple(scene.labels.unique().tolist())
    red = scene.at(20, 20)
    assert scene.masks[scene.numbers.index(red), 4, 4] > 0.5
    assert scene.remove(red).labels[20, 20] == -1


@pytest.mark.parametrize(
    ("before", "after", "count"), [(-0.01, 0.015, 2), (0.01, -0.015, 3), (-0.01, 0.025, 3), (0.01, -0.025, 2)]
)
def test_slots_split_and_merge_with_hysteresis(model, monkeypatch, before, after, count):
    def set_cue_distance(distance):
        vectors = torch.tensor([[1, 0, 0], [1 - distance, (1 - (1 - distance) ** 2) ** 0.5, 0], [0, 0, 1]])
        monkeypatch.setattr(
            model.grouper, "compute_cues", lambda _, grid: vectors[None, torch.arange(grid[0] * grid[1]) % 3]
        )

    tracker = Tracker(model, fast=True)
    for offset in (before, after):
        set_cue_distance(0.1 * (3 / 7) ** 0.5 + offset)  # the threshold for a third slot
        scene = tracker.step(draw_squares())
    assert len(scene) == count


def test_a_model_without_clusters_starts_from_the_last_frames_slots():
    config = get_preset("tiny").model
    model = SlotRAE(replace(config, slots=replace(config.slots, start="gaussian", anchor=0, cues=0)), "cpu")
    starts = []
    model.grouper.attention.register_forward_pre_hook(lambda _, inputs: starts.append(inputs[1][0]))
    tracker = Tracker(model)
    first, _ = (tracker.step(draw_squares((RED, left, 8))) for left in (8, 12))
    assert torch.equal(starts[1], first.slots[:, 5 : 5 + config.slots.width])


def test_pairwise_iou_matches_known_values():
    first, second = (F.one_hot(torch.tensor(labels), 3).T.float() for labels in ([0, 0, 1, 1], [0, 1, 1, 1]))
    torch.testing.assert_close(
        tracking.compute_pairwise_iou(first, second), torch.tensor([[1 / 2, 1 / 4, 0], [0, 2 / 3, 0], [0, 0, 0]])
    )


def test_the_benchmark_finds_little_flicker_where_the_masks_follow_the_motion(model):
    metrics = measure_clip(model, create_shapes_image(3, (200, 150))[0], frames=6, slots=3, key_frame_interval=1)
    assert metrics["carried"]["flicker"] < 2 and metrics["carried"]["slots"] == 3


def test_a_scene_with_large_slot_numbers_round_trips(tiny_model, tmp_path):
    scene = tiny_model.encode(create_shapes_image(0)[0])
    numbers = tuple(200 + number for number in scene.numbers)
    replace(scene, numbers=numbers, encoded_slot_count=204, cached_layout=scene.layout + 200).save(
        tmp_path / "late.scene"
    )
    assert torch.equal(Scene.load(tmp_path / "late.scene").labels, scene.labels + 200)


def count_zoomed_passes(tracker, frames):
    sizes = []
    with tracker.model.features.backbone.register_forward_hook(lambda _, inputs, output: sizes.append(output.shape[1])):
        scenes = [tracker.step(frame) for frame in frames]
    return sizes.count(scenes[0].masks[0].numel()), scenes


@pytest.mark.parametrize(("interval", "expected_count"), [(1, 7), (3, 3), (8, 1)])
def test_the_second_pass_runs_once_in_each_key_frame_interval(model, interval, expected_count):
    frames = [draw_squares((RED, left, 8)) for left in range(0, 28, 4)]
    count, scenes = count_zoomed_passes(Tracker(model, key_frame_interval=interval), frames)
    assert count == expected_count
    actual, expected = (scene.labels == scene.at(36, 20) for scene in (scenes[-1], model.encode(frames[-1])))
    assert (actual != expected).sum() < 0.05 * expected.sum()


def test_a_change_of_much_of_the_frame_makes_it_a_key_frame(model):
    frames = [draw_squares((BLUE, 0, 0)), draw_squares((BLUE, 0, 0))]
    frames[1].paste(RED, (78, 0, 128, 64))
    tracker = Tracker(model)
    assert count_zoomed_passes(tracker, frames)[0] == 2 and tracker.shot == 0


def test_an_invalid_key_frame_interval_is_rejected(model):
    with pytest.raises(SettingsError, match="key_frame_interval=0"):
        Tracker(model, key_frame_interval=0)
