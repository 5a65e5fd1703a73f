import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.models import PAPER_LIKE, create_random_model
from support.shapes import create_shapes_image, find_interior_point
from support.videos import RED, create_colour_model, draw_squares

import slotrae
from slotrae import SlotRAE
from slotrae.errors import ModelError, SettingsError
from slotrae.hub import storage
from slotrae.presets import get_preset
from slotrae.runtime.noise import create_noise_source
from slotrae.training.settings import resolve_settings


@pytest.fixture
def float32_precision(monkeypatch):
    monkeypatch.setenv("SLOTRAE_PRECISION", "float32")


@pytest.mark.parametrize("size", [(64, 64), (300, 100), (50, 150), (20, 20), (1, 1), (2000, 900)])
def test_results_have_the_input_size(tiny_model, size):
    scene = tiny_model.encode(create_shapes_image(1, (300, 100))[0].resize(size))
    assert scene.labels.shape == size[::-1]
    assert scene.overlay().size == tiny_model.render(scene).size == size
    assert scene.slots.shape == (4, tiny_model.grouper.slot_size)
    torch.testing.assert_close(scene.masks.sum(0), torch.ones(scene.grid))


def test_a_wide_image_is_segmented_and_reconstructed_to_its_edges(tiny_model):
    labels = np.zeros((100, 300), int)
    labels[20:80, :75], labels[20:80, 225:] = 1, 2
    image = np.array([(70, 70, 70), (220, 40, 40), (50, 80, 230)], np.uint8)[labels]
    scene = tiny_model.encode(image, slots=3)
    assert scene.grid[1] > 2 * scene.grid[0]
    for target in (labels == 1, labels == 2):
        predicted = [(scene.labels == number).numpy() for number in scene.numbers]
        assert max((target & mask).sum() / (target | mask).sum() for mask in predicted) > 0.7
    assert np.abs(np.array(tiny_model.render(scene), float) - np.array(image)).mean() < 15


@pytest.mark.parametrize("overrides", [{}, PAPER_LIKE])
def test_results_do_not_depend_on_the_batch(overrides):
    model = create_random_model(overrides)
    images = [create_shapes_image(seed, size)[0] for seed, size in enumerate([(64, 64), (90, 60), (64, 64), (64, 64)])]
    batched = model.encode(images)
    for image, scene, rendered in zip(images, batched, model.render(batched), strict=True):
        unbatched = model.encode(image)
        torch.testing.assert_close(unbatched.slots, scene.slots, atol=1e-3, rtol=0)
        assert torch.equal(unbatched.labels, scene.labels)
        assert np.abs(np.array(model.render(unbatched), int) - np.array(rendered)).max() <= 1


@pytest.mark.parametrize("conditioning", ["prefix", "cross-attention", "adaln"])
def test_generation_is_invariant_to_slot_order(conditioning, float32_precision):
    model = create_random_model({"generator.conditioning": conditioning, "generator.head_width": 64})
    scene, other = model.encode([create_shapes_image(0)[0], create_shapes_image(1)[0]])
    shuffled, replaced = replace(scene, slots=scene.slots[[2, 0, 3, 1]]), replace(scene, slots=other.slots)
    first, second, third = model.generate([scene, shuffled, replaced])
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)
    assert (first - third).abs().max() > 0.01


def test_reconstruction_reads_neither_pixels_nor_features(tiny_model):
    scene = tiny_model.encode(create_shapes_image(0)[0])
    slots_only = replace(
        scene, photo=create_shapes_image(1)[0], features=scene.features * torch.nan, masks=scene.masks * 0
    )
    assert np.array_equal(tiny_model.render(scene), tiny_model.render(slots_only))


