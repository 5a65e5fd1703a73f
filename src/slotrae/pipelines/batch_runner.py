"""The resumable batch runner. It names, reuses, publishes and reports the outputs of image and video jobs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from slotrae.data.output_names import assign_stems
from slotrae.errors import DataError, SlotRAEError, summarize_error
from slotrae.model import SlotRAE
from slotrae.pipelines.summaries import SummaryFormat
from slotrae.runtime import devices, thread_pools
from slotrae.runtime.digests import compute_tensor_digest
from slotrae.runtime.files import PathArgument, compute_file_digest
from slotrae.runtime.manifest import DirectoryWriter, Manifest, ManifestEntry, ResultFiles
from slotrae.runtime.output_policy import check_output_directory, check_output_paths
from slotrae.segmentation.refinement import LAYOUT_SIDE
from slotrae.version import __version__

log = logging.getLogger(__name__)

WORKING_PIXELS = LAYOUT_SIDE**2  # the resolution of `Scene.layout`; a larger source is decoded at a reduced size

ItemResult = tuple[Path, ResultFiles | Exception]
"""A source with its output files, or with the error that it caused."""


@dataclass
class BatchResult:
    """The result of `segment`, `reconstruct` or `edit_directory`.

    Attributes:
        written: Every output file, whether new or reused. A video's frames are listed as their directory.
        skipped: Each image or video that could not be processed, with the reason.
        reused: The images and videos whose outputs were already up to date.
        kept: Files that were not replaced, because slotrae did not write them or they were modified since.
    """

    written: list[Path] = field(default_factory=list)
    skipped: dict[Path, str] = field(default_factory=dict)
    reused: list[Path] = field(default_factory=list)
    kept: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class BatchItem:
    """A source whose outputs are missing or outdated."""

    source: Path
    stem: str
    entry_name: str
    flags: frozenset[str]
    """The optional formats to write."""
    publish: Callable[[DirectoryWriter, dict[str, Any]], ResultFiles]
    """Replaces the source's outputs, given their writer and the source's part of each summary file."""


class BatchJob(ABC):
    """What differs between kinds of source: how they are decoded, passed to the model and written."""

    name: str
    """The suffix of the job's manifest entries."""
    sources: Sequence[Path]
    source_error_type: type[SlotRAEError]
    """The error that skips one source. Any other `SlotRAEError` stops the run."""
    excluded: Mapping[Path, str] = {}
    """The files in `roots` that are not sources, with the reason."""
    roots: Sequence[Path] = ()
    flags: frozenset[str] = frozenset()
    summaries: Sequence[SummaryFormat] = ()

    @abstractmethod
    def list_existing_outputs(self, output_directory: Path, stems: Iterable[str]) -> Iterator[Path]:
        """Yield the files that the job could replace or delete."""

    @abstractmethod
    def process_items(self, model: SlotRAE, items: Iterable[BatchItem], manifest: Manifest) -> Iterator[ItemResult]:
        """Run `model` on `items`, publish their outputs, and yield one result for each."""

    def list_extra_inputs(self, source: Path) -> Sequence[Path]:
        """Return the other files that the outputs of `source` depend on."""
        return ()

    def capture_error[Result](self, function: Callable[..., Result], *arguments: Any) -> Result | Exception:
        """Return an exception that one source can cause. Errors of the settings, the model or the disk are raised."""
        try:
            return function(*arguments)
        except Exception as error:
            if isinstance(error, SlotRAEError) and not isinstance(error, self.source_error_type):
                raise
            return error


