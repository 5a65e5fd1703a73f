"""Whatever happens to a run, it resumes exactly or reports the error, and keeps its last good checkpoint."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from support.training import (
    ADVERSARIAL_SETTINGS,
    FORK_CONTEXT,
    assert_same_weights,
    call_after_step,
    run_processes,
    run_short_training,
    start_processes,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import slotrae
from slotrae.errors import DataError, ModelError, OutputError, TrainingError
from slotrae.nn.features import FeatureSpace
from slotrae.training import loop
from slotrae.training.run_directory import FORMAT_VERSION, STAGES, RunDirectory
from slotrae.training.slot_task import SlotTask

pytestmark = pytest.mark.usefixtures("offline_training")

TINY_STAGES = [stage for stage in STAGES if stage not in ("scorer", "renderer")]  # those of the tiny preset


def interrupt_training(stage, step, *arguments, signum=signal.SIGINT, **options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_step(patch, stage, step, lambda _: os.kill(os.getpid(), signum))
        run_short_training(*arguments, **options)


@pytest.fixture(scope="module")
def shared_interrupted_run(offline_training, blurred_directory, tmp_path_factory):
    interrupt_training("slots", 3, blurred_directory, directory := tmp_path_factory.mktemp("interrupted"))
    return directory


@pytest.fixture
def interrupted_run(shared_interrupted_run, tmp_path):
    """A run that was stopped at step 3 of the slots."""
    return shutil.copytree(shared_interrupted_run, tmp_path / "interrupted")


def read_progress(directory):
    checkpoint = RunDirectory(directory).read_checkpoint()
    return (TINY_STAGES.index(checkpoint.stage), checkpoint.step) if checkpoint else (0, 0)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "settings", [ADVERSARIAL_SETTINGS, {"training.views": 0}], ids=["cached, with a discriminator", "streamed"]
)
def test_a_run_stopped_inside_each_stage_resumes_bit_for_bit(blurred_directory, tmp_path, settings):
    uninterrupted, interrupted = RunDirectory(tmp_path / "uninterrupted"), RunDirectory(tmp_path / "interrupted")
    expected = run_short_training(blurred_directory, uninterrupted.directory, settings)
    for stage, signum in zip(TINY_STAGES, itertools.cycle([signal.SIGINT, signal.SIGTERM])):
        interrupt_training(stage, 1, blurred_directory, interrupted.directory, settings, signum=signum)
        assert interrupted.read_checkpoint()[:2] == (stage, 1)
    assert_same_weights(run_short_training(blurred_directory, interrupted.directory, settings), expected)
    state = interrupted.read_checkpoint().optimizer
    torch.testing.assert_close(state, uninterrupted.read_checkpoint().optimizer, atol=0, rtol=0)
    assert any(name.startswith("scaffold.") for name in state) == (settings is ADVERSARIAL_SETTINGS)
    assert interrupted.read_record().plan.views == settings.get("training.views", 2)


def test_a_run_killed_repeatedly_ends_as_an_uninterrupted_one(
    blurred_directory, uninterrupted_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "_SAVE_INTERVAL_SECONDS", 0)

    def run_until_killed(write_index):
        """SIGKILL just before the run's file system change number `write_index`."""
        changes = itertools.count()

        def audit_hook(event, details):
            writing = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            changing = (writing or event in ("os.rename", "os.rmdir")) and str(details[0]).startswith(str(tmp_path))
            if changing and next(changes) == write_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(audit_hook)
        run_short_training(blurred_directory, tmp_path)

    reached = [(0, 0)]
    while (codes := run_processes(partial(run_until_killed, len(reached)))) != [0]:
        assert codes == [-signal.SIGKILL]
        reached.append(read_progress(tmp_path))
        if RunDirectory(tmp_path).has_model():
            slotrae.SlotRAE.from_pretrained(tmp_path)
    assert len(reached) > 20 and reached == sorted(reached) and {stage for stage, _ in reached} == {0, 1, 2, 3}
    assert_same_weights(slotrae.SlotRAE.from_pretrained(tmp_path), uninterrupted_model)
    logged = [(TINY_STAGES.index(entry["stage"]), entry["step"]) for entry in RunDirectory(tmp_path).read_log_entries()]
    assert logged == sorted(set(logged)) and len(logged) == 15
    assert not [*tmp_path.glob(".partial*"), *tmp_path.glob("features*")]