def test_the_seed_determines_the_sample(tiny_model):
    scene = tiny_model.encode(create_shapes_image(0)[0])
    first, again, other = (tiny_model.generate([scene], seed=seed)[0] for seed in (1, np.int64(1), 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_scenes_of_another_model_are_refused(tiny_model):
    image = create_shapes_image(0)[0]
    own, foreign = tiny_model.encode(image), create_random_model().encode(image)
    with pytest.raises(SettingsError, match="another model"):
        tiny_model.render(foreign)
    with pytest.raises(SettingsError, match="different models"):
        own.add(foreign, 0)


@pytest.mark.filterwarnings("ignore")
def test_saving_keeps_every_weight_and_int8_nearly_does(tmp_path):
    model = create_random_model({"generator.width": 128})
    model.save_pretrained(tmp_path / "float32")
    model.save_pretrained(tmp_path / "int8", int8=True)
    full, quantised = (SlotRAE.from_pretrained(tmp_path / name, "cpu").get_weights() for name in ("float32", "int8"))
    torch.testing.assert_close(full, model.get_weights(), atol=0, rtol=0)
    torch.testing.assert_close(quantised, model.get_weights(), atol=2e-3, rtol=0)
    assert (tmp_path / "int8" / storage.WEIGHTS_FILE).stat().st_size < 0.7 * (
        tmp_path / "float32" / storage.WEIGHTS_FILE
    ).stat().st_size


def edit_config(directory, change):
    record = json.loads((directory / storage.CONFIG_FILE).read_text())
    change(record)
    (directory / storage.CONFIG_FILE).write_text(json.dumps(record))


def delete_weight(directory):
    weights = storage.read_tensors(directory / storage.WEIGHTS_FILE)
    del weights["generator.out.weight"]
    storage.write_tensors(directory / storage.WEIGHTS_FILE, weights)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (shutil.rmtree, "no model directory"),
        (lambda directory: (directory / storage.WEIGHTS_FILE).unlink(), "missing or corrupt"),
        (
            lambda directory: (directory / storage.WEIGHTS_FILE).write_bytes(
                (directory / storage.WEIGHTS_FILE).read_bytes()[:-9]
            ),
            "corrupt",
        ),
        (lambda directory: (directory / storage.CONFIG_FILE).write_text("{"), "corrupt"),
        (lambda directory: edit_config(directory, lambda record: record.update(format_version=99)), "upgrade slotrae"),
        (
            lambda directory: edit_config(directory, lambda record: record["model"]["slots"].update(width=8)),
            "do not fit",
        ),
        (delete_weight, "generator.out.weight"),
    ],
)
def test_a_corrupt_model_is_refused(tiny_model, tmp_path, corrupt, message):
    tiny_model.save_pretrained(tmp_path / "model")
    corrupt(tmp_path / "model")
    with pytest.raises(ModelError, match=message):
        SlotRAE.from_pretrained(tmp_path / "model")


def test_the_starter_matches_its_preset_and_size_limit():
    config, provenance = storage.read_config(storage.STARTER_DIRECTORY)
    assert config == get_preset("starter").model
    assert provenance["finished"]
    assert resolve_settings(None, storage.STARTER_DIRECTORY, {}) == get_preset("starter")  # `--init` trains every part
    assert sum(file.stat().st_size for file in storage.STARTER_DIRECTORY.iterdir()) < 50e6
    assert all(
        weight.isfinite().all()
        for weight in storage.read_tensors(storage.STARTER_DIRECTORY / storage.WEIGHTS_FILE).values()
    )


@pytest.mark.parametrize(("backbone", "layers"), [("dinov2-small-registers", 1), ("dinov3-small", 2)])
def test_compile_keeps_results_and_does_not_recompile_for_other_sizes(
    backbone, layers, float32_precision, offline_backbones, monkeypatch
):
    graphs = []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda run, dynamic, mode: compile(run, dynamic=dynamic, backend=backend))
    plain, compiled = (
        create_random_model({"features.backbone": backbone, "features.layers": layers}) for _ in range(2)
    )
    compiled.compile()
    counts = []
    for size, slots in (((90, 60), 3), ((50, 120), 11)):
        image = create_shapes_image(2, size)[0]
        renders = [np.array(model.render(model.encode(image, slots)), int) for model in (compiled, plain)]
        assert np.abs(renders[0] - renders[1]).max() <= 1
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[1]  # the second size and slot count compile nothing new


