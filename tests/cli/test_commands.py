import json
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from support.shapes import create_shapes_image

import slotrae
from slotrae import SlotRAE, evaluation
from slotrae.cli import main
from slotrae.pipelines import demo


@pytest.fixture
def run_command(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_shapes_image(0, (120, 80))[0].save("a.png")
    create_shapes_image(1)[0].save("b.png")
    return lambda command: main([*command.split(), "--model", str(tiny_run)])


def test_help_and_import_load_no_torch():
    check = "import sys, slotrae.cli\ntry: slotrae.cli.main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True)
    assert "segment" in result.stdout


def test_train_then_info(shapes_directory, tmp_path, capsys):
    main(
        [
            "train",
            str(shapes_directory),
            "--out",
            str(tmp_path),
            "--preset",
            "tiny",
            "--steps",
            "2",
            "--set",
            "slots.count=5",
        ]
    )
    assert capsys.readouterr().out == f"{tmp_path}\n"
    main(["info", str(tmp_path), "--json"])
    description = json.loads(capsys.readouterr().out)
    assert (description["model"]["slots"]["count"], description["run"]["saved"]) == (5, "step 1 of the polish")


def test_segment_writes_model_labels_at_image_size(run_command, tiny_model):
    run_command("segment a.png --out out --slots 3")
    assert np.array_equal(Image.open("out/a.labels.png"), tiny_model.encode("a.png", slots=3).labels)
    assert Image.open("out/a.overlay.jpg").size == (120, 80)


def test_colliding_stems_are_both_written_and_corrupt_image_is_skipped(run_command, tmp_path, capsys):
    (tmp_path / "more").mkdir()
    shutil.copy("b.png", "more/a.png")
    (tmp_path / "more/bad.jpg").write_text("<html>")
    run_command("segment a.png more --out out")
    assert sorted(Image.open(path).size for path in tmp_path.glob("out/*.labels.png")) == [(64, 64), (120, 80)]
    assert "skipped: more/bad.jpg is not a readable image" in capsys.readouterr().err


def test_reconstruct_output_equals_render_result(run_command, tiny_model):
    run_command("reconstruct a.png --out out --steps 2")
    assert np.array_equal(Image.open("out/a.reconstruction.png"), tiny_model.render(tiny_model.encode("a.png"), 2))


def test_demo_has_one_row_per_image(run_command):
    run_command("demo --out samples")
    run_command("demo a.png --out one")
    (width, height), (same_width, one_row) = Image.open("samples/demo.png").size, Image.open("one/demo.png").size
    assert width == same_width and height > 1.8 * one_row


def test_demo_skips_corrupt_image_and_its_own_output(run_command, tmp_path):
    (tmp_path / "bad.jpg").touch()
    run_command("demo .")
    first = (tmp_path / "demo/demo.png").read_bytes()
    run_command("demo .")
    assert (tmp_path / "demo/demo.png").read_bytes() == first


def test_local_directory_named_starter_is_reported_as_ambiguous(run_command, tiny_model):
    tiny_model.save_pretrained("starter")
    with pytest.raises(SystemExit, match=r"write \./starter"):
        main(["info", "starter"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("segment missing.jpg --out out", "missing.jpg does not exist"),
        ("segment empty --out out", "empty holds no images"),
        ("segment notes.txt --out out", "notes.txt is not a readable image"),
        ("segment a.png --out notes.txt", "notes.txt"),
        ("segment a.png --out out --slots 0", "slots=0 is out of range"),
        ("segment a.png --out out --device gpu", "cannot use the device 'gpu'"),
        ("reconstruct a.png --out out --decoder rae-dinov2-small", "takes the last layer of dinov2-small-registers"),
        ("edit a.png --out a.png --remove 5,5", "would overwrite an input"),
        ("edit a.png --out c.png --remove 500,5", "outside the image"),
        ("edit a.png --out c.png --remove 5", "not a point"),
        ("edit a.png --out c.png --add 5,5", "has no image path"),
        ("edit a.png --out c --remove 5,5", "cannot tell an image format"),
        ("edit a.png --out c.png", "nothing to do"),
    ],
)
def test_invalid_command_prints_one_line_and_fails(run_command, tmp_path, command, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(SystemExit) as exit_info:
        run_command(command)
    assert message in exit_info.value.code and "\n" not in exit_info.value.code


def test_demo_subject_is_object_without_border_contact(tiny_model):
    image = Image.new("RGB", (64, 64), (70, 70, 70))
    image.paste((50, 80, 230), (0, 0, 64, 16))
    image.paste((220, 40, 40), (16, 32, 40, 56))
    scene = tiny_model.encode(image, slots=3)
    mask = demo.select_subject(tiny_model, scene).mask
    assert mask[36:52, 20:36].all() and not mask[:24].any()


def test_demo_handles_an_image_without_objects(run_command):
    Image.new("RGB", (64, 64), "white").save("blank.png")
    run_command("demo blank.png --out blank")
    assert Image.open("blank/demo.png").width > 1000


@pytest.mark.parametrize(
    "failing_forward",
    [Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")), lambda *_, **__: torch.empty(2**60)],
)
def test_out_of_memory_prints_one_line(run_command, monkeypatch, failing_forward):
    monkeypatch.setattr(SlotRAE, "forward", failing_forward)
    with pytest.raises(SystemExit, match=r"^slotrae: out of memory; .*--device cpu"):
        run_command("segment a.png --out out")


def test_unexpected_error_keeps_traceback(run_command, monkeypatch):
    monkeypatch.setattr(SlotRAE, "forward", Mock(side_effect=RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        run_command("segment a.png --out out")


def test_ctrl_c_says_that_the_job_resumes(run_command, monkeypatch, capsys):
    monkeypatch.setattr(SlotRAE, "forward", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        run_command("segment a.png --out out")
    assert "batch job resumes" in capsys.readouterr().err


def test_out_of_memory_advice_names_only_flags_of_the_command(run_command, monkeypatch):
    monkeypatch.setattr(SlotRAE, "forward", Mock(side_effect=MemoryError))
    with pytest.raises(SystemExit, match="scale the image down") as exit_info:
        run_command("edit a.png --out c.png --remove 5,5")
    assert "--fast" not in exit_info.value.code and "training.batch" not in exit_info.value.code


@pytest.mark.parametrize("command", ["info", "evaluate data"])
def test_json_stdout_holds_only_json(monkeypatch, capfd, command):
    def download(*_, **__):
        print("Downloading")
        os.write(1, b"from native code")
        return {"a": 1} if command == "info" else Mock(to_json=lambda: '{"a": 1}')

    monkeypatch.setattr(slotrae, "info", download)
    monkeypatch.setattr(evaluation, "evaluate", download)
    main([*command.split(), "--json"])
    captured = capfd.readouterr()
    assert json.loads(captured.out) == {"a": 1}
    assert "Downloading" in captured.err and "from native code" in captured.err


@pytest.mark.parametrize(
    "command",
    [
        "segment missing.png --out out",
        "segment missing.mp4 --out out",
        "segment a.png --out b.png",
        "reconstruct missing.png --out out",
        "reconstruct a.png --out b.png/out",
        "demo missing.png",
        "demo --out b.png",
        "export --out b.png/masks.onnx",
        "studio missing.png",
        "edit missing.png --out c.png --remove 5,5",
    ],
)
def test_paths_are_checked_before_model_is_loaded(run_command, monkeypatch, command):
    monkeypatch.setattr(SlotRAE, "from_pretrained", Mock(side_effect=AssertionError("loaded the model")))
    with pytest.raises(SystemExit, match=r"does not exist|is not a directory"):
        run_command(command)


def test_demo_keeps_users_file_unless_overwrite(run_command, tmp_path):
    shutil.copy("b.png", "demo.png")
    with pytest.raises(SystemExit, match=r"kept demo\.png"):
        run_command("demo a.png --out .")
    with pytest.raises(SystemExit, match="would overwrite an input"):
        run_command("demo . --out . --overwrite")
    assert (tmp_path / "demo.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    run_command("demo a.png --out . --overwrite")
    assert Image.open("demo.png").width > 1000


@pytest.mark.parametrize(("command", "name"), [("segment", "a.labels.png"), ("reconstruct", "a.reconstruction.png")])
def test_kept_file_is_named_on_stderr_until_overwrite(run_command, capsys, command, name):
    shutil.copy("b.png", name)
    run_command(f"{command} a.png --out .")
    captured = capsys.readouterr()
    assert f"kept {name}" in captured.err and name not in captured.out and Image.open(name).size == (64, 64)
    run_command(f"{command} a.png --out . --overwrite")
    assert Image.open(name).size == (120, 80)


def test_inference_imports_no_slow_library():
    check = """import sys
from slotrae import edit, reconstruct, search, segment
print(*{"timm", "torchvision", "scipy", "torch._dynamo"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", check], text=True).split() == []
