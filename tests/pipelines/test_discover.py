import json
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import yaml
from filelock import FileLock
from PIL import Image
from pycocotools.coco import COCO
from support.shapes import COLOURS, create_shapes_image, write_shapes

from slotrae import discover, segment
from slotrae.cli import main
from slotrae.data.photos import find_photos
from slotrae.errors import DataError, SettingsError
from slotrae.hub import storage

REPORT_FILE, GROUPS_FILE = Path("out/report.html"), Path("out/groups.json")
COCO_FILE, YOLO_FILE = Path("out/annotations/instances_default.json"), Path("out/yolo/data.yaml")

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shapes(Path("in"), 10)
    monkeypatch.setattr("slotrae.pipelines.catalog.split.DUPLICATE_THRESHOLDS", [0.9999])  # for a random backbone


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.elements = "", []
        self.feed(path.read_text("utf-8"))

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))


def read_outputs(directory="out"):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and ".slotrae" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in files}


def read_colours_by_category(image_directory="in"):
    coco, colours = COCO(COCO_FILE), defaultdict(list)
    for annotation in coco.anns.values():
        pixels = np.array(Image.open(Path(image_directory, coco.imgs[annotation["image_id"]]["file_name"])))
        colour = np.median(pixels[coco.annToMask(annotation) > 0], 0)
        colours[coco.cats[annotation["category_id"]]["name"]].append(COLOURS.index(tuple(colour)))
    return colours


def edit_groups(changes, encoding="utf-8", newline="\n"):
    content = json.loads(GROUPS_FILE.read_bytes())
    content["groups"] = [entry | changes.get(entry["id"], {}) for entry in content["groups"]]
    GROUPS_FILE.write_text(json.dumps(content, indent=4, ensure_ascii=False), encoding, newline=newline)
    return GROUPS_FILE.read_bytes()


def assert_yolo_matches_coco():
    coco, names = COCO(COCO_FILE), yaml.safe_load(YOLO_FILE.read_bytes())["names"]
    assert list(names.values()) == [category["name"] for category in coco.cats.values()]
    assert len(list(Path("out/yolo/images").glob("*/*"))) == len(coco.imgs)
    for image in coco.imgs.values():
        (path,) = Path("out/yolo/labels").glob(f"*/{Path(image['file_name']).stem}.txt")
        assert Path("out/yolo/images", path.parent.name, f"{path.stem}.jpg").is_file()
        for line, annotation in zip(path.read_text().splitlines(), coco.imgToAnns[image["id"]], strict=True):
            class_index, *coordinates = line.split()
            vertices = np.array(coordinates, float).reshape(-1, 2) * (image["width"], image["height"])
            assert names[int(class_index)] == coco.cats[annotation["category_id"]]["name"]
            np.testing.assert_allclose(vertices.ravel(), annotation["segmentation"][0], atol=0.01)


def test_each_colour_becomes_one_category_in_every_output(shape_model):
    result = discover("in", "out", shape_model, groups=6)
    assert result.written == [REPORT_FILE, GROUPS_FILE, COCO_FILE, YOLO_FILE] and Path("out/images").is_dir()
    colours = read_colours_by_category()
    assert sorted(colour for members in colours.values() for colour in set(members)) == list(range(6))
    assert result.categories == {name: len(members) for name, members in colours.items()}
    assert list(result.categories.values()) == sorted(result.categories.values(), reverse=True)
    assert_yolo_matches_coco()
    assert len(list(Path("out/yolo/images/val").iterdir())) == 2
    page = ParsedPage(REPORT_FILE)
    assert f"{result.categories['group-1']} instances in" in page.text and "Least typical" in page.text
    assert all(attributes.get("src", "data:").startswith("data:") for _, attributes in page.elements)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_edits_apply_without_encoding_and_the_file_is_unchanged(shape_model, monkeypatch, encoding, newline):
    sizes = list(discover("in", "out", shape_model, groups=6).categories.values())
    name = """café: "crème" <script>&'# 🍰"""
    changes = {1: {"merge_into": 3}, 2: {"drop": True}, 3: {"name": name}, 4: {"name": "no"}, 6: {"name": "no"}}
    expected = edit_groups(changes, encoding, newline)
    monkeypatch.setattr(shape_model, "encode", None)
    result = discover("in", "out", shape_model, groups=6, overwrite=True)
    assert result.categories == {name: sizes[0] + sizes[2], "no": sizes[3] + sizes[5], "group-5": sizes[4]}
    assert GROUPS_FILE.read_bytes() == expected and len(result.reused) == 10
    assert {id_: category["name"] for id_, category in COCO(COCO_FILE).cats.items()} == {3: name, 4: "no", 5: "group-5"}
    assert_yolo_matches_coco()
    page = ParsedPage(REPORT_FILE)
    assert name in page.text and "script" not in dict(page.elements)


