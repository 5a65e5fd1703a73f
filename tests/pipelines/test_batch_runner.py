import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from support.shapes import create_shapes_image, write_shapes

from slotrae import reconstruct, segment
from slotrae.cli import main
from slotrae.data.annotations import find_annotated_dataset
from slotrae.data.photos import find_photos
from slotrae.errors import DataError, SettingsError
from slotrae.pipelines import batch_runner

ALL_FORMATS = {"coco": True, "cutouts": True, "vectors": True}
COCO_FILE = "annotations/instances_default.json"

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools


@pytest.fixture(autouse=True)
def input_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/été").mkdir(parents=True)
    create_shapes_image(0, (120, 80))[0].save("in/a.png")
    create_shapes_image(1)[0].save("in/été/b c.png")


def read_outputs(out):
    """Return the content of each file in `out`, except the manifest."""
    files = [file for file in Path(out).rglob("[!.]*") if file.is_file() and ".slotrae" not in file.parts]
    return {
        file.relative_to(out).as_posix(): (
            {name: array.tolist() for name, array in np.load(file).items()}
            if file.suffix == ".npz"
            else file.read_bytes()
        )
        for file in files
    }


def test_all_formats_contain_same_masks(model):
    model.save_pretrained("model")
    main(["segment", "in", "--out", "out", "--model", "model", "--device", "cpu", "--coco", "--cutouts", "--vectors"])
    coco, saved = COCO(f"out/{COCO_FILE}"), np.load("out/slots.npz", allow_pickle=False)
    assert [image["file_name"] for image in coco.imgs.values()] == saved["names"].tolist() == ["a.png", "été/b c.png"]
    assert (saved["format_version"], saved["sizes"].tolist()) == (1, [[120, 80], [64, 64]])
    scenes = model.encode([Path("in", name) for name in saved["names"]])
    assert len(coco.anns) == len(saved["vectors"]) == sum(len(scene.labels.unique()) for scene in scenes)
    for row, annotation in enumerate(coco.anns.values()):
        scene, slot = scenes[saved["photo"][row]], saved["slot"][row]
        mask = (scene.labels == slot).numpy()
        left, top, right, bottom = Image.fromarray(mask).getbbox()
        assert np.array_equal(coco.annToMask(annotation), mask)
        assert annotation["bbox"] == saved["boxes"][row].tolist() == [left, top, right - left, bottom - top]
        assert annotation["area"] == saved["areas"][row] == mask.sum()
        assert annotation["score"] == pytest.approx(model.score_slots(scene)[slot], abs=1e-3)
        assert annotation["score"] == pytest.approx(saved["scores"][row])
        np.testing.assert_allclose(saved["vectors"][row], scene.slots[slot], atol=1e-3)
        cutout = Image.open(f"out/{Path(coco.imgs[annotation['image_id']]['file_name']).stem}.{slot}.cutout.png")
        expected = np.array(scene.photo.convert("RGBA")) * mask[..., None]
        assert np.array_equal(cutout, expected[top:bottom, left:right])


def test_all_formats_contain_same_instances(model):
    model.save_pretrained("model")
    flags = ["--coco", "--cutouts", "--vectors", "--instances", "--min-score", "0"]
    main(["segment", "in/a.png", "--out", "out", "--model", "model", "--device", "cpu", *flags])
    coco, saved = COCO(f"out/{COCO_FILE}"), np.load("out/slots.npz")
    instances = model.find_instances(scene := model.encode("in/a.png"), 0)
    assert len(coco.anns) == len(list(Path("out").glob("*.cutout.png"))) == len(instances) > len(scene)
    assert np.array_equal(Image.open("out/a.labels.png"), scene.labels)
    np.testing.assert_allclose(saved["vectors"], [each.descriptor for each in instances], atol=1e-3)
    np.testing.assert_allclose(saved["scores"], [each.score for each in instances], atol=1e-3)
    for index, (annotation, instance) in enumerate(zip(coco.anns.values(), instances, strict=True)):
        mask, (left, top, right, bottom) = instance.mask.numpy(), instance.box
        assert len(annotation["segmentation"]) == 1 and annotation["slot"] == instance.slot
        assert annotation["bbox"] == saved["boxes"][index].tolist() == [left, top, right - left, bottom - top]
        assert (coco.annToMask(annotation) != mask).sum() <= 2 * (right - left + bottom - top)
        assert np.array_equal(
            np.array(Image.open(f"out/a.{index}.cutout.png"))[..., 3] > 0, mask[top:bottom, left:right]
        )


