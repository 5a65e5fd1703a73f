"""The images of a training run, from files, shards or a data set, each identified by a digest of its content."""

import hashlib
import io
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from threading import Lock

from PIL import Image
from tqdm import tqdm

from slotrae.data.datasets import MapDataset, get_image_source, get_sample, is_dataset, read_sample_image
from slotrae.data.images.reader import read_image
from slotrae.data.photos import find_photos
from slotrae.data.shards import ShardMember, find_files_or_shard_members
from slotrae.errors import DataError, ImageError
from slotrae.runtime.files import PathArgument
from slotrae.runtime.thread_pools import map_prefetched

log = logging.getLogger(__name__)

# PyTorch never calls `__getitem__` from two threads, so the data sets of all other modules are read under a lock.
_THREAD_SAFE_MODULES = ("datasets.arrow_dataset", "torchvision.datasets.folder")
_UNREADABLE = b""  # the digest of an image whose content cannot be read


@dataclass(frozen=True, slots=True)
class DatasetImage:
    """The image of `dataset[index]`. The sample's other fields are never returned."""

    dataset: MapDataset
    index: int
    lock: AbstractContextManager[object]

    def __str__(self) -> str:
        return f"data[{self.index}]"

    def read_content(self) -> bytes | Image.Image:
        """The encoded file if the sample has one, so that it has the same digest as in a directory; else the image."""
        with self.lock:
            sample = get_sample(self.dataset, self.index)
            source = get_image_source(sample, self.index)
            if isinstance(source, io.BytesIO):
                return source.getvalue()
            if not isinstance(source, str | PathLike):
                return read_sample_image(sample, self.index)
        return Path(source).read_bytes()


TrainingImage = Path | ShardMember | DatasetImage
TrainingData = PathArgument | Sequence[PathArgument] | MapDataset


def find_training_images(data: TrainingData) -> Sequence[TrainingImage]:
    """List the images of `train`'s `data` argument, without reading them."""
    if isinstance(data, str | PathLike):
        return find_files_or_shard_members(Path(data))
    if not is_dataset(data):
        return find_photos(data)
    lock = nullcontext() if type(data).__module__ in _THREAD_SAFE_MODULES else Lock()
    return [DatasetImage(data, index, lock) for index in range(len(data))]


def read_verified_image(source: TrainingImage, digest: bytes, at_least: int) -> Image.Image:
    """Decode `source` as `read_image` does. Raises DataError if its content no longer has `digest`."""
    content, actual_digest = _read_content(source)
    if actual_digest != digest and isinstance(source, DatasetImage):
        raise DataError(
            f"{source} returned different images on two reads; expected a deterministic data set. Remove its random "
            "transforms: train applies its own seeded crops and flips, so that a run can resume and cache features"
        )
    if actual_digest != digest:
        raise DataError(
            f"{source} was changed or deleted during the run; restore it and repeat the command, "
            "or train into a new directory"
        )
    if isinstance(content, ImageError):
        raise content
    try:
        return read_image(io.BytesIO(content), at_least) if isinstance(content, bytes) else content
    except ImageError as error:
        raise ImageError(f"{source}: {error}") from error


def compute_image_digests(sources: Sequence[TrainingImage], quiet: bool = False) -> list[bytes]:
    return _map_with_progress(lambda source: _read_content(source)[1], sources, "reading images", quiet)


def compute_dataset_fingerprint(digests: Sequence[bytes]) -> str:
    """Identifies the images' contents in order, so it is unchanged by copying them elsewhere or into shards."""
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def find_decode_errors(images: Sequence[tuple[TrainingImage, bytes]], quiet: bool = False) -> list[str | None]:
    """For each image and its digest, the reason why it cannot be decoded, or None."""

    def find_error(image: tuple[TrainingImage, bytes]) -> str | None:
        try:
            read_verified_image(*image, at_least=16)
        except ImageError as error:
            return str(error)
        return None

    return _map_with_progress(find_error, images, "checking images", quiet)


def report_unreadable_indices(errors: Sequence[str | None]) -> list[int]:
    """Log the `errors` of `find_decode_errors`, and return the indices of the images that have one."""
    if all(errors):
        raise DataError(f"none of the {len(errors)} images can be read: {errors[-1]}")
    for error in filter(None, errors):
        log.warning("skipped: %s", error)
    return [index for index, error in enumerate(errors) if error]


def _read_content(source: TrainingImage) -> tuple[bytes | Image.Image | ImageError, bytes]:
    """The content of `source`, or the error from reading it, and the digest."""
    try:
        content = source.read_content() if isinstance(source, DatasetImage) else source.read_bytes()
    except ImageError as error:
        return error, _UNREADABLE
    except OSError as error:
        return ImageError(f"cannot read {source} ({error})"), _UNREADABLE
    data = content if isinstance(content, bytes) else repr(content.size).encode() + content.tobytes()
    return content, hashlib.sha256(data).digest()


def _map_with_progress[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str, quiet: bool
) -> list[Result]:
    return list(tqdm(map_prefetched(function, items), description, len(items), leave=False, delay=1, disable=quiet))
