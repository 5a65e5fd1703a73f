import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slotrae.evaluation.baselines import kmeans

seeded = settings(derandomize=True, deadline=None, max_examples=15)


@seeded
@given(st.integers(0, 1000))
def test_distant_groups_are_found_however_unequal(seed):
    groups = torch.tensor([0] * 30 + [1] * 8 + [2] * 2)
    features = torch.eye(3)[groups] + 1e-3 * torch.randn(40, 3, generator=torch.Generator().manual_seed(seed))
    [labels] = kmeans(features[None], 3, seed)
    assert torch.equal(labels[:, None] == labels, groups[:, None] == groups)


@seeded
@given(st.integers(0, 1000))
def test_clusters_do_not_depend_on_the_batch(seed):
    features = torch.randn(3, 40, 4, generator=torch.Generator().manual_seed(seed))
    assert torch.equal(kmeans(features, 5, seed)[2:], kmeans(features[2:], 5, seed))


def test_blank_image_is_one_cluster():
    assert kmeans(torch.ones(1, 9, 2), 3, 0).unique().numel() == 1
