from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.models import create_random_model
from support.shapes import create_shapes_image

import slotrae
from slotrae.errors import DataError


@pytest.fixture(scope="module")
def model():
    return create_random_model()


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images/masks").mkdir(parents=True)
    for seed, name in enumerate(["a.png", "b.jpg"]):
        image, labels = create_shapes_image(seed, (96, 64))
        image.save(f"images/{name}")
        Image.fromarray(np.asarray(labels) == 1).save(f"images/masks/{Path(name).stem}.png")


def test_each_output_equals_that_of_edit(model):
    result = slotrae.edit_directory("images", "out", "images/masks", model, seed=3)
    assert result.written == [Path("out/a.edited.png"), Path("out/b.edited.jpg")] and not result.skipped
    slotrae.edit("images/b.jpg", "b.jpg", remove_mask="images/masks/b.png", model=model, seed=3)
    assert Path("b.jpg").read_bytes() == result.written[1].read_bytes()


@pytest.mark.parametrize("out", ["out", "images", "images/masks"])
def test_only_an_image_with_a_changed_mask_is_edited_again(model, out):
    before = slotrae.edit_directory("images", out, "images/masks", model).written[0].read_bytes()
    Image.open("images/masks/a.png").rotate(180).save("images/masks/a.png")
    result = slotrae.edit_directory("images", out, "images/masks", model)
    assert result.reused == [Path("images/b.jpg")] and not result.skipped
    assert len(result.written) == 2 and result.written[0].read_bytes() != before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "has no mask"),
        (lambda path: path.write_bytes(b"text"), "masks/a.png"),
        (lambda path: Image.open(path).resize((48, 32)).save(path), "is 48x32; expected 96x64"),
        (lambda path: Image.new("L", (96, 64)).save(path), "selects no pixel"),
    ],
)
def test_an_image_without_a_valid_mask_is_skipped(model, damage, message):
    damage(Path("images/masks/a.png"))
    result = slotrae.edit_directory("images", "out", "images/masks", model)
    assert result.written == [Path("out/b.edited.jpg")] and message in result.skipped[Path("images/a.png")]


@pytest.mark.parametrize(
    ("masks", "message"),
    [("images", "is the image directory"), ("images/a.png", "is not a directory"), ("other", "no image in images")],
)
def test_an_unusable_mask_directory_is_refused_before_the_model_loads(masks, message):
    Path("other").mkdir()
    Image.new("L", (1, 1)).save("other/z.png")
    with pytest.raises(DataError, match=message):
        slotrae.edit_directory("images", "out", masks, lambda: pytest.fail("loaded the model"))
    assert not Path("out").exists()
