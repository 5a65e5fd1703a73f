import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from slotrae.data.datasets import is_dataset, read_dataset_image
from slotrae.errors import DataError, ImageError

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def encode_png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "sample",
    [
        IMAGE,
        PIXELS,
        TENSOR,
        TENSOR / 255,
        encode_png(IMAGE),
        (IMAGE, 3),
        [TENSOR, {"boxes": torch.zeros(2, 4)}],
        {"image": IMAGE, "depth": IMAGE.convert("L")},
        {"img": IMAGE, "caption": "a cat", "label": 3, "boxes": np.zeros((7, 4)), "mask": IMAGE.convert("L")},
        {"image": {"bytes": encode_png(IMAGE), "path": "missing.png"}},
    ],
    ids=lambda sample: type(sample).__name__,
)
def test_every_sample_layout_gives_the_same_image(sample):
    assert np.array_equal(read_dataset_image([sample], 0), PIXELS)


def test_samples_may_be_paths(tmp_path):
    IMAGE.save(path := tmp_path / "cat.png")
    dataset = [path, (str(path), 1), {"file": str(path), "caption": "a cat"}, {"bytes": None, "path": str(path)}]
    for index in range(len(dataset)):
        assert np.array_equal(read_dataset_image(dataset, index), PIXELS)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (v2.Normalize([0.5] * 3, [0.25] * 3)(TENSOR / 255), "from -2 to 2.*Normalize"),
        (TENSOR.float(), "from 0 to 255"),
        (TENSOR[None], r"\(1, 3, 12, 16\)"),
        ({"left": IMAGE, "right": IMAGE}, r"several image columns, \['left', 'right'\]"),
        ({"text": "a cat"}, r"no image among its columns \['text'\]"),
        ((3, IMAGE), "has type int"),
        ({"image": None}, "has type NoneType"),
    ],
)
def test_ambiguous_sample_raises_data_error_with_its_index(sample, message):
    with pytest.raises(DataError, match=rf"data\[1\].*{message}"):
        read_dataset_image([IMAGE, sample], 1)


def test_corrupt_file_raises_image_error(tmp_path):
    (tmp_path / "cats").mkdir()
    (path := tmp_path / "cats" / "cat.png").write_bytes(b"not an image")
    for dataset in (ImageFolder(tmp_path), [(path, 0)]):
        with pytest.raises(ImageError, match=r"data\[0\]"):
            read_dataset_image(dataset, 0)


def test_is_dataset_tells_data_sets_from_paths(tmp_path):
    dataset = TensorDataset(TENSOR[None])
    assert all(map(is_dataset, [dataset, Subset(dataset, [0]), [IMAGE]]))
    assert not any(map(is_dataset, ["images", tmp_path, [tmp_path, "cat.png"], []]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": [IMAGE]}, "expected one split"),
        (DataLoader(TensorDataset(TENSOR[None])), r"data\.dataset"),
        (ChainDataset([]), "map-style"),
        (iter([IMAGE]), "map-style"),
        (Subset([IMAGE], []), "length 0"),
    ],
)
def test_is_dataset_rejects_other_containers(data, message):
    with pytest.raises(DataError, match=message):
        is_dataset(data)
