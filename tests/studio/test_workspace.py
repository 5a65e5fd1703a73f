"""The workspace's selections, edits and memory limit."""

import io

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

from slotrae import SlotRAEError
from slotrae.studio.changes import (
    Add,
    Click,
    Close,
    Copy,
    Cycle,
    Move,
    Paste,
    Remove,
    Reseed,
    Resize,
    SelectBox,
    Stroke,
    UndoRedo,
)
from slotrae.studio.history import measure_memory
from slotrae.studio.workspace import MIB, Workspace

STROKE = Stroke(points=[(40, 40)], radius=10)
UNDO = UndoRedo(kind="undo")


def apply_changes(workspace, history, *changes):
    for change in changes:
        workspace.apply_change(history, change)


def get_mask(history):
    return history.selection.mask.to_tensor()


@pytest.fixture
def squares(workspace, squares_path):
    return workspace.open_image(squares_path, squares_path.name)


@pytest.fixture
def workspace(tiny_model, two_image_paths):
    workspace = Workspace(tiny_model, 8 * MIB)
    for path in two_image_paths:
        workspace.open_image(path, path.name)
    return workspace


def test_shared_objects_count_once():
    image = Image.new("RGB", (10, 10))
    assert measure_memory([image, torch.zeros(5)], {"again": image, "file": b"abc"}) == 400 + 20 + 3


def test_oversized_image_is_rejected_before_decoding(workspace, tmp_path, monkeypatch):
    Image.new("P", (4000, 4000)).save(path := tmp_path / "huge.png")
    monkeypatch.setattr(workspace.model, "encode", lambda path: pytest.fail("it was decoded"))
    with pytest.raises(SlotRAEError, match=r"huge\.png does not fit in the studio's 8 MiB"):
        workspace.open_image(path, path.name)
    assert len(workspace.images) == 2


def test_oversized_heic_is_rejected_before_codec_is_registered(workspace, tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (256, 256))).save(file := io.BytesIO())
    (path := tmp_path / "first.heic").write_bytes(file.getvalue())
    Image.init()
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])  # as in a new process
    monkeypatch.setattr(workspace.model, "encode", lambda path: pytest.fail("it was decoded"))
    workspace.memory_limit = measure_memory(workspace.images) + 1000
    with pytest.raises(SlotRAEError, match=r"first\.heic does not fit"):
        workspace.open_image(path, path.name)


def test_memory_limit_evicts_history_but_keeps_edits(workspace):
    history, other = workspace.images.values()
    apply_changes(workspace, other, STROKE, Remove(), UNDO)
    current_step = other.step
    apply_changes(workspace, history, STROKE, Remove())
    workspace.memory_limit = measure_memory(workspace.images) + 10_000

    evicted_count = sum(workspace.apply_change(history, Reseed()) for _ in range(5))
    assert evicted_count == 9 - len(history.steps) - len(other.steps) > 0
    assert measure_memory(workspace.images) <= workspace.memory_limit
    assert other.step is current_step and history.step.scene.seed == 5 and history.step.scene.labels[40, 40] == -1
    history.undo()
    assert history.step.scene.seed == 4


def test_edit_that_cannot_fit_changes_nothing(workspace):
    history, _ = workspace.images.values()
    workspace.apply_change(history, STROKE)
    workspace.memory_limit, steps = measure_memory(workspace.images), list(history.steps)
    with pytest.raises(SlotRAEError, match="close an image"):
        workspace.apply_change(history, Remove())
    assert history.steps == steps and history.selection


@pytest.mark.parametrize(
    ("change", "prompt"),
    [(Click(point=(40, 50)), {"points": [(40, 50)]}), (SelectBox(box=(15, 25, 65, 75)), {"box": (15, 25, 65, 75)})],
)
def test_prompt_is_fast_first_then_refined_and_cycles(workspace, squares, tiny_model, change, prompt):
    workspace.apply_change(squares, change)
    assert not squares.selection.is_refined
    assert get_mask(squares).equal(tiny_model.select(squares.step.scene, fast=True, **prompt).mask)
    workspace.refine_selection(squares)
    candidates = tiny_model.select(squares.step.scene, **prompt).candidates
    for expected in (*candidates, candidates[0]):
        assert get_mask(squares).equal(expected)
        workspace.apply_change(squares, Cycle())


