from pathlib import Path, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from slotrae.data.output_names import compute_output_stems, find_common_root, get_relative_name
from slotrae.data.photos import find_photos, read_images


def test_a_real_directory_yields_its_images_once_and_nothing_else(tmp_path):
    expected = ["B.JPG", "a.png", "été/c d.webp"]
    for name in [
        *expected,
        "._a.png",
        "Thumbs.db",
        ".cache/e.jpg",
        "a.labels.png",
        "a.3.cutout.png",
        "@eaDir/SYNOPHOTO_THUMB_M.jpg",
        "run/run.json",
        "run/log.jsonl",
        "run/loss.png",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "été" / "loop").symlink_to(tmp_path)
    assert find_photos([tmp_path, tmp_path / "a.png"]) == [tmp_path / name for name in expected]


@given(st.sets(st.from_regex(r"(x/|y/|x/y/)?(a|A|é|e\u0301|b)\.(jpg|png)", fullmatch=True), min_size=1))
def test_no_two_images_share_an_output_name(names):
    images = [Path(name) for name in [*sorted(names), "alone.jpg"]]
    stems = compute_output_stems(images)
    assert len({stem.casefold().replace("e\u0301", "é") for stem in stems}) == len(images)
    assert stems[-1] == "alone"


@pytest.mark.parametrize("name", ["a.mpo", "a.jp2", "a.tga", "a.pcx", "a.qoi", "a.pnm", "demo.png"])
def test_supported_image_is_found_and_read(tmp_path, name):
    Image.new("RGB", (16, 8), "red").save(tmp_path / name)
    assert [(path.name, image.size) for path, image in read_images(find_photos(tmp_path), {})] == [(name, (16, 8))]


@pytest.mark.parametrize(
    "name",
    ["b.CR3", "b.nef", "b.jxl", "b.exr", "b.svg", "b.mp4", ".b.png", "b.labels.png", "b", "b.jpg_large", "b.png.bin"],
)
def test_other_image_is_reported(tmp_path, caplog, name):
    for each in ("a.png", name):
        Image.new("RGB", (8, 8)).save(tmp_path / each, "PNG")
    for each in ("notes.txt", "LICENSE"):
        (tmp_path / each).write_text("text")
    skipped = {}
    assert find_photos(tmp_path, skipped) == [tmp_path / "a.png"]
    assert list(skipped) == [tmp_path / name] and f"skipped: {tmp_path / name}: " in caplog.text


@pytest.mark.parametrize("options", [{"format": "TIFF", "big_tiff": True}, {"format": "JPEG2000"}])
def test_image_without_extension_is_recognized_by_signature(tmp_path, options):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    Image.new("RGB", (8, 8)).save(tmp_path / "scan", **options)
    skipped = {}
    find_photos(tmp_path, skipped)
    assert list(skipped) == [tmp_path / "scan"]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["C:/x/a/cat.jpg", "C:/x/b/cat.jpg"], ["a/cat.jpg", "b/cat.jpg"]),
        (["C:/x/cat.jpg", "D:/x/cat.jpg"], ["C:/x/cat.jpg", "D:/x/cat.jpg"]),
    ],
)
def test_names_on_windows_drives(paths, expected):
    paths = list(map(PureWindowsPath, paths))
    assert [get_relative_name(path, find_common_root(paths)) for path in paths] == expected
