"""A mask becomes one slot, on unedited and edited scenes, with its outline at full resolution."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from support.models import PAPER_LIKE, QueryGrouper, create_random_model
from support.scenes import LEFT_HALF, RIGHT_HALF, SQUARE, create_known_scene
from support.shapes import create_shapes_image

from slotrae import Scene
from slotrae.editing import selection
from slotrae.errors import SettingsError
from slotrae.scene.assignment import assign_slot

SIZE = (128, 96)


def draw_box(size, box):
    mask = torch.zeros(size[::-1], dtype=torch.bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def render_layers(scene):
    return [np.array(layer.render_rgba((0, 0, *scene.photo.size))) for layer in scene.layers]


@pytest.fixture(scope="module")
def model():
    return create_random_model()


@pytest.fixture(scope="module")
def scene(model):
    return model.encode(create_shapes_image(0, SIZE)[0], slots=3)


@pytest.mark.parametrize(
    "create_model",
    [
        create_random_model,
        lambda: create_random_model(PAPER_LIKE),
        lambda: create_random_model(PAPER_LIKE | {"slots.start": "learned", "training.count_spread": 0}),
        lambda: create_random_model(PAPER_LIKE, grouper=QueryGrouper()),
    ],
    ids=["clusters", "gaussian", "learned", "custom"],
)
def test_a_mask_becomes_one_slot_for_each_kind_of_model(create_model):
    model, mask = create_model(), draw_box(SIZE, (11, 20, 50, 63))
    (image := create_shapes_image(0, SIZE)[0]).paste("white", (11, 20, 50, 63))
    scene = model.encode(image)
    selected = model.select(scene, mask=mask.numpy())
    assert torch.equal(selected.mask, mask) and torch.equal(selected.scene.labels == selected.slot, mask)
    assert torch.equal(selected.scene.labels[~mask], scene.labels[~mask]) and not selected.scene.edited
    assert selected.scene.slots.isfinite().all() and selected.scene.slots[-1].any()
    torch.testing.assert_close(selected.scene.masks.sum(0), scene.masks.sum(0), atol=1e-4, rtol=0)
    edited = selected.scene.remove(selected.slot)
    changed = (np.array(model.render(edited)) != np.array(scene.photo)).any(-1)
    assert changed[mask].any() and not changed[~edited.edited_region].any()


@pytest.mark.parametrize("box", [(8, 8, 40, 40), (90, 60, 122, 92), (99, 20, 102, 23)])
def test_the_slot_has_the_position_of_its_mask(model, scene, box):
    selected = model.select(scene, mask=draw_box(SIZE, box))
    centre = (selected.scene.slots[-1, :2] + 1) / 2 * torch.tensor(SIZE)
    assert centre.tolist() == pytest.approx([(box[0] + box[2]) / 2, (box[1] + box[3]) / 2], abs=9)


def test_a_thin_outline_survives_edits_and_the_scene_file_on_a_large_image(model, tmp_path):
    size, mask_image = (1700, 1300), Image.new("1", (1700, 1300))
    ImageDraw.Draw(mask_image).ellipse((201, 203, 407, 388), fill=1)
    ImageDraw.Draw(mask_image).line((300, 300, 300, 901), fill=1)
    mask = torch.from_numpy(np.array(mask_image).astype(np.uint8) > 0)
    image = create_shapes_image(0)[0].resize(size)
    image.paste((255, 140, 0), mask=mask_image)  # in the background's colour, the matte would clear the line
    selected = model.select(model.encode(image, slots=3), mask=mask)
    assert selected.scene.layout.shape < mask.shape
    x, y = selected.scene.centre(selected.slot)
    selected.scene.move(selected.slot, (x + 701, y + 33)).save(tmp_path / "moved.scene")
    moved = Scene.load(tmp_path / "moved.scene")
    assert torch.equal(moved.labels == -1, mask) and moved.edited_region[mask].all()
    assert torch.equal(moved.labels == selected.slot, mask.roll((33, 701), (0, 1)))
    assert moved.at(1001, 900) == selected.slot != moved.at(1002, 900)
    assert moved.edited_region[900, 1001] and render_layers(moved)[0][900, 1001, 3] > 0


boxes = st.tuples(st.integers(0, 55), st.integers(0, 40), st.integers(2, 40), st.integers(2, 40)).map(
    lambda each: (each[0], each[1], each[0] + each[2], each[1] + each[3])
)


@given(st.lists(st.tuples(boxes, st.sampled_from(["keep", "move", "remove"])), min_size=1, max_size=5))
def test_a_selection_changes_only_the_labels_under_its_mask(tmp_path_factory, steps):
    scene = create_known_scene().move((LEFT_HALF, RIGHT_HALF), (60, 20))
    for box, action in steps:
        if not (mask := draw_box((64, 48), box) & (scene.labels != -1)).any():
            continue
        selected, slot = assign_slot(scene, mask)
        assert torch.equal(selected.labels, scene.labels.masked_fill(mask, slot))
        assert torch.equal(selected.vacated_mask, scene.vacated_mask)
        assert np.array_equal(render_layers(selected), render_layers(scene))
        assert sorted(sum(selected.objects, ())) == list(selected.numbers)
        scene = selected
        if action == "move":
            scene = scene.move(slot, (30, 20))
        elif action == "remove" and len(scene) > 1:
            scene = scene.remove(slot)
            assert not (scene.labels == slot).any()
    scene.save(path := tmp_path_factory.mktemp("scenes") / "a.scene")
    assert torch.equal(Scene.load(path).labels, scene.labels) and Scene.load(path).objects == scene.objects


def test_a_covered_slot_is_dropped_and_selecting_it_again_adds_none():
    scene, slot = assign_slot(create_known_scene(), draw_box((64, 48), (6, 6, 26, 26)))
    assert scene.numbers == (0, LEFT_HALF, RIGHT_HALF, slot) and not scene.vacated_mask.any()
    assert assign_slot(scene, scene.labels == slot) == (scene, slot)


def test_a_mask_over_a_vacated_region_selects_only_what_is_visible(model, scene):
    first = model.select(scene, mask=draw_box(SIZE, (10, 10, 40, 40)))
    removed = first.scene.remove(first.slot)
    second = model.select(removed, mask=draw_box(SIZE, (20, 10, 60, 40)))
    assert torch.equal(second.mask, draw_box(SIZE, (40, 10, 60, 40))) and second.scene.edited
    with pytest.raises(SettingsError, match="removed or moved"):
        model.select(removed, mask=first.mask)
    with pytest.raises(SettingsError, match="the slot at 20,20 was removed or moved"):
        model.select(removed, [(20, 20)])


@pytest.mark.parametrize("prompt", [{"points": [(100, 60)]}, {"box": (80, 42, 118, 80)}])
def test_a_prompt_on_a_moved_object_selects_that_object(model, scene, prompt):
    first = model.select(scene, mask=draw_box(SIZE, (10, 10, 40, 40)))
    moved = first.scene.move(first.slot, (100, 60))
    selected = model.select(moved, **prompt)
    assert selected.slot == first.slot and torch.equal(selected.mask, draw_box(SIZE, (85, 45, 115, 75)))


def test_a_part_of_a_resized_object_is_selected_and_removed(model, scene):
    first = model.select(scene, mask=draw_box(SIZE, (40, 30, 60, 50)))
    part = model.select(first.scene.resize(first.slot, 2), mask=draw_box(SIZE, (30, 20, 50, 60)))
    assert torch.equal(part.mask, draw_box(SIZE, (30, 20, 50, 60))) and part.scene.slots[-1].any()
    assert torch.equal(part.scene.remove(part.slot).labels == first.slot, draw_box(SIZE, (50, 20, 70, 60)))


def test_a_point_gives_candidates_that_can_be_selected(model, scene):
    selected = model.select(scene, [(30, 30)], [(100, 80)])
    assert selected.mask[30, 30] and not selected.mask[80, 100] and selected.candidates[0] is selected.mask
    for candidate in selected.candidates:
        chosen = model.select(scene, mask=candidate)
        assert torch.equal(chosen.scene.labels == chosen.slot, candidate)
        assert chosen.scene.object_at(30, 30) == (chosen.slot,)


def test_the_selector_is_reused_across_edits_of_one_image(model, scene, monkeypatch):
    created, create_selector = [], selection.create_selector
    monkeypatch.setattr(selection, "create_selector", lambda *args: created.append(args) or create_selector(*args))
    scene = replace(scene, photo=scene.photo.copy())
    first = model.select(scene, box=(10, 10, 40, 40))
    model.select(first.scene.remove(first.slot), [(100, 80)])
    assert len(created) == 1


def test_objects_that_move_together_stay_separate(tmp_path):
    scene = create_known_scene().move((SQUARE, LEFT_HALF, RIGHT_HALF), (30, 22))
    scene.save(tmp_path / "a.scene")
    assert scene.objects == Scene.load(tmp_path / "a.scene").objects == ((0,), (SQUARE,), (LEFT_HALF, RIGHT_HALF))


def test_a_scene_and_its_file_keep_the_seed(model, scene, tmp_path):
    scene.with_seed(7).remove(0).save(tmp_path / "a.scene")
    loaded = Scene.load(tmp_path / "a.scene")
    seeded, default = model.render([loaded, scene.remove(0)], local=False)
    assert seeded == model.render(scene.remove(0), seed=7, local=False) != default
    assert model.render(loaded, seed=0, local=False) == default


def test_a_whole_render_reads_nothing_of_a_removed_selection(model, scene):
    selected = model.select(scene, mask=draw_box(SIZE, (10, 10, 40, 40)))
    edited = selected.scene.remove(selected.slot)
    (repainted := scene.photo.copy()).paste("white", (14, 14, 36, 36))
    changed = replace(edited, photo=repainted, slots=edited.slots + 1)
    assert model.render(changed, local=False) == model.render(edited, local=False)


def test_a_path_or_a_list_in_place_of_a_scene_is_refused(model, scene):
    for method in (partial(model.select, points=[(5, 5)]), model.find_instances, model.score_slots):
        for argument in ("kitchen.jpg", [scene]):
            with pytest.raises(SettingsError, match=f"scene has type {type(argument).__name__}; expected one `Scene`"):
                method(argument)


def test_a_scene_of_another_model_is_refused(model, scene):
    with pytest.raises(SettingsError, match="encoded by another model"):
        model.select(replace(scene, model_id="other"), [(5, 5)])
