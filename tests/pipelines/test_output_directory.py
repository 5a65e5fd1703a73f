"""What a job may replace in an output directory, and how it names its results."""

import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.shapes import create_shapes_image

from slotrae import SlotRAEError, reconstruct, segment
from slotrae.config import PixelDecoderConfig
from slotrae.errors import DataError
from slotrae.nn.published_decoder import PublishedDecoder, ViTDecoder
from slotrae.pipelines import batch_runner, image_job, output_formats

FIXTURES = Path(__file__).parents[1] / "fixtures"
COCO_FILE = Path("out/annotations/instances_default.json")
ALL_FORMATS = {"coco": True, "cutouts": True, "vectors": True}

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, size) in enumerate({"a": (120, 80), "b": (64, 64)}.items()):
        Path(name).mkdir()
        create_shapes_image(seed, size)[0].save(f"{name}/cat.png")


def read_results(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*.*") if ".slotrae" not in path.parts}


def read_coco_names():
    return [image["file_name"] for image in json.loads(COCO_FILE.read_text())["images"]]


@pytest.mark.parametrize("name", ["cat.png", "CAT.png"])
def test_second_source_with_same_stem_gets_own_stable_name(model, name, caplog):
    segment("a", "out", model, **ALL_FORMATS)
    expected = read_results()
    Path("b/cat.png").rename(f"b/{name}")
    labels, overlay = segment("b", "out", model).written
    assert "belongs to another source" in caplog.text and labels.name.lower().startswith("cat-")
    assert Image.open(labels).size == (64, 64) and expected.items() <= read_results().items()
    create_shapes_image(7)[0].save(f"b/{name}")
    assert segment("b", "out", model).written == [labels, overlay]
    assert segment("a", "out", model, **ALL_FORMATS).reused == [Path("a/cat.png")]


@pytest.mark.parametrize("directory", ["a", "b"])
def test_unreadable_source_deletes_nothing(model, directory):
    segment("a", "out", model, **ALL_FORMATS)
    expected = read_results()
    Path(directory, "cat.png").write_text("<html>")
    with pytest.raises(SlotRAEError):
        segment(directory, "out", model)
    assert read_results() == expected


def test_moved_source_keeps_its_name(model):
    expected = segment("a", "out", model).written
    Path("a").rename("moved")
    assert segment("moved", "out", model).reused == [Path("moved/cat.png")]
    create_shapes_image(7)[0].save("moved/cat.png")
    assert segment("moved", "out", model).written == expected


def test_concurrent_job_with_same_stem_is_refused(model):
    def load_after_other_job():
        segment("a", "out", model)
        return model

    with pytest.raises(DataError, match="another job wrote"):
        segment("b", "out", load_after_other_job)
    assert Image.open("out/cat.labels.png").size == (120, 80)


def test_summaries_include_earlier_commands_until_source_is_gone(model):
    segment("a", "out", model, **ALL_FORMATS)
    segment("b", "out", model, **ALL_FORMATS)
    assert read_coco_names() == np.load("out/slots.npz")["names"].tolist() == ["a/cat.png", "b/cat.png"]
    shutil.rmtree("a")
    segment("b", "out", model, **ALL_FORMATS)
    assert read_coco_names() == ["cat.png"]


@pytest.mark.parametrize("is_source_present", [True, False])
def test_new_settings_remove_only_the_outdated_images_from_summaries(model, is_source_present):
    segment("a", "out", model, coco=True, vectors=True)
    segment("b", "out", model, coco=True, vectors=True)
    before = dict(np.load("out/slots.npz"))
    if not is_source_present:
        shutil.rmtree("b")
    assert COCO_FILE in segment("a", "out", model, slots=2).written
    after = np.load("out/slots.npz")
    assert read_coco_names() == after["names"].tolist() == ["b/cat.png"]
    assert np.array_equal(after["vectors"], before["vectors"][before["photo"] == 1])


def test_summary_survives_new_settings_for_an_image_that_it_does_not_list(model):
    segment("a", "out", model, coco=True)
    expected = COCO_FILE.read_bytes()
    segment("b", "out", model, slots=2, coco=True)
    segment("b", "out", model, slots=3)
    assert COCO_FILE.read_bytes() == expected


def test_outdated_summary_of_release_0_1_is_kept_while_it_lists_other_images(model):
    shutil.copytree(FIXTURES / "format-1-results", "out")
    shutil.copy("out/.slotrae/000.segment", "out/.slotrae/001.segment")
    shutil.copy(FIXTURES / "format-1/photos/000.png", "000.png")
    assert segment("000.png", "out", model, slots=3).kept == [COCO_FILE, Path("out/slots.npz")]
    assert COCO_FILE.exists()


def test_summary_from_other_settings_is_kept_unless_overwrite(model):
    segment("a", "out", model, coco=True)
    expected = COCO_FILE.read_bytes()
    assert segment("b", "out", model, slots=2, coco=True).kept == [COCO_FILE]
    assert COCO_FILE.read_bytes() == expected
    segment("b", "out", model, slots=2, coco=True, overwrite=True)
    assert [image["width"] for image in json.loads(COCO_FILE.read_text())["images"]] == [64]


def test_summary_stays_until_its_replacement_is_complete(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    segment("a", "out", model, coco=True)
    expected = COCO_FILE.read_bytes()
    monkeypatch.setattr("slotrae.pipelines.output_formats._write_json_array", interrupt)
    with pytest.raises(KeyboardInterrupt):
        segment("a", "out", model, slots=2, coco=True)
    assert COCO_FILE.read_bytes() == expected


@pytest.mark.parametrize("name", ["cat.labels.png", "cat.0.cutout.png", "slots.npz"])
@pytest.mark.parametrize("earlier_slots", [None, 2, 3])
def test_user_file_is_kept_unless_overwrite(model, name, earlier_slots):
    Path("out").mkdir()
    if earlier_slots:
        segment("a", "out", model, earlier_slots, **ALL_FORMATS)
    (file := Path("out", name)).write_bytes(b"corrected")
    for _ in range(2):
        result = segment("a", "out", model, 2, **ALL_FORMATS)
        assert result.kept == [file] and file not in result.written and file.read_bytes() == b"corrected"
    assert result.reused
    assert segment("a", "out", model, 2, overwrite=True, **ALL_FORMATS).kept == []
    assert file.read_bytes() != b"corrected"


def test_overwrite_never_replaces_linked_input(model):
    Path("out").mkdir()
    Path("out/cat.labels.png").hardlink_to("a/cat.png")
    with pytest.raises(DataError, match="would overwrite an input"):
        segment("a", "out", model, overwrite=True)


def test_record_cannot_delete_file_outside_output_directory(model):
    segment("a", "out", model)
    entry = json.loads((path := Path("out/.slotrae/cat.segment")).read_text())
    entry["files"]["../b/cat.png"] = batch_runner.compute_file_digest(Path("b/cat.png"))
    path.write_text(json.dumps(entry))
    segment("a", "out", model, slots=2)
    assert Path("b/cat.png").exists()


def test_replaced_result_keeps_its_mode(model):
    labels, _ = segment("a", "out", model).written
    labels.chmod(0o600)
    segment("a", "out", model, slots=2)
    assert labels.stat().st_mode & 0o777 == 0o600


def test_cutouts_keep_source_alpha(model):
    pixels = np.array(Image.open("a/cat.png").convert("RGBA"))
    pixels[:10, :, 3], pixels[10:20, :, 3] = 0, 128
    Image.fromarray(pixels).save("a/cat.png")
    segment("a", "out", model, cutouts=True)
    alphas = [np.array(Image.open(path).getchannel("A"), int) for path in Path("out").glob("*.cutout.png")]
    assert sum(alpha.sum() for alpha in alphas) == pixels[..., 3].sum()


def test_results_of_release_0_1_are_recognized(model):
    """Commit 12fd766 wrote the fixture with `segment --slots 2 --coco --cutouts --vectors` and `reconstruct`."""
    shutil.copytree(FIXTURES / "format-1-results", "out")
    shutil.copy(FIXTURES / "format-1/photos/000.png", "000.png")
    Path("out/000.overlay.jpg").write_bytes(b"corrected")
    Path("b/cat.png").rename("b/000.png")
    before = read_results()
    assert segment("b", "out", model, slots=3, coco=True).kept == [COCO_FILE]
    assert before.items() <= read_results().items()

    result = segment("000.png", "out", model, slots=3, **ALL_FORMATS)
    assert result.kept == [Path("out/000.overlay.jpg")]
    assert reconstruct("000.png", "out", model).written == [Path("out/000.reconstruction.png")]
    after = read_results()
    assert [path.name for path in before if after[path] == before[path]] == ["000.overlay.jpg"]
    assert json.loads(Path("out/.slotrae/000.segment").read_text())["format_version"] == 2


def test_fingerprint_ignores_whether_published_decoder_is_loaded(model):
    recipe = replace(model.config.features, backbone="dinov2-small-registers", layers=1)
    config = PixelDecoderConfig(published="rae-dinov2-small", weights="decoder.safetensors")
    model.config = replace(model.config, pixel_decoder=config)
    model.pixel_decoder = PublishedDecoder(config, recipe, 8, model.features.restore)
    Path("decoder.safetensors").write_bytes(b"first")
    expected = batch_runner.compute_fingerprint(model, {})
    model.pixel_decoder.network = ViTDecoder(8, 8, 1, 1, 8)
    assert batch_runner.compute_fingerprint(model, {}) == expected
    Path("decoder.safetensors").write_bytes(b"second")
    assert batch_runner.compute_fingerprint(model, {}) != expected


@pytest.mark.parametrize("job", [segment, reconstruct])
def test_extreme_shape_does_not_fail_directory(model, job):
    Image.new("RGB", (1, 140_000)).save("a/tall.png")
    result = job("a", "out", model)
    assert any(path.name.startswith("cat.") for path in result.written)
    assert Path("a/tall.png") in result.skipped or Image.open(next(Path("out").glob("tall.*.png"))).height == 140_000


@pytest.mark.parametrize("stage", ["read_reduced_image", "encode", "create_label_image"])
def test_failure_of_one_image_at_any_stage_is_skipped(model, monkeypatch, stage):
    owner = {"read_reduced_image": image_job, "encode": model, "create_label_image": output_formats}[stage]
    original = getattr(owner, stage)

    def fail_on_second_image(*arguments, **options):
        if any(text in repr(arguments) for text in ("b/cat.png", "size=64x64", "(64, 64)")):
            raise ValueError("unexpected input")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, stage, fail_on_second_image)
    result = segment(["a", "b"], "out", model, coco=True)
    assert result.skipped == {Path("b/cat.png"): "b/cat.png cannot be processed (ValueError: unexpected input)"}
    assert read_coco_names() == ["a/cat.png"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_disk_error_stops_job_with_output_error(model, monkeypatch, code):
    def fail(*_, **__):
        raise OSError(code, "disk error")

    monkeypatch.setattr(Image.Image, "save", fail)
    with pytest.raises(SlotRAEError, match=r"cannot write out \(disk error\)"):
        segment(["a", "b"], "out", model)
