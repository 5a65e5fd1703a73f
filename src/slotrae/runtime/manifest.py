"""The job records of an output directory: which files slotrae wrote there, and from which source."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from slotrae.errors import DataError
from slotrae.runtime.files import (
    atomic_write,
    compute_file_digest,
    normalize_path,
    replace_file,
    translate_write_errors,
)

FORMAT_VERSION = 2
MANIFEST_DIRECTORY = ".slotrae"
_FORMAT_1_SUMMARY_JOB = "segment"  # the only job that wrote summary files then

FileWriter = Callable[[Path], object]
DirectoryWriter = Callable[[Path], Iterable[str]]
"""Writes files into a directory, and returns their paths relative to it."""


@dataclass(frozen=True)
class ManifestEntry:
    key: str
    """`SOURCE-FINGERPRINT`: the digests of the source's content, and of all else that affects the result."""
    source: str | None = None
    """The source's path from the output directory. None in format 1, and for a file that has several sources."""
    parts: dict[str, Any] = field(default_factory=dict)
    """The optional outputs that were requested, each with this source's data for a summary file."""
    files: dict[str, str | None] = field(default_factory=dict)
    """Each result's digest, by its path in the output directory."""
    superseded: dict[str, str | None] = field(default_factory=dict)
    """Likewise for the old results while they are being replaced, so that they are recognized after a crash."""

    @property
    def source_digest(self) -> str:
        return self.key.partition("-")[0]

    @property
    def fingerprint(self) -> str:
        return self.key.partition("-")[2]


class ResultFiles(NamedTuple):
    written: list[Path]
    kept: list[Path]
    """Existing files that were left as they are."""
    reason: str = "it was modified, or slotrae did not write it; --overwrite replaces results"
    """Why they were kept."""


