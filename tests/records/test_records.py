import json
import os
import shutil
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipetrain
from pipetrain.records import writer as writer_module
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.record import TABLES, Record, make_rows
from pipetrain.records.writer import Writer


def steps(first, last, **more):
    step = np.arange(first, last + 1)
    return make_rows({"step": step, "loss": 1 / step, **more})


@pytest.fixture
def publish_always(monkeypatch):
    monkeypatch.setattr(writer_module, "_MIN_SECONDS_BETWEEN_PUBLISHES", 0)
    monkeypatch.setattr(writer_module, "_SHARE_FOR_PUBLISHING", float("inf"))


@pytest.fixture
def writer(tmp_path):
    writer = Writer(tmp_path, Record({"name": "trial", "pipeline": "[run]\nseed = 3\n"}))
    yield writer
    writer.close("finished")


def test_columns_get_the_contracts_types_and_order():
    rows = make_rows({"f1": [0.5], "t_io": 1, "time": 2, "lr": 1e60, "samples": 3, "step": 4})
    assert rows.dtype.descr == [
        *[("step", "<i8"), ("time", "<f8"), ("samples", "<i8"), ("lr", "<f4")],
        *[("f1", "<f4"), ("t_io", "<f8")],
    ]
    assert rows.tolist() == [(4, 2.0, 3, np.inf, 0.5, 1.0)]
    assert len(make_rows({"step": [], "loss": 1.0})) == 0


def test_every_table_exists_before_the_first_step(tmp_path, writer):
    with h5py.File(tmp_path / "stats.h5") as file:
        assert (file.attrs["format_version"], file.attrs["status"]) == (1, "running")
        assert all(len(file[name]) == 0 for name in [*TABLES, "events"])
        assert " ".join(pd.DataFrame(file["train"][:]).columns) == (
            "step epoch batch size loss t_data t_batch time samples lr"
        )


def test_a_finished_run_is_one_plain_file(tmp_path, writer):
    writer.append("train", steps(1, 3))
    writer.event("checkpoint", 3, 0.5, path=tmp_path / "a.pt", seconds=np.float32(0.25))
    writer.put_array("valid/confusion", 2, np.zeros((2, 2), int))
    writer.put_array("valid/confusion", 3, np.eye(2, dtype=int))
    writer.close("finished")
    assert [path.name for path in tmp_path.iterdir()] == ["stats.h5"]
    with h5py.File(tmp_path / "stats.h5") as file:
        assert file.attrs["status"] == "finished"
        assert pd.DataFrame(file["train"][:]).step.tolist() == [1, 2, 3]
        detail = json.loads(file["events"][0]["detail"])
        assert detail == {"path": str(tmp_path / "a.pt"), "seconds": 0.25}
        assert file["arrays/valid/confusion"].attrs["step"] == 3
    run = pipetrain.open_run(tmp_path)
    assert (run.name, run.status, run.pipeline) == ("trial", "finished", {"run": {"seed": 3}})
    assert run.events.to_dict("records") == [
        {"step": 3, "time": 0.5, "kind": "checkpoint", "detail": detail}
    ]
    assert run.arrays["valid/confusion"].tolist() == [[1, 0], [0, 1]]


def test_attributes_come_back_as_they_were_set(tmp_path, writer):
    attributes = {
        **{"plugins": {"core": "1"}, "code": ["a.py"], "git_commit": None, "flag": True},
        **{"looks_like_json": "[1]", "odd": "é\0\udcff", "long": "x" * 100_000, "huge": 2**70},
    }
    writer.set(**attributes)
    writer.flush()
    assert attributes.items() <= read_record(tmp_path).attributes.items()
    writer.close("finished")
    assert attributes.items() <= read_record(tmp_path).attributes.items()


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(1, 4), st.lists(st.sampled_from(["b", "é", "accuracy", "t_x"]), unique=True)
        ),
        min_size=1,
        max_size=5,
    )
)
def test_blocks_with_different_columns_join_as_in_pandas(tmp_path_factory, blocks):
    folder = tmp_path_factory.mktemp("run")
    writer = Writer(folder, Record())
    written = [steps(1, count, **dict.fromkeys(names, count)) for count, names in blocks]
    for rows in written:
        writer.append("valid", rows)
    expected = pd.concat(map(pd.DataFrame, written), ignore_index=True)
    assert writer.counts["valid"] == len(expected)
    writer.flush()
    live = pipetrain.open_run(folder).valid
    writer.close("finished")
    pd.testing.assert_frame_equal(live, pipetrain.open_run(folder).valid)
    pd.testing.assert_frame_equal(live[expected.columns], expected, check_dtype=False)
    extra = [name for name in expected if name in ("b", "é", "t_x")]
    assert list(live.columns[len(live.columns) - len(extra) :]) == extra


