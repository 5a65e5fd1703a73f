import pytest
import torch
import torch.nn.functional as F

from slotrae.nn.backbone import Dino
from slotrae.nn.dinov2 import Dinov2
from slotrae.nn.sparse_attention import build_quadrants, compute_sparse_attention
from slotrae.nn.token_merging import MergedTokens
from slotrae.runtime import packed_layers


@pytest.mark.parametrize("grid", [(6, 8), (5, 7), (1, 9)])
@pytest.mark.parametrize("is_bfloat16", [False, True])
def test_sparse_attention_equals_dense_attention_with_weighted_keys(grid, is_bfloat16):
    rows, columns = torch.cartesian_prod(*map(torch.arange, grid)).T
    halves = torch.stack([rows >= grid[0] / 2, columns >= grid[1] / 2], 1)
    weights = torch.where((halves[:, None] == halves).all(-1), 1.0, 4 * ((rows % 2 == 1) & (columns % 2 == 0)))
    qkv = torch.randn(2, 3 + len(rows), 3, 2, 8, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), F.pad(weights.log(), (3, 0, 3, 0)))
    with torch.autocast("cpu", torch.bfloat16, enabled=is_bfloat16):
        actual = compute_sparse_attention(qkv.bfloat16() if is_bfloat16 else qkv, build_quadrants(grid, 3, 1))
    torch.testing.assert_close(actual.float(), expected.transpose(1, 2), atol=0.05 if is_bfloat16 else 1e-5, rtol=0)


def test_merging_joins_similar_patches_and_keeps_distinct_ones():
    torch.manual_seed(0)
    patches = 1 + 0.01 * torch.randn(2, 24, 8)
    patches[0, 7], patches[1, 9] = torch.eye(8)[:2]
    merged = MergedTokens.from_patches(patches, patches, (4, 6))
    assert merged.means.shape == (2, 12, 8) and merged.log_sizes.exp().sum(1).round().tolist() == [24, 24]
    assert merged.log_sizes[0, merged.groups[0, 7]] == merged.log_sizes[1, merged.groups[1, 9]] == 0
    assert merged.residuals.abs().max() < 0.1
    torch.testing.assert_close(merged.unmerge(merged.means + 1), patches + 1)


def create_network(register_count=4):
    torch.manual_seed(0)
    network = Dinov2(
        width=64, depth=3, patch_size=2, position_count=4 if register_count else 5, register_count=register_count
    )
    for weight in network.requires_grad_(False).parameters():
        weight.normal_(std=0.3)
    return network


def test_the_approximations_are_exact_for_identical_patches():
    network, pixels = create_network(), torch.ones(1, 3, 56, 56)
    network.pos_embed.zero_()
    actual, expected = (network.forward_intermediates(pixels, 2, approximate) for approximate in (True, False))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_an_approximated_image_is_independent_of_its_batch():
    network, pixels = create_network(), torch.randn(2, 3, 56, 58)
    batched, alone = (network.forward_intermediates(each, 1, approximate=True)[0][-1] for each in (pixels, pixels[1:]))
    torch.testing.assert_close(batched, alone, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 is for AVX2")
@pytest.mark.parametrize(
    ("precision", "grid_side", "register_count", "requires_grad", "expected_count"),
    [
        ("int8", 28, 4, False, 5 + 392),
        ("float32", 28, 4, False, 5 + 784),
        ("int8", 27, 4, False, 5 + 729),
        ("int8", 28, 0, False, 1 + 784),
        ("int8", 28, 4, True, 5 + 784),
    ],
)
def test_only_large_grids_at_reduced_precision_are_approximated(
    monkeypatch, precision, grid_side, register_count, requires_grad, expected_count
):
    monkeypatch.setenv("SLOTRAE_PRECISION", precision)
    packed_layers.optimize_backbone(backbone := Dino(create_network(register_count)), torch.device("cpu"))
    counts = []
    backbone.network.blocks[-1].register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[1]))
    features = backbone(torch.randn(1, 3, 2 * grid_side, 2 * grid_side, requires_grad=requires_grad))
    assert counts == [expected_count] and features.shape == (1, grid_side**2, 64)
