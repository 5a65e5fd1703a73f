"""Training on PyTorch and Hugging Face data sets."""

import signal
import time

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from support.training import assert_same_weights, call_after_step, run_distributed, run_short_training
from torch.utils.data import Dataset, TensorDataset
from torchvision.transforms import RandomCrop

from slotrae import SlotRAE
from slotrae.data.training_images import compute_image_digests, find_training_images
from slotrae.errors import DataError, TrainingError
from slotrae.training.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("offline_training")


class FunctionDataset(Dataset):
    def __init__(self, get_sample, length=10):
        self.get_sample, self.length = get_sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get_sample(index)


@pytest.fixture(scope="module")
def paths(blurred_directory):
    return sorted(blurred_directory.iterdir())


@pytest.fixture(scope="module")
def pixels(paths):
    return torch.from_numpy(np.stack([Image.open(path) for path in paths])).permute(0, 3, 1, 2)


def create_hugging_face_dataset(paths, decode=True):
    columns = {"label": range(len(paths)), "img": [path.read_bytes() for path in paths]}
    return datasets.Dataset.from_dict(columns).cast_column("img", datasets.Image(decode=decode))


@pytest.mark.parametrize("kind", ["float tensors", "hugging face", "hugging face, encoded", "list of paths"])
def test_a_dataset_trains_the_same_model_as_its_files(kind, paths, pixels, uninterrupted_model, tmp_path):
    data = {
        "float tensors": TensorDataset(pixels / 255, torch.arange(10)),
        "hugging face": create_hugging_face_dataset(paths),
        "hugging face, encoded": create_hugging_face_dataset(paths, decode=False),
        "list of paths": paths,
    }[kind]
    assert_same_weights(run_short_training(data, tmp_path), uninterrupted_model)


def test_a_run_resumes_with_other_labels_but_not_with_other_images(pixels, uninterrupted_model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_step(patch, "slots", 3, lambda _: signal.raise_signal(signal.SIGINT))
        run_short_training(TensorDataset(pixels, torch.zeros(10, 48, 48)), tmp_path)
    with pytest.raises(TrainingError, match="a run with other settings"):
        run_short_training(TensorDataset(pixels.flip(-1)), tmp_path)
    resumed = run_short_training(TensorDataset(pixels, torch.ones(10, 48, 48)), tmp_path)
    assert_same_weights(resumed, uninterrupted_model)


def test_a_shared_cache_is_keyed_by_the_images(pixels, uninterrupted_model, tmp_path):
    cache = tmp_path / "cache"
    for index, images in enumerate([pixels.flip(-1), pixels, pixels.clone()]):
        model = run_short_training(TensorDataset(images), tmp_path / str(index), cache=cache)
    assert_same_weights(model, uninterrupted_model)
    assert len(list(cache.iterdir())) == 2


def test_random_transforms_are_rejected_before_the_run_is_recorded(pixels, tmp_path):
    torch.manual_seed(0)
    with pytest.raises(DataError, match=r"data\[0\] returned different images .* random transforms"):
        run_short_training(FunctionDataset(lambda index: RandomCrop(32)(pixels[index])), tmp_path)
    assert RunDirectory(tmp_path).read_record() is None


def test_a_sample_that_changes_during_the_run_stops_it(pixels, tmp_path, monkeypatch):
    pixels = pixels.clone()
    call_after_step(monkeypatch, "slots", 2, lambda _: pixels.zero_())
    with pytest.raises(DataError, match="returned different images"):
        run_short_training(TensorDataset(pixels), tmp_path)


def test_a_corrupt_sample_is_skipped(paths, uninterrupted_model, tmp_path, caplog):
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    data = create_hugging_face_dataset([*paths[:3], tmp_path / "corrupt.png", *paths[3:]])
    assert_same_weights(run_short_training(data, tmp_path / "run"), uninterrupted_model)
    assert "data[3]" in caplog.text


def test_unusable_datasets_are_rejected_with_the_cause(paths, pixels, tmp_path):
    dataset = create_hugging_face_dataset(paths)
    for data, message in (
        (dataset.to_iterable_dataset(), "map-style data set"),
        (datasets.DatasetDict(train=dataset), "one split"),
        (dataset.remove_columns("img"), "no image"),
        (TensorDataset((pixels / 255 - 0.45) / 0.22), "Normalize"),
    ):
        with pytest.raises(DataError, match=message):
            run_short_training(data, tmp_path)


def test_a_custom_dataset_is_never_read_by_two_threads_at_once(pixels, monkeypatch):
    monkeypatch.setattr("slotrae.runtime.thread_pools.get_worker_count", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    buffer = torch.empty_like(pixels[0])

    def read_into_buffer(index):
        buffer.copy_(pixels[index])
        time.sleep(0.005)
        return buffer

    actual, expected = (
        compute_image_digests(find_training_images(data))
        for data in (FunctionDataset(read_into_buffer), TensorDataset(pixels))
    )
    assert actual == expected


def test_two_processes_train_on_a_dataset(pixels, tmp_path):
    data, settings = TensorDataset(pixels), {"training.rate": 1e-3}
    assert run_distributed(2, lambda _: run_short_training(data, tmp_path / "run", settings), tmp_path) == [0, 0]
    expected = run_short_training(data, tmp_path / "single", settings)
    assert_same_weights(SlotRAE.from_pretrained(tmp_path / "run"), expected, 1e-4)
