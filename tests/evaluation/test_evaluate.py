import inspect
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from slotrae import SlotRAE, cli
from slotrae.cli.evaluate import evaluate as command
from slotrae.errors import DataError, SettingsError, SlotRAEError
from slotrae.evaluation import Result, compare, evaluate


def test_every_task_on_a_model(box_dataset, tiny_run, tmp_path):
    result = evaluate(
        box_dataset.root,
        tiny_run,
        tasks=["discovery", "reconstruction", "efficiency", "probe"],
        image_metrics=["psnr"],
        limit=5,
        slots=3,
        steps=2,
        seed=4,
        device="cpu",
        report=tmp_path / "report.html",
    )
    settings = {"images": 5, "protocol": "oclf", "slots": 3, "steps": 2, "seed": 4, "model": str(tiny_run)}
    assert settings.items() <= result.items()
    assert 0 < result["miou"] <= result["mbo_i"] < 100
    assert result["intervals"]["mbo_i"][0] < result["mbo_i"] < result["intervals"]["mbo_i"][1]
    assert result["thumbnail_4x4"]["psnr"] > result["thumbnail_2x2"]["psnr"]
    assert result["probe"]["objects"] > 0
    parameters = result["efficiency"]["parameters"]
    assert parameters.pop("total") == sum(parameters.values())
    assert result["efficiency"]["latency_seconds"].keys() == {"encode", "generate", "decode", "total"}
    assert result["efficiency"]["training_seconds"] is not None
    assert (tmp_path / "report.html").read_text().count("<img") == 2 * 3 * 3  # tasks, ranks, images


def test_perfect_generator_reaches_the_ceiling(box_dataset, tiny_model, monkeypatch):
    monkeypatch.setattr(SlotRAE, "generate", lambda self, scenes, **_: [scene.features for scene in scenes])
    result = evaluate(box_dataset.root, tiny_model, tasks="reconstruction", image_metrics=["psnr"], limit=2)
    assert (result["cosine"], result["psnr"]) == pytest.approx((1, result["ceiling"]["psnr"]))


@pytest.mark.parametrize("method", ["kmeans", "linkage"])
def test_baselines_beat_a_single_mask(box_dataset, method):
    result = evaluate(box_dataset.root, method, backbone="tiny", slots=3, limit=3)
    assert result["mbo_i"] > 2 * 100 * 24**2 / 64**2
    assert result["mask_source"] == f"{method} clusters"


def test_halves_partition_the_data_set_and_keep_per_image_scores(box_dataset, tiny_model):
    whole, a, b = (evaluate(box_dataset.root, tiny_model, half=half)["per_image"] for half in (None, "a", "b"))
    assert sorted([*a, *b]) == sorted(whole)
    assert sorted(a) == ["image1", "image3", "image4"]  # the rule is part of what results mean, so it must never change
    for name, scores in (a | b).items():
        assert scores == pytest.approx(whole[name], abs=0.05)


def test_everything_left_out_is_counted(box_dataset, tmp_path, caplog):
    def change(coco):
        coco["annotations"][0]["iscrowd"] = 1
        coco["annotations"][2]["segmentation"] = []
        coco["annotations"][4]["segmentation"] = [[0, 0, 8, 8]]

    box_dataset.edit(change)
    (box_dataset.root / "image6.png").write_bytes(b"broken")
    (box_dataset.root / "image7.png").unlink()
    result = evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "masks"))
    assert (result["images"], result["objects"]) == (6, 9)
    assert result["left_out"] == {
        "listed photos that are missing": 1,
        "annotations of missing photos": 2,
        "photos that cannot be read": 1,
        "crowd annotations": 1,
        "annotations without a mask": 1,
        "annotations with no pixel in the scored square": 1,
    }
    assert "image6.png" in caplog.text
    assert "--keep-crowds" in caplog.text


def test_cvat_masks_are_objects(box_dataset, tmp_path):
    box_dataset.edit(lambda coco: coco["annotations"][0].update(iscrowd=1, attributes={"occluded": False}))
    result = evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "masks"), limit=1)
    assert (result["objects"], result["left_out"], result["protocol"]) == (2, {}, "oclf")
    assert "CVAT" in result["notes"][0]


