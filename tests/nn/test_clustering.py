import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.hierarchy import fcluster, linkage
from support.readbacks import ReadbackRecorder

from slotrae.nn.clustering import build_linkage_tree, cut_tree


def compute_comembership(labels):
    labels = torch.as_tensor(labels)
    return labels[:, None] == labels


@given(st.integers(0, 999), st.integers(2, 14), st.integers(2, 15), st.integers(1, 4))
def test_clusters_equal_scipys_average_linkage(seed, rows, columns, count):
    features = torch.randn(2, rows * columns, 5, generator=torch.Generator().manual_seed(seed))
    for actual, row in zip(cut_tree(build_linkage_tree(features, (rows, columns)), count), features, strict=True):
        expected = fcluster(linkage(row.double(), "average", "cosine"), count, "maxclust")
        assert torch.equal(compute_comembership(actual), compute_comembership(expected))
        assert actual.unique().tolist() == list(range(count))


def test_identical_or_nan_features_give_the_requested_cluster_counts():
    features = torch.stack([torch.ones(16, 3), torch.full((16, 3), torch.nan)])
    labels = cut_tree(build_linkage_tree(features, (4, 4)), torch.tensor([[3], [5]]))
    assert [len(row.unique()) for row in labels] == [3, 5]


def test_a_large_grid_is_clustered_in_blocks():
    expected = (torch.arange(41) >= 20).long().expand(30, 41) + 2 * (torch.arange(30)[:, None] >= 10)
    features = torch.eye(4)[expected.flatten()] + 0.05 * torch.randn(
        30 * 41, 4, generator=torch.Generator().manual_seed(0)
    )
    assert torch.equal(
        compute_comembership(cut_tree(build_linkage_tree(features[None], (30, 41)), 4)[0]),
        compute_comembership(expected.flatten()),
    )


@pytest.mark.parametrize(("scale", "expected_readback_count"), [(1, 1), (0, 3)], ids=["random", "identical"])
def test_an_accelerator_builds_the_same_tree_with_few_readbacks(monkeypatch, scale, expected_readback_count):
    features = 1 + scale * torch.randn(4, 96, 8, generator=torch.Generator().manual_seed(0))
    expected = build_linkage_tree(features, (8, 12))
    monkeypatch.setattr("slotrae.runtime.devices.is_asynchronous", lambda _: True)
    with ReadbackRecorder() as recorder:
        actual = build_linkage_tree(features, (8, 12))
    assert len(recorder.locations) == expected_readback_count
    torch.testing.assert_close(actual, expected)
