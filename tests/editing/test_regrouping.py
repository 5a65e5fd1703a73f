"""Rendering with an inpainting decoder, and rendering the scenes of the model whose grouper it kept."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.shapes import create_shapes_image, find_interior_point
from support.training import RENDERER_SETTINGS

import slotrae
from slotrae import Scene
from slotrae.editing.regrouping import migrate_scene
from slotrae.segmentation.geometry import compute_inner_distance


@pytest.fixture(scope="module")
def sharp_model(shapes_directory, tiny_run, tmp_path_factory):
    settings = RENDERER_SETTINGS | {"training.pixel_batch": 4, "training.pixel_steps": 0, "training.polish_steps": 0}
    out = tmp_path_factory.mktemp("sharp")
    return slotrae.train(
        shapes_directory, out, preset="tiny", steps=30, init_grouper=tiny_run, settings=settings, device="cpu"
    )


def encode_with_object(model, seed):
    image, labels = create_shapes_image(seed, (128, 128), objects=1)
    scene = model.encode(image, 2)
    return scene, scene.at(*find_interior_point(labels, 1))


def test_a_fill_depends_neither_on_the_removed_pixels_nor_on_their_tokens(sharp_model):
    scene, slot = encode_with_object(sharp_model, 3)
    edited = scene.remove(slot)
    interior = compute_inner_distance(edited.vacated_mask) > 4  # the colours at the outline set the hole's margin
    assert interior.any()
    recoloured = np.where(interior.numpy()[..., None], 255 - np.asarray(scene.photo), np.asarray(scene.photo))
    other = replace(edited, photo=Image.fromarray(recoloured), features=edited.features.flip(0))
    expected, actual = (np.asarray(sharp_model.render(each)).astype(int) for each in (edited, other))
    assert np.abs(actual - expected).max() <= 2
    assert not (expected != np.asarray(scene.photo)).any(-1)[~edited.edited_region.numpy()].any()


def test_a_scene_of_the_earlier_model_renders_with_its_edits(sharp_model, tiny_model, tmp_path):
    def edit(model, source_model):
        (scene, slot), (source, source_slot) = encode_with_object(model, 3), encode_with_object(source_model, 4)
        return scene.remove(slot).add(source, source_slot, at=(90, 90), own_pixels=False)

    edit(tiny_model, tiny_model).save(tmp_path / "old.scene")
    expected = edit(sharp_model, sharp_model)
    for scene in (Scene.load(tmp_path / "old.scene"), edit(tiny_model, sharp_model), edit(sharp_model, tiny_model)):
        assert scene.model_id != sharp_model.model_id
        migrated = migrate_scene(sharp_model, scene)
        assert migrated.model_id == sharp_model.model_id and torch.equal(migrated.labels, expected.labels)
        actual_pixels, expected_pixels = (np.asarray(sharp_model.render(each), float) for each in (scene, expected))
        assert np.abs(actual_pixels - expected_pixels)[expected.labels == expected.numbers[-1]].mean() < 20


def test_a_scene_of_the_released_starter_renders_with_its_outlines_and_edits(offline_backbones):
    """Version 0.1.0 wrote both files, from the sample rocket.jpg, with one slot removed and one moved."""
    path = Path(__file__).parents[1] / "fixtures/release-0.1/starter.scene"
    scene, model = Scene.load(path), slotrae.SlotRAE.from_pretrained(device="cpu")
    assert scene.model_id == model.model_id, "the starter's slots changed, so its earlier scenes need a migration"
    assert np.array_equal(scene.labels + 1, Image.open(path.with_suffix(".labels.png")))
    is_changed = (np.asarray(model.render(scene)) != np.asarray(scene.photo)).any(-1)
    assert is_changed[scene.vacated_mask].mean() > 0.9 and not is_changed[~scene.edited_region].any()
