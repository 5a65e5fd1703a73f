"""The batch job for videos: an overlay video and a label map per frame, in constant memory."""

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from slotrae.data.output_names import FRAMES_SUFFIX, LABELS_SUFFIX, OVERLAY_VIDEO_SUFFIX, VIDEO_JOB
from slotrae.data.video import Frame, import_pyav, open_video_writer, read_frames
from slotrae.errors import DataError, ImageError
from slotrae.model import SlotRAE
from slotrae.pipelines.batch_runner import WORKING_PIXELS, BatchItem, BatchJob, ItemResult
from slotrae.pipelines.output_formats import write_labels
from slotrae.runtime.manifest import Manifest, ResultFiles
from slotrae.runtime.output_policy import check_output_directory
from slotrae.tracking import Tracker

FRAME_INDEX_FILE = "frames.csv"


class VideoJob(BatchJob):
    """Segments each video with a new `Tracker(model, **settings)`."""

    name, source_error_type = VIDEO_JOB, DataError

    def __init__(self, paths: Sequence[Path], settings: Mapping[str, Any]) -> None:
        self.sources = list({path.parent.resolve() / path.name: path for path in paths}.values())
        self._settings = settings
        for path in self.sources:
            if not path.is_file():
                raise DataError(f"{path} does not exist; expected the path of a local video file")
        import_pyav()  # reports a missing extra before the model is loaded

    def list_existing_outputs(self, output_directory: Path, stems: Iterable[str]) -> Iterator[Path]:
        for stem in stems:
            overlay_path, frames_directory = _get_output_paths(output_directory, stem)
            yield from (overlay_path, *check_output_directory(frames_directory).glob("*"))

    def process_items(self, model: SlotRAE, items: Iterable[BatchItem], manifest: Manifest) -> Iterator[ItemResult]:
        for item in items:
            yield item.source, self.capture_error(self._process_video, Tracker(model, **self._settings), item, manifest)

    def _process_video(self, tracker: Tracker, item: BatchItem, manifest: Manifest) -> ResultFiles:
        _, frames_directory = paths = _get_output_paths(manifest.output_directory, item.stem)
        may_replace = manifest.overwrite or manifest.read_entry(item.entry_name)
        if not may_replace and (frames_directory / FRAME_INDEX_FILE).exists():  # new frames would mix with unknown ones
            reason = f"it has no job record, so {item.source} was not processed; --overwrite replaces it"
            return ResultFiles([], list(filter(Path.exists, paths)), reason)
        frames = read_frames(item.source, WORKING_PIXELS)
        first_frame = next(frames)  # an unreadable video fails here, before any directory is created
        return item.publish(partial(_write_outputs, tracker, item, first_frame, frames), {})


def _get_output_paths(directory: Path, stem: str) -> tuple[Path, Path]:
    return directory / f"{stem}{OVERLAY_VIDEO_SUFFIX}", directory / f"{stem}{FRAMES_SUFFIX}"


def _write_outputs(
    tracker: Tracker, item: BatchItem, first_frame: Frame, other_frames: Iterable[Frame], directory: Path
) -> list[str]:
    """Write a video's outputs to `directory`, and return their paths relative to it."""
    overlay_path, frames_directory = _get_output_paths(directory, item.stem)
    frames_directory.mkdir()
    frames = tqdm(chain([first_frame], other_frames), item.source.name, unit="frame", leave=False, delay=1)
    names = []
    with (
        open_video_writer(overlay_path, first_frame.picture.size, first_frame.rate) as add_frame,
        (frames_directory / FRAME_INDEX_FILE).open("w", newline="") as index_file,
    ):
        index_writer = csv.writer(index_file)
        index_writer.writerow(["labels", "seconds", "shot", "slots"])
        for index, frame in enumerate(frames):
            try:
                scene = tracker.step(frame.picture)
            except ImageError as error:
                raise DataError(f"frame {index} of {item.source} cannot be processed ({error})") from None
            names.append(name := f"{index:06d}{LABELS_SUFFIX}")
            write_labels(scene, frame.size, frames_directory / name)
            add_frame(scene.overlay(), frame.time)
            index_writer.writerow([name, f"{frame.time:.4f}", tracker.shot, " ".join(map(str, scene.numbers))])
    return [overlay_path.name, *(f"{frames_directory.name}/{name}" for name in (*names, FRAME_INDEX_FILE))]
