"""`groups.json`, in which the user names, merges and drops groups. Once edited, it is only ever read."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, StrictInt, TypeAdapter, ValidationError

from slotrae.config import Strict
from slotrae.errors import DataError
from slotrae.runtime.files import write_bytes

GROUPS_FILE = "groups.json"


@dataclass(frozen=True)
class GroupEntry(Strict):
    id: StrictInt
    name: str
    merge_into: StrictInt | None = None
    drop: bool = False


class Category(NamedTuple):
    """A class of the exported data sets: one or more groups."""

    id: int
    name: str


@dataclass(frozen=True)
class GroupsFile(Strict):
    format_version: Literal[1]
    grouping: Annotated[str, Field(pattern="^[0-9a-f]+$")]
    """The id of the stored centroids that the group ids refer to."""
    groups: list[GroupEntry]

    @classmethod
    def create(cls, grouping_id: str, group_count: int) -> Self:
        return cls(1, grouping_id, [GroupEntry(id_, f"group-{id_}") for id_ in range(1, group_count + 1)])

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if there is no file. Raise `DataError` if it is malformed."""
        try:
            return TypeAdapter(cls).validate_python(json.loads(path.read_bytes()))  # which detects a BOM and UTF-16
        except FileNotFoundError:
            return None
        except OSError as error:
            raise DataError(f"cannot read {path} ({error.strerror}); check its permissions") from None
        except UnicodeDecodeError as error:
            line_number = error.object.count(b"\n", 0, error.start) + 1
            raise DataError(f"line {line_number} of {path} is not UTF-8; save the file in that encoding") from None
        except json.JSONDecodeError as error:
            raise DataError(f"{path} is not valid JSON ({error}); correct it") from None
        except ValidationError as error:
            detail = error.errors()[0]
            location = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
            cause = detail["msg"].lower().replace("keyword argument", "key")
            raise DataError(f"{path} is invalid at {location or '.'} ({cause}: {detail['input']!r:.80})") from None

    def write(self, path: Path) -> None:
        """One line for each group, which is easier to edit than an indented object."""
        header = f'  "format_version": {self.format_version},\n  "grouping": "{self.grouping}",\n'
        lines = ",\n".join(f"    {json.dumps(asdict(entry))}" for entry in self.groups)
        write_bytes(path, f'{{\n{header}  "groups": [\n{lines}\n  ]\n}}\n'.encode())

    def resolve_categories(self, group_count: int) -> dict[int, Category]:
        """Return the category of each group that is exported. A group without an entry is dropped.

        Raises:
            DataError: An id is unknown or repeated, a name is invalid, or merges form a cycle.
        """
        for id_, count in Counter(entry.id for entry in self.groups).items():
            if count > 1 or not 1 <= id_ <= group_count:
                raise DataError(f"{GROUPS_FILE} has id={id_} {count} time(s); expected 1 to {group_count}, once each")
        entries = {entry.id: entry for entry in sorted(self.groups, key=lambda entry: entry.id)}
        targets = {id_: target for id_, entry in entries.items() if (target := _follow_merges(entry, entries))}
        names = {id_: _normalize_name(entries[id_]) for id_, target in targets.items() if target.id == id_}
        first_ids = {name: id_ for id_, name in reversed(names.items())}  # groups of the same name are one category
        return {id_: Category(first_ids[names[target.id]], names[target.id]) for id_, target in targets.items()}


def _follow_merges(entry: GroupEntry, entries: Mapping[int, GroupEntry]) -> GroupEntry | None:
    """Return the group at the end of a chain of merges, or None if one in the chain is dropped."""
    chain = [entry.id]
    while not entry.drop and entry.merge_into not in (None, entry.id):
        if entry.merge_into is None or entry.merge_into not in entries:
            raise DataError(
                f"group {entry.id} in {GROUPS_FILE} has merge_into={entry.merge_into}; expected a listed id"
            )
        if entry.merge_into in chain:
            raise DataError(f"merge_into forms a cycle through the groups {chain} in {GROUPS_FILE}; set one to null")
        entry = entries[entry.merge_into]
        chain.append(entry.id)
    return None if entry.drop else entry


def _normalize_name(entry: GroupEntry) -> str:
    name = unicodedata.normalize("NFC", entry.name).strip()
    if not name or any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise DataError(
            f"group {entry.id} in {GROUPS_FILE} has name={entry.name!r}; expected one non-empty line of text"
        )
    return name
