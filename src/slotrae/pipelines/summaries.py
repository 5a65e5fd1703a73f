"""Files that list every image of an output directory, such as the COCO file. They are built from the manifest."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slotrae.data.output_names import find_common_root, get_relative_name
from slotrae.data.types import Size
from slotrae.errors import DataError
from slotrae.pipelines.predictions import Prediction
from slotrae.runtime.files import compute_file_digest, normalize_path, translate_write_errors
from slotrae.runtime.manifest import Manifest, ResultFiles

log = logging.getLogger(__name__)

Part = dict[str, Any]
"""One image's data for a summary file, as JSON."""
PartReader = Callable[[], Iterable[tuple[str, Part]]]
"""Iterates over each image's name and part. Every call reads them again, so only one is in memory."""


@dataclass(frozen=True)
class SummaryFormat:
    """One file for all images. Each image's part is stored in its manifest entry, so a resumed job has it."""

    file_name: str
    """Relative to the output directory."""
    build_part: Callable[[Prediction, Size], Part]
    write: Callable[[Path, PartReader], None]
    flag: str
    """The parameter that requests the format, and its key in `ManifestEntry.parts`."""

    def mark_outdated(self, manifest: Manifest) -> None:
        """The file stays until the job is complete. The marker is on disk, so that a resumed job sees it."""
        with translate_write_errors(manifest.output_directory):
            self._get_marker_path(manifest).touch()

    def prune_if_outdated(self, manifest: Manifest, job_name: str) -> ResultFiles:
        """Remove the images whose results were replaced without this format, and delete the file if none remains."""
        if not (marker_path := self._get_marker_path(manifest)).exists():
            return ResultFiles([], [])
        result = self._prune_file(manifest, job_name)
        marker_path.unlink(missing_ok=True)
        return result

    def publish_file(
        self,
        manifest: Manifest,
        job_name: str,
        entry_names: Mapping[Path, str],
        fingerprint: str,
        roots: Sequence[Path],
    ) -> ResultFiles:
        """List this command's images, `entry_names`, and those of earlier commands with the same `fingerprint`."""
        path = manifest.output_directory / self.file_name
        earlier, incompatible_count = self._find_earlier_entries(manifest, job_name, entry_names, fingerprint)
        if incompatible_count and manifest.is_own_file(path) and not manifest.overwrite:
            cause = f"it lists {incompatible_count} other image(s) from another model, version or settings"
            return ResultFiles([], [path], f"{cause}; include those in the command, or pass --overwrite")
        sources = earlier | {normalize_path(source): name for source, name in entry_names.items()}
        root = find_common_root([*map(normalize_path, roots), *(source.parent for source in earlier)])
        image_names = {entry_name: get_relative_name(source, root) for source, entry_name in sources.items()}
        result = self._write_file(manifest, job_name, image_names, fingerprint)
        self._get_marker_path(manifest).unlink(missing_ok=True)
        return result

    def _write_file(
        self, manifest: Manifest, job_name: str, image_names: Mapping[str, str], fingerprint: str
    ) -> ResultFiles:
        """`image_names` has each image's name by its entry's name. It is recorded, for `_prune_file`."""

        def read_parts() -> Iterator[tuple[str, Part]]:
            for entry_name, image_name in image_names.items():
                if not ((entry := manifest.read_entry(entry_name)) and self.flag in entry.parts):
                    raise DataError(f"another process modified {manifest.output_directory}; run this job again")
                yield image_name, entry.parts[self.flag]

        record = {"job": job_name, "fingerprint": fingerprint, "images": image_names}
        return manifest.publish_file(self.file_name, lambda path: self.write(path, read_parts), record)

    def _prune_file(self, manifest: Manifest, job_name: str) -> ResultFiles:
        path = manifest.output_directory / self.file_name
        record = entry.parts if (entry := manifest.read_entry(path.name)) else {}
        if record.get("job", job_name) != job_name:
            return ResultFiles([], [])
        if not manifest.is_own_file(path):
            return manifest.discard_entry(path.name)
        entries = ((name, manifest.read_entry(name)) for name in manifest.list_entry_names(job_name))
        fingerprints = {name: entry.fingerprint for name, entry in entries if entry and self.flag in entry.parts}
        if fingerprints and "images" not in record:  # format 1 does not record which images the file lists
            return ResultFiles([], [path], f"it is outdated, but also lists other images; --{self.flag} updates it")
        image_names = {
            entry_name: image_name
            for entry_name, image_name in record.get("images", {}).items()
            if fingerprints.get(entry_name) == record["fingerprint"]
        }
        if not image_names:
            log.info("deleted %s, which is outdated; --%s writes it again", path, self.flag)
            return manifest.discard_entry(path.name)
        if removed_count := len(record["images"]) - len(image_names):
            log.info("removed %d outdated image(s) from %s; --%s lists them again", removed_count, path, self.flag)
        return self._write_file(manifest, job_name, image_names, record["fingerprint"])

    def _find_earlier_entries(
        self, manifest: Manifest, job_name: str, entry_names: Mapping[Path, str], fingerprint: str
    ) -> tuple[dict[Path, str], int]:
        """Return the entries of other, unchanged sources that have this part, and how many more cannot be merged."""
        compatible, incompatible = {}, set()
        own_names = set(entry_names.values())
        other_names = [name for name in manifest.list_entry_names(job_name) if name not in own_names]
        own_sources = {path.parent.resolve() / path.name for path in entry_names} if other_names else set()
        for name in other_names:
            if not ((entry := manifest.read_entry(name)) and self.flag in entry.parts):
                continue
            if (source := manifest.get_source(entry)) is None:  # format 1
                incompatible.add(Path(name))
            elif (
                source.parent.resolve() / source.name in own_sources
                or compute_file_digest(source) != entry.source_digest
            ):
                continue
            elif entry.fingerprint == fingerprint:
                compatible[source] = name
            else:
                incompatible.add(source)
        return compatible, len(incompatible - compatible.keys())

    def _get_marker_path(self, manifest: Manifest) -> Path:
        return manifest.directory / f"{Path(self.file_name).name}.outdated"
