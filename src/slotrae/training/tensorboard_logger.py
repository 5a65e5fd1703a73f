"""Writes a run's log as TensorBoard events."""

from typing import Any, Self

from slotrae.errors import SettingsError
from slotrae.runtime.extras import require_extra
from slotrae.training.run_directory import RunDirectory

_SUFFIX = ".slotrae"


def check_tensorboard_installed() -> None:
    with require_extra("tensorboard", "TensorBoard logging", SettingsError):
        import tensorboard  # noqa: F401


class TensorBoardLogger:
    """A context manager that first copies the run's whole log, so that no step is missing or duplicated."""

    def __init__(self, run: RunDirectory) -> None:
        from torch.utils.tensorboard import SummaryWriter

        directory = run.directory / "tensorboard"
        for event_file in directory.glob(f"events.*{_SUFFIX}"):
            event_file.unlink()
        self._writer = SummaryWriter(str(directory), flush_secs=10, filename_suffix=_SUFFIX)
        for entry in run.read_log_entries():
            self.log(entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._writer.close()

    def log(self, entry: dict[str, Any]) -> None:
        for name in entry.keys() - {"stage", "step"}:
            self._writer.add_scalar(f"{entry['stage']}/{name}", entry[name], entry["step"])
