"""Atomic file writes, path normalization and file digests."""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from slotrae.errors import OutputError, summarize_error

PathArgument = str | os.PathLike[str]


@contextmanager
def atomic_write(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` on exit, after an fsync if `durable`.

    An existing file's mode is kept. An `OSError` is raised as `OutputError`.
    """
    temporary_path = path.with_name(f".partial-{zlib.crc32(os.fsencode(path.name)):x}{path.suffix}")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if path.is_file():  # private until complete, since the file that it replaces may be
                temporary_path.touch(0o600)
            yield temporary_path
            if durable:
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            replace_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, keeping the mode of an existing `target`."""
    with suppress(OSError):  # there is no target, or the file system has no modes
        shutil.copymode(target, source)
    source.move(target)


@contextmanager
def translate_write_errors(path: PathArgument) -> Iterator[None]:
    """Raise an `OSError` as an `OutputError` that names `path` and has the same `errno`."""
    try:
        yield
    except OutputError:
        raise
    except OSError as error:
        cause = error.strerror or summarize_error(error)
        translated = OutputError(f"cannot write {path} ({cause}); check the path, its permissions and the free space")
        translated.errno = error.errno
        raise translated from error


def normalize_path(path: Path) -> Path:
    """The absolute path without `..`. Links are not resolved, since the user knows files by their names."""
    return Path(os.path.normpath(path.absolute()))


def compute_file_digest(path: Path) -> str | None:
    """Return the first 32 hex digits of a file's SHA-256, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return None


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=2) + "\n").encode())
