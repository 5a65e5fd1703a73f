"""A run directory: a model, and beside it the record, checkpoint and log from which training resumes."""

import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from slotrae.config import ModelConfig, Settings, TrainingConfig, describe_differences, parse_record
from slotrae.data.photos import RUN_FILE, RUN_PLOT_FILE, RUN_SHEETS_DIRECTORY
from slotrae.errors import ModelError, SettingsError, TrainingError
from slotrae.hub import storage
from slotrae.runtime.files import write_bytes, write_json
from slotrae.runtime.output_policy import check_output_path
from slotrae.training.plan import TrainingPlan

FORMAT_VERSION = 2  # 2: the checkpoint has a digest, and the log has attention_entropy
STAGES = ("pixels", "cues", "scorer", "slots", "polish", "renderer")
_STAGE_CODES = (
    "pixels",
    "cues",
    "slots",
    "polish",
    "renderer",
    "scorer",
)  # checkpoints store the index, so append only
USABLE_STAGES = STAGES[3:]  # from here on, every part of the model has had some training
_CHANGEABLE_ON_RESUME = ("training.micro_batch",)  # may change on resuming


@dataclass(frozen=True)
class RunRecord:
    request: dict[str, Any]  # the settings by dotted name, with the images, the minutes and the starting model
    skipped: list[int]  # indices of the images that cannot be decoded
    plan: TrainingPlan

    def check_plan(self, stages: Collection[str], max_views: int) -> None:
        """`run.json` is plain text, so its plan may no longer fit its request."""
        steps, views = self.plan.steps, self.plan.views
        if (
            steps.keys() != set(stages)
            or not all(0 <= n < 2**63 for n in steps.values())
            or not 0 <= views <= max_views
        ):
            raise TrainingError(f"{RUN_FILE} is corrupt (its plan does not match its request); restore it from a copy")

    def get_unknown_settings(self) -> dict[str, Any]:
        """The settings added to slotrae since the run began, with their defaults, which keep the earlier behaviour."""
        defaults = Settings(ModelConfig(), TrainingConfig()).to_flat_dict()
        return {name: value for name, value in defaults.items() if name not in self.request}


class Checkpoint(NamedTuple):
    stage: str
    step: int
    seconds: float
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]


