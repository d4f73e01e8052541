"""The writer is stopped at each of its writes, syncs, renames and removals in turn."""

import errno
import io
import itertools
import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from pipetrain.records import hdf5
from pipetrain.records import writer as writer_module
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.record import Record, make_rows
from pipetrain.records.writer import Writer

LAST_STEP = 5


class Disk:
    """Calls `before()` ahead of every change to a file, and again half way through an append."""

    def __init__(self, patch, before):
        real_open = Path.open

        class File(io.FileIO):
            def write(self, data):
                data = bytes(data)
                # A temporary file is never read, so tearing a write to it shows nothing new.
                middle = 0 if str(self.name).endswith(".tmp") else len(data) // 2
                for part in filter(None, (data[:middle], data[middle:])):
                    before()
                    super().write(part)
                return len(data)

        def open_watched(path, mode="r", buffering=-1, *more, **options):
            if "+" not in mode:
                return real_open(path, mode, buffering, *more, **options)
            return File(path, mode) if buffering == 0 else io.BufferedRandom(File(path, mode))

        def watched(function):
            return lambda *arguments: (before(), function(*arguments))[1]

        patch.setattr(Path, "open", open_watched)
        patch.setattr(Path, "replace", watched(Path.replace))
        patch.setattr(os, "fsync", watched(lambda descriptor: None))


class Script:
    """A run that is interrupted at step 4, goes back to step 2 and finishes."""

    def __init__(self, folder):
        self.folder, self.writer, self.safe_steps = folder, None, 0

    def play(self):
        self.attempt(Record(), 4, "interrupted")
        self.safe_steps = 2
        self.attempt(read_record(self.folder).rewound({"train": 2}, 2), LAST_STEP, "finished")

    def attempt(self, record, last, status):
        self.writer = Writer(self.folder, record)
        for step in range(self.writer.counts["train"] + 1, last + 1):
            self.writer.append("train", make_rows({"step": step, "loss": step / 2}))
            self.writer.event("note", step, 0.0)
            self.writer.put_array("valid/confusion", step, np.eye(2))
            if step == LAST_STEP:
                self.writer._publish_due = 0
            self.writer.sync()
            self.safe_steps = step
        self.writer.close(status)


def check_and_resume(folder, safe_steps):
    record = read_record(folder) if has_record(folder) else Record()
    rows = record.tables.get("train", make_rows({"step": [], "loss": []}))
    assert len(rows) >= safe_steps
    assert rows[["step", "loss"]].tolist() == [(step, step / 2) for step in range(1, len(rows) + 1)]
    if safe_steps or (folder / "stats.h5").exists():
        with h5py.File(folder / "stats.h5") as file:
            published = file["train"][:]["step"].tolist()
        assert published == list(range(1, len(published) + 1))
        if record.attributes["status"] == "finished":
            assert len(published) == LAST_STEP
    Script(folder).attempt(record, LAST_STEP, "finished")
    assert read_record(folder).tables["train"]["step"].tolist() == list(range(1, LAST_STEP + 1))
    assert [path.name for path in folder.iterdir()] == ["stats.h5"]


@pytest.fixture(autouse=True)
def quick_and_repeatable(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(writer_module, "_MIN_SECONDS_BETWEEN_PUBLISHES", 1e9)


@pytest.mark.slow
def test_a_kill_at_any_point_loses_nothing_flushed(tmp_path_factory):
    script, states = Script(tmp_path_factory.mktemp("run")), {}

    def remember_what_a_kill_would_leave():
        files = {path.name: path.read_bytes() for path in script.folder.iterdir()}
        # Nothing reads a temporary file, so one example of each is enough.
        lasting = frozenset((name, name[0] == "." or data) for name, data in files.items())
        states[lasting, script.safe_steps] = files

    with pytest.MonkeyPatch.context() as patch:
        Disk(patch, remember_what_a_kill_would_leave)
        script.play()
    assert len(states) > 40
    for (_, safe_steps), files in states.items():
        folder = tmp_path_factory.mktemp("killed")
        for name, data in files.items():
            (folder / name).write_bytes(data)
        check_and_resume(folder, safe_steps)


@pytest.mark.slow
@pytest.mark.parametrize("stays_full", [True, False])
def test_a_full_disk_at_any_point_is_an_error_and_loses_nothing(tmp_path_factory, stays_full):
    checked = set()
    for point in itertools.count():
        script, calls = Script(tmp_path_factory.mktemp("full")), itertools.count()

        def fill(point=point, calls=calls):
            call = next(calls)
            if call == point or (stays_full and call > point):
                raise OSError(errno.ENOSPC, "No space left on device")

        failure = None
        with pytest.MonkeyPatch.context() as patch:
            Disk(patch, fill)
            try:
                script.play()
            except OSError as error:
                failure = error.errno
                if script.writer:
                    script.writer.close("failed")
        if next(calls) <= point:
            break
        assert failure == errno.ENOSPC
        assert not list(script.folder.glob(".*.tmp"))
        state = (script.safe_steps, *sorted(map(Path.read_bytes, script.folder.iterdir())))
        if state not in checked:
            checked.add(state)
            check_and_resume(script.folder, script.safe_steps)
    assert point > 50


def test_hdf5_reads_zeros_where_a_write_was_lost():
    buffer = bytearray(b"leftovers")
    hdf5._DeferredErrors(io.BytesIO(b"ab")).readinto(memoryview(buffer))
    assert buffer == b"ab" + bytes(7)


def test_a_run_that_cannot_be_published_is_seen_to_have_failed(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer = Writer(tmp_path, Record())
    writer.append("train", make_rows({"step": [1, 2]}))
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(OSError, match="No space"):
        writer.close("finished")
    record = read_record(tmp_path)
    assert (record.attributes["status"], len(record.tables["train"])) == ("failed", 2)
