"""Placing objects, on scenes made from true labels and with a renderer that needs no training."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import binary_erosion, distance_transform_edt
from support.scenes import LEFT_HALF, RIGHT_HALF, SQUARE, create_known_scene, create_transparent_scene, render_flat

from slotrae.data.images import raster
from slotrae.data.images.reader import read_image, read_image_with_source
from slotrae.drawing import create_cutout
from slotrae.editing.compositing import apply_to_source
from slotrae.errors import SettingsError

points = st.tuples(st.floats(0, 63), st.floats(0, 47))


@given(st.sampled_from([1, 3]), points, st.floats(0.4, 4), st.booleans())
def test_nothing_changes_beyond_one_patch_of_an_edit(zoom, point, factor, own_pixels):
    scene = create_known_scene(zoom)
    edited = scene.resize(SQUARE, factor).move(SQUARE, np.multiply(point, zoom), own_pixels=own_pixels)
    changed, region = (render_flat(edited) != np.array(scene.photo)).any(-1), edited.edited_region.numpy()
    distance = distance_transform_edt((scene.labels != SQUARE) & (edited.labels != SQUARE))
    assert changed.any() and not changed[~region].any()
    assert distance[region].max() <= 8 * zoom and region[distance <= 5 * zoom].all()


@given(st.lists(st.tuples(points, st.floats(0.5, 2)), max_size=4))
def test_repeated_moves_and_resizes_are_lossless(steps):
    scene = edited = create_known_scene()
    for point, factor in steps:
        edited = edited.move(SQUARE, point).resize(SQUARE, factor)
        assert edited.centre(SQUARE) == pytest.approx(point, abs=1e-4)
        edited = edited.resize(SQUARE, 1 / factor)
    direct, edited = scene.move(SQUARE, (40, 16)), edited.move(SQUARE, (40, 16))
    assert edited.numbers == scene.numbers and np.array_equal(render_flat(edited), render_flat(direct))
    torch.testing.assert_close(edited.slots, direct.slots)


@given(points, st.floats(0.5, 3), st.booleans())
def test_removing_an_added_object_restores_the_image(point, scale, own_pixels):
    scene = create_known_scene()
    undone = scene.add(create_known_scene(2), SQUARE, at=point, scale=scale, own_pixels=own_pixels).remove(4)
    assert np.array_equal(render_flat(undone), scene.photo) and torch.equal(undone.labels, scene.labels)
    assert not undone.edited_region.any()


def test_a_moved_object_keeps_its_own_pixels_and_its_slot_follows():
    scene = create_known_scene(3)
    moved = scene.move(SQUARE, (144, 48))
    inside = binary_erosion(moved.labels == SQUARE, iterations=9)
    assert inside.any() and np.array_equal(render_flat(moved)[inside], np.roll(scene.photo, 96, 1)[inside])
    assert moved.labels[48, 48] == -1
    assert moved.resize(SQUARE, 2).slots[SQUARE, :4].tolist() == pytest.approx([1 / 2, -1 / 3, 1 / 4, 1 / 3])


def test_an_object_drawn_from_its_slots_uses_none_of_its_pixels_and_hides_what_is_behind():
    scene = create_known_scene().move(SQUARE, (40, 16)).add(create_known_scene(), SQUARE, at=(40, 16), own_pixels=False)
    assert render_flat(scene.move(4, (41, 16)))[16, 40].tolist() == pytest.approx([110] * 3, abs=1)


def test_a_fill_takes_the_colour_and_the_grain_of_its_surroundings():
    fill = render_flat(create_known_scene(4).remove(SQUARE))[32:96, 32:96]
    assert fill.mean() == pytest.approx(90, abs=3) and fill.std() == pytest.approx(9, abs=2.5)


def test_one_click_selects_an_object_that_spans_slots():
    scene = create_known_scene()
    assert [scene.object_at(*point) for point in ((2, 2), (16, 16), (35, 35), (50, 35))] == [(0,), (1,), (2, 3), (2, 3)]
    assert scene.add(scene, SQUARE, LEFT_HALF, at=(30, 20)).objects[-2:] == ((4,), (5,))
    assert scene.move(RIGHT_HALF, (50, 10)).object_at(35, 35) == (LEFT_HALF,)


def test_the_background_is_never_grouped_with_an_object():
    scene = create_known_scene()
    alike = replace(scene, features=scene.masks.permute(1, 2, 0) @ torch.eye(2)[[0, 0, 1, 1]])
    assert alike.objects == ((0,), (SQUARE,), (LEFT_HALF, RIGHT_HALF))


def test_a_cut_out_is_the_object_alone_even_when_it_is_partly_out_of_frame():
    scene = create_known_scene()
    cutout = scene.move(SQUARE, (0, 0)).cut_out(SQUARE)
    assert (cutout.mode, cutout.size) == ("RGBA", (16, 16))
    assert cutout.getpixel((8, 8)) == (*scene.photo.getpixel((16, 16)), 255)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda scene: scene.move(1, (900, 5)), "the object is invisible"),
        (lambda scene: scene.move(1, (float("nan"), 5)), "not a point"),
        (lambda scene: scene.move([], (5, 5)), "slots is empty"),
        (lambda scene: scene.resize(1, 0), "factor above 0"),
        (lambda scene: scene.resize(1, 1e9), "far too large"),
        (lambda scene: scene.move(1, (5, 5), own_pixels=False), "no position"),
    ],
)
def test_an_invalid_argument_is_named(call, message):
    with pytest.raises(SettingsError, match=message):
        call(create_known_scene(posed=False))


def composite_samples(scene):
    return apply_to_source(scene, Image.fromarray(render_flat(scene))).raster.samples


def test_alpha_follows_a_moved_object():
    scene = create_transparent_scene()
    original = scene.source.raster.samples.copy()
    samples = composite_samples(scene.move(SQUARE, (44, 16)))
    assert not samples[8:24, 8:24, 3].any() and not samples[14:18, 42:46, 3].any()
    assert np.array_equal(samples[11:13, 39:49], original[11:13, 11:21])
    assert samples[8, 44, 3] < 255 and samples[8, 44, 1] < 60  # the feathered edge has no white fringe
    assert np.array_equal(scene.source.raster.samples, original)


def test_cut_outs_keep_transparent_pixels_transparent_and_empty():
    scene = create_transparent_scene()
    image = read_image(scene.source.raster.samples, keep_alpha=True)
    for cutout in scene.cut_out(SQUARE), create_cutout(image, Image.fromarray((scene.labels == SQUARE).numpy())):
        assert cutout.getpixel((8, 8)) == (0, 0, 0, 0) and cutout.getpixel((4, 4)) == image.getpixel((12, 12))


def test_a_gray_image_stays_gray_until_a_coloured_object_is_added():
    image, source = read_image_with_source(create_known_scene().photo.convert("L"))
    gray = replace(create_known_scene(), photo=image, source=source)
    assert composite_samples(gray.move(SQUARE, (44, 16))).shape[2] == 1
    samples = composite_samples(gray.add(create_known_scene(), SQUARE, at=(44, 16)))
    assert tuple(samples[16, 44]) == create_known_scene().photo.getpixel((16, 16))
    assert tuple(samples[0, 0]) == image.getpixel((0, 0))


def test_strips_leave_no_seam(monkeypatch):
    expected = render_flat(create_known_scene(4).resize(SQUARE, 0.7))
    monkeypatch.setattr(raster, "STRIP_PIXELS", 1000)
    error = np.abs(render_flat(create_known_scene(4).resize(SQUARE, 0.7)).astype(int) - expected)
    assert error.max() <= 5 and error.mean() < 0.05  # resampling rounds differently
