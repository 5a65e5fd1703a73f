"""The directory of a run's cached features: its name, its free disk space, and its removal."""

import re
import shutil
from pathlib import Path

from slotrae.errors import TrainingError
from slotrae.runtime.files import PathArgument

_PREFIX = "features-v2"  # increment it whenever the views or their layout on disk change
_NAME_PATTERN = re.compile(r"features-v\d+-[0-9a-f]{16}-[0-9a-f]{8,16}")
_WEIGHT_COPIES = 8  # the model, the checkpoint with two moments, and both again while they are replaced


class CacheDirectory:
    """It lies in `root`, the user's `cache` argument, or else in the run's directory."""

    def __init__(self, run_directory: Path, root: PathArgument | None, fingerprint: str, key: str) -> None:
        self.run_directory = run_directory
        self.path = Path(root or run_directory) / f"{_PREFIX}-{fingerprint}-{key}"

    def measure_capacity(self, weight_bytes: int) -> int:
        """The bytes that the cache may hold, after reserving space for the checkpoints of `weight_bytes` of weights."""
        saved = sum(file.stat().st_size for file in self.run_directory.glob("*.safetensors"))
        required = max(0, _WEIGHT_COPIES * weight_bytes - saved)
        if (free := shutil.disk_usage(self.run_directory).free) < required:
            raise TrainingError(
                f"the checkpoints in {self.run_directory} need {_format_size(required)}, and {_format_size(free)} "
                "are free; free some disk space"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        reserved = required if self.path.stat().st_dev == self.run_directory.stat().st_dev else 0
        return shutil.disk_usage(self.path).free - reserved + sum(file.stat().st_size for file in self.path.iterdir())

    def check_fits(self, required: int, capacity: int) -> None:
        if required > capacity:
            raise TrainingError(
                f"this run caches {_format_size(required)} of features, and {self.path.parent} has space for "
                f"{_format_size(capacity)}; free some disk space, or repeat the command with --cache on a larger disk"
            )


def delete_run_caches(run_directory: Path, root: PathArgument | None, keep: Path | None = None) -> None:
    """Delete the cache directories in `run_directory` other than `keep`, unless the user named it as `root`."""
    if root is None or Path(root).resolve() != run_directory.resolve():
        for path in set(run_directory.iterdir()) - {keep}:
            if _NAME_PATTERN.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.1f} MB"
