"""Decides whether a path may be written. Every command calls it before it loads a model."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from unicodedata import normalize

from slotrae.errors import DataError, OutputError
from slotrae.runtime.files import PathArgument


def check_output_path(path: PathArgument, inputs: Iterable[PathArgument | None] = ()) -> Path:
    """Return `path` if a file may be written there; raise `DataError` or `OutputError` if not. Writes nothing.

    Args:
        path: The file to write. Its parent directories need not exist.
        inputs: The files that the command reads. A directory stands for every existing file below it, and None is
            ignored. Paths that are equal by symbolic link, hard link or case folding are the same file.
    """
    path = Path(path)
    if path.is_dir():
        raise OutputError(f"cannot write {path}: it is a directory; expected a file path")
    check_output_paths([path], _expand_directories(inputs, path.exists()))
    check_output_directory(path.parent)
    return path


def check_output_directory(directory: PathArgument) -> Path:
    """Return `directory` if files can be created in it, or it can be created; raise `OutputError` if not."""
    directory = Path(directory)
    ancestor = next(filter(os.path.lexists, (directory, *directory.absolute().parents)))
    if not ancestor.is_dir():
        raise OutputError(f"cannot write to {directory}: {ancestor} is not a directory; choose another path")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise OutputError(f"cannot write to {directory}: {ancestor} is read-only; choose another path")
    return directory


def check_output_paths(paths: Iterable[Path], input_files: Iterable[PathArgument]) -> None:
    """Raise `DataError` if any of `paths` is one of `input_files`, which are not examined if `paths` is empty."""
    outputs = {identity: path for path in paths for identity in _get_identities(path)}
    for file in input_files if outputs else ():
        for identity in _get_identities(file):
            if identity in outputs:
                raise DataError(f"writing {outputs[identity]} would overwrite an input; choose another output path")


def fold_case(name: str) -> str:
    """Return `name` as it is compared by file systems that ignore case and Unicode normalization."""
    return normalize("NFC", name).casefold()


def _get_identities(path: PathArgument) -> Iterator[str | tuple[int, int]]:
    yield fold_case(os.path.realpath(path))
    try:
        status = Path(path).stat()
    except OSError:
        return
    if status.st_ino:  # some network file systems report 0 for every file
        yield status.st_dev, status.st_ino


def _expand_directories(inputs: Iterable[PathArgument | None], recursive: bool) -> Iterator[PathArgument]:
    visited: set[str] = set()
    for path in filter(None, inputs):
        yield path
        for directory, subdirectories, names in os.walk(path, followlinks=True) if recursive else ():
            if (real_path := os.path.realpath(directory)) in visited:
                subdirectories.clear()
                continue
            visited.add(real_path)
            yield from (Path(directory, name) for name in names)
