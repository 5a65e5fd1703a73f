"""Which paths may be written, and the atomic write."""

import errno
import os
import stat

import pytest

from slotrae import SlotRAEError
from slotrae.errors import DataError, OutputError
from slotrae.runtime.files import atomic_write, write_bytes
from slotrae.runtime.output_policy import check_output_path


@pytest.fixture
def source(tmp_path):
    (tmp_path / "set").mkdir()
    (path := tmp_path / "set" / "cat.png").write_bytes(b"input")
    return path


@pytest.mark.parametrize("alias", ["set/cat.png", "set/../set/cat.png", "symbolic.png", "hard.png", "linked/cat.png"])
@pytest.mark.parametrize("as_directory", [False, True])
def test_input_is_refused_under_any_name(source, tmp_path, alias, as_directory):
    (tmp_path / "symbolic.png").symlink_to(source)
    (tmp_path / "hard.png").hardlink_to(source)
    (tmp_path / "linked").symlink_to(source.parent)
    with pytest.raises(DataError, match="would overwrite an input"):
        check_output_path(tmp_path / alias, [None, source.parent if as_directory else source])


def test_input_is_refused_in_another_case(source):
    with pytest.raises(DataError, match="would overwrite an input"):
        check_output_path(source.with_name("CAT.png"), [source])


def test_other_paths_are_accepted_and_not_created(source, tmp_path):
    (tmp_path / "set" / "loop").symlink_to(source.parent)
    (tmp_path / "old.png").write_bytes(b"output")
    for name in ("old.png", "set/new.png", "new/directory/new.png"):
        assert check_output_path(tmp_path / name, [source.parent]) == tmp_path / name
    assert not (tmp_path / "new").exists()


def test_unwritable_paths_are_refused(source, monkeypatch):
    with pytest.raises(OutputError, match="it is a directory"):
        check_output_path(source.parent)
    with pytest.raises(OutputError, match=r"cat\.png is not a directory"):
        check_output_path(source / "sub" / "out.png")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root ignores permission bits
    with pytest.raises(OutputError, match="read-only"):
        check_output_path(source.with_name("out.png"))


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_replacement_keeps_mode(source, mode):
    source.chmod(mode)
    with atomic_write(source) as temporary_path:
        temporary_path.write_bytes(b"new")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert (source.read_bytes(), stat.S_IMODE(source.stat().st_mode)) == (b"new", mode)


def test_new_file_has_default_mode(source):
    write_bytes(new := source.with_name("new"), b"")
    assert new.stat().st_mode == source.stat().st_mode


def test_full_disk_raises_output_error_and_keeps_old_file(source):
    with pytest.raises(SlotRAEError, match=r"cannot write .*cat\.png \(No space") as caught, atomic_write(source):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert caught.value.errno == errno.ENOSPC
    assert [path.read_bytes() for path in source.parent.iterdir()] == [b"input"]