def test_a_kill_in_the_middle_of_a_write_loses_nothing(blurred_directory, uninterrupted_model, interrupted_run):
    def run_until_killed(size):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel then kills the process at that very byte
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with limit_file_size(size):
            run_short_training(blurred_directory, interrupted_run)

    cache, model, checkpoint = (
        next(interrupted_run.glob("*/0.features")),
        interrupted_run / "model.safetensors",
        RunDirectory(interrupted_run).checkpoint_path,
    )
    sizes = [file.stat().st_size - 1001 for file in (cache, model, checkpoint)]
    shutil.rmtree(cache.parent)
    for size in sizes:
        assert run_processes(partial(run_until_killed, size)) == [-signal.SIGXFSZ]
        assert size in map(len, read_files(interrupted_run).values()) and read_progress(interrupted_run) == (2, 3)
    assert_same_weights(run_short_training(blurred_directory, interrupted_run), uninterrupted_model)


@pytest.mark.parametrize("pattern", ["*/0.features", "model.safetensors", "checkpoint.safetensors"])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_space(
    blurred_directory, uninterrupted_model, interrupted_run, pattern
):
    def run_with_full_disk(size):
        with limit_file_size(size), pytest.raises(TrainingError, match=r"disk .* is full.*free some space"):
            run_short_training(blurred_directory, interrupted_run)

    size = next(interrupted_run.glob(pattern)).stat().st_size - 1001
    shutil.rmtree(next(interrupted_run.glob("features*")))
    assert run_processes(partial(run_with_full_disk, size)) == [0]
    assert read_progress(interrupted_run) == (2, 3) and not list(interrupted_run.glob(".partial*"))
    assert_same_weights(run_short_training(blurred_directory, interrupted_run), uninterrupted_model)


def test_the_disk_is_checked_before_it_is_filled(
    blurred_directory, uninterrupted_model, interrupted_run, tmp_path, monkeypatch
):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    free = checkpoint_bytes = 8 * sum(weight.nbytes for weight in uninterrupted_model.get_weights().values())
    run_short_training(blurred_directory, tmp_path / "streamed")
    assert RunDirectory(tmp_path / "streamed").read_record().plan.views == 0
    free = checkpoint_bytes - 1
    with pytest.raises(TrainingError, match=r"checkpoints in .* need"):
        run_short_training(blurred_directory, tmp_path / "refused")
    free = checkpoint_bytes - sum(file.stat().st_size for file in interrupted_run.glob("*.safetensors"))
    with pytest.raises(TrainingError, match="--cache on a larger disk"):
        run_short_training(blurred_directory, interrupted_run, cache=tmp_path / "cache")


def test_a_second_run_is_rejected_until_the_first_has_died(
    blurred_directory, uninterrupted_model, tmp_path, monkeypatch
):
    training = FORK_CONTEXT.Event()

    def first():
        call_after_step(monkeypatch, "slots", 2, lambda _: (training.set(), signal.pause()))
        run_short_training(blurred_directory, tmp_path)

    with start_processes(first):
        assert training.wait(300)
        before = read_files(tmp_path)
        with pytest.raises(TrainingError, match="another process is training"):
            run_short_training(blurred_directory, tmp_path, seed=1)
        assert read_files(tmp_path) == before
    assert_same_weights(run_short_training(blurred_directory, tmp_path), uninterrupted_model)


@pytest.mark.parametrize("change", [partial(shutil.copy, "001.png"), os.remove], ids=["replaced", "deleted"])
def test_an_image_that_changes_during_a_run_is_named_and_can_be_restored(
    blurred_directory, uninterrupted_model, tmp_path, monkeypatch, change
):
    monkeypatch.chdir(images := shutil.copytree(blurred_directory, tmp_path / "images"))
    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"\.png was changed or deleted"):
        call_after_step(patch, "slots", 2, lambda _: [change(f"00{index}.png") for index in range(2, 10)])
        run_short_training(images, tmp_path / "run")
    with pytest.raises(TrainingError, match="photos was 10 files"):
        run_short_training(images, tmp_path / "run")
    assert read_progress(tmp_path / "run") == (2, 6)
    assert_same_weights(run_short_training(blurred_directory, tmp_path / "run"), uninterrupted_model)