def test_ignored_label_255_leaves_both_prediction_and_truth(box_dataset, tmp_path):
    box_dataset.file.unlink()
    box_dataset.save(box_dataset.root, "_mask.png", lambda labels: np.where(labels == 2, 255, labels))
    merged = box_dataset.save(tmp_path / "merged", change=lambda labels: labels.clip(0, 1))
    ignored, scored = (
        evaluate(box_dataset.root, masks=merged, limit=1, label_255=each) for each in ("ignore", "object")
    )
    assert (ignored["objects"], ignored["mbo_i"], ignored["label_255"]) == (1, 100, "ignore")
    assert (scored["objects"], scored["mbo_i"]) == (2, 50)


def test_set_of_only_crowds_is_not_silently_emptied(box_dataset, tmp_path):
    box_dataset.edit(lambda coco: [annotation.update(iscrowd=1) for annotation in coco["annotations"]])
    masks = box_dataset.save(tmp_path / "masks")
    with pytest.raises(DataError, match=r"16 crowd annotations.*--keep-crowds"):
        evaluate(box_dataset.root, masks=masks)
    result = evaluate(box_dataset.root, masks=masks, keep_crowds=True, limit=1)
    assert (result["mbo_i"], result["protocol"]) == (100, "oclf+crowds")


def test_nested_annotations_raise_a_warning(box_dataset, tmp_path):
    box_dataset.edit(lambda coco: coco["annotations"][0].update(segmentation=[[0, 0, 96, 64]]))
    result = evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "masks"), limit=1)
    assert result["left_out"] == {"annotations wholly overlapped by others": 1}
    assert "wholly inside others" in result["notes"][0]


def test_label_maps_have_no_class_scores(box_dataset, tmp_path):
    box_dataset.file.unlink()
    box_dataset.save(box_dataset.root, "_mask.png")
    result = evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "predicted"), limit=2)
    assert (result["mbo_i"], result["mbo_c"]) == (100, None)


def test_command_pairs_a_result_with_a_saved_one(box_dataset, tmp_path, capsys):
    flat, true = box_dataset.save(tmp_path / "flat", change=np.zeros_like), box_dataset.save(tmp_path / "true")
    cli.main(["evaluate", str(box_dataset.root), "--masks", str(flat), "--json"])
    saved = tmp_path / "flat.json"
    saved.write_text(capsys.readouterr().out, encoding="utf-16")  # as PowerShell redirects
    cli.main(["evaluate", str(box_dataset.root), "--masks", str(true), "--against", str(saved), "--json"])
    test = json.loads(capsys.readouterr().out)["comparison"]["metrics"]["mbo_i"]
    assert test["difference"] == pytest.approx(100 - Result.load(saved)["mbo_i"])
    assert test["p_value"] < 0.02
    cli.main(["evaluate", str(box_dataset.root), "--masks", str(true), "--against", str(saved)])
    assert "+85.94" in capsys.readouterr().out


def test_command_offers_every_argument_with_the_same_default():
    def get_defaults(function):
        return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}

    assert get_defaults(command) == get_defaults(evaluate) | {"json": False}


@pytest.fixture
def no_model_loading(monkeypatch):
    monkeypatch.setattr(
        "slotrae.evaluation.runner.load_evaluated_model", lambda *_: pytest.fail("the model was loaded")
    )


@pytest.mark.parametrize(
    "name",
    [
        "boxes/annotations.json",
        "boxes/image0.png",
        "boxes/image7.png",  # beyond the limit
        "masks/image0.labels.png",
        "rebuilt/image0.png",
        "earlier.json",
        "model/config.json",
        "model/model.safetensors",
    ],
)
def test_report_never_replaces_an_input(box_dataset, tiny_run, tmp_path, no_model_loading, name):
    masks, rebuilt = box_dataset.save(tmp_path / "masks"), box_dataset.save(tmp_path / "rebuilt", ".png")
    evaluate(box_dataset.root, masks=masks, limit=1).save(tmp_path / "earlier.json")
    model = shutil.copytree(tiny_run, tmp_path / "model")
    arguments = {"masks": masks, "reconstructions": rebuilt, "against": tmp_path / "earlier.json", "limit": 1}
    tasks, expected = ["discovery", "reconstruction", "efficiency"], (tmp_path / name).read_bytes()
    with pytest.raises(DataError, match="would overwrite an input"):
        evaluate(box_dataset.root, model, tasks=tasks, report=tmp_path / name, **arguments)
    assert (tmp_path / name).read_bytes() == expected