@pytest.mark.parametrize("paths", [".", "added"])
def test_added_images_join_the_existing_groups_and_others_keep_their_side(shape_model, paths):
    discover("in", "out", shape_model, groups=6)
    edit_groups({6: {"name": "rare"}})
    discover("in", "out", shape_model)
    before, label_files = read_colours_by_category(), set(Path("out/yolo/labels").glob("*/*"))
    Path("added").mkdir()
    for seed in range(10, 25):
        create_shapes_image(seed, (80, 64))[0].save(f"added/{seed}.png")
    assert len(discover(paths, "out", shape_model).reused) == 10
    after = read_colours_by_category(".")
    assert {name: set(members) for name, members in after.items()} == {name: set(before[name]) for name in before}
    assert len(after["rare"]) > len(before["rare"]) and label_files < set(Path("out/yolo/labels").glob("*/*"))
    assert_yolo_matches_coco()


def test_deleted_and_unreadable_images_leave_the_data_sets(shape_model):
    discover("in", "out", shape_model)
    Path("in/000.png").unlink()
    Path("in/001.png").write_text("<html>")
    assert list(discover("in", "out", shape_model).skipped) == [Path("in/001.png")]
    assert len(COCO(COCO_FILE).imgs) == 8
    assert_yolo_matches_coco()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda model: None, {"groups": 3}, "groups=3 differs"),
        (lambda model: model.features.mean.add_(1), {}, "other features"),
        (lambda model: shutil.rmtree("out/.slotrae"), {}, "centroids are missing"),
    ],
)
def test_new_groups_are_made_only_if_no_edit_is_lost(shape_model, change, options, message):
    discover("in", "out", shape_model, groups=6)
    unedited = GROUPS_FILE.read_bytes()
    edit_groups({1: {"name": "disc"}})
    change(shape_model)
    expected = read_outputs()
    with pytest.raises(SettingsError, match=message):
        discover("in", "out", shape_model, overwrite=True, **options)
    assert read_outputs() == expected
    GROUPS_FILE.write_bytes(unedited)
    discover("in", "out", shape_model, overwrite=True, **options)
    assert json.loads(GROUPS_FILE.read_bytes())["grouping"] != json.loads(unedited)["grouping"]


def test_edit_during_encoding_is_applied(shape_model):
    def edit_and_load_model():
        edit_groups({1: {"name": "disc"}})
        return shape_model

    discover("in", "out", shape_model)
    assert "disc" in discover("in", "out", edit_and_load_model).categories


def test_invalid_groups_file_is_reported_before_the_model_loads(shape_model):
    discover("in", "out", shape_model)
    edit_groups({1: {"merge_into": 99}})
    with pytest.raises(DataError, match="merge_into=99"):
        discover("in", "out", pytest.fail)


def test_higher_min_score_needs_no_encoding(shape_model, monkeypatch):
    discover("in", "out", shape_model, groups=6)
    monkeypatch.setattr(shape_model, "encode", None)
    discover("in", "out", shape_model, min_score=0.9985)
    assert {colour for members in read_colours_by_category().values() for colour in members} == {0, 1}
    assert_yolo_matches_coco()


def test_images_without_instances_are_an_error_that_names_min_score(shape_model):
    Image.new("RGB", (40, 40)).save("blank.png")
    with pytest.raises(DataError, match="min_score="):
        discover("blank.png", "out", shape_model)
    assert not read_outputs()


def test_one_instance_makes_a_data_set_that_validates_on_its_training_image(shape_model, caplog):
    create_shapes_image(0, objects=1)[0].save("one.png")
    assert discover("one.png", "out", shape_model, groups=5).categories == {"group-1": 1}
    assert yaml.safe_load(YOLO_FILE.read_bytes())["val"] == "images/train" and "training images" in caplog.text


@pytest.mark.parametrize("content", [b"0 0 0 1 0 1 1\n", b""])
def test_corrected_label_file_is_kept_unless_overwrite(shape_model, content):
    discover("in", "out", shape_model)
    (path := next(Path("out/yolo/labels").glob("*/000.txt"))).write_bytes(content)
    assert discover("in", "out", shape_model).kept == [path] and path.read_bytes() == content
    discover("in", "out", shape_model, overwrite=True)
    assert_yolo_matches_coco()


def test_segment_and_discover_do_not_replace_each_others_coco_file(shape_model):
    segment("in/000.png", "out", shape_model, coco=True)
    assert discover("in", "out", shape_model).kept == [COCO_FILE]
    discover("in", "out", shape_model, overwrite=True)
    expected = COCO_FILE.read_bytes()
    assert segment("in/000.png", "out", shape_model, coco=True).kept == [COCO_FILE]
    segment("in/000.png", "out", shape_model, slots=2)
    assert COCO_FILE.read_bytes() == expected