def test_a_kept_cache_never_serves_other_images(blurred_directory, uninterrupted_model, tmp_path, monkeypatch):
    images = shutil.copytree(blurred_directory, tmp_path / "images")
    extract = FeatureSpace.extract
    with monkeypatch.context() as patch, pytest.raises(DataError, match=r"009\.png was changed"):
        change = partial(shutil.copy, images / "000.png", images / "009.png")
        patch.setattr(FeatureSpace, "extract", lambda *arguments: change() and extract(*arguments))
        run_short_training(images, tmp_path / "changed while caching", cache=tmp_path / "cache")
    assert_same_weights(
        run_short_training(blurred_directory, tmp_path / "original", cache=tmp_path / "cache"), uninterrupted_model
    )
    assert_same_weights(
        run_short_training(images, tmp_path / "kept", cache=tmp_path / "cache"),
        run_short_training(images, tmp_path / "fresh"),
    )


def test_a_cache_truncated_stops_the_run_and_is_restored(
    blurred_directory, uninterrupted_model, interrupted_run, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(DataError, match="truncated; repeat the command"):
        call_after_step(
            patch, "slots", 4, lambda _: [os.truncate(file, 5001) for file in interrupted_run.glob("*/*.features")]
        )
        run_short_training(blurred_directory, interrupted_run)
    for file in interrupted_run.glob("*/*.trees"):
        os.truncate(file, 77)
    assert_same_weights(run_short_training(blurred_directory, interrupted_run), uninterrupted_model)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "run.json"])
@pytest.mark.parametrize("kept_fraction", [0, 0.99])
def test_a_truncated_file_is_named_and_nothing_is_overwritten(blurred_directory, interrupted_run, name, kept_fraction):
    os.truncate(interrupted_run / name, int(kept_fraction * (interrupted_run / name).stat().st_size))
    before = read_files(interrupted_run)
    with pytest.raises(slotrae.SlotRAEError, match=f"{name} is corrupt"):
        run_short_training(blurred_directory, interrupted_run)
    assert read_files(interrupted_run) == before


def test_a_checkpoint_with_zeroed_bytes_is_rejected(blurred_directory, interrupted_run):
    content = bytearray((path := RunDirectory(interrupted_run).checkpoint_path).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    path.write_bytes(content)
    before = read_files(interrupted_run)
    with pytest.raises(TrainingError, match=r"checkpoint\.safetensors is corrupt"):
        run_short_training(blurred_directory, interrupted_run)
    assert read_files(interrupted_run) == before


def test_a_model_without_its_checkpoint_is_not_trained_over(blurred_directory, interrupted_run):
    RunDirectory(interrupted_run).checkpoint_path.unlink()
    before = read_files(interrupted_run)
    with pytest.raises(TrainingError, match="has a model but no checkpoint"):
        run_short_training(blurred_directory, interrupted_run)
    assert read_files(interrupted_run) == before


def test_extra_lines_in_the_log_are_kept_and_ignored(blurred_directory, uninterrupted_model, interrupted_run):
    lines = ['{"note": "mine"}', "3", '{"stage": "x", "step": 1}', '{"stage": "slots", "step": 1, "note": "a"}', "text"]
    entries = RunDirectory(interrupted_run).read_log_entries()
    with RunDirectory(interrupted_run).log_path.open("a") as file:
        file.write("\n".join(lines))
    assert RunDirectory(interrupted_run).read_log_entries() == entries
    assert_same_weights(run_short_training(blurred_directory, interrupted_run, tensorboard=True), uninterrupted_model)
    assert set(lines) <= set(RunDirectory(interrupted_run).log_path.read_text().splitlines())


@pytest.mark.parametrize(
    "change", [{"plan": {"steps": {}, "views": 0, "compiled": False}}, {"skipped": list(range(10))}], ids=str
)
def test_a_record_that_contradicts_itself_is_rejected(blurred_directory, interrupted_run, change):
    (interrupted_run / "run.json").write_text(
        json.dumps(json.loads((interrupted_run / "run.json").read_text()) | change)
    )
    with pytest.raises(TrainingError, match="is corrupt"):
        run_short_training(blurred_directory, interrupted_run)


def test_a_disk_that_becomes_read_only_is_a_slotrae_error(blurred_directory, interrupted_run, monkeypatch):
    def raise_read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system", "log.jsonl")

    monkeypatch.setattr(RunDirectory, "log", raise_read_only)
    with pytest.raises(OutputError, match="Read-only file system"):
        run_short_training(blurred_directory, interrupted_run)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="int8 is for AVX2")
