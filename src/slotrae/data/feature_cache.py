"""The feature cache: arrays with one row per image, computed once and read from disk on demand."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from slotrae.errors import DataError


class CachedArray:
    """Not memory-mapped: a truncated mapping kills the process with SIGBUS, and mapping a very large file may fail."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.nbytes = shape[0] * self.row_bytes

    def __getitem__(self, indices: Sequence[int]) -> Tensor:
        rows, bytes_read = torch.empty(len(indices), *self.shape[1:], dtype=self.dtype), 0
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for index, row in zip(indices, rows.numpy(), strict=True):
                file.seek(index * self.row_bytes)
                bytes_read += file.readinto(row.data)
        if bytes_read != rows.nbytes:
            raise DataError(
                f"{self.path} is missing or truncated; repeat the command, which restores it. "
                "Several machines must share that directory"
            )
        return rows

    def get_chunk_ranges(self, chunk_size: int, start: int = 0) -> list[range]:
        return [
            range(first, min(first + chunk_size, self.shape[0])) for first in range(start, self.shape[0], chunk_size)
        ]

    def fill(self, compute: Callable[[list[range]], Iterable[Tensor]], chunk_size: int, description: str) -> None:
        """`compute` receives the index ranges of the missing rows, and yields those rows.

        Rows are appended in whole chunks of `chunk_size`, so an interrupted fill resumes with the same result.
        """
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")), self.path.open("ab") as file:
            if (size := self.path.stat().st_size) == self.nbytes:
                return
            completed_rows = min(size // self.row_bytes, self.shape[0] - 1) // chunk_size * chunk_size
            file.truncate(completed_rows * self.row_bytes)
            with tqdm(
                desc=description, total=self.shape[0], initial=completed_rows, unit="image", leave=False, delay=1
            ) as progress:
                for computed in compute(self.get_chunk_ranges(chunk_size, completed_rows)):
                    file.write(computed.to("cpu", self.dtype).contiguous().numpy().data)
                    progress.update(len(computed))
            file.flush()
            os.fsync(file.fileno())