def test_report_never_replaces_a_label_map(box_dataset, no_model_loading):
    box_dataset.file.unlink()
    box_dataset.save(box_dataset.root, "_mask.png")
    with pytest.raises(DataError, match="would overwrite an input"):
        evaluate(box_dataset.root, report=box_dataset.root / "image3_mask.png")


def test_report_beside_the_predictions_can_be_written_again(box_dataset, tmp_path):
    masks = box_dataset.save(tmp_path / "masks")
    for limit in (1, 2):
        evaluate(box_dataset.root, masks=masks, limit=limit, report=masks / "report.html")
    assert "on 2 images" in (masks / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": "missing"}, "does not exist"),
        ({"report": "."}, "is a directory"),
        ({"report": "boxes/image0.png/report.html"}, "not a directory"),
        ({"against": "missing.json"}, "cannot read missing.json"),
        ({"masks": "missing", "tasks": ["discovery", "efficiency"]}, "missing is not a directory"),
    ],
)
def test_paths_are_checked_before_the_model_loads(
    box_dataset, tmp_path, monkeypatch, no_model_loading, arguments, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SlotRAEError, match=message):
        evaluate(**{"data": box_dataset.root} | arguments)


def test_incompatible_results_are_not_paired(box_dataset, tmp_path):
    masks = box_dataset.save(tmp_path / "masks")
    first = evaluate(box_dataset.root, masks=masks, limit=2)
    for changes, message in (
        ({"limit": 1}, "only one of"),
        ({"limit": 3}, "only one of"),
        ({"protocol": "spot"}, "spot"),
    ):
        with pytest.raises(DataError, match=message):
            evaluate(box_dataset.root, masks=masks, against=first, **{"limit": 2} | changes)
    with pytest.raises(DataError, match="is not a result"):
        compare(first, box_dataset.file)
    box_dataset.edit(lambda coco: coco["annotations"].pop(0))
    with pytest.raises(DataError, match="different objects"):
        compare(first, evaluate(box_dataset.root, masks=masks, limit=2))


def test_report_is_self_contained_and_escapes_names(box_dataset, tmp_path):
    class Page(HTMLParser):
        def __init__(self):
            super().__init__()
            self.tags, self.text = [], ""

        def handle_starttag(self, tag, attributes):
            self.tags.append((tag, dict(attributes)))

        def handle_data(self, data):
            self.text += data

    name = '"><em>é&amp;'
    (box_dataset.root / "image0.png").rename(box_dataset.root / f"{name}.png")
    box_dataset.edit(lambda coco: coco["images"][0].update(file_name=f"{name}.png"))
    box_dataset.labels[name] = box_dataset.labels["image0"]
    evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "<em>"), limit=3, report=tmp_path / "report.html")
    page = Page()
    page.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert name in page.text
    assert not {tag for tag, _ in page.tags} & {"em", "script", "link"}
    assert [attributes["src"][:10] for tag, attributes in page.tags if tag == "img"] == ["data:image"] * 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"protocol": "coco"}, "protocol='coco' is invalid"),
        ({"tasks": ["masks"]}, "tasks='masks' is invalid"),
        ({"tasks": []}, "tasks is empty"),
        ({"limit": 0}, "1 or more"),
        ({"seed": -1}, "--seed"),
        ({"half": "c"}, "half='c' is invalid"),
        ({"covers": "crop"}, "add --masks"),
        ({"steps": 4}, "sampler"),
        ({"backbone": "dinov2-base"}, "own backbone"),
        ({"masks": ".", "model": "starter"}, "drop --model"),
        ({"masks": ".", "tasks": ["efficiency"]}, "discovery task"),
        ({"masks": ".", "tasks": ["discovery", "probe"]}, "saved masks lack"),
        ({"model": "kmeans", "tasks": ["reconstruction"]}, "only finds objects"),
        ({"label_255": "void"}, "label_255='void' is invalid"),
        ({"mask_orientation": "left"}, "mask_orientation='left' is invalid"),
    ],
)
def test_invalid_arguments_are_rejected_before_loading_data(tmp_path, arguments, message):
    with pytest.raises(SettingsError, match=message):
        evaluate(tmp_path, **arguments)
