"""The renderer stage: what it trains, what it leaves unchanged, and what its examples may show the networks."""

import json
import signal

import pytest
import torch
from support.shapes import create_shapes_image
from support.training import (
    ADVERSARIAL_SETTINGS,
    RENDERER_SETTINGS,
    assert_same_weights,
    call_after_step,
    run_short_training,
)

import slotrae
from slotrae.data.augmentation import AugmentedViews
from slotrae.data.photos import find_photos
from slotrae.errors import SettingsError
from slotrae.hub import storage
from slotrae.presets import get_preset
from slotrae.training import renderer_task
from slotrae.training.batch_shard import BatchShard
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.image_pool import ImagePool
from slotrae.training.random_state import StepRandomState
from slotrae.training.settings import choose_renderer_settings

pytestmark = pytest.mark.usefixtures("offline_training")


def test_init_grouper_trains_a_renderer_and_keeps_the_masks(shapes_directory, tiny_run, tiny_model, tmp_path):
    settings = RENDERER_SETTINGS | {"training.pixel_batch": 4, "training.pixel_steps": 0, "training.polish_steps": 0}
    model = slotrae.train(
        shapes_directory, tmp_path, preset="tiny", steps=60, init_grouper=tiny_run, settings=settings, device="cpu"
    )
    entries = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert {entry["stage"] for entry in entries} == {"renderer"}
    assert entries[-1]["loss"] < 0.7 * entries[0]["loss"]
    assert (model.provenance["steps"], model.provenance["finished"]) == (60, True)
    actual, expected = (each.encode(create_shapes_image(99)[0]) for each in (model, tiny_model))
    assert torch.equal(actual.masks, expected.masks)
    assert not torch.equal(actual.slots, expected.slots)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "renderer_steps"), (RENDERER_SETTINGS | {"slots.width": 16}, "slots.width was 32, now 16")],
)
def test_init_grouper_rejects_settings_that_do_not_fit(shapes_directory, tiny_run, tmp_path, settings, message):
    with pytest.raises(SettingsError, match=message):
        run_short_training(shapes_directory, tmp_path, settings, init_grouper=tiny_run)


def test_the_sharp_preset_fits_the_starters_grouper():
    assert (
        choose_renderer_settings("sharp", storage.STARTER_DIRECTORY, {}).model.features
        == storage.read_config(storage.STARTER_DIRECTORY)[0].features
    )


def test_an_interrupted_run_resumes_exactly_across_pools(blurred_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(renderer_task, "_MAX_POOL_SIZE", 4)
    monkeypatch.setattr(renderer_task, "_EPOCHS_PER_POOL", 1)
    expected = run_short_training(
        blurred_directory, tmp_path / "uninterrupted", RENDERER_SETTINGS | ADVERSARIAL_SETTINGS
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_step(patch, "renderer", 3, lambda _: signal.raise_signal(signal.SIGINT))
        run_short_training(blurred_directory, tmp_path / "resumed", RENDERER_SETTINGS | ADVERSARIAL_SETTINGS)
    assert_same_weights(
        run_short_training(blurred_directory, tmp_path / "resumed", RENDERER_SETTINGS | ADVERSARIAL_SETTINGS), expected
    )


def test_crops_are_upright_and_aligned_with_their_labels(tiny_model, tmp_path):
    for index, size in enumerate([(200, 130), (130, 200)]):
        image = create_shapes_image(0, size, objects=0)[0]
        image.paste((220, 40, 40), (0, 0, size[0], size[1] // 2))
        image.save(tmp_path / f"{index}.png")
    pool = ImagePool(tiny_model, AugmentedViews(find_photos(tmp_path), 8), [0, 1])
    pixels, labels = pool.sample_crops(StepRandomState(0, 0, BatchShard(32), tiny_model.device))
    is_red = pixels[:, 0, 4::8, 4::8] > 0.6
    assert is_red[:, 0].all() and not is_red[:, -1].any()
    for crop_labels, crop_is_red in zip(labels[:, 0], is_red, strict=True):
        assert not set(crop_labels[:2].unique().tolist()) & set(crop_labels[-2:].unique().tolist())
        assert crop_is_red.any()


@torch.no_grad()
def test_no_network_reads_the_pixels_in_a_removal_hole(shapes_directory):
    settings = get_preset("tiny").with_overrides(RENDERER_SETTINGS | {"training.pixel_batch": 16})
    model = slotrae.SlotRAE(settings.model, "cpu")
    for weight in model.parameters():  # layers that start at zero would hide a leak
        weight += 0.05 * torch.randn_like(weight)
    task = renderer_task.RendererTask(
        model, FeatureLoader(model, AugmentedViews(find_photos(shapes_directory), 8)), settings.training, None
    )
    examples = task.build_examples(next(task.iter_batches(range(1))), 0)
    is_removal = ~examples.visible.all(1) & (examples.t == 0).any(1)
    assert is_removal.any()
    masked_tokens = task.extract_tokens(model.features.mask_pixels(examples.pixels, examples.hole))
    assert torch.equal(examples.slot_tokens[is_removal], masked_tokens[is_removal])
    assert torch.equal(examples.targets[examples.t == 0], masked_tokens[examples.t == 0])
    tokens, other_pixels = (
        examples.tokens.unflatten(1, task.grid),
        examples.pixels.lerp(1 - examples.pixels, examples.hole),
    )
    outputs = [model.pixel_decoder(tokens, pixels, examples.hole) for pixels in (examples.pixels, other_pixels)]
    assert torch.equal(*outputs)
    assert not torch.equal(outputs[0], model.pixel_decoder(tokens, 1 - examples.pixels, examples.hole))