@pytest.mark.parametrize("first", [Click(point=(40, 50)), SelectBox(box=(15, 25, 65, 75)), STROKE])
def test_positive_clicks_only_add_and_negative_clicks_only_subtract(workspace, squares, first):
    masks = []
    for change in (first, Click(point=(120, 50), mode="add"), Click(point=(130, 60), mode="subtract")):
        workspace.apply_change(squares, change)
        workspace.refine_selection(squares)
        masks.append(get_mask(squares))
    initial, added, subtracted = masks
    assert added[50, 120] and added[initial].all()
    assert subtracted[40, 40] and not subtracted[60, 130] and added[subtracted].all()


def test_undo_reverts_strokes_before_edits_and_restores_the_selection(workspace, squares):
    apply_changes(workspace, squares, STROKE, Stroke(points=[(40, 20), (40, 60)], radius=2, mode="subtract"))
    erased = get_mask(squares)
    assert erased[40, 47] and not erased[40, 40] and not erased[40, 52]
    workspace.apply_change(squares, UNDO)
    assert get_mask(squares).sum() == pytest.approx(np.pi * 10.5**2, rel=0.05)
    apply_changes(workspace, squares, UndoRedo(kind="redo"), Remove())
    assert (squares.step.scene.labels == -1).equal(erased)
    workspace.apply_change(squares, UNDO)
    assert not squares.step.scene.edited and get_mask(squares).equal(erased)


def test_inpainted_pixels_can_be_removed_again(workspace, squares):
    apply_changes(workspace, squares, STROKE, Remove())
    inpainted = workspace.render_image(squares.step.scene)
    with pytest.raises(SlotRAEError, match="40,40 is inpainted; select it with the brush"):
        workspace.apply_change(squares, Click(point=(40, 40)))
    apply_changes(workspace, squares, Stroke(points=[(40, 40)], radius=4), Remove())
    assert np.array_equal(squares.step.scene.photo, inpainted) and squares.step.scene.labels[40, 40] == -1


def test_objects_that_move_together_stay_separate(workspace, squares):
    apply_changes(workspace, squares, Click(point=(40, 50)), Click(point=(120, 50), mode="add"), Move(by=(0, 20)))
    workspace.apply_change(squares, Click(point=(40, 70)))
    assert get_mask(squares)[70, 40] and not get_mask(squares)[70, 120]


def test_partly_hidden_object_lands_on_its_preview(workspace, squares):
    """The page knows only the visible part, whose centroid differs from `Scene.centre`."""
    target = next(iter(workspace.images.values()))
    apply_changes(workspace, squares, STROKE, Move(by=(-42, 0)), Move(by=(-1, 0)))
    assert squares.step.scene.centre(squares.selection.slots) == pytest.approx((-2.5, 40.5), abs=0.1)
    workspace.apply_change(target, Add(source=squares.id, source_revision=0, anchor=(7.5, 40.5), at=(60, 40)))
    zoom = np.sqrt(120 * 80 / (160 * 100))
    assert target.step.scene.centre(target.selection.slots) == pytest.approx((60 - 10 * zoom, 40), abs=0.1)
    workspace.apply_change(squares, Resize(factor=2, anchor=(2.5, 40.5)))
    assert squares.step.scene.centre(squares.selection.slots) == pytest.approx((-7.5, 40.5), abs=0.1)


def test_pastes_are_offset_and_outlive_their_source(workspace, squares):
    target = next(iter(workspace.images.values()))
    apply_changes(workspace, squares, STROKE, Copy())
    for expected in [(46.9, 44.5), (53.3, 48.5)]:
        workspace.apply_change(squares, Paste())
        assert squares.step.scene.centre(squares.selection.slots) == pytest.approx(expected, abs=0.1)
    workspace.apply_change(squares, Close())
    workspace.apply_change(target, Paste())
    assert len(target.step.scene.layers) == 1
