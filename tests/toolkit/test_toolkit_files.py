import os

import pytest
from filelock import FileLock, Timeout

from pipetrain import InputError
from pipetrain.toolkit import atomic_files, atomic_write, file_stamp, locked_cache


def write_to_handle(folder, fail=False):
    with atomic_write(folder / "file") as file:
        file.write(b"new")
        if fail:
            raise KeyboardInterrupt


def write_by_name(folder, fail=False):
    with atomic_files(folder) as scratch:
        (scratch / "file").write_bytes(b"new")
        if fail:
            raise KeyboardInterrupt


@pytest.mark.parametrize("write", [write_to_handle, write_by_name])
def test_a_file_is_synced_before_its_rename_and_the_folder_after(tmp_path, monkeypatch, write):
    path, seen = tmp_path / "file", []
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append(path.read_bytes()))
    write(tmp_path)
    assert seen == [b"old", b"new"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("write", [write_to_handle, write_by_name])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, write):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, fail=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": b"old"}


def test_a_stamp_notices_other_content_of_the_same_size_and_date(tmp_path):
    file, other = tmp_path / "file", tmp_path / "other"
    file.write_text("a")
    before, status = file_stamp(file), file.stat()
    assert (file_stamp(file), len(before)) == (before, 16)
    other.touch()
    while other.stat().st_ctime_ns <= status.st_ctime_ns:  # The file system's clock is coarse.
        other.touch()
    file.write_text("b")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file_stamp(file) != before


def test_each_source_and_variant_has_a_cache_of_its_own_that_is_locked_while_in_use(tmp_path):
    folders = []
    for source, size in [("a/photos", 8), ("a/photos", 8), ("a/photos", 9), ("b/photos", 8)]:
        with locked_cache(tmp_path, tmp_path / source, size) as folder:
            folders.append(folder)
            with pytest.raises(Timeout):
                FileLock(folder / "lock").acquire(timeout=0)
    assert [folders.index(folder) for folder in folders] == [0, 0, 2, 3]


def test_a_cache_that_cannot_be_written_names_the_option(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(InputError, match="cannot be written") as raised,
        locked_cache(tmp_path / "file", tmp_path),
    ):
        pass
    assert raised.value.option == "cache"


@pytest.mark.parametrize("mask", [0o022, 0o077, 0o002])
def test_files_get_the_permissions_of_any_new_file(tmp_path, mask):
    before = os.umask(mask)
    try:
        write_to_handle(tmp_path)
        with atomic_files(tmp_path) as scratch:
            (scratch / "private").touch(0o600)
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o666 & ~mask}
