import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support.scenes import LEFT_HALF, RIGHT_HALF, SQUARE, create_known_scene, create_transparent_scene, render_flat
from support.shapes import create_shapes_image, find_interior_point

from slotrae import Scene
from slotrae.errors import DataError
from slotrae.scene.assignment import assign_slot
from slotrae.segmentation.geometry import resize_labels

# `create_shapes_image(0)` with slot 1 moved to 44,20 and slot 2 of `create_shapes_image(1)` added at 20,44.
# Never regenerate it.
FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures/format-1.scene"
# Written by version 0.1.0: `create_known_scene().add(create_known_scene(2), SQUARE, at=(44, 16))`.
RELEASED_PATH = Path(__file__).parents[1] / "fixtures/format-1/added-object.scene"


def test_a_format_1_scene_loads_every_field():
    scene, (image, labels) = Scene.load(FORMAT_1_PATH), create_shapes_image(0)
    assert np.array_equal(scene.photo, image) and np.array_equal(scene.source_layout, labels)
    assert (scene.numbers, scene.grid, scene.slots.shape, scene.masks.shape) == (
        (0, 1, 2, 3),
        (4, 4),
        (4, 8),
        (4, 4, 4),
    )
    assert [(layer.numbers, layer.own_pixels) for layer in scene.layers] == [((1,), True), ((3,), False)]
    assert scene.centre(1) == pytest.approx((44, 20)) and scene.centre(3) == pytest.approx((20, 44))
    assert scene.edited and scene.move(1, (20, 44)).at(20, 44) == 1


def test_a_loaded_scene_renders_and_edits_identically(tiny_model, tmp_path):
    (image, labels), (other_image, other_labels) = create_shapes_image(0, (120, 80)), create_shapes_image(1)
    scene, other = tiny_model.encode([image, other_image])
    moved, other_slots = (
        scene.object_at(*find_interior_point(labels, 2)),
        other.object_at(*find_interior_point(other_labels, 2)),
    )
    for saved in (scene, scene.move(moved, (30.3, 30)).add(other, other_slots, scale=0.7, own_pixels=False)):
        saved.save(tmp_path / "a.scene")
        loaded = Scene.load(tmp_path / "a.scene")
        assert np.array_equal(tiny_model.render(loaded), tiny_model.render(saved))
        assert np.array_equal(*(tiny_model.render(each.resize(moved, 1.3)) for each in (loaded, saved)))
    assert [path.name for path in tmp_path.iterdir()] == ["a.scene"]


@pytest.mark.parametrize("fraction", [0, 0.001, 0.05, 0.5, 0.999])
def test_a_truncated_file_is_refused(tmp_path, fraction):
    content = FORMAT_1_PATH.read_bytes()
    (tmp_path / "cut.scene").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(DataError, match="damaged or not a scene"):
        Scene.load(tmp_path / "cut.scene")


def create_png_with_declared_size(side):
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "PNG")
    png = bytearray(file.getvalue())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return torch.frombuffer(png, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("header", "tensors", "message"),
    [
        ({"format_version": 3, "numbers": None}, {}, "format 3, newer than 2; upgrade slotrae"),
        ({"format_version": "one"}, {}, "damaged"),
        ({"found": 10**12}, {}, "bad found"),
        ({"numbers": [0, 1, 2, 9]}, {}, "bad numbers"),
        ({"pieces": [{"corner": [0, 0], "zoom": 1e300, "own_pixels": True}]}, {}, "far too large"),
        ({}, {"photo": create_png_with_declared_size(100_000)}, "claims 10,000,0"),
        ({}, {"photo": torch.zeros(9, dtype=torch.uint8)}, "not a PNG"),
        ({}, {"slots": torch.full((4, 8), torch.nan)}, "bad slots"),
        ({}, {"layout": torch.full((64, 64), 7, dtype=torch.int16)}, "bad layout"),
        ({}, {"features": torch.zeros(200, 200, 1)}, "bad features"),
    ],
)
def test_an_invalid_file_raises_a_one_line_error(tmp_path, header, tensors, message):
    with safe_open(FORMAT_1_PATH, "pt") as file:
        changed = json.loads(file.metadata()["slotrae_scene"]) | header
    save_file(load_file(FORMAT_1_PATH) | tensors, tmp_path / "bad.scene", {"slotrae_scene": json.dumps(changed)})
    with pytest.raises(DataError, match=message) as raised:
        Scene.load(tmp_path / "bad.scene")
    assert "\n" not in str(raised.value)