@pytest.mark.parametrize("overrides", [{}, PAPER_LIKE | {"generator.conditioning": "prefix"}])
def test_padding_batches_different_slot_counts_without_changing_results(overrides, float32_precision, monkeypatch):
    monkeypatch.setattr("slotrae.runtime.thread_pools.get_batch_worker_count", lambda _: 1)
    model, batches = create_random_model(overrides), []
    scenes = [model.encode(create_shapes_image(count)[0], count) for count in (2, 5, 8)]
    model.generator.register_forward_hook(lambda _, inputs, output: batches.append(len(inputs[0])))
    batched = model.generate(scenes, steps=1)
    assert batches == [3]
    for scene, tokens in zip(scenes, batched, strict=True):
        with torch.no_grad():
            unbatched = model.generate_tokens(scene.slots[None], scene.grid, steps=1)
        torch.testing.assert_close(tokens, unbatched[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("draws", [3, 70])
def test_cached_and_uncached_noise_are_equal(tiny_model, draws):
    for _ in range(2):
        draw, generator = (
            create_noise_source(5, (1, 3, 20), torch.device("cpu"), draws),
            torch.Generator().manual_seed(5),
        )
        assert all(torch.equal(draw()[0], torch.randn(3, 20, generator=generator)) for _ in range(draws))


def test_gradients_flow_after_a_call_in_inference_mode():
    model, pixels = create_random_model(PAPER_LIKE), torch.rand(1, 3, 64, 64)
    with torch.inference_mode():
        model(pixels, seed=123)
    model(pixels, seed=123)[1].square().sum().backward()
    assert model.grouper.start_log_std.grad.any()


def test_the_paper_preset_never_synchronises_with_its_device(build_meta_model, monkeypatch):
    """Meta tensors hold no values, so reading one fails, as does mixing in a CPU tensor."""
    model = build_meta_model(get_preset("paper").model)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    with torch.no_grad():
        tokens, slots, _, valid = model(torch.empty(2, 3, 256, 256, device="meta"))
        assert model.generate_tokens(slots, (16, 16), valid, 2).shape == tokens.shape == (2, 16, 16, 768)


def test_the_adaptive_slot_count_does_not_depend_on_the_batch(tiny_run):
    model = SlotRAE.from_pretrained(tiny_run, "cpu")
    model.config = replace(model.config, slots=replace(model.config.slots, split=0.08))
    images = [create_shapes_image(5, objects=count)[0] for count in (1, 5)]
    few, many = model.encode(images)
    assert len(few) < len(many)
    assert many.labels.unique().tolist() == list(many.numbers)
    assert torch.equal(model.encode(images[0]).slots, few.slots)
    assert len(model.encode(images[0], slots=6)) == 6


def test_zoom_gives_finer_masks_for_the_same_tokens(tiny_run):
    model = SlotRAE.from_pretrained(tiny_run, "cpu")
    model.config = replace(model.config, slots=replace(model.config.slots, zoom=2))
    image, labels = create_shapes_image(3, (192, 128), objects=1)
    fine, fast = (model.encode(image, slots=2, fast=fast) for fast in (False, True))
    assert fine.masks.shape[1:] == tuple(2 * side for side in fast.masks.shape[1:])
    assert torch.equal(fine.features, fast.features)
    assert model.render(fine.remove(fine.at(*find_interior_point(labels, 1)))).size == image.size
    predicted = (fine.labels == fine.at(*find_interior_point(labels, 1))).numpy()
    assert (predicted & (labels == 1)).sum() / (predicted | (labels == 1)).sum() > 0.9


def test_loading_leaves_the_global_random_state_alone(tiny_run):
    state = torch.get_rng_state()
    SlotRAE.from_pretrained(tiny_run, "cpu")
    assert torch.equal(torch.get_rng_state(), state)


def test_info_takes_a_loaded_model(tiny_model, tiny_run):
    assert slotrae.info(model=tiny_model).items() <= slotrae.info(model=tiny_run).items()


def test_masks_only_gives_the_same_masks_in_one_backbone_pass():
    model, image, sizes = create_colour_model(), draw_squares((RED, 8, 8)), []
    expected = model.encode(image)
    model.features.backbone.register_forward_hook(lambda _, inputs, output: sizes.append(output.shape[1]))
    actual = model.encode(image, masks_only=True)
    assert sizes == [expected.masks[0].numel()] and torch.equal(actual.masks, expected.masks)
    assert actual.grid == expected.grid and actual.slots.shape == expected.slots.shape
    assert torch.equal(model.encode(image, fast=True, masks_only=True).slots, model.encode(image, fast=True).slots)
