import gzip
import io
import tarfile

import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import slotrae
from slotrae.data.training_images import compute_image_digests, find_decode_errors, find_training_images
from slotrae.errors import DataError


@pytest.fixture(scope="module")
def shards(shapes_directory, tmp_path_factory):
    directory, mask = tmp_path_factory.mktemp("shards"), Image.new("L", (64, 64))
    with webdataset.ShardWriter(str(directory / "train-%02d.tar"), maxcount=20, verbose=0) as writer:
        for image in sorted(shapes_directory.iterdir()):
            writer.write({"__key__": image.stem, "png": image.read_bytes(), "cls": 3, "json": {}, "seg.png": mask})
    return directory


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def test_shards_train_the_model_that_their_images_do(shapes_directory, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("slotrae.training.monitor.TrainingMonitor.write_previews", lambda *_: None)
    from_files, from_shards = (
        slotrae.train(data, tmp_path / data.name, preset="tiny", steps=3) for data in (shapes_directory, shards)
    )
    torch.testing.assert_close(from_shards.get_weights(), from_files.get_weights(), atol=0, rtol=0)
    assert len(list(shards.iterdir())) == 3


@pytest.mark.parametrize(
    ("name", "count"), [("train-02.tar", 8), ("train-{00..02}.tar", 48), ("train-{00,02}.tar", 28)]
)
def test_shards_are_named_singly_or_by_a_pattern(shards, name, count):
    assert len(find_training_images(shards / name)) == count


def test_each_sample_gives_one_image_and_no_label(tmp_path, caplog):
    expected = ["a.jpg", "b.image.png", "x/a.JPG", "../c.webp"]
    names = ["a.png", expected[0], "a.txt", "b.mask.png", *expected[1:], "x/._a.jpg", "d.depth.tiff"]
    members = find_training_images(write_tar(tmp_path / "mixed.tar", {name: name.encode() for name in names}))
    assert [member.read_bytes().decode() for member in members] == expected
    assert "3 image(s) in the shards are treated as labels" in caplog.text
    assert "a.jpg in " in find_decode_errors(list(zip(members, compute_image_digests(members), strict=True)))[0]


@pytest.mark.parametrize(
    "names",
    [
        [f"2024.05.01_{suffix}.jpg" for suffix in ("a", "b", "target")] + ["2024.05.02_a.png", "2024.05.02_b.jpg"],
        ["1.jpg", "2.jpg", "1.jpg"],
        ["1.left.jpg", "1.right.jpg", "my.segway.jpg", "v1.2.png"],
    ],
)
def test_dotted_and_repeated_names_lose_no_image(tmp_path, names, caplog):
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    assert [member.name for member in find_training_images(tmp_path / "shard.tar")] == names
    assert not caplog.text


def test_loose_images_win_over_shards_beside_them(shards, tmp_path, caplog):
    (tmp_path / "backup.tar").symlink_to(shards / "train-00.tar")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert find_training_images(tmp_path) == [tmp_path / "a.png"] and "are ignored" in caplog.text


def test_shards_that_cannot_be_used_are_rejected_with_the_cause(shards, tmp_path):
    (tmp_path / "packed.tar.gz").write_bytes(gzip.compress((shards / "train-00.tar").read_bytes()))
    for data, message in (
        (shards / "train-{00..03}.tar", "train-03.tar does not exist"),
        (shards / "train-{00..02.tar", "are unbalanced"),
        (tmp_path / "packed.tar.gz", "gunzip"),
        (write_tar(tmp_path / "text.tar", {"a.txt": b"a"}), "hold no images"),
    ):
        with pytest.raises(DataError, match=message):
            find_training_images(data)


@given(st.integers(0, 40_000) | st.integers(0, 80).map(lambda blocks: 512 * blocks))
def test_a_shard_truncated_anywhere_is_rejected(shards, tmp_path_factory, length):
    truncated = tmp_path_factory.mktemp("cut") / "cut.tar"
    truncated.write_bytes((shards / "train-00.tar").read_bytes()[:length])
    with pytest.raises(DataError, match="not a complete"):
        find_training_images(truncated)
