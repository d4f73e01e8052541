"""Disks that refuse: a full one, a read-only one, and Windows' rules for open files.

They work on any file system and as root, by standing between Python and the system's calls.
"""

import builtins
import errno
import io
import os
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from pipetrain.toolkit import disk_errors

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _guard(patch, on_open, **on_call):
    """Calls `on_open(path, writes)` before each open, and `on_call[name]` before `os.NAME`."""

    def guarded(real, check):
        def call(*arguments, **options):
            if not any(options.get(key) for key in ("dir_fd", "src_dir_fd")):
                check(*arguments, **options)
            return real(*arguments, **options)

        return call

    def check_open(file, mode="r", *_, opener=None, **__):
        if not isinstance(file, int) and opener is None:
            on_open(file, bool(set(mode) & set("wax+")))

    def check_os_open(path, flags, *_, **__):
        on_open(path, bool(flags & _WRITES))

    opener = guarded(io.open, check_open)
    patch.setattr(io, "open", opener)
    patch.setattr(builtins, "open", opener)
    patch.setattr(os, "open", guarded(os.open, check_os_open))
    for name, check in on_call.items():
        patch.setattr(os, name, guarded(getattr(os, name), check))


def _refusal(code, path):
    return OSError(code, os.strerror(code), os.fspath(path))


@contextmanager
def read_only(folder):
    root = Path(folder).resolve()

    def refuse(path, *_, **__):
        if Path(os.fsdecode(path)).resolve().is_relative_to(root):
            raise _refusal(errno.EROFS, path)

    def mkdir(path, *_, **__):
        if not Path(path).exists():
            refuse(path)

    with pytest.MonkeyPatch.context() as patch:
        changes = dict.fromkeys(("replace", "rename", "unlink", "rmdir"), refuse)
        _guard(patch, lambda path, writes: writes and refuse(path), mkdir=mkdir, **changes)
        yield


@contextmanager
def full(room=0):
    """No file may grow past `room` bytes. The system enforces it, so it binds C code too."""
    resource = pytest.importorskip("resource")
    tempfile.gettempdir()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        # Python would cache the first part of each module that it imports meanwhile.
        patch.setattr(sys, "dont_write_bytecode", True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _is_open(path):
    """Whether this process has the file open or mapped, under any of its names."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    for descriptor in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            if os.path.samestat(status, os.fstat(int(descriptor))):
                return True
    name = os.path.realpath(path)
    return f" {name}\n" in Path("/proc/self/maps").read_text(errors="replace")


class Windows:
    """What the `windows` fixture gives."""

    def __init__(self):
        self.refused = []
        """The name of the file in each refusal."""
        self.locked = set()
        """Names that cannot be opened for writing, as when a spreadsheet shows them."""
        self.on_wait = lambda: None
        """Called in place of each pause of a writer that waits for a file."""


@pytest.fixture
def windows(monkeypatch):
    """No open file can be replaced, renamed or deleted, no folder synced, and no named temporary
    file opened again."""
    if not Path("/proc/self/maps").exists():
        pytest.skip("open files are found through Linux's /proc")
    state, exclusive = Windows(), []

    def refuse(path):
        state.refused.append(Path(path).name)
        raise _refusal(errno.EACCES, path)

    def if_open(*paths, **_):
        for path in paths:
            # The locking library has other code for Windows.
            if Path(path).name not in (".lock", "lock") and _is_open(path):
                refuse(path)

    def on_open(path, writes):
        if os.fspath(path) in exclusive or (writes and Path(path).name in state.locked):
            refuse(path)

    def no_folders(descriptor):
        if Path(f"/proc/self/fd/{descriptor}").is_dir():
            raise _refusal(errno.EACCES, "a folder")

    def named_temporary(*arguments, real=tempfile.NamedTemporaryFile, **options):
        file = real(*arguments, **options)
        if options.get("delete", True):
            exclusive.append(file.name)
        return file

    def removing_folder(folder, *arguments, real=tempfile.TemporaryDirectory.cleanup):
        if_open(*(path for path in Path(folder.name).rglob("*") if path.is_file()))
        real(folder, *arguments)

    _guard(monkeypatch, on_open, replace=if_open, rename=if_open, unlink=if_open, remove=if_open)
    monkeypatch.setattr(os, "fsync", no_folders)
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", named_temporary)
    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", removing_folder)
    monkeypatch.setattr(disk_errors, "sleep", lambda seconds: state.on_wait())
    return state
