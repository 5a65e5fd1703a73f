import time

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset
from torchvision.transforms import v2

from slotrae.errors import DataError
from slotrae.evaluation import evaluate


@pytest.fixture
def samples(box_dataset):
    """Pairs of an image and its label map, in the order of the files."""
    return [
        (Image.open(box_dataset.root / f"{name}.png").copy(), labels) for name, labels in box_dataset.labels.items()
    ]


def to_masks(labels):
    return labels == np.arange(1, 3)[:, None, None]


def get_scores(result):
    return list(result["per_image"].values()), result["intervals"], result.get("probe")


def test_instance_masks_score_as_the_same_coco_files(box_dataset, samples, tiny_model, tmp_path):
    box_dataset.edit(lambda coco: coco["annotations"][0].update(iscrowd=1))
    dataset = [
        (
            v2.functional.to_image(image) / 255,
            {"masks": torch.tensor(to_masks(labels)), "labels": torch.tensor([7, 90]), "iscrowd": [index == 0, False]},
        )
        for index, (image, labels) in enumerate(samples)
    ]
    options = {"tasks": ["discovery", "probe", "reconstruction"], "image_metrics": ["psnr"]}
    actual = evaluate(dataset, tiny_model, report=tmp_path / "report.html", **options)
    expected = evaluate(box_dataset.root, tiny_model, **options)
    assert get_scores(actual) == get_scores(expected) and actual["left_out"] == {"crowd annotations": 1}
    assert list(actual["per_image"]) == list("01234567")
    assert "on 8 images of list of length 8" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("layout", ["python", "numpy", "torch", "encoded"])
@pytest.mark.parametrize("key", ["annotation", "masks"])
def test_hugging_face_data_set_scores_as_the_same_files(box_dataset, samples, tiny_model, layout, key):
    box_dataset.file.unlink()
    box_dataset.save(box_dataset.root, "_mask.png")
    feature = datasets.Image(decode=layout != "encoded")
    images, label_maps = zip(*samples[:2], strict=True)
    if key == "masks":
        column = [[Image.fromarray(mask.astype(np.uint8) * 255) for mask in to_masks(each)] for each in label_maps]
    else:
        column = list(map(Image.fromarray, label_maps))
    features = datasets.Features({"image": feature, key: datasets.List(feature) if key == "masks" else feature})
    dataset = datasets.Dataset.from_dict({"image": list(images), key: column}, features)
    dataset = dataset.with_format(layout if layout in ("numpy", "torch") else None)
    assert get_scores(evaluate(dataset, tiny_model)) == get_scores(evaluate(box_dataset.root, tiny_model, limit=2))


def test_reconstruction_needs_only_images(box_dataset, samples, tiny_model):
    dataset = TensorDataset(torch.stack([v2.functional.to_image(image) for image, _ in samples]))
    options = {"tasks": "reconstruction", "image_metrics": ["psnr"], "limit": 2}
    assert evaluate(dataset, tiny_model, **options)["psnr"] == evaluate(box_dataset.root, tiny_model, **options)["psnr"]


def test_saved_masks_are_named_by_index_and_may_meet_an_image_without_objects(samples, tmp_path):
    (directory := tmp_path / "saved").mkdir()
    for index, (_, labels) in enumerate(samples):
        np.save(directory / str(index), labels)
    result = evaluate([*samples[:2], {"image": samples[2][0], "masks": []}], masks=directory)
    assert (result["mbo_i"], result["objects"], result["images"]) == (100, 4, 3)


def test_label_map_follows_the_exif_orientation_of_its_image(samples, tiny_model, tmp_path):
    (image, labels), exif = samples[0], Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "rotated.png", exif=exif)
    dataset = [(image, labels), (path, np.rot90(labels)), (Image.open(path), np.rot90(labels))]
    upright, *rotated = evaluate(dataset, tiny_model)["per_image"].values()
    assert rotated == [pytest.approx(upright, abs=0.05)] * 2


def test_each_sample_is_fetched_once_and_by_one_thread_at_a_time(samples, tiny_model, monkeypatch):
    events = []

    class RecordingDataset(Dataset):
        def __len__(self):
            return len(samples)

        def __getitem__(self, index):
            events.append(index)
            time.sleep(0.005)
            events.append(index)
            return samples[index]

    monkeypatch.setattr("slotrae.runtime.thread_pools.get_worker_count", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    evaluate(RecordingDataset(), tiny_model, limit=4)
    assert events[::2] == events[1::2] and sorted(events[::2]) == [0, 1, 2, 3]


def test_corrupt_sample_is_skipped_and_counted(samples, tiny_model):
    result = evaluate([samples[0], (b"corrupt", samples[1][1])], tiny_model)
    assert (result["images"], sum(result["left_out"].values())) == (1, 1)


@pytest.mark.parametrize(
    ("build_target", "message"),
    [
        (lambda labels: {}, "no annotation"),
        (lambda labels: 3, "has type int"),
        (lambda labels: {"mask": labels, "masks": to_masks(labels)}, "several annotations"),
        (lambda labels: labels / 255, "ToTensor"),
        (lambda labels: labels.astype(int) - 1, "from -1 to 1"),
        (lambda labels: np.stack([labels] * 3), r"shape \(3, 64, 96\) and values up to 2"),
        (lambda labels: labels[::2, ::2], "is 96x64 but its annotation is 48x32"),
        (lambda labels: np.where(labels == 2, 255, labels), "label 255"),
        (lambda labels: {"masks": to_masks(labels), "labels": [1]}, "expected 2 integers"),
        (lambda labels: {"masks": [labels > 0, labels[1:] > 0]}, "different shapes"),
    ],
)
def test_ambiguous_annotation_raises_with_its_index(samples, tiny_model, build_target, message):
    image, labels = samples[1]
    with pytest.raises(DataError, match=rf"data\[1\].*{message}"):
        evaluate([samples[0], (image, build_target(labels))], tiny_model)
