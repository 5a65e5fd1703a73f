"""Images inside WebDataset shards. A plain tar file allows random access, so nothing is extracted or streamed."""

import logging
import re
import tarfile
from enum import IntEnum, auto
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from braceexpand import braceexpand

from slotrae.data.photos import IMAGE_EXTENSIONS, find_photos
from slotrae.errors import DataError, summarize_error

log = logging.getLogger(__name__)

_SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz")  # compressed ones are recognised only to be rejected
_LABEL_PATTERN = re.compile("mask|seg|label|annot|depth|instance|panoptic|semantic|target")
_FIELDS_PATTERN = re.compile(r"(\.[A-Za-z][^.]*)+\Z")


class _Rank(IntEnum):
    """How likely a member is to be a label, from least to most."""

    IMAGE = auto()
    PNG = auto()  # 0001.png, usually the mask if there is a 0001.jpg
    PNG_FIELD = auto()  # 0001.gt.png
    LABEL_JPEG = auto()  # my.segway.jpg, an image unless its sample has another
    LABEL = auto()  # 0001.mask.png, never an image


class ShardMember(NamedTuple):
    shard: Path
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.name} in {self.shard}"

    def read_bytes(self) -> bytes:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def find_files_or_shard_members(path: Path) -> list[Path] | list[ShardMember]:
    """The images of a directory, or of shards: one, a directory of them, or a pattern like `train-{000..127}.tar`."""
    if path.is_dir():
        try:
            images = find_photos(path)
        except DataError:
            if not (shards := sorted(filter(_is_shard, path.rglob("*")))):
                raise
        else:
            if any(map(_is_shard, path.glob("*.tar"))):
                log.warning("%s holds images, so its .tar files are ignored; pass a brace pattern to use them", path)
            return images
    elif _is_shard(path) or ("{" in str(path) and not path.exists()):
        shards = [path] if path.exists() else _expand_pattern(str(path))
    else:
        return find_photos(path)
    if not (members := _drop_labels([member for shard in shards for member in _index_shard(shard)])):
        raise DataError(f"the shards of {path} hold no images; a sample needs a member such as 0001.jpg")
    return members


def _is_shard(path: Path) -> bool:
    return path.name.lower().endswith(_SHARD_SUFFIXES) and not path.name.startswith(".")


def _expand_pattern(pattern: str) -> list[Path]:
    shards = []
    try:
        for shard in map(Path, braceexpand(pattern, escape=False)):
            if not shard.is_file():
                raise DataError(f"{shard} does not exist; check the path. Shards must be local files")
            shards.append(shard)
    except ValueError:
        raise DataError(
            f"the braces in {pattern} are unbalanced; expected a pattern such as train-{{000..127}}.tar"
        ) from None
    return shards


def _index_shard(shard: Path) -> list[ShardMember]:
    """Every member with an image extension, in order."""
    try:
        with shard.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = [
                ShardMember(shard, entry.name, entry.offset_data, entry.size)
                for entry in archive
                if entry.isreg() and _is_image_name(PurePosixPath(entry.name))
            ]
            file.seek(archive.offset)  # tarfile treats a truncated or corrupt header as the end
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end-of-archive marker")
    except tarfile.TarError as error:
        raise DataError(
            f"{shard} is not a complete tar file ({summarize_error(error)}); download it again, or gunzip it"
        ) from None
    except OSError as error:
        raise DataError(f"cannot read {shard} ({error.strerror}); check the path and its permissions") from error
    return members


def _is_image_name(name: PurePosixPath) -> bool:
    return name.suffix.lower() in IMAGE_EXTENSIONS and not name.name.startswith(".")


def _drop_labels(members: list[ShardMember]) -> list[ShardMember]:
    """Keep the images that rank best among those with the same shard and sample key. The others are labels."""
    ranked = [((member.shard, key), rank) for member in members for key, rank in [_parse_name(member.name)]]
    best_ranks: dict[tuple[Path, str], _Rank] = {}
    for sample, rank in ranked:
        best_ranks[sample] = min(rank, best_ranks.get(sample, _Rank.LABEL_JPEG))
    images: list[ShardMember] = []
    labels: list[ShardMember] = []
    for member, (sample, rank) in zip(members, ranked, strict=True):
        (images if rank == best_ranks[sample] else labels).append(member)
    if labels:
        log.warning("%d image(s) in the shards are treated as labels and ignored, such as %s", len(labels), labels[0])
    return images


def _parse_name(name: str) -> tuple[str, _Rank]:
    """The sample key and rank of a member. Only dotted parts that start with a letter are fields, so a date is not."""
    path = PurePosixPath(name)
    key = _FIELDS_PATTERN.sub("", path.stem)
    field, suffix = path.stem[len(key) :].lower(), path.suffix.lower()
    if _LABEL_PATTERN.search(field):
        rank = _Rank.LABEL_JPEG if suffix in (".jpg", ".jpeg") else _Rank.LABEL
    elif suffix == ".png":
        rank = _Rank.PNG_FIELD if field else _Rank.PNG
    else:
        rank = _Rank.IMAGE
    return str(path.parent / key), rank