def test_too_many_columns_are_refused_and_the_most_allowed_are_stored(tmp_path, writer):
    names = [f"c{number:07}" for number in range(1000)]
    with pytest.raises(pipetrain.InputError, match="1010 columns"):
        writer.append("train", steps(1, 1, **dict.fromkeys(names, 1)))
    writer.append("train", steps(1, 1, **dict.fromkeys(names[:946], 1)))
    writer.close("finished")
    assert pipetrain.open_run(tmp_path).train.shape == (1, 956)


def test_open_run_has_the_rows_that_are_not_yet_published(tmp_path, writer):
    writer.append("train", steps(1, 5))
    writer.flush()
    run = pipetrain.open_run(tmp_path)
    assert (run.status, run.train.step.tolist()) == ("running", [1, 2, 3, 4, 5])


@pytest.mark.usefixtures("publish_always")
def test_a_file_held_open_blocks_neither_writing_nor_a_resume(tmp_path, writer):
    writer.append("train", steps(1, 2))
    writer.flush()
    with h5py.File(tmp_path / "stats.h5") as held:
        assert len(pipetrain.open_run(tmp_path).train) == 2
        writer.append("train", steps(3, 4))
        writer.close("interrupted")
        resumed = Writer(tmp_path, read_record(tmp_path))
        resumed.append("train", steps(5, 5))
        resumed.flush()
        with h5py.File(tmp_path / "stats.h5") as fresh:
            assert (len(held["train"][:]), len(fresh["train"][:])) == (2, 5)
        resumed.close("finished")


def test_rewinding_keeps_system_samples_and_events():
    tables = {name: steps(1, 4) for name in ("train", "valid", "system")}
    arrays = {"early": (2, np.ones(1)), "late": (3, np.ones(1))}
    rewound = Record({}, tables, [{"step": 4}], arrays).rewound({"train": 2}, step=2)
    assert [len(rows) for rows in rewound.tables.values()] == [2, 0, 4]
    assert (rewound.events, list(rewound.arrays)) == ([{"step": 4}], ["early"])


def test_a_stale_journal_does_not_hide_newer_rows(tmp_path, writer):
    writer.append("train", steps(1, 2))
    writer.flush()
    stale = (tmp_path / "stats.journal").read_bytes()
    writer.append("train", steps(3, 4))
    writer.close("finished")
    (tmp_path / "stats.journal").write_bytes(stale)
    run = pipetrain.open_run(tmp_path)
    assert (run.status, len(run.train)) == ("finished", 4)


def test_the_journal_makes_up_for_a_damaged_file(tmp_path, writer):
    writer.append("train", steps(1, 2))
    writer.flush()
    (tmp_path / "stats.h5").write_bytes(b"rubbish")
    assert len(pipetrain.open_run(tmp_path).train) == 2


@pytest.mark.parametrize("tail", [bytes(100), b"\xff" * 100])
def test_garbage_after_the_last_frame_is_ignored(tmp_path, writer, tail):
    writer.append("train", steps(1, 2))
    writer.flush()
    with (tmp_path / "stats.journal").open("ab") as journal:
        journal.write(tail)
    assert len(pipetrain.open_run(tmp_path).train) == 2


def test_a_damaged_journal_never_replaces_an_intact_file(tmp_path, writer):
    writer.append("train", steps(1, 2))
    writer.flush()
    with (tmp_path / "stats.journal").open("r+b") as journal:
        journal.seek(-3, os.SEEK_END)
        journal.write(b"bad")
    with pytest.raises(OSError, match="journal is damaged"):
        writer.close("finished")
    assert len(pipetrain.open_run(tmp_path).train) == 0


