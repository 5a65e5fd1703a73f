"""The batch job for images: worker threads decode and write while the calling thread runs the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from slotrae.data.images.reader import read_reduced_image
from slotrae.data.output_names import parse_result_name
from slotrae.data.photos import find_photos, to_paths
from slotrae.data.types import Size
from slotrae.errors import ImageError
from slotrae.model import SlotRAE
from slotrae.pipelines.batch_runner import WORKING_PIXELS, BatchItem, BatchJob, ItemResult
from slotrae.pipelines.output_formats import OutputFormat
from slotrae.pipelines.summaries import SummaryFormat
from slotrae.runtime import compilation, devices, thread_pools
from slotrae.runtime.files import PathArgument
from slotrae.runtime.manifest import Manifest, ResultFiles
from slotrae.runtime.output_policy import fold_case

_MAX_CHUNK_PIXELS = 100_000_000  # bounds the memory of decoded images
_GPU_SECONDS_PER_IMAGE = 0.005  # only to estimate whether compilation pays off


class _DecodedItem(NamedTuple):
    item: BatchItem
    image: Image.Image  # reduced to about `WORKING_PIXELS`
    size: Size  # of the source


class ImageJob(BatchJob):
    """Writes each result of `predict(model, images, flags)` in the `formats` that have no flag or one of `flags`.

    `predict` also gets the flags of earlier commands, whose formats are written again with an image's others.
    """

    source_error_type = ImageError

    def __init__(
        self,
        name: str,
        paths: PathArgument | Sequence[PathArgument],
        predict: Callable[[SlotRAE, list[Image.Image], set[str]], Sequence[Any]],
        formats: Sequence[OutputFormat],
        flags: Iterable[str] = (),
    ) -> None:
        paths = to_paths(paths)
        self.name, self.flags, self._predict = name, frozenset(flags), predict
        self.excluded: dict[Path, str] = {}
        self.sources = find_photos(paths, self.excluded)
        self.roots = [path if path.is_dir() else path.parent for path in paths]
        self.summaries = [entry for entry in formats if isinstance(entry, SummaryFormat)]
        self._file_formats = [entry for entry in formats if not isinstance(entry, SummaryFormat)]

    def list_existing_outputs(self, output_directory: Path, stems: Iterable[str]) -> Iterator[Path]:
        keys = {(fold_case(stem), self.name) for stem in stems}
        yield from (path for path in output_directory.glob("*") if parse_result_name(fold_case(path.name)) in keys)
        yield from filter(Path.exists, (output_directory / summary.file_name for summary in self.summaries))

    def process_items(self, model: SlotRAE, items: Iterable[BatchItem], manifest: Manifest) -> Iterator[ItemResult]:
        if compilation.should_compile(len(self.sources) * _GPU_SECONDS_PER_IMAGE, model.device):
            compilation.compile_blocks(model)
        return thread_pools.map_prefetched(self._finish_item, self._iter_predictions(model, items))

    def _iter_predictions(self, model: SlotRAE, items: Iterable[BatchItem]) -> Iterator[tuple[BatchItem, Any]]:
        """Yield each item with its source size and prediction, or with an exception."""
        chunk_size, chunk = 4 * devices.get_inference_batch_size(model.device), []
        for item, decoded in thread_pools.map_prefetched(self._decode_item, items):
            if isinstance(decoded, Exception):
                yield item, decoded
                continue
            chunk.append(_DecodedItem(item, *decoded))
            pixel_count = sum(image.width * image.height for _, image, _ in chunk)
            if len(chunk) == chunk_size or pixel_count > _MAX_CHUNK_PIXELS:
                yield from self._predict_chunk(model, chunk)
                chunk = []
        if chunk:
            yield from self._predict_chunk(model, chunk)

    def _decode_item(self, item: BatchItem) -> tuple[BatchItem, tuple[Image.Image, Size] | Exception]:
        return item, self.capture_error(read_reduced_image, item.source, WORKING_PIXELS)

    def _predict_chunk(self, model: SlotRAE, chunk: list[_DecodedItem]) -> Iterator[tuple[BatchItem, Any]]:
        flags = {flag for decoded in chunk for flag in decoded.item.flags}
        predictions = self.capture_error(self._predict, model, [decoded.image for decoded in chunk], flags)
        if not isinstance(predictions, Exception):
            for (item, _, size), prediction in zip(chunk, predictions, strict=True):
                yield item, (size, prediction)
        elif len(chunk) == 1:
            yield chunk[0].item, predictions
        else:
            del predictions  # its traceback references the batch's tensors
            for decoded in chunk:  # isolates the image that failed
                yield from self._predict_chunk(model, [decoded])

    def _finish_item(self, result: tuple[BatchItem, Any]) -> ItemResult:
        item, value = result
        return item.source, value if isinstance(value, Exception) else self.capture_error(self._publish, item, *value)

    def _publish(self, item: BatchItem, size: Size, prediction: Any) -> ResultFiles:
        def write_files(directory: Path) -> Iterator[str]:
            for file_format in self._file_formats:
                if file_format.flag is None or file_format.flag in item.flags:
                    for suffix, write in file_format.iter_writers(prediction, size, item.source):
                        write(directory / (name := item.stem + suffix))
                        yield name

        summaries = [summary for summary in self.summaries if summary.flag in item.flags]
        return item.publish(write_files, {summary.flag: summary.build_part(prediction, size) for summary in summaries})
