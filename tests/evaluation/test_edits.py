import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from slotrae import SlotRAE, evaluate
from slotrae.errors import DataError, SettingsError
from slotrae.evaluation import compare, edit_baselines, edit_detector, edit_holes, edit_pasted
from slotrae.evaluation.context import TaskResult
from slotrae.evaluation.edit_cases import choose_cases, find_host_index
from slotrae.evaluation.edit_detector import Detection, check_insertion, check_removal
from slotrae.evaluation.selection import select_images
from slotrae.nn.perceptual import LPIPS
from slotrae.segmentation.geometry import compute_bounding_box

COLOURS = {"red": (220, 40, 40), "blue": (50, 80, 230)}


def detect_colours(image):
    masks = {name: np.abs(np.array(image, int) - colour).sum(-1) < 110 for name, colour in COLOURS.items()}
    return [
        Detection(name, compute_bounding_box(torch.from_numpy(mask))) for name, mask in masks.items() if mask.sum() > 60
    ]


@pytest.fixture
def squares(tmp_path, monkeypatch):
    """Six images of one square each, red or blue by turns. The last one's is too small to be a case."""
    monkeypatch.setattr(edit_detector, "load_detector", lambda device: detect_colours)
    coco = {"images": [], "annotations": []}
    for index in range(6):
        left, top, side = 8 * (index % 3), 8 + 24 * (index // 3), 10 if index == 5 else 24
        image = Image.new("RGB", (64, 64), (70, 70, 70))
        image.paste(list(COLOURS.values())[index % 2], (left, top, left + side, top + side))
        image.save(tmp_path / f"{index}.png")
        outline = [left, top, left + side, top + side]
        coco["images"].append({"id": index, "file_name": f"{index}.png"})
        coco["annotations"].append({"image_id": index, "category_id": index % 2, "segmentation": [outline]})
    (tmp_path / "annotations.json").write_text(json.dumps(coco))
    return tmp_path


def test_successful_edits_and_baselines_are_scored(squares, tiny_model, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(LPIPS, "from_pretrained", LPIPS)
    monkeypatch.setattr(edit_holes, "_DISC_CROP_SIDE", 32)
    monkeypatch.setattr(edit_holes, "_PASTED_CROP_SIDE", 32)
    monkeypatch.setattr(edit_pasted, "MAX_AREA_FRACTION", 0.2)
    result = evaluate(squares, tiny_model, tasks="edits", slots=2)
    assert (result["removal"], result["insertion"], result["pixels_changed_outside"]) == (100, 100, 0)
    assert [result[name]["insertion"] for name in ("grey_fill", "cut_and_paste")] == [0, 100]
    assert result["grey_fill"]["removal"] == 100
    assert result["hole_lpips"] < result["grey_fill"]["hole_lpips"] > result["biharmonic"]["hole_lpips"]
    assert (result["removal_box"], result["insertion_box"], result["grey_fill"]["insertion_box"]) == (100, 100, 0)
    assert result["pasted_lpips"] < result["grey_fill"]["pasted_lpips"]
    assert result["edits"]["cases"] == 5 and "only 5 cases" in result["notes"][0]
    assert json.loads(result.to_json())["removal"] == 100 and "cut and paste" in str(result)
    assert compare(result, result)["removal"].difference == 0


@pytest.mark.parametrize("max_pixels", [50_000, 50])
def test_biharmonic_fill_reads_no_hidden_pixel(monkeypatch, max_pixels):
    monkeypatch.setattr(edit_baselines, "MAX_BIHARMONIC_PIXELS", max_pixels)
    region = np.zeros((50, 61), dtype=bool)
    region[11:30, 13:35] = True
    image = np.full((50, 61, 3), 90, dtype=np.uint8)
    image[region] = 255
    actual = np.asarray(edit_baselines.fill_biharmonic(Image.fromarray(image), region))
    assert actual.shape == image.shape and (actual == 90).all()


def test_no_baseline_sees_the_hole_through_resizing(monkeypatch):
    """With a flat surround, each fill must be the same whatever the hole held."""
    lpips, batches = LPIPS(), []
    monkeypatch.setattr(lpips, "embed", lambda images: batches.append(images) or [images])
    monkeypatch.setattr(lpips, "distance", lambda fills, _: torch.zeros(len(fills[0])))
    scorer = edit_holes.FillScorer(
        lambda image: SimpleNamespace(photo=image, grid=(8, 8)),
        lambda scene, _: scene,
        lambda scene: scene.photo,
        lpips,
    )
    for colour in (0, 255):
        pixels = np.full((64, 64, 3), 90, dtype=np.uint8)
        pixels[edit_holes._draw_disc((64, 64), 32, 32, 12)] = colour
        scorer.score_disc(Image.fromarray(pixels), (32, 32, 12))
    assert not torch.equal(batches[0][0], batches[1][0])
    assert torch.equal(batches[0][1:], batches[1][1:])


def test_failures_and_pixels_changed_outside_are_reported(squares, tiny_model, monkeypatch):
    def render_unchanged(self, scene, steps, seed):
        pixels = np.array(scene.photo)
        pixels[-1, -1] += 1
        return Image.fromarray(pixels)

    monkeypatch.setattr(SlotRAE, "render", render_unchanged)
    result = evaluate(squares, tiny_model, tasks="edits", cases=4, slots=2, report=squares / "report.html")
    assert (result["removal"], result["insertion"], result["pixels_changed_outside"]) == (0, 0, 16)
    assert result["edits"]["failures"] == {
        "removal": {edit_detector.STILL_THERE: 4},
        "removal_box": {edit_detector.STILL_THERE: 4},
        "insertion": {edit_detector.NOT_FOUND: 4},
        "insertion_box": {edit_detector.NOT_FOUND: 4},
    }
    assert result["hole_lpips"] is None and "not measured" in result["notes"][0]
    page = (squares / "report.html").read_text()
    assert page.count("<figure>") == 16 and "<h3>The object is still found</h3>" in page


def test_cases_do_not_depend_on_image_order(squares):
    items = select_images(squares, True, None, None).items
    cases, again = (choose_cases(each, detect_colours, 100, TaskResult()) for each in (items, items[::-1]))
    assert cases == again and sorted(case.item.name for case in cases) == list("01234")
    for index, case in enumerate(cases):
        assert Image.open(case.item.path).getpixel(case.click) == COLOURS[case.target.label]
        assert cases[find_host_index(cases, index)].target.label != case.target.label
        x, y, radius = case.hole
        assert not case.item.annotated.read().masks[0][np.hypot(*np.mgrid[-y : 64 - y, -x : 64 - x]) <= radius].any()
    with pytest.raises(DataError, match="that the detector finds"):
        choose_cases(items, lambda image: [], 100, TaskResult())


def test_objects_are_pasted_on_background_and_their_masks_are_eroded(squares, monkeypatch):
    items = select_images(squares, True, None, None).items
    assert not list(edit_pasted.iter_pasted_cases(items))  # the squares cover 14% and 2.4%
    monkeypatch.setattr(edit_pasted, "MAX_AREA_FRACTION", 0.2)
    cases, again = (list(edit_pasted.iter_pasted_cases(each)) for each in (items, items[::-1]))
    assert len(cases) >= 3 and [case.pasted for case in cases] == [case.pasted for case in again]
    for case in cases:
        changed = (np.asarray(case.pasted) != np.asarray(case.original)).any(-1)
        assert changed.sum() == 24**2 and not changed[case.item.read_annotations().masks[0]].any()
        assert case.mask.sum() == 18**2 and changed[case.mask].all()
        assert case.box == compute_bounding_box(torch.from_numpy(changed), 32)


DOG, TWIN, CUP = (
    Detection("dog", (10, 10, 50, 50)),
    Detection("dog", (20, 10, 60, 50)),
    Detection("cup", (70, 0, 90, 20)),
)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([TWIN, CUP], None),
        ([TWIN, CUP, Detection("kite", (70, 70, 90, 90))], None),
        ([DOG, TWIN, CUP], edit_detector.STILL_THERE),
        ([Detection("dog", (10, 10, 20, 20)), TWIN, CUP], edit_detector.STILL_THERE),
        ([Detection("cat", DOG.box), TWIN, CUP], edit_detector.NEW_OBJECT),
        ([TWIN], edit_detector.OTHER_LOST),
    ],
)
def test_removal_failure_reasons(after, expected):
    assert check_removal(DOG, [TWIN, CUP], [DOG, TWIN, CUP], after, np.zeros((100, 100), bool)) == expected


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([TWIN], None),
        ([CUP], edit_detector.NOT_FOUND),
        ([Detection("cat", DOG.box)], edit_detector.WRONG_CLASS),
        ([Detection("dog", CUP.box)], edit_detector.MISPLACED),
    ],
)
def test_insertion_failure_reasons(after, expected):
    assert check_insertion(DOG, [CUP], after) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cases": 5}, "add it to --tasks"),
        ({"tasks": "edits", "cases": 0}, "1 or more"),
        ({"tasks": "edits", "model": "kmeans"}, "drop the edits task"),
    ],
)
def test_invalid_edit_arguments_raise(arguments, message):
    with pytest.raises(SettingsError, match=message):
        evaluate(".", **arguments)


def test_min_score_ignores_weak_detections_except_of_the_target():
    def get_failure(others, after):
        return check_removal(DOG, others, [DOG, *others], after, np.zeros((100, 100), bool), min_score=0.9)

    assert get_failure([CUP._replace(score=0.8)], [Detection("cat", DOG.box, 0.8)]) is None
    assert get_failure([CUP], []) == edit_detector.OTHER_LOST
    assert get_failure([], [DOG._replace(score=0.8)]) == edit_detector.STILL_THERE
