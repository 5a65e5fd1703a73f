"""What only a CUDA device can show. These tests are skipped without one."""

import copy

import pytest
import torch
from support.shapes import create_shapes_image

import slotrae
from slotrae import SlotRAE
from slotrae.data.images.reader import to_tensor
from slotrae.runtime.cuda_graphs import GraphReplayer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def compute_mean_error(first, second):
    return (to_tensor(first).float() - to_tensor(second).float()).abs().mean()


@torch.no_grad()
def test_a_replayed_graph_follows_its_inputs_and_leaves_earlier_results_unchanged():
    layer, call_count = torch.nn.Linear(8, 8).cuda(), 0

    def apply_layer(x, scale):
        nonlocal call_count
        call_count += 1
        return layer(x) * scale, None

    replay = GraphReplayer(apply_layer)
    cases = [(torch.randn(rows, 8).cuda(), scale) for rows, scale in [(2, 1), (3, 1), (2, 2)] * 3]
    results = []
    for x, scale in cases:
        with torch.autocast("cuda", torch.bfloat16):
            results.append(replay(x, scale=scale)[0])
    assert call_count == 2 * 3  # a warm-up and a recording for each signature
    for (x, scale), actual in zip(cases, results, strict=True):
        torch.testing.assert_close(actual.float(), layer(x) * scale, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_cuda_agrees_with_the_cpu(tiny_run, tiny_model, is_compiled):
    model = SlotRAE.from_pretrained(tiny_run, "cuda")
    if is_compiled:
        model.compile()
    for seed in range(3):
        image = create_shapes_image(seed)[0]
        expected, actual = tiny_model.encode(image, 3), model.encode(image, 3)
        torch.testing.assert_close(actual.features, expected.features, atol=0.05, rtol=0.05)
        assert compute_mean_error(model.render(expected), tiny_model.render(expected)) < 1.5
        edited = expected.remove(2)
        assert compute_mean_error(model.render(edited), tiny_model.render(edited)) < 1.5
    assert torch.equal(copy.deepcopy(model).encode(image, 3).features, actual.features)


def test_training_on_cuda_lowers_the_loss_as_on_the_cpu(shapes_directory, tiny_model, tmp_path):
    model = slotrae.train(shapes_directory, tmp_path, preset="tiny", device="cuda")
    images = [create_shapes_image(seed)[0] for seed in range(100, 108)]
    actual, expected = (
        sum(map(compute_mean_error, each.render(each.encode(images)), images, strict=True))
        for each in (model, tiny_model)
    )
    assert actual < 1.5 * expected
