import pytest

from slotrae.errors import DataError
from slotrae.pipelines.catalog.groups_file import GroupsFile


def resolve_entries(directory, entries):
    path = directory / "groups.json"
    path.write_bytes(b'{"format_version": 1, "grouping": "ab",\n"groups": [' + entries + b"]}")
    return GroupsFile.read(path).resolve_categories(4)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        (b'{"id": 2, "name": " cup "}', {2: (2, "cup")}),
        (b'{"id": 2, "name": "cup", "merge_into": 2}', {2: (2, "cup")}),
        (rb'{"id": 3, "name": "\u00e9"}, {"id": 2, "name": "e\u0301"}', {2: (2, "é"), 3: (2, "é")}),
        (b'{"id": 1, "name": "a", "drop": true}, {"id": 2, "name": "a"}', {2: (2, "a")}),
        (b'{"id": 1, "name": "a", "merge_into": 2}, {"id": 2, "name": "b", "drop": true}', {}),
        (
            b'{"id": 1, "name": "", "merge_into": 2}, {"id": 2, "name": "", "merge_into": 3}, {"id": 3, "name": "c"}',
            dict.fromkeys([1, 2, 3], (3, "c")),
        ),
    ],
)
def test_entries_resolve_to_categories(tmp_path, entries, expected):
    assert resolve_entries(tmp_path, entries) == expected


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (b'{"id": 1, "name": "a"},', "not valid JSON.*line 2"),
        (b'{"id": 1, "name": "caf\xe9"}', "line 2 .* not UTF-8"),
        (b'{"id": 1, "name": "a", "dorp": true}', r"groups\[0\].dorp \(unexpected key"),
        (b'{"id": 1, "name": "a", "merge_into": "cup"}', r"groups\[0\].merge_into .*integer: 'cup'"),
        (b'{"id": 1, "name": " "}', "name=' '"),
        (rb'{"id": 1, "name": "a\nb"}', "one non-empty line"),
        (b'{"id": 5, "name": "a"}', "id=5"),
        (b'{"id": 1, "name": "a"}, {"id": 1, "name": "b"}', "id=1 2 time"),
        (b'{"id": 1, "name": "a", "merge_into": 2}, {"id": 2, "name": "b", "merge_into": 1}', "cycle"),
    ],
)
def test_invalid_entry_is_named(tmp_path, entries, message):
    with pytest.raises(DataError, match=message):
        resolve_entries(tmp_path, entries)