class RunDirectory:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.checkpoint_path = directory / "checkpoint.safetensors"
        self.log_path = directory / "log.jsonl"

    @contextmanager
    def lock(self, inputs: Collection[Path | None] = ()) -> Iterator[None]:
        """Lock the directory against other runs. The operating system releases the lock if the process dies."""
        names = (
            storage.CONFIG_FILE,
            storage.WEIGHTS_FILE,
            self.checkpoint_path.name,
            self.log_path.name,
            RUN_PLOT_FILE,
        )
        for name in (RUN_FILE, *names):
            check_output_path(self.directory / name, inputs)
        if self.read_record() is None:
            for name in (*names, RUN_SHEETS_DIRECTORY):
                if (self.directory / name).exists():
                    raise TrainingError(
                        f"{self.directory} holds {name}, but no {RUN_FILE}; train into another directory"
                    )
        elif self.has_model():
            storage.check_replaceable(self.directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.directory / "run.lock").acquire(blocking=False)
        except Timeout:
            raise TrainingError(
                f"another process is training in {self.directory}; stop it or use another directory"
            ) from None
        with lock:
            for directory in (self.directory, self.directory / RUN_SHEETS_DIRECTORY):
                for partial_file in directory.glob(".partial-*"):  # of a killed process
                    partial_file.unlink()
            yield

    def read_record(self) -> RunRecord | None:
        """The stored request and plan, or None for a new run."""
        if not (path := self.directory / RUN_FILE).exists():
            return None
        try:
            return parse_record(RunRecord, storage.read_versioned_json(path, FORMAT_VERSION))
        except SettingsError as error:
            raise TrainingError(f"{path} is corrupt ({error}); restore it from a copy") from None

    def write_record(self, record: RunRecord) -> None:
        write_json(self.directory / RUN_FILE, {"format_version": FORMAT_VERSION, **asdict(record)})

    def read_resumable_record(self, request: dict[str, Any], explicit: Collection[str]) -> RunRecord | None:
        """The stored record if it matches `request`, or None if there is no progress to lose by starting again.

        Settings that are newer than the run count as changed only if they are `explicit`, and not the preset's.
        """
        if (record := self.read_record()) is None:
            return None
        stored = record.request | {
            name: value for name, value in record.get_unknown_settings().items() if name in explicit
        }
        current = dict.fromkeys(stored, "unknown to this release") | request
        fixed = {name: value for name, value in stored.items() if name not in _CHANGEABLE_ON_RESUME}
        if not (changed := describe_differences(fixed, current)):
            return record
        if not (self.checkpoint_path.exists() or self.has_model()):
            return None
        advice = f", with --init {self.directory} to fine-tune it" if self.has_model() else ""
        raise TrainingError(
            f"{self.directory} is a run with other settings ({changed}); repeat its command to resume, "
            f"or train into a new directory{advice}"
        )

    def has_model(self) -> bool:
        return (self.directory / storage.CONFIG_FILE).exists()

    def is_finished(self) -> bool:
        """Read from the model, so that a user may delete the checkpoint of a finished run."""
        return self.has_model() and storage.read_config(self.directory)[1].get("finished", False)

    def save(self, checkpoint: Checkpoint) -> None:
        """One atomically replaced file, so that weights, optimiser and step always belong together."""
        progress = [_STAGE_CODES.index(checkpoint.stage), checkpoint.step, checkpoint.seconds]
        tensors = {"progress": torch.tensor(progress, dtype=torch.float64)}
        tensors |= {f"weights/{name}": tensor for name, tensor in checkpoint.weights.items()}
        tensors |= {f"optimizer/{name}": tensor for name, tensor in checkpoint.optimizer.items()}
        storage.write_tensors(self.checkpoint_path, tensors)

    def read_checkpoint(self) -> Checkpoint | None:
        if not self.checkpoint_path.exists():
            return None
        try:
            tensors = storage.read_tensors(self.checkpoint_path)
            stage_index, step, seconds = tensors["progress"].tolist()
            stage, step = _STAGE_CODES[int(stage_index)], int(step)
        except (ModelError, LookupError, ValueError, TypeError, OverflowError) as error:
            advice = (
                f"train into a new directory with --init {self.directory}"
                if self.has_model()
                else "delete it to restart"
            )
            raise TrainingError(f"{self.checkpoint_path} is corrupt; restore it from a copy, or {advice}") from error
        weights, optimizer = (
            {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            for prefix in ("weights/", "optimizer/")
        )
        return Checkpoint(stage, step, seconds, weights, optimizer)

    def log(self, entry: dict[str, Any]) -> None:
        with self.log_path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def read_log_entries(self) -> list[dict[str, Any]]:
        return [entry for line in self._read_log_lines() if (entry := _parse_log_entry(line))]

    def rewind_log(self, checkpoint: Checkpoint | None) -> None:
        """Drop the entries of steps that are about to be repeated. Lines that are not entries are kept."""
        reached = (STAGES.index(checkpoint.stage), checkpoint.step) if checkpoint else (0, 0)
        kept = []
        for line in self._read_log_lines():
            entry = _parse_log_entry(line)
            if entry is None or (STAGES.index(entry["stage"]), entry["step"]) <= reached:
                kept.append(line + b"\n")
        write_bytes(self.log_path, b"".join(kept))

    def _read_log_lines(self) -> list[bytes]:
        return self.log_path.read_bytes().splitlines() if self.log_path.exists() else []


def _parse_log_entry(line: bytes) -> dict[str, Any] | None:
    """None for a line that the user added, or that an interrupted write truncated."""
    with suppress(ValueError, RecursionError, OverflowError):
        match json.loads(line):
            case {"stage": stage, "step": int(), **metrics} as entry if stage in STAGES:
                if all(isinstance(value, int | float) and math.isfinite(value) for value in metrics.values()):
                    return entry
    return None
