"""The names of results. Two sources never share one, in one command or in two."""

import hashlib
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path, PurePath

from slotrae.runtime.manifest import Manifest
from slotrae.runtime.output_policy import fold_case

log = logging.getLogger(__name__)

LABELS_SUFFIX, OVERLAY_SUFFIX, CUTOUT_SUFFIX = ".labels.png", ".overlay.jpg", ".cutout.png"
RECONSTRUCTION_SUFFIX = ".reconstruction.png"
OVERLAY_VIDEO_SUFFIX, FRAMES_SUFFIX = ".overlay.mp4", ".frames"
EDITED_SUFFIX, EDIT_JOB = ".edited", "edit"  # the suffix of the source's format follows
DEMO_FILE, SEARCH_FILE = "demo.png", "search.png"
DISCOVER_JOB, YOLO_DIRECTORY = "discover", "yolo"
SEGMENT_JOB, RECONSTRUCT_JOB, VIDEO_JOB = "segment", "reconstruct", "video"  # the suffixes of their manifest entries
_JOB_BY_SUFFIX = {  # per-image outputs, which are never read as inputs and never replace one
    LABELS_SUFFIX: SEGMENT_JOB,
    OVERLAY_SUFFIX: SEGMENT_JOB,
    CUTOUT_SUFFIX: SEGMENT_JOB,
    RECONSTRUCTION_SUFFIX: RECONSTRUCT_JOB,
}
_TAG = re.compile(r"-[0-9a-f]{8}$")
_MAX_STEM_BYTES = 220  # a file name has at most 255 bytes, with its tag and suffix


def compute_output_stems(sources: Sequence[Path]) -> list[str]:
    """Each source's stem or, where several share one, the stem with a tag of the source's path."""
    stems = [_truncate_stem(source.stem) for source in sources]
    counts = Counter(map(fold_case, stems))
    colliding = [index for index, stem in enumerate(stems) if counts[fold_case(stem)] > 1]
    paths = [sources[index].absolute() for index in colliding]
    root = find_common_root(paths)
    for index, path in zip(colliding, paths, strict=True):
        stems[index] = _add_tag(stems[index], get_relative_name(path, root))
    return stems


def assign_stems(sources: Sequence[Path], manifest: Manifest, job_name: str) -> dict[Path, str]:
    """`compute_output_stems`, but a source keeps its stem in the manifest, and gets a tag if another has that stem."""
    entry_names = defaultdict(list)
    for entry_name in manifest.list_entry_names(job_name):
        entry_names[fold_case(entry_name)].append(entry_name)
    stems = _find_recorded_stems(sources, manifest, job_name)
    assigned = set(map(fold_case, stems.values()))

    def is_available(stem: str, source: Path) -> bool:
        existing_entries = filter(None, map(manifest.read_entry, entry_names.get(fold_case(f"{stem}.{job_name}"), ())))
        return fold_case(stem) not in assigned and all(
            manifest.matches_source(entry, source) for entry in existing_entries
        )

    for source, stem in zip(sources, compute_output_stems(sources), strict=True):
        if source in stems:
            continue
        if not is_available(stem, source):
            base, path = _truncate_stem(source.stem), manifest.encode_source(source)
            tagged = (_add_tag(base, f"{path}/{attempt}") for attempt in count())
            used_stem, stem = stem, next(candidate for candidate in tagged if is_available(candidate, source))
            directory = manifest.output_directory
            log.warning("%s is named %s in %s, where %s belongs to another source", source, stem, directory, used_stem)
        stems[source] = stem
        assigned.add(fold_case(stem))
    return stems


def parse_result_name(name: str) -> tuple[str, str] | None:
    """The stem and the job of a file name such as `cat.labels.png`, or None if no job writes such a name."""
    for suffix, job_name in _JOB_BY_SUFFIX.items():
        if name.endswith(suffix):
            stem = name.removesuffix(suffix)
            return stem.rpartition(".")[0] if suffix == CUTOUT_SUFFIX else stem, job_name  # STEM.SLOT.cutout.png
    return None


def find_common_root(paths: Sequence[PurePath]) -> PurePath | None:
    """The deepest path that contains all the absolute `paths`. None if they are on several Windows drives."""
    candidates = (paths[0], *paths[0].parents) if paths else ()
    return next((root for root in candidates if all(path.is_relative_to(root) for path in paths)), None)


def get_relative_name(path: PurePath, root: PurePath | None) -> str:
    return (path if root is None else path.relative_to(root)).as_posix()


def _find_recorded_stems(sources: Sequence[Path], manifest: Manifest, job_name: str) -> dict[Path, str]:
    """The stems of the sources that have a manifest entry under their current path."""
    base_stems = {_truncate_stem(source.stem) for source in sources}
    stem_by_path = {}
    for entry_name in manifest.list_entry_names(job_name):
        stem = entry_name.removesuffix(f".{job_name}")
        if (stem in base_stems or _TAG.sub("", stem) in base_stems) and (entry := manifest.read_entry(entry_name)):
            stem_by_path[entry.source] = stem
    return {
        source: stem_by_path.pop(path) for source in sources if (path := manifest.encode_source(source)) in stem_by_path
    }


def _add_tag(stem: str, text: str) -> str:
    return f"{stem}-{hashlib.sha256(os.fsencode(text)).hexdigest()[:8]}"


def _truncate_stem(stem: str) -> str:
    while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
        stem = stem[:-1]
    return stem
