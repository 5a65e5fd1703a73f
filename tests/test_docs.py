"""Runs the code in the README, the docs and the examples, with the tiny model as the starter."""

import inspect
import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock, create_autospec

import pytest
from PIL import Image
from support.videos import BLUE, RED, write_video

import slotrae
from slotrae import cli, evaluation
from slotrae.hub import publishing, storage
from slotrae.presets import get_preset

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These commands are slow or never return, and have their own tests, so only their arguments are checked.
MOCKED_COMMANDS = {
    "train": (slotrae, "train"),
    "studio": (slotrae, "open_studio"),
    "evaluate": (evaluation, "evaluate"),
}


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def read_commands(page):
    """Return the arguments of each `slotrae` command in `page` that has no upper-case placeholder."""
    lines = "\n".join(read_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    commands = (shlex.split(line.split(" > ")[0], comments=True) for line in lines if line.startswith("slotrae "))
    return [command[1:] for command in commands if not any(re.fullmatch("[A-Z]+", word) for word in command)]


def create_image(color, left, top, size=(480, 360)):
    image = Image.new("RGB", size, (70, 70, 70))
    image.paste(color, (left, top, left + 110, top + 110))
    return image


@pytest.fixture
def working_directory(tiny_model, tmp_path, monkeypatch):
    """A current directory with the files that the docs name, and a mocked hub."""
    monkeypatch.chdir(tmp_path)
    tiny_model.save_pretrained("runs/mine")
    monkeypatch.setattr(storage, "STARTER_DIRECTORY", shutil.copytree("runs/mine", tmp_path / "shipped"))
    Path("photos").mkdir()
    for name, image in {"kitchen": create_image(RED, 155, 85), "garden": create_image(BLUE, 35, 245)}.items():
        image.save(f"{name}.jpg")
        image.save(f"photos/{name}.jpg")
    shutil.copy("garden.jpg", "holiday.jpg")
    write_video("clip.mp4", [create_image(RED, left, 85) for left in (155, 175, 195)])
    Path("coco").mkdir()
    coco = {"images": [], "annotations": []}
    for image_id in range(8):
        create_image(RED, 20, 20, (160, 160)).save(f"coco/{image_id}.png")
        coco["images"].append({"id": image_id, "file_name": f"{image_id}.png", "width": 160, "height": 160})
        polygon = [20, 20, 130, 20, 130, 130, 20, 130]
        coco["annotations"].append({"image_id": image_id, "category_id": 1, "segmentation": [polygon]})
    Path("coco/annotations.json").write_text(json.dumps(coco))
    monkeypatch.setattr(publishing, "push_model", create_autospec(publishing.push_model))
    monkeypatch.setattr(storage, "download_file", lambda _, name, *rest, **options: Path("runs/mine", name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_python_blocks_run_in_order(page, working_directory, tiny_model, monkeypatch):
    for arguments in read_commands(page):
        with monkeypatch.context() as patch:
            if target := MOCKED_COMMANDS.get(arguments[0]):
                patch.setattr(*target, mock := create_autospec(getattr(*target)))
            cli.main(arguments)
        assert not target or mock.call_count == 1
    monkeypatch.setattr(slotrae, "train", create_autospec(slotrae.train, return_value=tiny_model))
    namespace = {}
    for code in read_code_blocks(page, "python"):
        exec(compile(code, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_outside_the_mkdocs_site_resolve(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert targets and [target for target in targets if not (ROOT / target).exists()] == []


def test_the_api_reference_lists_every_public_name():
    listed_names = re.findall(r"^::: slotrae\.(\w+)$", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)
    assert set(slotrae.__all__) - set(listed_names) == {"SlotRAEError"}  # documented with `slotrae.errors`


def test_the_editing_guide_shows_valid_scene_signatures():
    signatures = re.findall(r"`(\w+)\(([\w, =.]+)\)`", (ROOT / "docs/editing.md").read_text())
    assert signatures
    for name, parameters in signatures:
        keywords = {parameter.partition("=")[0] for parameter in parameters.split(", ")}
        assert keywords <= inspect.signature(getattr(slotrae.Scene, name)).parameters.keys()


def test_the_docs_name_only_existing_settings():
    settings = get_preset("starter").to_flat_dict().keys()
    groups = "|".join({name.partition(".")[0] for name in settings})
    text = "\n".join(page.read_text() for page in PAGES if page.name != "CONTRIBUTING.md")
    documented_names = set(re.findall(rf"(?:--set |`)((?:{groups})\.\w+)[`=]", text))
    assert "slots.zoom" in documented_names
    assert documented_names - settings <= {"generator.size", "slots.npz"}


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_an_example_runs_with_the_command_in_its_docstring(script, working_directory, monkeypatch, capsys):
    (usage,) = re.findall(rf"^python (examples/{script.name} .*)", script.read_text(), re.MULTILINE)
    monkeypatch.setattr(sys, "argv", usage.split())
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
    if "--out" in sys.argv:
        Image.open(sys.argv[sys.argv.index("--out") + 1]).verify()


def test_follow_object_tracks_at_full_resolution(working_directory, monkeypatch):
    """With `fast=True` the masks are too coarse to separate two people who cross."""
    monkeypatch.setattr(slotrae, "Tracker", tracker_class := Mock(wraps=slotrae.Tracker))
    monkeypatch.setattr(sys, "argv", ["follow_object.py", "clip.mp4", "210", "140"])
    runpy.run_path(str(ROOT / "examples/follow_object.py"), run_name="__main__")
    assert not tracker_class.call_args.kwargs.get("fast")
