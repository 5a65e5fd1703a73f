import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy.ndimage import distance_transform_edt

from slotrae import Scene
from slotrae.errors import SettingsError

BACKGROUND, RED, GREEN, BLUE = (70, 70, 70), (220, 40, 40), (40, 190, 60), (50, 80, 230)


def draw_squares(size, *placed):
    image = Image.new("RGB", size, BACKGROUND)
    for (x, y), colour in placed:
        ImageDraw.Draw(image).rectangle((x - 24, y - 24, x + 23, y + 23), colour)
    return image


@pytest.fixture(scope="module")
def base_scene(tiny_model):
    return tiny_model.encode(draw_squares((128, 128), ((24, 40), RED), ((104, 40), GREEN)), slots=3)


@pytest.fixture(scope="module")
def other_scene(tiny_model):
    return tiny_model.encode(draw_squares((128, 128), ((72, 88), BLUE)), slots=2)


def get_nearest_colour(rendered, point):
    return min((BACKGROUND, RED, GREEN, BLUE), key=lambda c: np.abs(np.subtract(rendered.getpixel(point), c)).sum())


@pytest.mark.parametrize(("local", "own_pixels"), [(True, True), (True, False), (False, True)])
def test_a_removed_object_is_gone_and_an_added_one_appears(tiny_model, base_scene, other_scene, local, own_pixels):
    edited = base_scene.remove(base_scene.at(24, 40)).add(other_scene, other_scene.at(72, 88), own_pixels=own_pixels)
    rendered = tiny_model.render(edited, local=local)
    assert [get_nearest_colour(rendered, point) for point in ((24, 40), (104, 40), (72, 88))] == [
        BACKGROUND,
        GREEN,
        BLUE,
    ]


def test_an_edit_changes_no_pixel_beyond_one_patch(tiny_model, base_scene):
    red = base_scene.at(24, 40)
    changed = (np.array(tiny_model.render(base_scene.remove(red))) != np.array(base_scene.photo)).any(-1)
    assert changed.any()
    assert distance_transform_edt((base_scene.labels != red).numpy())[changed].max() <= 128 / 8


@pytest.mark.parametrize("own_pixels", [True, False])
def test_a_moved_object_is_at_its_target_only(tiny_model, base_scene, own_pixels):
    rendered = tiny_model.render(base_scene.move(base_scene.object_at(24, 40), (56, 104), own_pixels=own_pixels))
    assert [get_nearest_colour(rendered, point) for point in ((24, 40), (104, 40), (56, 104))] == [
        BACKGROUND,
        GREEN,
        RED,
    ]


def test_the_seed_determines_the_fill(tiny_model, base_scene):
    noisy = np.array(base_scene.photo) + np.random.default_rng(0).integers(0, 20, (128, 128, 3), np.uint8)
    scene = tiny_model.encode(noisy, slots=3)  # a plain background has only one fill
    first, again, other = (tiny_model.render(scene.remove(scene.at(24, 40)), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("size", [(1, 1), (3, 40), (1500, 700)])
def test_an_image_of_any_size_can_be_edited(tiny_model, base_scene, size):
    scene = tiny_model.encode(base_scene.photo.resize(size))
    edited = scene.move(scene.at(0, 0), (size[0] / 2, size[1] / 2)).add(
        base_scene, base_scene.at(24, 40), own_pixels=False
    )
    changed = (np.array(tiny_model.render(edited)) != np.array(scene.photo)).any(-1)
    assert changed.shape == size[::-1] and not changed[~edited.edited_region.numpy()].any()


def test_slots_keep_their_numbers_through_edits(base_scene, other_scene):
    red, green = base_scene.at(24, 40), base_scene.at(104, 40)
    for first, second in ((red, green), (green, red)):
        assert base_scene.remove(first).remove(second).numbers == (base_scene.at(64, 120),)
    edited = base_scene.remove(red).add(other_scene, other_scene.at(72, 88))
    assert (edited.at(104, 40), edited.at(72, 88), edited.labels[40, 24]) == (green, 3, -1)
    assert len(edited) == len(edited.slots) == len(edited.masks) == 3


def test_edits_do_not_mutate_their_inputs(base_scene, other_scene):
    before = [
        tensor.clone() for scene in (base_scene, other_scene) for tensor in (scene.slots, scene.masks, scene.layout)
    ]
    base_scene.swap(base_scene.at(24, 40), other_scene, other_scene.at(72, 88))
    after = [tensor for scene in (base_scene, other_scene) for tensor in (scene.slots, scene.masks, scene.layout)]
    assert all(map(torch.equal, before, after, strict=True))


def test_swap_puts_the_new_object_where_the_old_one_was(tiny_model, base_scene, other_scene):
    rendered = tiny_model.render(base_scene.swap(base_scene.at(24, 40), other_scene, other_scene.at(72, 88)))
    assert [get_nearest_colour(rendered, point) for point in ((24, 40), (72, 88))] == [BLUE, BACKGROUND]


def test_compose_takes_the_chosen_slots_of_each_scene(tiny_model, base_scene, other_scene):
    scene = Scene.compose((other_scene, other_scene.at(5, 5)), (base_scene, [base_scene.at(24, 40)]))
    rendered = tiny_model.render(scene, local=False)
    assert [get_nearest_colour(rendered, point) for point in ((24, 40), (104, 40), (72, 88))] == [
        RED,
        BACKGROUND,
        BACKGROUND,
    ]


def test_an_object_keeps_its_shape_in_a_frame_of_another_shape(tiny_model, other_scene):
    wide = tiny_model.encode(draw_squares((384, 128)), slots=1).add(other_scene, other_scene.at(72, 88))
    rows, columns = (wide.labels == 1).nonzero().T
    assert (columns.max() - columns.min()) / (rows.max() - rows.min()) == pytest.approx(1, abs=0.25)


def test_repr_is_one_short_line(base_scene):
    assert repr(base_scene.remove(0)) == "Scene(size=(128, 128), slot_count=2, edited=True)"


def test_a_notebook_displays_the_overlay_at_a_bounded_size(tiny_model, base_scene):
    assert np.array_equal(Image.open(io.BytesIO(base_scene._repr_png_())), base_scene.overlay())
    large = tiny_model.encode(base_scene.photo.resize((1920, 960)))
    assert Image.open(io.BytesIO(large._repr_png_())).size == (640, 320) and large.photo.size == (1920, 960)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda scene: scene.at(128, 0), "outside the image"),
        (lambda scene: scene.at(-1, 0), "outside the image"),
        (lambda scene: scene.remove(torch.tensor([False, False, True])), "holds booleans"),
        (lambda scene: scene.add(scene, 0).remove(3).add(scene, 1).remove(3), "no slot 3"),
        (lambda scene: scene.remove(7), "no slot 7"),
        (lambda scene: scene.remove(0).remove(0), "no slot 0"),
        (lambda scene: scene.remove(0, 1, 2), "every slot"),
        (lambda scene: scene.remove(scene.at(24, 40)).at(24, 40), "was removed"),
    ],
)
def test_an_invalid_argument_is_named(base_scene, call, message):
    with pytest.raises(SettingsError, match=message):
        call(base_scene)