def test_the_cache_is_keyed_by_precision_and_version(blurred_directory, uninterrupted_model, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    with monkeypatch.context() as patch:
        patch.setenv("SLOTRAE_PRECISION", "int8")
        run_short_training(blurred_directory, tmp_path / "int8", cache=cache)
    assert_same_weights(run_short_training(blurred_directory, tmp_path / "float32", cache=cache), uninterrupted_model)
    monkeypatch.setattr("slotrae.training.feature_loader.__version__", "99.0")
    run_short_training(blurred_directory, tmp_path / "later", cache=cache)
    half_size, *full_sizes = sorted(file.stat().st_size for file in cache.glob("*/0.features"))
    assert full_sizes == [2 * half_size] * 2  # float32 features are stored as float32


def test_a_corrupt_log_or_model_comes_back_from_the_checkpoint(blurred_directory, uninterrupted_model, interrupted_run):
    (interrupted_run / "log.jsonl").write_bytes(b"\0\xff\n" + (interrupted_run / "log.jsonl").read_bytes()[:-9])
    run_short_training(blurred_directory, interrupted_run)
    os.truncate(interrupted_run / "model.safetensors", 1000)
    with pytest.raises(ModelError, match="corrupt"):
        run_short_training(blurred_directory, interrupted_run)
    (interrupted_run / "config.json").unlink()
    run_short_training(blurred_directory, interrupted_run)
    assert_same_weights(slotrae.SlotRAE.from_pretrained(interrupted_run), uninterrupted_model)


def test_a_run_from_a_later_release_is_rejected_untouched(blurred_directory, interrupted_run):
    record = json.loads((interrupted_run / "run.json").read_text())
    for change, message in (
        ({"format_version": FORMAT_VERSION + 1}, f"newer than {FORMAT_VERSION}; upgrade"),
        ({"request": record["request"] | {"slots.novelty": 1}}, "slots.novelty was 1, now unknown to this release"),
    ):
        (interrupted_run / "run.json").write_text(json.dumps(record | change))
        before = read_files(interrupted_run)
        with pytest.raises(slotrae.SlotRAEError, match=message):
            run_short_training(blurred_directory, interrupted_run)
        assert read_files(interrupted_run) == before


def test_a_setting_newer_than_the_run_keeps_its_default_whatever_the_preset_says(blurred_directory, tmp_path):
    before = {"training.hole_share": 0}
    interrupt_training("slots", 3, blurred_directory, tmp_path / "old", before)
    record = json.loads((tmp_path / "old/run.json").read_text())
    del record["request"]["training.hole_share"]
    (tmp_path / "old/run.json").write_text(json.dumps(record))
    with pytest.raises(TrainingError, match=r"hole_share was 0\.0, now 0\.3"):
        run_short_training(blurred_directory, tmp_path / "old", {"training.hole_share": 0.3})
    assert_same_weights(
        run_short_training(blurred_directory, tmp_path / "old"),
        run_short_training(blurred_directory, tmp_path / "uninterrupted", before),
    )


def test_running_out_of_gpu_memory_names_a_fix_that_works(blurred_directory, interrupted_run, monkeypatch):
    losses = SlotTask.compute_losses

    def compute_losses_with_memory_limit(task, examples):
        if len(examples.tokens) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return losses(task, examples)

    monkeypatch.setattr(SlotTask, "compute_losses", compute_losses_with_memory_limit)
    with pytest.raises(TrainingError, match=r"^the GPU ran out of memory; .* --set training\.micro_batch=3, [^\n]*$"):
        run_short_training(blurred_directory, interrupted_run)
    assert read_progress(interrupted_run) == (2, 3)
    assert run_short_training(blurred_directory, interrupted_run, {"training.micro_batch": 3}).provenance["finished"]


def test_running_out_of_memory_outside_a_step_is_explained_too(blurred_directory, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(FeatureSpace, "extract", raise_out_of_memory)
    with pytest.raises(TrainingError, match="out of memory; stop other processes"):
        run_short_training(blurred_directory, tmp_path)


def test_tensorboard_may_be_turned_on_later_and_shows_each_step_once(blurred_directory, interrupted_run):
    interrupt_training("polish", 1, blurred_directory, interrupted_run, tensorboard=True)
    run_short_training(blurred_directory, interrupted_run, tensorboard=True)
    events = EventAccumulator(str(interrupted_run / "tensorboard")).Reload()
    for stage in TINY_STAGES:
        logged = [
            (entry["step"], pytest.approx(entry["loss"]))
            for entry in RunDirectory(interrupted_run).read_log_entries()
            if entry["stage"] == stage
        ]
        assert logged and [(event.step, event.value) for event in events.Scalars(f"{stage}/loss")] == logged