class Manifest:
    """Each entry is a separate file, so that jobs on different sources can share an output directory."""

    def __init__(self, output_directory: Path, overwrite: bool = False) -> None:
        self.output_directory, self.overwrite = output_directory, overwrite
        self.directory = output_directory / MANIFEST_DIRECTORY
        self._real_output_directory = Path(os.path.realpath(output_directory))

    def list_entry_names(self, job_name: str) -> list[str]:
        return sorted(path.name for path in self.directory.glob(f"*.{job_name}"))

    def read_entry(self, entry_name: str) -> ManifestEntry | None:
        """None also for an entry that is corrupt or of an unknown format. Its files then count as the user's."""
        try:
            data = json.loads((self.directory / entry_name).read_bytes())
            if data["format_version"] not in (1, FORMAT_VERSION):
                return None
            files, superseded, source = dict(data["files"]), dict(data.get("superseded", {})), data.get("source")
            # The listed files may be deleted, so they must be inside the output directory.
            if any(path.anchor or ".." in path.parts for path in map(PurePath, files | superseded)):
                return None
            return ManifestEntry(
                str(data["key"]), str(source) if source else None, dict(data["parts"]), files, superseded
            )
        except OSError, ValueError, KeyError, TypeError:
            return None

    def encode_source(self, source: Path) -> str:
        """A relative path stays valid if a project is moved, and does not reveal the user's home directory."""
        path = normalize_path(source)
        same_drive = path.anchor == self._real_output_directory.anchor
        return (path.relative_to(self._real_output_directory, walk_up=True) if same_drive else path).as_posix()

    def get_source(self, entry: ManifestEntry) -> Path | None:
        return None if entry.source is None else normalize_path(self._real_output_directory / entry.source)

    def matches_source(self, entry: ManifestEntry, source: Path) -> bool:
        """Whether `entry` is about `source`: by path or, if the recorded path does not exist, by content."""
        if (recorded := self.get_source(entry)) is not None and recorded.exists():
            return source.exists() and recorded.samefile(source)
        return entry.source == self.encode_source(source) or entry.source_digest == compute_file_digest(source)

    def is_own_file(self, path: Path) -> bool:
        """Whether slotrae wrote a file that is entered under its own name, and it is unchanged."""
        entry = self.read_entry(path.name)
        return entry is not None and any(
            self.output_directory / name == path and _is_unmodified(entry, name, path, compute_file_digest(path))
            for name in entry.files
        )

    def reuse_results(self, entry_name: str, entry: ManifestEntry, source: Path) -> ResultFiles | None:
        """Return the entry's files, or None if any must be rewritten. The path of a moved `source` is updated."""
        if entry.superseded:
            return None
        result = ResultFiles([], [])
        for name, expected in entry.files.items():
            if (digest := compute_file_digest(path := self.output_directory / name)) == expected:
                result.written.append(path)
            elif self.overwrite or not os.path.lexists(path) or _is_unmodified(entry, name, path, digest):
                return None
            else:
                result.kept.append(path)
        if entry.source != (encoded_source := self.encode_source(source)):
            self._write_entry(entry_name, replace(entry, source=encoded_source))
        return result

    def discard_entry(self, entry_name: str) -> ResultFiles:
        """Delete an entry and its files, except those that the user has modified."""
        with translate_write_errors(self.output_directory):
            result = self._commit_files(entry_name, ManifestEntry(""), self.directory)
            (self.directory / entry_name).unlink()
        return result

    def publish_file(self, name: str, write: FileWriter, record: dict[str, Any] | None = None) -> ResultFiles:
        """`publish_files` for one file that has several sources, and is entered under its own name.

        `record` becomes the entry's `parts`. Its `job` owns the file, which other jobs replace only with `overwrite`.
        """
        path, record = self.output_directory / name, record or {}
        if "job" in record and not self.overwrite and path.exists() and (previous := self.read_entry(path.name)):
            owner = previous.parts.get("job", _FORMAT_1_SUMMARY_JOB)
            if owner != record["job"]:
                return ResultFiles([], [path], f"`{owner}` wrote it; choose another --out, or pass --overwrite")

        def write_file(directory: Path) -> list[str]:
            (directory / name).parent.mkdir(exist_ok=True)
            write(directory / name)
            return [name]

        return self.publish_files(path.name, ManifestEntry("", parts=record), write_file)

    def publish_files(self, entry_name: str, entry: ManifestEntry, write_files: DirectoryWriter) -> ResultFiles:
        """Run `write_files` in a private staging directory, then replace the entry's previous results with them."""
        tag = hashlib.sha256(os.fsencode(f"{entry_name}/{entry.source}")).hexdigest()[:16]
        staging_directory = self.directory / f"partial-{tag}"  # a fixed name, so a rerun cleans up after a crash
        shutil.rmtree(staging_directory, ignore_errors=True)
        with translate_write_errors(self.output_directory):
            staging_directory.mkdir(0o700, parents=True)
            try:
                files = {name: compute_file_digest(staging_directory / name) for name in write_files(staging_directory)}
                entry = replace(entry, files=files)
                # Only the main thread gets KeyboardInterrupt, so Ctrl-C and SIGTERM cannot mix old and new files.
                with ThreadPoolExecutor(1) as pool:
                    return pool.submit(self._commit_files, entry_name, entry, staging_directory).result()
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)

    def _commit_files(self, entry_name: str, entry: ManifestEntry, staging_directory: Path) -> ResultFiles:
        previous = self.read_entry(entry_name) or ManifestEntry("")
        source = self.get_source(entry)
        if previous.source and source and not self.matches_source(previous, source):
            raise DataError(f"another job wrote {entry_name} in {self.directory} meanwhile; run this one again")
        result, superseded = ResultFiles([], []), {}
        for name in entry.files | previous.files | previous.superseded:
            if not os.path.lexists(path := self.output_directory / name):
                continue
            if _is_unmodified(previous, name, path, digest := compute_file_digest(path)):
                superseded[name] = digest
            elif name not in entry.files or not (self.overwrite or digest == entry.files[name]):
                result.kept.append(path)

        self._write_entry(entry_name, replace(entry, superseded=superseded))  # first, so no result is ever unrecorded
        kept = set(result.kept)
        for name in entry.files:
            if (path := self.output_directory / name) not in kept:
                path.parent.mkdir(parents=True, exist_ok=True)
                if not (path.exists() and path.samefile(staging_directory / name)):  # two hard links to one file
                    replace_file(staging_directory / name, path)
                result.written.append(path)
        for name in superseded.keys() - entry.files.keys():
            (self.output_directory / name).unlink(missing_ok=True)
        if superseded:
            self._write_entry(entry_name, entry)
        return result

    def _write_entry(self, entry_name: str, entry: ManifestEntry) -> None:
        with atomic_write(self.directory / entry_name, durable=False) as temporary_path:
            temporary_path.write_text(json.dumps({"format_version": FORMAT_VERSION, **vars(entry)}))


def _is_unmodified(entry: ManifestEntry, name: str, path: Path, digest: str | None) -> bool:
    """Results are not fsynced, so a power failure can leave one empty. Replacing that loses nothing.

    The exception is a YOLO label file, which a user empties to delete its labels.
    """
    expected = {files[name] for files in (entry.files, entry.superseded) if name in files}
    return bool(digest and expected) and (digest in expected or (path.stat().st_size == 0 and path.suffix != ".txt"))
