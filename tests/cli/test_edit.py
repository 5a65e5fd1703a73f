from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.shapes import create_shapes_image, find_interior_point

from slotrae import Scene
from slotrae.cli import main

TARGET_POINT, SOURCE_POINT = (
    find_interior_point(create_shapes_image(0, (120, 80))[1], 1),
    find_interior_point(create_shapes_image(1)[1], 2),
)


@pytest.fixture
def run_edit(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_shapes_image(0, (120, 80))[0].save("a.png")
    create_shapes_image(1)[0].save("b.png")
    points = {"target": "{},{}".format(*TARGET_POINT), "source": "{},{}".format(*SOURCE_POINT)}
    return lambda flags: main(["edit", *flags.format(**points).split(), "--out", "out.png", "--model", str(tiny_run)])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--remove {target} --add b.png:{source}", lambda a, target, b, source: a.remove(target).add(b, source)),
        ("--add b.png:{source}:30,40", lambda a, target, b, source: a.add(b, source, at=(30, 40))),
        ("--swap {target}:b.png:{source} --from-slots", lambda a, *rest: a.swap(*rest, own_pixels=False)),
        (
            "--move {target}:30,40 --resize {target}:1.5",
            lambda a, target, *_: a.resize(target, 1.5).move(target, (30, 40)),
        ),
    ],
)
def test_edit_output_equals_render_result(run_edit, tiny_model, flags, expected):
    run_edit(f"a.png {flags}")
    a, b = tiny_model.encode(["a.png", "b.png"])
    source = tiny_model.select(b, [SOURCE_POINT])
    target = tiny_model.select(a, [TARGET_POINT]) if "target" in flags else None
    scene = expected(target.scene if target else a, target and target.slot, source.scene, source.slot)
    assert np.array_equal(Image.open("out.png"), tiny_model.render(scene))


def test_saved_scene_opens_and_is_edited_further(run_edit, tiny_model):
    run_edit("a.png --move {target}:30,40 --save a.scene --seed 5")
    first, scene = np.array(Image.open("out.png")), Scene.load("a.scene")
    run_edit("a.scene")
    assert np.array_equal(Image.open("out.png"), first) and scene.seed == 5
    run_edit("a.scene --remove 30,40")
    assert np.array_equal(Image.open("out.png"), tiny_model.render(scene.remove(scene.object_at(30, 40))))
    with pytest.raises(SystemExit, match="would overwrite an input"):
        run_edit("a.scene --remove 30,40 --save a.scene")


def test_boxes_and_masks_are_removed_together(run_edit, tiny_model):
    mask = np.zeros((80, 120), np.uint8)
    mask[50:70, 90:110] = 1
    Image.fromarray(mask).save("mask.png")
    run_edit("a.png --remove-box 5,5,50,45 --remove-mask mask.png --remove-mask mask.png --save a.scene")
    in_box = tiny_model.select(tiny_model.encode("a.png"), box=(5, 5, 50, 45)).mask
    assert np.array_equal(Scene.load("a.scene").labels == -1, in_box.numpy() | (mask > 0))


def test_a_directory_is_edited_with_a_directory_of_masks(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    image, labels = create_shapes_image(0)
    for name, content in (("images", image), ("masks", Image.fromarray(np.asarray(labels) == 1))):
        (tmp_path / name).mkdir()
        content.save(f"{name}/a.png")
    main(["edit", "images", "--remove-mask", "masks", "--out", "out", "--model", str(tiny_run)])
    assert capsys.readouterr().out.split() == [str(Path("out/a.edited.png"))]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a.png --move 5,5", "has no ':'"),
        ("a.png --resize 5,5:big", "not a factor"),
        ("a.png --swap 5,5:6,6", "has no image path"),
        ("a.png --remove {target} --move {target}:5,5", "removed by another edit"),
        ("a.png --remove {target} --save a.json", r"a name that ends in \.scene"),
        ("a.png --remove-box 5,5,9", "not a box"),
        ("a.png --remove-box 9,5,5,9", "left < right"),
        ("a.png --remove-box 200,5,300,9", "outside the 120x80 image"),
        ("a.png --remove-mask b.png", "b.png is 64x64; expected 120x80"),
        ("a.png --remove-mask out.png", "would overwrite an input"),
        (". --remove 5,5", "expected one --remove-mask MASK_DIR"),
        ("none.scene", "no scene file"),
    ],
)
def test_invalid_edit_is_reported_and_writes_nothing(run_edit, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        run_edit(flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "b.png"]


@pytest.mark.parametrize("flags", ["--remove-mask mask.png", "--remove-box 10,10,50,50"])
def test_prompt_on_a_vacated_region_is_reported(run_edit, flags):
    (mask := Image.new("L", (120, 80))).paste(255, (0, 0, 90, 80))
    mask.save("mask.png")
    run_edit("a.png --remove-mask mask.png --save a.scene")
    with pytest.raises(SystemExit, match="selects only pixels that were removed or moved"):
        run_edit(f"a.scene {flags}")


def test_scene_of_a_model_with_another_token_width_is_refused(run_edit, tiny_model):
    scene = tiny_model.encode("a.png")
    features, zoomed_features = scene.features[..., :4].clone(), torch.ones(32, 48, 4, dtype=torch.float16)
    replace(scene, model_id="other", features=features, zoomed_features=zoomed_features).save("other.scene")
    with pytest.raises(SystemExit, match="encoded by another model"):
        run_edit("other.scene --remove {target}")
