import shutil

import numpy as np
import pytest
from PIL import Image

import slotrae
from slotrae.errors import DataError
from slotrae.evaluation import PROTOCOLS, evaluate


def to_one_hot(labels):
    return (labels == np.arange(3)[:, None, None]).astype(np.float32)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_ground_truth_scores_100(box_dataset, tmp_path, protocol):
    result = evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "masks"), protocol=protocol, limit=2)
    assert [result[key] for key in ("mbo_i", "mbo_c", "miou", "fg_ari", "corloc")] == [100] * 5
    assert (result["images"], result["objects"], result["protocol"]) == (2, 4, protocol)
    assert (result["model"], result["most_saved_labels"]) == (None, 3)


def test_outputs_of_segment_and_reconstruct_are_scored(box_dataset, tiny_model, tmp_path):
    out = tmp_path / "out"
    slotrae.segment([box_dataset.root], out, tiny_model)
    slotrae.reconstruct([box_dataset.root], out, tiny_model)
    result = evaluate(box_dataset.root, masks=out, reconstructions=out, image_metrics=["psnr"])
    assert (result["images"], result["tasks"]) == (8, ["discovery", "reconstruction"])
    assert result["mbo_i"] > 50
    assert result["psnr"] > 8


def test_only_the_centre_square_is_scored(box_dataset, tmp_path):
    result = evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "masks", change=np.zeros_like), limit=1)
    assert result["mbo_i"] == pytest.approx(100 * 24**2 / 64**2)


@pytest.mark.parametrize(
    ("ending", "change", "covers"),
    [
        (".PNG", lambda labels: np.stack([labels * 100, labels * 0, 200 - labels], axis=-1), None),
        (".npy", lambda labels: labels.astype(np.int64) * 10**12 - 1, None),
        (".png", lambda labels: labels[::2, ::4], "photo"),
        (".png", lambda labels: labels[::2, 16:80:2], "crop"),
    ],
    ids=["colours", "any integers", "stretched", "cropped"],
)
def test_other_forms_of_the_same_labels(box_dataset, tmp_path, ending, change, covers):
    masks = box_dataset.save(tmp_path / "masks", ending, change)
    assert evaluate(box_dataset.root, masks=masks, covers=covers, limit=2)["mbo_i"] == 100


@pytest.mark.parametrize(("columns", "covers"), [(slice(None), None), (slice(16, 80), "crop")])
def test_soft_maps(box_dataset, tmp_path, columns, covers):
    masks = box_dataset.save(tmp_path / "masks", ".npy", lambda labels: to_one_hot(labels[:, columns]))
    assert (
        evaluate(box_dataset.root, masks=masks, covers=covers, limit=2)["mbo_i"] > 99.5
    )  # bilinear rounds the corners


@pytest.mark.parametrize(
    ("ending", "change", "covers", "message"),
    [
        (".png", lambda labels: labels[:, 16:80], None, "--covers crop if"),
        (".png", lambda labels: labels, "crop", "not the centre square"),
        (".tiff", lambda labels: labels, None, "has no image0.labels.png"),
        (".npy", lambda labels: labels.astype(object), None, "as an array of numbers"),
        (".npy", lambda labels: labels / 2, None, "integer labels"),
        (".npy", lambda labels: to_one_hot(labels).transpose(1, 2, 0), "photo", r"\(K, H, W\)"),
        (".npy", lambda labels: to_one_hot(labels) * np.nan, None, "NaN"),
    ],
)
def test_ambiguous_masks_are_rejected(box_dataset, tmp_path, ending, change, covers, message):
    with pytest.raises(DataError, match=message):
        evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "masks", ending, change), covers=covers)


def test_two_predictions_for_an_image_are_rejected(box_dataset, tmp_path):
    box_dataset.save(tmp_path / "masks", ".png")
    with pytest.raises(DataError, match="has both"):
        evaluate(box_dataset.root, masks=box_dataset.save(tmp_path / "masks", ".npy"))


def test_input_images_are_rejected_as_reconstructions(box_dataset):
    with pytest.raises(DataError, match="the image itself"):
        evaluate(box_dataset.root, reconstructions=box_dataset.root, image_metrics=["psnr"])


def test_reconstructions_of_a_plain_directory(tmp_path):
    for directory, name, grey in (("images", "a.png", 100), ("saved", "a.reconstruction.png", 151)):
        (tmp_path / directory).mkdir()
        Image.new("L", (60, 40), grey).save(tmp_path / directory / name)
    result = evaluate(tmp_path / "images", reconstructions=tmp_path / "saved", image_metrics=["psnr"])
    assert result["psnr"] == pytest.approx(-20 * np.log10(0.2), abs=1e-3)
    assert result["thumbnail_2x2"]["psnr"] > 60
    assert result["tasks"] == ["reconstruction"]
    assert "ceiling" not in result


def test_broken_reconstruction_is_not_skipped(box_dataset, tmp_path):
    saved = box_dataset.save(tmp_path / "saved", ".png")
    (saved / "image1.png").write_bytes(b"broken")
    with pytest.raises(DataError, match="image1"):
        evaluate(box_dataset.root, reconstructions=saved, image_metrics=["psnr"])


@pytest.mark.parametrize(("command", "argument"), [("segment", "masks"), ("reconstruct", "reconstructions")])
def test_predictions_are_matched_to_images_by_job_record(box_dataset, tiny_model, tmp_path, command, argument):
    for directory, name in (("a", "image0"), ("b", "image7")):
        (tmp_path / directory).mkdir()
        shutil.copy(box_dataset.root / f"{name}.png", tmp_path / directory / "cat.png")
        Image.fromarray(box_dataset.labels[name]).save(tmp_path / directory / "cat_mask.png")

    def write_predictions(directory, output_name):
        getattr(slotrae, command)(tmp_path / directory / "cat.png", tmp_path / output_name, tiny_model)

    def get_scores(directory, output_name):
        return evaluate(tmp_path / directory, image_metrics=["psnr"], **{argument: tmp_path / output_name})["per_image"]

    write_predictions("a", "shared")
    with pytest.raises(DataError, match=r"was computed from .*a.cat\.png"):
        get_scores("b", "shared")
    write_predictions("b", "shared")
    write_predictions("b", "separate")
    expected = get_scores("b", "separate")
    assert get_scores("b", "shared") == expected != get_scores("a", "shared")
    shutil.copytree(tmp_path / "b", tmp_path / "copy")
    assert get_scores("copy", "shared") == expected
    shutil.copy(box_dataset.root / "image3.png", tmp_path / "b" / "cat.png")
    with pytest.raises(DataError, match="content then differed"):
        get_scores("b", "separate")
