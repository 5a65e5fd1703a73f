from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from slotrae.errors import SettingsError
from slotrae.segmentation import sam_selector
from slotrae.segmentation.geometry import compute_iou
from slotrae.segmentation.prompts import Prompt
from slotrae.segmentation.selector_factory import create_selector

RED, BLUE, GREEN = (220, 30, 30), (30, 30, 220), (30, 200, 30)
ROWS, COLUMNS = torch.meshgrid(torch.arange(240), torch.arange(320), indexing="ij")


def create_disk(x, y, radius):
    return (COLUMNS - x) ** 2 + (ROWS - y) ** 2 <= radius**2


def draw_image(*layers, noise=0):
    pixels = 170 + np.random.default_rng(0).integers(-noise, noise + 1, (240, 320, 3))
    for region, color in layers:
        pixels[region.numpy()] = color
    return Image.fromarray(pixels.astype(np.uint8))


LEFT, RIGHT, SMALL = create_disk(80, 120, 40), create_disk(230, 100, 35), create_disk(170, 200, 6)
IMAGE = draw_image((LEFT, RED), (RIGHT, RED), (SMALL, BLUE))


@pytest.fixture
def selector(tiny_model):
    return create_selector(None, tiny_model, IMAGE)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (Prompt([(70, 115)]), LEFT),
        (Prompt([(170, 200)]), SMALL),
        (Prompt(box=(190, 60, 270, 140)), RIGHT),
        (Prompt(box=(-20, 70, 130, 170)), LEFT),
        (Prompt([(80, 120), (230, 100)]), LEFT | RIGHT),
        (Prompt([(230, 100)], box=(35, 75, 125, 165)), LEFT | RIGHT),
        (Prompt([(230, 100)], mask=LEFT), LEFT | RIGHT),
        (Prompt(negative_points=[(230, 100)], mask=LEFT | RIGHT), LEFT),
        (Prompt(mask=ROWS == 7), ROWS == 7),
    ],
)
def test_objects_on_a_plain_background_are_exact(selector, prompt, expected):
    assert torch.equal(selector.predict_masks(prompt)[0], expected)


def test_crop_resolves_a_small_object_on_texture(tiny_model):
    selector = create_selector(None, tiny_model, draw_image((SMALL, BLUE), noise=20))
    assert compute_iou(selector.predict_masks(Prompt([(170, 200)]))[0], SMALL) > 0.85


def test_candidates_hold_the_part_and_the_whole(tiny_model):
    part = create_disk(80, 120, 18)
    selector = create_selector(None, tiny_model, draw_image((LEFT, RED), (part, (180, 30, 30)), noise=20))
    candidates = selector.predict_masks(Prompt([(80, 120)]))
    for expected in (part, LEFT):
        assert max(compute_iou(candidate, expected) for candidate in candidates) > 0.8


def test_last_candidate_includes_the_shadow(tiny_model):
    shadow = ((ROWS - 156).abs() < 8) & (COLUMNS > 80) & (COLUMNS < 170) & ~LEFT
    selector = create_selector(None, tiny_model, draw_image((LEFT, GREEN), (shadow, 80), (RIGHT, 80), noise=20))
    best, *_, wider = selector.predict_masks(Prompt(box=(40, 80, 121, 161)))
    assert best[shadow].float().mean() < 0.3 and wider[shadow].float().mean() > 0.9
    assert wider[best].all() and not wider[RIGHT].any()


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (2, 300), (90, 70)])
def test_every_candidate_satisfies_every_click(tiny_model, size, fast):
    generator = np.random.default_rng(0)
    image = Image.fromarray(generator.integers(0, 256, (4, 4, 3), np.uint8)).resize(size)
    selector = create_selector(None, tiny_model, image)
    for box in (None, (0, 0, 1, 1), (0, 0, *size)):
        first = tuple(generator.integers(size))
        neighbor = (min(first[0] + 1, size[0] - 1), first[1])
        clicks = list(dict.fromkeys([first, neighbor, *map(tuple, generator.integers(size, size=(4, 2)))]))
        for mask in selector.predict_masks(Prompt(clicks[::2], clicks[1::2], box), fast):
            assert mask.shape == size[::-1] and mask.dtype == torch.bool
            assert [bool(mask[y, x]) for x, y in clicks] == [index % 2 == 0 for index in range(len(clicks))]


def test_backbone_runs_once_for_each_view_and_never_when_fast(tiny_model, monkeypatch):
    selector = create_selector(None, tiny_model, IMAGE, tiny_model.encode(IMAGE).features)
    calls, extract_tokens = [], tiny_model.extract_tokens
    monkeypatch.setattr(tiny_model, "extract_tokens", lambda pixels: calls.append(pixels) or extract_tokens(pixels))
    prompts = Prompt([(80, 120)]), Prompt(box=(190, 60, 270, 140))
    fast_masks = [selector.predict_masks(prompt, fast=True)[0] for prompt in prompts]
    assert not calls and torch.equal(fast_masks[1], RIGHT)
    for prompt in prompts * 2:
        selector.predict_masks(prompt)
    assert len(calls) == 3  # the whole image and two crops


def test_unknown_selector_is_rejected(tiny_model):
    with pytest.raises(SettingsError, match="selector='sam' is invalid"):
        create_selector("sam", tiny_model, IMAGE)


def test_sam_receives_scaled_prompts_and_encodes_once(tiny_model, monkeypatch):
    calls = []

    class FakeSam:
        def get_image_embeddings(self, pixels):
            calls.append(pixels.shape)
            assert pixels[0, 0].max() == pytest.approx((RED[0] / 255 - 0.485) / 0.229)  # bicubic would overshoot
            return [pixels]

        def __call__(self, image_embeddings, multimask_output, **inputs):
            calls.append({name: tensor.flatten().tolist() for name, tensor in inputs.items()})
            logits = torch.tensor([64.0, 128.0, 192.0])[:, None, None] - 0.5 - torch.arange(256).expand(256, -1)
            scores = torch.tensor([[[0.1, 0.9, 0.5]]])
            return SimpleNamespace(pred_masks=logits[None, None], iou_scores=scores)

    monkeypatch.setattr(sam_selector, "load_sam", lambda device: FakeSam())
    selector = create_selector("sam2", tiny_model, IMAGE)
    assert [int(mask[0].sum()) for mask in selector.predict_masks(Prompt([(40, 60)]))] == [160, 240, 80]
    masks = selector.predict_masks(Prompt([(40, 60)], [(80, 120)], (0, 0, 160, 240)))
    assert not any(mask[120, 80] for mask in masks)
    assert calls.count((1, 3, 1024, 1024)) == 1
    expected = {"input_points": [128, 256, 256, 512], "input_labels": [1, 0], "input_boxes": [0, 0, 512, 1024]}
    assert calls[-1] == {name: pytest.approx(values) for name, values in expected.items()}
