import pytest
import torch

from slotrae.pipelines.catalog import split
from slotrae.pipelines.catalog.split import assign_sides, cluster_duplicates


def create_embeddings(count):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(0))


def test_chain_of_near_duplicates_is_one_cluster_across_chunks(monkeypatch):
    monkeypatch.setattr(split, "_CHUNK_PAIRS", 100)
    embeddings, chain = create_embeddings(40), [3, 39, 17, 0, 22, 8, 30]
    angles = torch.linspace(0, 1.5, len(chain))[:, None]
    embeddings[chain] = angles.cos() * torch.eye(64)[0] + angles.sin() * torch.eye(64)[1]
    labels = cluster_duplicates(embeddings)
    assert len({labels[index] for index in chain}) == 1 and len(set(labels)) == 40 - len(chain) + 1


def test_images_that_all_look_alike_are_compared_more_strictly(caplog):
    embeddings = 1 + 0.2 * create_embeddings(40)
    embeddings[1] = embeddings[0] + 0.01
    labels = cluster_duplicates(embeddings)
    assert labels[0] == labels[1] and len(set(labels)) == 39 and "look alike" in caplog.text


@pytest.mark.parametrize("cluster_size", [1, 2, 5, 50])
def test_clusters_stay_together_and_both_sides_have_instances(cluster_size):
    digests = [f"{37 * index % 100}" for index in range(100)]
    labels, has_instances = [index // cluster_size for index in range(100)], [index % 50 == 0 for index in range(100)]
    sides = assign_sides(labels, digests, has_instances, {})
    assert len({(label, sides[digest]) for label, digest in zip(labels, digests, strict=True)}) == len(set(labels))
    assert {sides[digests[0]], sides[digests[50]]} == {"train", "val"}
    assert abs(list(sides.values()).count("val") - 20) <= cluster_size


def test_new_image_takes_the_side_of_its_duplicate_and_a_link_between_sides_goes_to_train():
    previous = {"a": "val", "c": "val", "d": "train"}
    sides = assign_sides([0, 0, 1, 1, 1], "abcde", [True] * 5, previous)
    assert sides == {"a": "val", "b": "val", "c": "train", "d": "train", "e": "train"}