class BatchRunner:
    """Runs jobs into one output directory. The constructor checks the paths, before any model is loaded."""

    def __init__(self, jobs: Sequence[BatchJob], output_directory: PathArgument, overwrite: bool = False) -> None:
        self._manifest = Manifest(directory := check_output_directory(output_directory), overwrite)
        self._stems = {job: assign_stems(job.sources, self._manifest, job.name) for job in jobs}
        sources = [source for job in jobs for source in job.sources]
        extra_inputs = [path for job in jobs for source in job.sources for path in job.list_extra_inputs(source)]
        for job, stems in self._stems.items():
            check_output_paths(job.list_existing_outputs(directory, stems.values()), sources + extra_inputs)
        self._result = BatchResult(skipped={path: reason for job in jobs for path, reason in job.excluded.items()})
        for source in sources:  # a directory search excludes videos, which may also be named explicitly
            self._result.skipped.pop(source, None)
        self._source_count, self._failure_count = len(sources), 0

    def get_stems(self, job: BatchJob) -> Mapping[Path, str]:
        """Return the stem of each source's outputs."""
        return self._stems[job]

    def run_jobs(self, model: SlotRAE, settings: Mapping[str, Any], rank: int = 0, world_size: int = 1) -> BatchResult:
        """Process every source that has no outputs for this content, `model` and `settings`.

        `world_size` processes can divide a job without summary files; the result then covers the shard of `rank`.
        """
        fingerprint = compute_fingerprint(model, settings)
        for job in self._stems:
            files: dict[Path, ResultFiles] = {}
            items = self._iter_pending_items(job, job.sources[rank::world_size], fingerprint, files, rank)
            for result in job.process_items(model, items, self._manifest):
                self._record_result(job, result, files)
            self._finish_job(job, fingerprint, files)
        if self._result.reused and world_size == 1:
            log.info("%d of %d inputs were already up to date", len(self._result.reused), self._source_count)
        return self._result

    def _iter_pending_items(
        self, job: BatchJob, sources: Sequence[Path], fingerprint: str, files: dict[Path, ResultFiles], rank: int
    ) -> Iterator[BatchItem]:
        """Yield the `sources` that need processing, and add the outputs of the others to `files`."""
        states = thread_pools.map_prefetched(partial(job.capture_error, self._check_source, job, fingerprint), sources)
        progress = tqdm(states, total=len(sources), unit="file", leave=False, delay=1, position=rank)
        for source, state in zip(sources, progress, strict=True):
            if isinstance(state, BatchItem):
                yield state
                continue
            self._record_result(job, (source, state), files)
            if source in files:
                self._result.reused.append(source)

    def _check_source(self, job: BatchJob, fingerprint: str, source: Path) -> BatchItem | ResultFiles:
        """Return the source's outputs if they are up to date, and otherwise the item to process."""
        manifest, entry_name, flags = self._manifest, self._get_entry_name(job, source), job.flags
        key = f"{compute_file_digest(source)}-{fingerprint}"
        key += "".join(f"-{compute_file_digest(path)}" for path in job.list_extra_inputs(source))
        if (previous := manifest.read_entry(entry_name)) and previous.key == key:
            if flags <= previous.parts.keys() and (files := manifest.reuse_results(entry_name, previous, source)):
                return files
            flags = flags.union(previous.parts)  # requesting one more format must not delete the others

        def publish(write_files: DirectoryWriter, parts: dict[str, Any]) -> ResultFiles:
            if (replaced := manifest.read_entry(entry_name)) and replaced.key != key:
                for summary in job.summaries:
                    if summary.flag in replaced.parts:
                        summary.mark_outdated(manifest)
            entry = ManifestEntry(key, manifest.encode_source(source), dict.fromkeys(sorted(flags)) | parts)
            return manifest.publish_files(entry_name, entry, write_files)

        return BatchItem(source, self._stems[job][source], entry_name, flags, publish)

    def _get_entry_name(self, job: BatchJob, source: Path) -> str:
        return f"{self._stems[job][source]}.{job.name}"

    def _record_result(self, job: BatchJob, result: ItemResult, files: dict[Path, ResultFiles]) -> None:
        """Add a source to `files`, or skip it. If every source has failed, raise: the cause may be the job itself."""
        source, value = result
        if not isinstance(value, Exception):
            files[source] = value
            return
        is_source_error = isinstance(value, job.source_error_type)
        reason = summarize_error(value) if is_source_error else f"{type(value).__name__}: {summarize_error(value)}"
        reason = reason if str(source) in reason else f"{source} cannot be processed ({reason})"
        self._result.skipped[source] = reason
        self._failure_count += 1
        if self._failure_count < self._source_count:
            log.warning("skipped: %s", reason)
        elif not is_source_error:
            raise value
        elif self._source_count == 1:
            raise job.source_error_type(reason) from None
        else:
            raise DataError(f"none of the {self._source_count} inputs can be read: {reason}")

    def _finish_job(self, job: BatchJob, fingerprint: str, files: Mapping[Path, ResultFiles]) -> None:
        """Report the outputs in source order, and update the summary files."""
        manifest, directory = self._manifest, self._manifest.output_directory
        entry_names = {source: self._get_entry_name(job, source) for source in job.sources if source in files}
        for source in entry_names:
            top_level = (path if path.parent == directory else path.parent for path in files[source].written)
            report_files(self._result, files[source]._replace(written=list(dict.fromkeys(top_level))))
        for summary in job.summaries:
            if summary.flag in job.flags:
                report_files(
                    self._result, summary.publish_file(manifest, job.name, entry_names, fingerprint, job.roots)
                )
            else:
                report_files(self._result, summary.prune_if_outdated(manifest, job.name))


def report_files(result: BatchResult, files: ResultFiles) -> None:
    """Add `files` to `result`, and warn of those that were kept."""
    result.written += files.written
    result.kept += files.kept
    for path in files.kept:
        log.warning("kept %s: %s", path, files.reason)


def compute_fingerprint(model: SlotRAE, settings: Mapping[str, Any]) -> str:
    """Return the digest of everything but the source that affects an output."""
    # A published decoder is loaded on first use, so its name in the config, or its local file, identifies it.
    decoder_file = model.config.pixel_decoder.weights
    decoder_digest = compute_file_digest(Path(decoder_file)) if decoder_file else None
    inputs = (__version__, model.config, decoder_digest, devices.get_precision(model.device), sorted(settings.items()))
    return compute_tensor_digest(model.get_weights().values(), repr(inputs).encode())[:32]
