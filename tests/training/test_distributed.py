"""A batch gives the same update however it is split, among processes or into micro-batches."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from support.training import (
    ADVERSARIAL_SETTINGS,
    RENDERER_SETTINGS,
    SMALL_SETTINGS,
    assert_same_weights,
    call_after_step,
    run_distributed,
    run_short_training,
)

import slotrae
from slotrae.data.augmentation import AugmentedViews
from slotrae.data.photos import find_photos
from slotrae.errors import TrainingError
from slotrae.nn.features import FeatureSpace
from slotrae.presets import get_preset
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.loop import Trainer
from slotrae.training.run_directory import RunDirectory
from slotrae.training.train import build_tasks

pytestmark = pytest.mark.usefixtures("offline_training")

LOW_RATE_SETTINGS = {"training.rate": 1e-3}
TOLERANCE = 1e-4  # a tenth of one update
VARIANTS = {
    "starter": ("tiny", ADVERSARIAL_SETTINGS | {"diffusion.local_share": 0.6, "training.hole_share": 0.6}),
    "sharp": ("tiny", ADVERSARIAL_SETTINGS | RENDERER_SETTINGS | {"slots.cue_centers": True, "slots.scorer": True}),
    "paper": (
        "paper-small",
        {
            "features.backbone": "tiny",
            "diffusion.local_share": 0.6,
            "training.pixel_batch": 1,
            "training.polish_steps": 0,
        },
    ),
}


def compute_gradients(images, variant, micro_batch=0):
    name, changes = VARIANTS[variant]
    settings = get_preset(name).with_overrides(SMALL_SETTINGS | changes | {"training.micro_batch": micro_batch})
    torch.manual_seed(0)
    model = slotrae.SlotRAE(settings.model, "cpu")
    for weight in model.parameters():  # or layers that start at zero would hide those before them
        weight.data += 0.02 * torch.randn_like(weight)
    gradients = {}
    for task in build_tasks(model, FeatureLoader(model, AugmentedViews(find_photos(images), 4)), settings.training):
        task.prepare()
        trainer = Trainer(task, settings.training, 2)
        for trainer.step, batch in enumerate(task.iter_batches(range(2))):
            trainer.objective.zero_grad()
            trainer.backward(batch)
            gradients[task.name, trainer.step] = torch.cat([weight.grad.flatten() for weight in trainer.parameters])
    return gradients


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_stage_gets_the_whole_batchs_gradient(blurred_directory, tmp_path, variant):
    expected = compute_gradients(blurred_directory, variant)

    def check_gradients(micro_batch):
        for key, gradient in compute_gradients(blurred_directory, variant, micro_batch).items():
            assert (gradient - expected[key]).norm() < 1e-3 * expected[key].norm(), key

    check_gradients(2)
    assert run_distributed(2, lambda _: check_gradients(2), tmp_path) == [0, 0]


@pytest.fixture(scope="module")
def single_process_run(offline_training, blurred_directory, tmp_path_factory):
    run_short_training(blurred_directory, directory := tmp_path_factory.mktemp("single"), LOW_RATE_SETTINGS)
    return directory


def assert_same_model(directory, other):
    assert_same_weights(*map(slotrae.SlotRAE.from_pretrained, (directory, other)), TOLERANCE)


def test_torchrun_trains_what_one_process_does(blurred_directory, single_process_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} -m slotrae"
    command = [
        sys.executable,
        *torchrun.split(),
        "train",
        blurred_directory,
        "--out",
        tmp_path,
        "--preset=tiny",
        "--steps=6",
    ]
    command += [
        "--device=cpu",
        *(f"--set={name}={value}" for name, value in (SMALL_SETTINGS | LOW_RATE_SETTINGS).items()),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert (result.returncode, result.stdout) == (0, f"{tmp_path}\n"), result.stderr
    assert_same_model(tmp_path, single_process_run)
    for entry, expected in zip(
        RunDirectory(tmp_path).read_log_entries(), RunDirectory(single_process_run).read_log_entries(), strict=True
    ):
        metric_names = expected.keys() - {"stage", "seconds"}
        assert all(entry[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5) for name in metric_names)


def test_a_run_resumes_on_other_numbers_of_processes_and_a_signal_to_one_stops_all(
    blurred_directory, single_process_run, tmp_path, monkeypatch
):
    def create_interrupted_worker(stage, signalled_rank):
        def run_rank(rank):
            if rank == signalled_rank:
                call_after_step(monkeypatch, stage, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
            with pytest.raises(KeyboardInterrupt):
                run_short_training(blurred_directory, tmp_path / "run", LOW_RATE_SETTINGS)

        return run_rank

    for world_size, stage in ((2, "cues"), (1, "slots"), (4, "polish")):
        assert (
            run_distributed(world_size, create_interrupted_worker(stage, world_size - 1), tmp_path) == [0] * world_size
        )
        assert RunDirectory(tmp_path / "run").read_checkpoint()[:2] == (stage, 2)
    run_short_training(blurred_directory, tmp_path / "run", LOW_RATE_SETTINGS | {"training.micro_batch": 2})
    assert_same_model(tmp_path / "run", single_process_run)


def test_all_compute_features_but_one_writes(blurred_directory, tmp_path, monkeypatch):
    def run_rank(rank):
        extract, batch_sizes, written = FeatureSpace.extract, [], []
        monkeypatch.setattr(FeatureSpace, "extract", lambda self, x: batch_sizes.append(len(x)) or extract(self, x))
        sys.addaudithook(lambda event, details: event == "open" and details[2] & 3 and written.append(details[0]))
        run_short_training(blurred_directory, tmp_path / "run")
        assert sum(batch_sizes) == 2 * (6, 4)[rank]  # two views, in chunks of four images
        assert any(str(tmp_path) in str(path) for path in written) == (rank == 0)

    assert run_distributed(2, run_rank, tmp_path) == [0, 0]


def test_the_plan_for_minutes_is_the_first_process(blurred_directory, tmp_path, monkeypatch):
    def run_rank(rank):
        monkeypatch.setattr(
            "slotrae.runtime.devices.measure_time", lambda function, _: (function(), (100.0, 1.0)[rank])
        )
        steps = run_short_training(blurred_directory, tmp_path / "run", steps=None, minutes=60).provenance["steps"]
        assert 1 < steps == RunDirectory(tmp_path / "run").read_record().plan.steps["slots"] < 20

    assert run_distributed(2, run_rank, tmp_path) == [0, 0]


def test_when_one_process_dies_the_other_says_so_and_the_run_resumes(
    blurred_directory, single_process_run, tmp_path, monkeypatch
):
    def run_rank(rank):
        if rank == 1:
            call_after_step(monkeypatch, "slots", 2, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(TrainingError, match="another process of this run has stopped"):
            run_short_training(blurred_directory, tmp_path / "run", LOW_RATE_SETTINGS)

    assert run_distributed(2, run_rank, tmp_path) == [0, -signal.SIGKILL]
    assert run_distributed(
        2, lambda _: run_short_training(blurred_directory, tmp_path / "run", LOW_RATE_SETTINGS), tmp_path
    ) == [
        0,
        0,
    ]
    assert_same_model(tmp_path / "run", single_process_run)


def test_machines_that_share_no_directory_or_differ_in_settings_are_rejected(blurred_directory, tmp_path):
    def run_rank(rank):
        with pytest.raises(TrainingError, match="differ in their settings"):
            run_short_training(blurred_directory, tmp_path / "run", seed=rank)
        with pytest.raises(TrainingError, match="shared file system"):
            run_short_training(blurred_directory, tmp_path / str(rank))

    assert run_distributed(2, run_rank, tmp_path) == [0, 0]