def test_image_without_instances_is_listed_without_objects(model, monkeypatch):
    find_instances = model.find_instances
    monkeypatch.setattr(
        model, "find_instances", lambda scene, **_: find_instances(scene, 0)[: scene.photo.width // 120]
    )
    segment("in", "out", model, instances=True, **ALL_FORMATS)
    coco, saved = COCO(f"out/{COCO_FILE}"), np.load("out/slots.npz")
    assert (len(coco.imgs), len(coco.anns), len(saved["names"]), saved["photo"].tolist()) == (2, 1, 2, [0])
    assert np.linalg.norm(saved["vectors"], axis=1) == pytest.approx([1])


@pytest.mark.parametrize("options", [{"min_score": 0.5}, {"min_score": 50, "instances": True}])
def test_invalid_min_score_is_rejected_before_the_model_loads(options):
    with pytest.raises(SettingsError, match=f"min_score={options['min_score']}"):
        segment("in", "out", pytest.fail, coco=True, **options)


def test_coco_file_has_what_cvat_and_datumaro_require(model):
    segment("in", "out", model, coco=True)
    assert Path("out/images").is_dir()
    coco = json.loads(Path("out", COCO_FILE).read_text())
    assert [(entry["id"], entry["name"]) for entry in coco["categories"]] == [(1, "object")]
    assert [entry["id"] for entry in coco["annotations"]] == list(range(1, len(coco["annotations"]) + 1))
    assert {(entry["image_id"], entry["category_id"], entry["iscrowd"]) for entry in coco["annotations"]} == {
        (1, 1, 0),
        (2, 1, 0),
    }


@pytest.mark.parametrize("size", [(2403, 1602), (9000, 300), (20, 20)])
def test_outputs_align_with_rotated_image_of_any_size(model, size):
    image = Image.new("RGB", size, (70, 70, 70))
    image.paste((220, 40, 40), (0, 0, size[0] // 4, size[1]))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("phone.jpg", exif=exif)
    segment("phone.jpg", "plain", model, slots=2)
    segment("phone.jpg", "all", model, slots=2, **ALL_FORMATS)
    assert read_outputs("plain").items() <= read_outputs("all").items()
    labels = np.array(Image.open("all/phone.labels.png"))
    assert labels.shape == size[::-1]
    assert ((labels == labels[0, 0]) == (np.array(image)[..., 0] > 100)).mean() > 0.93
    assert Image.open(f"all/phone.{labels[0, 0]}.cutout.png").height == size[1]
    assert np.prod(Image.open("all/phone.overlay.jpg").size) <= 4 * batch_runner.WORKING_PIXELS
    assert Image.open(*reconstruct("phone.jpg", "all", model).written).size == size


def test_overlay_is_reduced_to_jpeg_size_limit(model):
    Image.new("RGB", (70_000, 8)).save("strip.png")
    assert [Image.open(file).width for file in segment("strip.png", "out", model).written] == [70_000, 65_500]


@pytest.mark.skipif(sys.platform == "win32", reason="needs symbolic links")
def test_every_image_is_written_or_skipped_with_reason(model):
    Path("in/loop.jpg").symlink_to("loop.jpg")
    Path("in/gone.jpg").symlink_to("nowhere.jpg")
    Path("in/link.PNG").symlink_to("a.png")
    Path("in/été/up").symlink_to("..")
    Path("in/cut.png").write_bytes(Path("in/a.png").read_bytes()[:200])
    Path("in/._a.png").write_bytes(b"\0\5\x16\7")
    shutil.copy("in/a.png", f"in/{'é' * 125}.png")
    result = segment("in", "out", model, **ALL_FORMATS)
    assert sorted(path.name for path in result.skipped) == ["cut.png", "gone.jpg", "loop.jpg"]
    assert len(list(Path("out").glob("*.labels.png"))) == len(COCO(f"out/{COCO_FILE}").imgs) == 4


def test_outputs_in_input_directory_are_not_read_as_images_or_annotations(model):
    images = find_photos("in")
    segment("in", "in", model, **ALL_FORMATS)
    reconstruct("in", "in", model)
    assert find_photos("in") == images
    assert find_annotated_dataset(Path("in")) is None
    assert len(find_annotated_dataset(Path("in", COCO_FILE)).images) == 2


@pytest.mark.parametrize("name", ["a.labels.png", "a.0.cutout.png"])
def test_input_is_never_overwritten(model, name):
    shutil.copy("in/a.png", f"in/{name}")
    with pytest.raises(DataError, match="would overwrite an input"):
        segment(["in/a.png", f"in/{name}"], "in", model)


@pytest.mark.parametrize("first_input", ["in/a.png", "in/a.jpg", "in"])
def test_source_keeps_its_stem_whatever_the_other_inputs(model, first_input):
    create_shapes_image(5)[0].save("in/a.jpg")
    first_outputs = segment(first_input, "out", model).written
    outputs = segment("in", "out", model).written
    assert set(first_outputs) <= set(outputs)
    for source in ("in/a.png", "in/a.jpg"):
        assert segment(source, "out", model).reused == [Path(source)]
    assert set(Path("out").glob("[!.]*")) == set(outputs)


def test_modified_annotations_are_kept(model):
    segment("in", "out", model, coco=True)
    Path("out", COCO_FILE).write_text("corrected")
    assert segment("in", "out", model, coco=True).kept == [Path("out", COCO_FILE)]
    segment("in", "out", model, slots=2)
    assert Path("out", COCO_FILE).read_text() == "corrected"


@pytest.mark.parametrize("job", [segment, reconstruct])
def test_complete_job_does_not_run_model(model, job, monkeypatch):
    first = job("in", "out", model)
    monkeypatch.setattr(model, "encode", None)
    second = job("in", "out", model)
    assert (first.reused, second.reused, second.written) == ([], find_photos("in"), first.written)


def replace_source(model):
    """Write other content under the same name and modification time."""
    before = Path("in/a.png").stat()
    create_shapes_image(5, (120, 80))[0].save("in/a.png")
    os.utime("in/a.png", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "options", "reused"),
    [
        (replace_source, ALL_FORMATS, 1),
        (lambda model: Path("out/a.labels.png").write_bytes(b""), ALL_FORMATS, 1),
        (lambda model: Path("out/a.overlay.jpg").unlink(), ALL_FORMATS, 1),
        (lambda model: Path("out/.slotrae/a.segment").write_text("{"), ALL_FORMATS, 1),
        (lambda model: [weight.data.add_(0.1) for weight in model.grouper.parameters()], ALL_FORMATS, 0),
        (lambda model: None, ALL_FORMATS | {"seed": 1}, 0),
        (lambda model: None, ALL_FORMATS | {"slots": 2}, 0),
        (lambda model: None, ALL_FORMATS | {"instances": True}, 0),
        (lambda model: None, {"slots": 2}, 0),
    ],
)
def test_rerun_after_change_equals_fresh_run(model, change, options, reused):
    segment("in", "out", model, **ALL_FORMATS)
    change(model)
    assert len(segment("in", "out", model, **options).reused) == reused
    segment("in", "fresh", model, **options)
    assert read_outputs("out") == read_outputs("fresh")


def test_changed_steps_invalidate_reconstruction(model):
    reconstruct("in", "out", model, steps=1)
    assert not reconstruct("in", "out", model, steps=2).reused


def test_additional_format_keeps_existing_formats(model):
    for flag in ALL_FORMATS:
        segment("in", "out", model, **{flag: True})
    segment("in", "fresh", model, **ALL_FORMATS)
    assert read_outputs("out") == read_outputs("fresh")


def test_invalid_setting_or_full_disk_keeps_outputs(model, monkeypatch):
    def fill_disk(image, file, *_, **options):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    segment("in", "out", model, cutouts=True)
    before = read_outputs("out")
    with pytest.raises(SettingsError, match="slots=0"):
        segment("in", "out", model, slots=0)
    monkeypatch.setattr(Image.Image, "save", fill_disk)
    with pytest.raises(OSError, match="No space"):
        segment("in", "out", model, slots=2)
    assert read_outputs("out") == before and not list(Path("out").rglob(".partial*"))


def test_scene_count_in_memory_is_bounded(model, monkeypatch):
    encode, live_scenes, live_counts = model.encode, weakref.WeakSet(), []

    def encode_and_count(images, **settings):
        live_scenes.update(scenes := encode(images, **settings))
        live_counts.append(len(live_scenes))
        return scenes

    monkeypatch.setattr(model, "encode", encode_and_count)
    monkeypatch.setattr("slotrae.runtime.devices.get_inference_batch_size", lambda device: 1)
    monkeypatch.setattr("slotrae.runtime.thread_pools.get_worker_count", lambda: 1)
    segment(write_shapes(Path("many"), 32), "out", model, **ALL_FORMATS)
    assert len(live_counts) == 8 and max(live_counts) <= 10


# Forks one job for each rename, which is killed just before it. Forking avoids importing torch each time.
KILLED_AT_EACH_RENAME = """
import itertools, os, shutil, signal, torch
from slotrae import SlotRAE, segment
torch.set_num_threads(1)
model, rename = SlotRAE.from_pretrained("model", "cpu"), os.replace
for index in itertools.count():
    shutil.copytree("before", f"killed-{index}")
    if not os.fork():
        calls = itertools.count()
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == index else rename(*paths)
        segment("in", f"killed-{index}", model, slots=3, coco=True, cutouts=True, vectors=True)
        os._exit(0)
    print(status := os.wait()[1], flush=True)
    if status != signal.SIGKILL:
        break
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_job_killed_at_any_rename_resumes_without_stale_outputs(model):
    model.save_pretrained("model")
    segment("in", "before", model, slots=2, **ALL_FORMATS)
    segment("in", "after", model, slots=3, **ALL_FORMATS)
    process = subprocess.run([sys.executable, "-c", KILLED_AT_EACH_RENAME], capture_output=True, text=True, check=True)
    *kills, last = map(int, process.stdout.split())
    assert len(kills) >= 12 and set(kills) == {signal.SIGKILL} and last == 0
    reused = []
    for rename_index in range(len(kills)):
        shutil.copytree(f"killed-{rename_index}", f"reverted-{rename_index}")
        reused.append(len(segment("in", f"killed-{rename_index}", model, slots=3, **ALL_FORMATS).reused))
        segment("in", f"reverted-{rename_index}", model, slots=2, **ALL_FORMATS)
        assert read_outputs(f"killed-{rename_index}") == read_outputs("after")
        assert read_outputs(f"reverted-{rename_index}") == read_outputs("before")
    assert reused == sorted(reused) and set(reused) == {0, 1, 2}