def test_outputs_among_the_inputs_are_not_read_or_accepted_as_inputs(shape_model):
    expected = find_photos("in")
    discover("in", "in", shape_model)
    assert find_photos("in") == expected
    with pytest.raises(DataError, match="would overwrite an input"):
        discover("in/yolo/images", "in", shape_model)


def test_large_rotated_image_is_exported_upright_and_without_metadata(shape_model):
    image, exif = Image.new("RGB", (2400, 1600), (70, 70, 70)), Image.Exif()
    image.paste(COLOURS[0], (200, 400, 1000, 800))
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("phone.png", exif=exif)
    discover("phone.png", "out", shape_model)
    assert COCO(COCO_FILE).anns[1]["bbox"] == [200, 400, 800, 400]
    copy = Image.open("out/yolo/images/train/phone.jpg")
    assert copy.size == (1200, 800) and not copy.getexif() and copy.getpixel((300, 300))[0] > 200
    assert_yolo_matches_coco()


def test_report_states_the_terms_of_the_starter_or_of_the_model_card(shape_model):
    discover("in/000.png", "out", shape_model)
    assert "No terms were found" in ParsedPage(REPORT_FILE).text
    shape_model.save_pretrained("model")
    Path("model/README.md").write_text("# Mine\n\n## Licence\n\n**CC0** <1.0>\n\n## Other\n")
    discover("in/000.png", "carded", "model", min_score=0, device="cpu")
    assert "CC0 <1.0>" in ParsedPage(Path("carded/report.html")).text
    shape_model.provenance = storage.read_config(storage.STARTER_DIRECTORY)[1]
    discover("in/000.png", "out", shape_model)
    assert "research use" in ParsedPage(REPORT_FILE).text


def test_concurrent_job_is_refused(shape_model):
    discover("in/000.png", "out", shape_model)
    with FileLock("out/.slotrae/discover/job.lock"), pytest.raises(DataError, match="another `discover`"):
        discover("in", "out", shape_model)


@pytest.mark.parametrize("options", [{"groups": 0}, {"groups": 2.5}, {"min_score": -1}])
def test_invalid_parameter_is_rejected_before_anything_is_written(options):
    with pytest.raises(SettingsError, match=f"{min(options)}="):
        discover("in", "out", pytest.fail, **options)
    assert not Path("out").exists()


# Forks one job for each rename, which is killed just before it. Forking avoids importing torch each time.
KILLED_AT_EACH_RENAME = """
import itertools, os, signal, torch
from slotrae import SlotRAE, discover
torch.set_num_threads(1)
model, rename = SlotRAE.from_pretrained("model", "cpu"), os.replace
find_instances = model.find_instances
model.find_instances = lambda scene, min_score: find_instances(scene, 0)[:2]
paths = ["in/000.png", "in/001.png"]
discover(paths, "expected", model, min_score=0)
for index in itertools.count():
    if not os.fork():
        calls = itertools.count()
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == index else rename(*paths)
        discover(paths, f"killed-{index}", model, min_score=0)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
    result = discover(paths, f"killed-{index}", model, min_score=0)
    print(len(result.reused) - 10 * len(result.kept), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_job_killed_at_any_rename_resumes_to_the_same_outputs(model):
    model.save_pretrained("model")
    process = subprocess.run([sys.executable, "-c", KILLED_AT_EACH_RENAME], capture_output=True, text=True, check=True)
    reused_counts = list(map(int, process.stdout.split()))
    assert len(reused_counts) >= 18 and reused_counts == sorted(reused_counts) and set(reused_counts) == {0, 1, 2}
    assert all(read_outputs(f"killed-{index}") == read_outputs("expected") for index in range(len(reused_counts)))


@pytest.mark.skipif(sys.platform != "linux", reason="starts processes")
def test_processes_divide_the_images_and_write_one_data_set(model, capsys):
    model.save_pretrained("model")
    Path("in/001.png").write_text("<html>")
    arguments = ["discover", "in/000.png", "in/001.png", "in/002.png", "in/003.png", "--out", "out"]
    arguments += ["--model", "model", "--device", "cpu", "--min-score", "0"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m slotrae"
    command = [sys.executable, *torchrun.split(), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert process.stderr.count("skipped:") == 1  # only one process read that image
    assert [image["file_name"] for image in COCO(COCO_FILE).imgs.values()] == ["000.png", "002.png", "003.png"]
    assert_yolo_matches_coco()
    capsys.readouterr()
    main(arguments)
    printed = capsys.readouterr()
    assert printed.out == process.stdout and "3 of 4 inputs were already up to date" in printed.err
