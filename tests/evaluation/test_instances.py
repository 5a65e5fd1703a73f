import json

import numpy as np
import pytest
from pycocotools import mask as mask_codec
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import slotrae
from slotrae import cli
from slotrae.errors import DataError, SettingsError
from slotrae.evaluation import compare


def encode_mask(mask):
    encoded = mask_codec.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


def create_detections(dataset, max_shift=0, repeats=1):
    """Each object's mask, shifted at random, with a random score and category."""
    rng = np.random.default_rng(0)
    return [
        {
            "image_id": image_id,
            "category_id": int(rng.integers(1, 3)),
            "segmentation": encode_mask(np.roll(labels == label, rng.integers(max_shift + 1), 1)),
            "score": rng.random(),
        }
        for image_id, labels in enumerate(dataset.labels.values())
        for label in (1, 2) * repeats
    ]


def write_json(path, content):
    path.write_text(json.dumps(content))
    return path


def test_scores_equal_those_of_plain_pycocotools(box_dataset, tmp_path, capsys):
    def complete_annotations(coco):
        coco |= {"categories": [{"id": 1}, {"id": 2}], "info": {}}
        for index, annotation in enumerate(coco["annotations"]):
            annotation |= {"id": index + 1, "area": 576, "iscrowd": int(index == 3)}

    box_dataset.edit(complete_annotations)
    path = write_json(tmp_path / "results.json", create_detections(box_dataset, 12, repeats=2)[:-4])
    cli.main(["evaluate", str(box_dataset.root), "--instances", str(path), "--json"])
    result = json.loads(capsys.readouterr().out)
    truth = COCO(box_dataset.file)
    expected = COCOeval(truth, truth.loadRes(str(path)), "segm")
    expected.params.useCats = 0
    expected.evaluate(), expected.accumulate(), expected.summarize()
    assert [result["ap"], result["ap50"], result["ar100"]] == pytest.approx(100 * expected.stats[[0, 1, 8]])
    assert 5 < result["ap"] < 90 and result["instances"]["objects"] == 15 and result["model"] is None


def test_a_coco_file_is_matched_by_file_name(box_dataset, tmp_path):
    coco = json.loads(box_dataset.file.read_text())
    coco["images"] = [{"id": 7 - image["id"], "file_name": f"copy/{image['file_name']}"} for image in coco["images"]]
    coco["annotations"] = [each | {"image_id": 7 - each["image_id"], "score": 1} for each in coco["annotations"][:8]]
    path, report = write_json(tmp_path / "saved.json", coco), tmp_path / "report.html"
    result = slotrae.evaluate(box_dataset.root, instances=path, report=report)
    assert (result["ar100"], result["instances"]["precision"], result["instances"]["matches_per_image"]) == (50, 100, 1)
    assert "Instances, ranked by recall" in report.read_text() and "AP50" in str(result)
    empty = slotrae.evaluate(box_dataset.root, instances=write_json(path, []))
    assert empty["ap"] == 0 and compare(result, empty)["instance_recall"].difference == 50


def test_a_model_finds_the_boxes(box_dataset, tiny_model):
    result = slotrae.evaluate(box_dataset.root, tiny_model, tasks="instances", limit=3)
    assert result["ap50"] > 60 and result["ar100"] > 60 and result["slots"] is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": None}, r"not a COCO results file \(annotations.0.score"),
        ({"segmentation": None}, "no segmentation for image_id=0"),
        ({"segmentation": encode_mask(np.ones((8, 8)))}, "for 8x8, not 96x64"),
        ({"image_id": 99}, "no mask for any scored image; its image_id=99"),
    ],
)
def test_invalid_files_are_rejected(box_dataset, tmp_path, change, message):
    path = write_json(tmp_path / "results.json", [create_detections(box_dataset)[0] | change])
    with pytest.raises(DataError, match=message):
        slotrae.evaluate(box_dataset.root, instances=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instances": "results.json", "tasks": "discovery"}, "add it to --tasks"),
        ({"model": "kmeans"}, "drop the instances task"),
        ({"slots": 3}, "--slots 3 has no effect on the instances task"),
    ],
)
def test_invalid_requests_are_rejected(box_dataset, options, message):
    with pytest.raises(SettingsError, match=message):
        slotrae.evaluate(box_dataset.root, **{"tasks": "instances", **options})
