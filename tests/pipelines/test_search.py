import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.shapes import create_shapes_image, find_interior_point, write_shapes

from slotrae import SlotRAEError, discover, search
from slotrae.cli import main
from slotrae.data.photos import find_photos

POINT = find_interior_point(create_shapes_image(0)[1], 2)


@pytest.fixture(autouse=True)
def discovered_directory(tmp_path, monkeypatch, shape_model):
    monkeypatch.chdir(tmp_path)
    discover(write_shapes(Path("in"), 10), "out", shape_model, groups=6)


def has_colour(match, colour):
    return (np.array(Image.open(match.image).crop(match.box)) == colour).all(2).mean() > 0.3


def test_stored_query_needs_no_model_and_finds_its_colour_in_other_images():
    result = search("out", "in/000.png", POINT, 1000, pytest.fail)
    colour, similarities = Image.open("in/000.png").getpixel(POINT), [match.similarity for match in result.matches]
    expected = [
        path.absolute() for path in find_photos("in")[1:] if colour in dict(map(reversed, Image.open(path).getcolors()))
    ]
    nearest = result.matches[: len(expected)]
    assert expected and sorted(match.image for match in nearest) == expected
    assert all(has_colour(match, colour) and match.category == f"group-{match.group}" for match in nearest)
    assert len(result.matches) == 18 and similarities == sorted(similarities, reverse=True) and similarities[0] > 0.99
    assert result.sheet == Path("out/search.png") and Image.open(result.sheet).height > 400


def test_new_image_is_encoded_and_finds_its_original(shape_model):
    Image.open("in/000.png").resize((128, 128), Image.Resampling.NEAREST).save("new.png")
    matches = search("out", "new.png", (2 * POINT[0], 2 * POINT[1]), 20, shape_model).matches
    assert Path("in/000.png").absolute() in [match.image for match in matches if match.similarity > 0.99]
    shape_model.features.mean.add_(1)
    with pytest.raises(SlotRAEError, match="pass the --model"):
        search("out", "new.png", POINT, model=shape_model)


def test_command_prints_lines_or_json(capsys):
    arguments = ["search", "out", f"in/000.png:{POINT[0]},{POINT[1]}", "--count", "2"]
    main([*arguments, "--json", "--sheet", "found.jpg"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["sheet"] == "found.jpg" and Image.open("found.jpg").format == "JPEG"
    main(arguments)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and [line.split("\t")[3] for line in lines] == [each["image"] for each in printed["matches"]]


def test_default_sheet_is_not_an_input_and_is_kept_once_modified():
    search("out", "in/000.png", POINT)
    assert find_photos(".") == find_photos("in")
    Path("out/search.png").write_bytes(b"modified")
    with pytest.raises(SlotRAEError, match="was modified"):
        search("out", "in/000.png", POINT)
    assert Path("out/search.png").read_bytes() == b"modified"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "in"}, "has no index"),
        ({"image": "missing.png"}, "missing.png"),
        ({"point": (64, 3)}, "outside the 64x64 image"),
        ({"point": (0, 0)}, "no instance at"),
        ({"count": 0}, "count=0"),
        ({"sheet": "in/000.png"}, "would overwrite an input"),
        ({"sheet": "in/001.png"}, "one of the searched images"),
    ],
)
def test_invalid_argument_is_named(shape_model, options, message):
    with pytest.raises(SlotRAEError, match=message):
        search(**{"out": "out", "image": "in/000.png", "point": POINT, "model": shape_model} | options)


def test_record_that_an_unfinished_job_replaced_is_not_mistaken_for_the_indexed_one():
    Path("out/.slotrae/discover/images/001.json").replace("out/.slotrae/discover/images/002.json")
    Path("out/.slotrae/discover/images/002.json").copy("out/.slotrae/discover/images/001.json")
    with pytest.raises(SlotRAEError, match="run `slotrae discover` again"):
        search("out", "in/000.png", POINT, 20)
