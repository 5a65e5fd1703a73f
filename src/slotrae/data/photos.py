"""Finds and reads the images under given paths."""

import logging
import mimetypes
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from slotrae.data.images.reader import read_image
from slotrae.data.output_names import (
    DEMO_FILE,
    FRAMES_SUFFIX,
    LABELS_SUFFIX,
    OVERLAY_VIDEO_SUFFIX,
    SEARCH_FILE,
    VIDEO_JOB,
    YOLO_DIRECTORY,
    parse_result_name,
)
from slotrae.errors import DataError, ImageError
from slotrae.runtime.files import PathArgument
from slotrae.runtime.manifest import MANIFEST_DIRECTORY, Manifest
from slotrae.runtime.thread_pools import map_prefetched

log = logging.getLogger(__name__)


IMAGE_EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
    | {".avif", ".heic", ".heif", ".hif", ".mpo", ".apng", ".pjpeg", ".dib", ".pbm", ".pnm", ".qoi", ".pcx", ".tga"}
    | {".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx", ".psd", ".dds", ".sgi", ".ico"}
)
# Most camera RAW files are TIFF containers, of which Pillow would read the thumbnail.
_UNSUPPORTED_EXTENSIONS = frozenset(
    {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw", ".nef"}
    | {".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f", ".gpr"}
    | {".jxl", ".jxr", ".wdp", ".exr", ".hdr", ".pfm", ".pam", ".psb", ".xcf", ".kra", ".ora", ".svg", ".svgz", ".eps"}
    | {".dcm", ".fits", ".fit", ".bpg", ".heics", ".avifs", ".icns", ".svs", ".ndpi"}
)
VIDEO_EXTENSIONS = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
    | {".wmv", ".flv", ".ogv"}
)
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0cjP")
RUN_FILE, RUN_PLOT_FILE, RUN_SHEETS_DIRECTORY = "run.json", "loss.png", "sheets"
_SYSTEM_DIRECTORIES = ("@eaDir", "$RECYCLE.BIN")  # a Synology's thumbnails, and what Windows deleted
_MAX_NAMES_IN_WARNING = 5


def to_paths(paths: PathArgument | Sequence[PathArgument]) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_EXTENSIONS and not path.is_dir()


def find_photos(paths: PathArgument | Sequence[PathArgument], skipped: dict[Path, str] | None = None) -> list[Path]:
    """List image files, each once. Directories are searched recursively, except for slotrae's own results.

    Args:
        paths: One or more files or directories.
        skipped: Receives the reason for each image in a directory that is not returned, such as a RAW file.

    Returns:
        The files in the order of `paths`, sorted within each directory.

    Raises:
        DataError: `paths` is empty, or one of them is missing, a video, or a directory without images.
    """
    excluded: dict[Path, str] = {}
    found: dict[Path, Path] = {}
    for path in to_paths(paths):
        if not path.exists():
            raise DataError(f"{path} does not exist; check the path")
        if is_video(path):
            raise DataError(f"{path} is a video, which only `segment` takes; expected images")
        files = sorted(_walk_directory(path, excluded)) if path.is_dir() else [path]
        if not files and (video := next(filter(is_video, sorted(path.iterdir())), None)):
            raise DataError(f"{path} holds no images; `segment` takes a video by its own name, such as {video}")
        if not files:
            _log_excluded(excluded)
            raise DataError(f"{path} holds no images; expected a directory with JPEG, PNG, WebP or TIFF files")
        for file in files:
            found.setdefault(file.parent.resolve() / file.name, file)
    if not found:
        raise DataError("paths is empty; expected at least one file or directory")
    excluded = {path: reason for path, reason in excluded.items() if path.parent.resolve() / path.name not in found}
    _log_excluded(excluded)
    if skipped is not None:
        skipped.update({path: f"{path}: {reason}" for path, reason in excluded.items()})
    return list(found.values())


def read_images(
    paths: Sequence[Path], skipped: dict[Path, str], at_least: int | None = None
) -> Iterator[tuple[Path, Image.Image]]:
    """Decode `paths` in worker threads, and skip unreadable files as `iter_readable` does."""
    return iter_readable(lambda path: read_image(path, at_least), paths, skipped)