def test_a_bare_copy_in_a_read_only_folder_opens(tmp_path, writer):
    writer.append("test", steps(1, 2))
    writer.close("finished")
    shelf = tmp_path / "shelf"
    shelf.mkdir()
    shutil.copy(tmp_path / "stats.h5", shelf / "copy.h5")
    shelf.chmod(0o555)
    assert len(pipetrain.open_run(shelf / "copy.h5").test) == 2
    assert [path.name for path in shelf.iterdir()] == ["copy.h5"]
    assert (has_record(tmp_path), has_record(shelf)) == (True, False)


def test_what_is_not_a_record_is_refused(tmp_path, writer):
    writer.close("finished")
    whole = (tmp_path / "stats.h5").read_bytes()
    (tmp_path / "cut.h5").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.h5").write_text("step,loss")
    (tmp_path / "empty").mkdir()
    h5py.File(tmp_path / "other.h5", "w").close()
    with h5py.File(tmp_path / "stats.h5", "r+") as file:
        file.attrs["format_version"] = 2
    for name, message in {
        "cut.h5": "damaged",
        "text.h5": "not a pipetrain record",
        "other.h5": "not a pipetrain record",
        "empty": "no such file",
        "absent": "no such file",
        "stats.h5": "format 2.*upgrade pipetrain",
    }.items():
        with pytest.raises(pipetrain.InputError, match=f"{name}.*{message}"):
            pipetrain.open_run(tmp_path / name)


def test_a_killed_process_is_told_from_a_live_one(tmp_path):
    script = """
import pathlib, sys
from pipetrain.records.record import Record
from pipetrain.records.record import make_rows
from pipetrain.records.writer import Writer
writer = Writer(pathlib.Path(sys.argv[1]), Record())
writer.append("train", make_rows({"step": [1, 2, 3]}))
writer.flush()
print("torch" in sys.modules or "pandas" in sys.modules, flush=True)
input()
"""
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"False"
        assert pipetrain.open_run(tmp_path).status == "running"
        process.kill()
    run = pipetrain.open_run(tmp_path)
    assert (run.status, len(run.train)) == ("killed", 3)


def test_a_reused_process_id_is_not_the_writer(tmp_path, writer):
    process = read_record(tmp_path).attributes["process"]
    writer.set(process=process | {"started": process["started"] - 60})
    writer.flush()
    assert pipetrain.open_run(tmp_path).status == "killed"


def test_a_run_on_another_host_is_judged_by_its_last_write(tmp_path, writer):
    writer.set(process={"host": "another machine", "pid": 1, "started": 0})
    writer.flush()
    assert pipetrain.open_run(tmp_path).status == "running"
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    assert pipetrain.open_run(tmp_path).status == "killed"


def test_publishing_takes_far_less_memory_than_the_record(tmp_path, writer):
    for first in range(1, 500_000, 10_000):
        writer.append("train", steps(first, first + 9_999))
        writer.flush()
    tracemalloc.start()
    writer.close("finished")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "stats.h5").stat().st_size / 4
    assert np.array_equal(read_record(tmp_path).tables["train"]["step"], np.arange(1, 500_001))


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs the HDF5 tools")
def test_h5dump_reads_the_file(tmp_path, writer):
    writer.append("train", steps(1, 8))
    writer.event("note", 8, 1.0, text="hello")
    writer.close("finished")
    dump = subprocess.run(["h5dump", tmp_path / "stats.h5"], capture_output=True, text=True)
    assert dump.returncode == 0
    assert all(text in dump.stdout for text in ("0.125", "hello", '"finished"'))


def test_arrays_whose_names_hold_slashes_are_kept_apart(tmp_path):
    keys = [f"valid/curve_{part}" for part in ("a", "a/b", "a%2Fb", "a/", "a//b", "a/.")]
    writer = Writer(tmp_path, Record({"name": "trial", "pipeline": ""}))
    for number, key in enumerate(keys):
        writer.put_array(key, 1, np.full(2, number))
    writer.close("finished")
    stored = {key: array[0] for key, (_, array) in read_record(tmp_path).arrays.items()}
    assert stored == {key: number for number, key in enumerate(keys)}