def test_a_new_file_has_the_default_mode(tmp_path):
    create_known_scene().save(tmp_path / "a.scene")
    (tmp_path / "reference").touch()
    assert (tmp_path / "a.scene").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_a_missing_file_and_another_kind_of_file_are_named(tmp_path):
    with pytest.raises(DataError, match="no scene file"):
        Scene.load(tmp_path / "none.scene")
    save_file({"weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with pytest.raises(DataError, match="not a scene"):
        Scene.load(tmp_path / "model.safetensors")


def read_layer(path):
    """Return a stored layer's pixels, and where its outline covers them."""
    tensors = load_file(path)
    pixels = Image.open(io.BytesIO(tensors["pieces.0.pixels"].numpy().tobytes()))
    return np.array(pixels), resize_labels(tensors["pieces.0.outline"], pixels.size).numpy() >= 0


def test_a_released_scene_opens_and_is_saved_without_the_other_images_background(tmp_path):
    released_pixels, inside = read_layer(RELEASED_PATH)
    assert released_pixels[~inside].all()
    scene, expected = Scene.load(RELEASED_PATH), create_known_scene().add(create_known_scene(2), SQUARE, at=(44, 16))
    assert np.abs(render_flat(scene).astype(int) - render_flat(expected)).max() <= 20  # the edge has no matte
    scene.save(tmp_path / "a.scene")
    pixels, _ = read_layer(tmp_path / "a.scene")
    is_visible = pixels[..., 3] > 0
    assert np.array_equal(pixels[is_visible][:, :3], released_pixels[is_visible]) and not pixels[~inside].any()
    assert is_visible[inside].mean() > 0.95


@pytest.mark.parametrize("zoom", [1, 3])
def test_the_file_holds_no_pixel_outside_the_added_object(tmp_path, zoom):
    """Nor of a part of the object that was removed again."""
    create_known_scene().add(create_known_scene(zoom), LEFT_HALF, RIGHT_HALF).remove(5).save(tmp_path / "a.scene")
    pixels, inside = read_layer(tmp_path / "a.scene")
    assert inside.sum() == 16 * 8 * zoom**2 and pixels[inside].any() and not pixels[~inside].any()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"samples": {"color_space": "gray", "bit_depth": 8}}, "bad samples"),
        ({"samples": {"color_space": "rgb", "bit_depth": 12}}, "bad samples.bit_depth"),
        ({"metadata": {"icc_profile": "AAAA"}}, "bad metadata.icc_profile"),
        ({"metadata": {"dpi": [0, 0]}}, "bad metadata.dpi"),
    ],
)
def test_an_inconsistent_source_is_refused(tmp_path, header, message):
    create_transparent_scene().save(path := tmp_path / "a.scene")
    with safe_open(path, "pt") as file:
        changed = json.loads(file.metadata()["slotrae_scene"]) | header
    save_file(load_file(path), tmp_path / "bad.scene", {"slotrae_scene": json.dumps(changed)})
    with pytest.raises(DataError, match=message):
        Scene.load(tmp_path / "bad.scene")


@pytest.mark.parametrize(
    ("region", "header", "message"),
    [
        ({"corner": [60, 0]}, {}, "bad regions"),
        ({"size": [3, 3]}, {}, "bad regions"),
        ({"number": 1}, {}, "bad regions"),
        ({}, {"groups": [[4], [4]]}, "bad groups"),
    ],
)
def test_an_inconsistent_selection_is_refused(tmp_path, region, header, message):
    scene = create_known_scene()
    assign_slot(scene, scene.labels > SQUARE)[0].save(path := tmp_path / "a.scene")
    with safe_open(path, "pt") as file:
        changed = json.loads(file.metadata()["slotrae_scene"]) | header
    changed["regions"][0] |= region
    save_file(load_file(path), tmp_path / "bad.scene", {"slotrae_scene": json.dumps(changed)})
    with pytest.raises(DataError, match=message):
        Scene.load(tmp_path / "bad.scene")
