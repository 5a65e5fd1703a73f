import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.shapes import create_shapes_image

from slotrae.segmentation.components import label_components
from slotrae.segmentation.refinement import compute_label_map


@given(st.integers(0, 999))
def test_boundaries_follow_image_edges_instead_of_grid(seed):
    image, ground_truth = create_shapes_image(seed, (400, 300), objects=1)
    coverage = F.adaptive_avg_pool2d(torch.from_numpy(ground_truth).float()[None], (14, 18))
    upsampled = F.interpolate(coverage[None], ground_truth.shape, mode="bilinear")[0, 0] > 0.5
    refined = compute_label_map(torch.cat([1 - coverage, coverage]), image)
    assert (refined.numpy() != ground_truth).sum() < 0.5 * (upsampled.numpy() != ground_truth).sum()


def test_slot_erased_by_refinement_is_restored():
    masks = torch.zeros(2, 8, 8)
    masks[1, 3, 3] = 0.6
    masks[0] = 1 - masks[1]
    label_map = compute_label_map(masks, Image.new("RGB", (80, 80)))
    assert np.array_equal(label_map.nonzero().unique(), np.arange(30, 40))


@given(st.integers(0, 999), st.integers(2, 16))
def test_every_slot_is_visible_without_winning_a_cell(seed, count):
    masks = (8 * torch.rand(count, 1, 1, generator=torch.Generator().manual_seed(seed))).expand(-1, 4, 5).softmax(0)
    assert compute_label_map(masks, Image.new("RGB", (50, 40))).unique().tolist() == list(range(count))


def test_a_noisy_image_leaves_no_specks():
    pixels = np.random.default_rng(0).integers(256, size=(128, 128, 3), dtype=np.uint8)
    ramp = torch.linspace(0.4, 0.6, 16).expand(16, 16)
    label_map = compute_label_map(torch.stack([ramp, 1 - ramp]), Image.fromarray(pixels))
    assert np.bincount(label_components(label_map.numpy())[0].ravel()).min() >= 16
