"""Training with the user's own backbone and grouping module."""

import signal

import pytest
import torch
from support.training import assert_same_weights, call_after_step, run_distributed, run_short_training
from torch import nn

from slotrae import SlotRAE
from slotrae.errors import ModelError, SettingsError, TrainingError

pytestmark = pytest.mark.usefixtures("offline_training")


class PatchBackbone(nn.Module):
    patch_size, width = 8, 16

    def __init__(self, seed=0, activation=torch.tanh):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.activation = nn.Conv2d(3, self.width, self.patch_size, self.patch_size), activation

    def forward(self, pixels):
        return self.activation(self.embed(pixels)).flatten(2).mT


class RandomQueryGrouper(nn.Module):
    """Samples noise, keeps running statistics, and has a frozen and an unused layer."""

    def __init__(self, seed=0, token_width=16 + 12, activation=nn.ReLU):
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = nn.Sequential(nn.Linear(token_width, 32), nn.BatchNorm1d(32), activation(), nn.Linear(32, 32))
        self.frozen, self.unused = nn.Linear(32, 32).requires_grad_(False), nn.Linear(32, 32)

    def forward(self, tokens, grid, valid):
        hidden = self.frozen(self.encoder(tokens.flatten(0, 1))).unflatten(0, tokens.shape[:2])
        logits = torch.randn(*valid.shape, 32, device=tokens.device) @ hidden.mT
        masks = logits.masked_fill(~valid[..., None], -1e4).softmax(1)
        return masks @ hidden / tokens.shape[1], masks


def create_modules(grouper_seed=0):
    return {"backbone": PatchBackbone(), "grouper": RandomQueryGrouper(grouper_seed)}


@pytest.fixture(scope="module")
def custom_run(offline_training, blurred_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    return directory, run_short_training(blurred_directory, directory, **create_modules())


def test_only_the_trainable_weights_of_the_grouper_change(custom_run):
    model, initial = custom_run[1], create_modules()
    trained = model.grouper.custom
    assert not torch.equal(trained.encoder[3].weight, initial["grouper"].encoder[3].weight)
    assert trained.encoder[1].num_batches_tracked == 6  # the steps of the slots stage
    assert torch.equal(trained.frozen.weight, initial["grouper"].frozen.weight)
    assert torch.equal(model.features.backbone.network.embed.weight, initial["backbone"].embed.weight)


def test_a_finished_run_loads_into_new_instances(custom_run, blurred_directory):
    directory, expected = custom_run
    assert_same_weights(run_short_training(blurred_directory, directory, **create_modules(grouper_seed=1)), expected)
    model = SlotRAE.from_pretrained(directory, "cpu", **create_modules(grouper_seed=2))
    assert model.render(model.encode(blurred_directory / "000.png")).size == (48, 48)


def test_an_interrupted_run_resumes_exactly(custom_run, blurred_directory, tmp_path, monkeypatch):
    for grouper_seed, stage in enumerate(["slots", "polish"]):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            call_after_step(patch, stage, 2, lambda _: signal.raise_signal(signal.SIGINT))
            run_short_training(blurred_directory, tmp_path, **create_modules(grouper_seed))
    assert_same_weights(run_short_training(blurred_directory, tmp_path, **create_modules(5)), custom_run[1])


def test_a_run_rejects_other_modules(custom_run, blurred_directory):
    for change, message in (
        ({"backbone": PatchBackbone(seed=1)}, "backbone_digest was"),
        ({"grouper": RandomQueryGrouper(activation=nn.SiLU)}, "grouper was RandomQueryGrouper"),
        ({"grouper": None}, "slots.start was custom"),
    ):
        with pytest.raises(TrainingError, match=message):
            run_short_training(blurred_directory, custom_run[0], **create_modules() | change)


def test_init_needs_the_modules_of_its_model(custom_run, blurred_directory, tmp_path):
    directory, expected = custom_run
    for change in ({"backbone": PatchBackbone(seed=1)}, {"grouper": None}):
        with pytest.raises(ModelError, match=next(iter(change))):
            run_short_training(blurred_directory, tmp_path, init=directory, **create_modules() | change)
    copied = run_short_training(blurred_directory, tmp_path, init=directory, steps=0, **create_modules(1))
    assert_same_weights(copied, expected)


@pytest.mark.parametrize("settings", [{"training.anchor_weight": 1}, {"features.backbone": "tiny"}], ids=str)
def test_an_override_that_a_module_replaces_is_rejected(blurred_directory, tmp_path, settings):
    with pytest.raises(SettingsError, match=next(iter(settings))):
        run_short_training(blurred_directory, tmp_path, settings, **create_modules())


def test_the_cache_distinguishes_backbones_with_equal_weights(blurred_directory, tmp_path):
    for index, activation in enumerate([torch.tanh, torch.sin, torch.tanh]):
        backbone = PatchBackbone(activation=activation)
        run_short_training(blurred_directory, tmp_path / str(index), backbone=backbone, cache=tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_two_processes_end_with_the_same_grouper(blurred_directory, tmp_path):
    def run_rank(rank):
        model = run_short_training(blurred_directory, tmp_path / "run", **create_modules(grouper_seed=rank))
        saved = SlotRAE.from_pretrained(tmp_path / "run", "cpu", **create_modules())
        assert torch.equal(model.grouper.custom.encoder[3].weight, saved.grouper.custom.encoder[3].weight)

    assert run_distributed(2, run_rank, tmp_path) == [0, 0]