def iter_readable[Read](
    read: Callable[[Path], Read], paths: Sequence[Path], skipped: dict[Path, str]
) -> Iterator[tuple[Path, Read]]:
    """Map `read` over `paths` in worker threads. Each `ImageError` goes to `skipped`, unless all paths fail."""

    def try_read(path: Path) -> Read | ImageError:
        try:
            return read(path)
        except ImageError as error:
            return error

    failure_count = 0
    for path, result in zip(paths, map_prefetched(try_read, paths), strict=True):
        if not isinstance(result, ImageError):
            yield path, result
            continue
        skipped[path] = str(result)
        failure_count += 1
        if failure_count == len(paths):
            raise result if len(paths) == 1 else DataError(f"none of the {len(paths)} images can be read: {result}")
        log.warning("skipped: %s", result)


def _walk_directory(root: Path, excluded: dict[Path, str]) -> Iterator[Path]:
    """Omits hidden directories and slotrae's own results, which may lie among the images."""

    def exclude_directory(error: OSError) -> None:
        excluded[Path(error.filename)] = f"cannot list the directory ({error.strerror})"

    visited: set[Path] = set()
    for directory_name, subdirectories, names in os.walk(root, onerror=exclude_directory, followlinks=True):
        directory = Path(directory_name)
        if (real_path := directory.resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        ignored = (
            (*_SYSTEM_DIRECTORIES, RUN_PLOT_FILE, RUN_SHEETS_DIRECTORY) if RUN_FILE in names else _SYSTEM_DIRECTORIES
        )
        if YOLO_DIRECTORY in subdirectories and (directory / MANIFEST_DIRECTORY / YOLO_DIRECTORY).exists():
            subdirectories.remove(YOLO_DIRECTORY)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(".") and name not in ignored)
        for name in sorted(names):
            # `._NAME` is macOS metadata, and `.partial-` an atomic write in progress.
            if name in ignored or name.startswith(("._", ".partial-")) or _is_recorded_result(path := directory / name):
                continue
            if path.suffix.lower() not in IMAGE_EXTENSIONS:
                if reason := _describe_unsupported(path):
                    excluded[path] = reason
            elif name.startswith("."):
                excluded[path] = "hidden file; pass its path to read it"
            elif parse_result_name(name):
                excluded[path] = "named like a result of slotrae; pass its path to read it"
            else:
                yield path


def _is_recorded_result(path: Path) -> bool:
    directory = path.parent
    if path.name in (DEMO_FILE, SEARCH_FILE):
        return Manifest(directory).is_own_file(path)
    if path.name.endswith(OVERLAY_VIDEO_SUFFIX):
        entry = f"{path.name.removesuffix(OVERLAY_VIDEO_SUFFIX)}.{VIDEO_JOB}"
    elif path.name.endswith(LABELS_SUFFIX) and directory.suffix == FRAMES_SUFFIX:
        directory, entry = directory.parent, f"{directory.stem}.{VIDEO_JOB}"
    elif parsed := parse_result_name(path.name):
        entry = ".".join(parsed)
    else:
        return False
    return (directory / MANIFEST_DIRECTORY / entry).exists()


def _describe_unsupported(path: Path) -> str | None:
    """Why a file without one of `IMAGE_EXTENSIONS` is not read; None if it is neither an image nor a video."""
    suffix, media_type = path.suffix.lower(), mimetypes.guess_file_type(path)[0] or ""
    if suffix in _UNSUPPORTED_EXTENSIONS or media_type.startswith("image/"):
        return f"unsupported image format {suffix}; convert it to PNG, JPEG or TIFF"
    if suffix in VIDEO_EXTENSIONS:
        return "video; pass its path to `segment` to read it"
    if _has_image_signature(path):
        return "image without an image extension; rename it, or pass its path to read it"
    return None


def _has_image_signature(path: Path) -> bool:
    try:
        if not path.is_file():  # opening a named pipe would block
            return False
        with path.open("rb") as file:
            header = file.read(12)
    except OSError:
        return False
    is_tagged = header[4:] in (b"ftypavif", b"ftypheic", b"ftypheix", b"ftypmif1") or header[8:] == b"WEBP"
    return is_tagged or header.startswith(_IMAGE_SIGNATURES)


def _log_excluded(excluded: dict[Path, str]) -> None:
    """One line for each reason, since a camera's directory may have a RAW file for every JPEG."""
    by_reason = defaultdict(list)
    for path, reason in excluded.items():
        by_reason[reason].append(str(path))
    for reason, names in by_reason.items():
        remainder = f" and {len(names) - _MAX_NAMES_IN_WARNING} more" if len(names) > _MAX_NAMES_IN_WARNING else ""
        log.warning("skipped: %s%s: %s", ", ".join(names[:_MAX_NAMES_IN_WARNING]), remainder, reason)
