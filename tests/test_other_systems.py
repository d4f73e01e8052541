"""Windows' and macOS's rules for files, consoles and modules, as far as Linux can imitate them."""

import errno
import io
import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from disk_kit import windows  # noqa: F401
from image_kit import everything, pets
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from training_kit import (
    HARD_CODE,
    assert_same_run,
    checkpoint,
    each_batch,
    events,
    hard_pipeline,
    small,
    weights,
)

import pipetrain
from pipetrain.builtin.vision.data import folder as image_folder
from pipetrain.checkpoints.encoding import decode, encode
from pipetrain.cli import main
from pipetrain.distributed import orphans
from pipetrain.inference.predict_files import _free_path
from pipetrain.records import writer as writer_module
from pipetrain.records.record import Record, make_rows
from pipetrain.records.writer import Writer
from pipetrain.toolkit import OutputGuard, atomic_files, atomic_write, disk_errors

# The fixture is imported, which ruff takes for a second definition wherever a test asks for it.
# ruff: noqa: F811


@pytest.fixture
def held():
    """Holds files open until the test ends, or until `close()`."""
    with ExitStack() as stack:
        yield stack


def at_step(step, action):
    def act(run, split, rows):
        if (split, run.step) == ("train", step):
            action()

    return {"reporters.meddle": each_batch(act)}


def published_steps(folder="run"):
    with h5py.File(f"{folder}/stats.h5") as file:
        return len(file["train"]), file.attrs["status"]


def test_the_imitation_refuses_what_windows_does(windows):
    file, other = write("file", "a"), write("other", "b")
    with file.open():
        for change in (file.unlink, lambda: other.replace(file), lambda: file.rename("moved")):
            with pytest.raises(PermissionError):
                change()
    mapped = np.memmap(file, mode="r")
    with pytest.raises(PermissionError):
        file.unlink()
    del mapped
    other.replace(file)


@pytest.mark.slow
def test_no_command_replaces_a_file_that_it_holds_open(windows, capsys):
    hard_pipeline()
    np.save("x.npy", np.zeros((3, 1, 4, 4), np.float32))
    reporters = [f"--set=reporters.{use}.use={use}" for use in ("csv", "jsonl")]
    reporters += ["--set=reporters.grid.use=vision.grid"]
    run = ["run", "hard.toml", "--out", "run", "--resume", *reporters]
    assert command(capsys, *run, "--until", "7 steps")[0] == 0
    write("hard.py", HARD_CODE + "# Edited, so that the run must load its own copy.")
    assert command(capsys, *run)[0] == 0
    pipetrain.train(small(), out="plain")
    for line in [
        *("verify hard.toml --steps 4", "run hard.toml --dry-run", "replay run --step 16"),
        *("evaluate run", "predict run x.npy --out a.csv", "init start", "report run --out a.html"),
        *("export run", "export run", "export plain --out a.pt2", "records run --out a.parquet"),
    ]:
        status, _, errors = command(capsys, *line.split())
        assert status == 0, errors
    assert windows.refused == []
    finished = pipetrain.open_run("run")
    assert events(finished, "reporter_failed") == []
    assert_same_run(finished, pipetrain.train("hard.toml"))


def test_a_reader_of_the_record_stops_nothing(windows, held, capsys, monkeypatch):
    monkeypatch.setattr(writer_module, "_next_due", lambda started: 0)
    hold = at_step(2, lambda: held.enter_context(h5py.File("run/stats.h5")))
    paused = pipetrain.train(small(), out="run", overrides=hold, until="4 steps")
    assert (paused.status, len(paused.train)) == ("paused", 4)

    run = pipetrain.resume("run")
    assert "stats.h5" in windows.refused
    assert "is open in another program" in capsys.readouterr().err
    assert (run.status, published_steps()[1]) == ("finished", "running")

    held.close()
    again = pipetrain.resume("run")
    assert (published_steps(), Path("run/stats.journal").exists()) == ((7, "finished"), False)
    pd.testing.assert_frame_equal(again.events, run.events)
    assert_same_run(again, pipetrain.train(small()))


def test_a_reader_of_the_journal_delays_only_its_compaction_and_removal(windows, held, tmp_path):
    writer = Writer(tmp_path, Record())
    held.enter_context((tmp_path / "stats.journal").open("rb"))
    for step in (1, 2, 3):
        writer.append("train", make_rows({"step": [step]}))
        writer.put_array("valid/matrix", step, np.full(200_000, step))
        writer.flush()
    writer.close("finished")
    assert set(windows.refused) == {"stats.journal"}
    assert published_steps(tmp_path) == (3, "finished")
    run = pipetrain.open_run(tmp_path)
    assert (run.status, len(run.train), run.arrays["valid/matrix"][0]) == ("finished", 3, 3)


def test_a_writer_compacts_its_own_journal(windows, tmp_path):
    writer = Writer(tmp_path, Record())
    for step in range(5):
        writer.put_array("valid/matrix", step, np.ones(200_000))
        writer.flush()
    assert (windows.refused, (tmp_path / "stats.journal").stat().st_size < 4e6) == ([], True)
    writer.close("finished")


def test_a_file_that_is_open_for_a_moment_is_waited_for(windows, held):
    held.enter_context(write("file", "old").open())
    windows.on_wait = held.close
    with atomic_write(Path("file")) as file:
        file.write(b"new")
    assert (windows.refused, Path("file").read_text()) == (["file"], "new")


def test_a_reader_waits_for_a_record_that_is_being_replaced(windows, monkeypatch):
    pipetrain.train(small(), out="run")
    refusals, real = [PermissionError(errno.EACCES, "Access is denied")], Path.open

    def open_later(path, *arguments):
        if path.name == "stats.h5" and refusals:
            raise refusals.pop()
        return real(path, *arguments)

    monkeypatch.setattr(Path, "open", open_later)
    assert (len(pipetrain.open_run("run").train), refusals) == (7, [])


@pytest.mark.slow
@pytest.mark.parametrize("released_at", [None, 13])
def test_open_checkpoints_and_other_files_cost_no_weights(windows, held, capsys, released_at):
    unbroken = pipetrain.train(hard_pipeline())
    release = at_step(released_at, held.close)
    pipetrain.train("hard.toml", out="run", overrides=release, until="6 steps")
    for file in filter(Path.is_file, Path("run").rglob("[!.]*")):
        held.enter_context(file.open("rb"))
    pipetrain.resume("run", until="11 steps")
    pipetrain.resume("run")
    assert "best.pt is open in another program" in capsys.readouterr().err
    for name in ("best", "last"):
        loaded = pipetrain.load_model("run", checkpoint=name).state_dict()
        torch.testing.assert_close(loaded, weights(unbroken, name)["main"], rtol=0, atol=0)

    if released_at is None:
        held.close()
    run = pipetrain.resume("run")
    assert_same_run(run, unbroken)
    assert checkpoint(run, "best")["step"] == checkpoint(unbroken, "best")["step"] > 6
    assert {file.suffix for file in Path("run/checkpoints").iterdir()} == {".pt"}


@pytest.mark.parametrize(
    "line", ["export run --out a.safetensors", "records run --out a.csv", "report run --out a.html"]
)
def test_an_output_that_is_open_is_named_and_kept(windows, held, capsys, line):
    pipetrain.train(small(), out="run")
    with OutputGuard(out := Path(line.split()[-1]), only_own=True).file() as file:
        file.write(b"old")
    before = sorted(Path().iterdir())
    held.enter_context(out.open())
    status, _, errors = command(capsys, *line.split())
    assert (status, f"{out} cannot be replaced: it is open in another" in errors) == (2, True)
    assert (out.read_text(), sorted(Path().iterdir())) == ("old", before)


def test_files_that_belong_together_are_replaced_together_or_not_at_all(windows, held):
    graph, data = write("model.onnx", "old"), write("model.onnx.data", "old")
    held.enter_context(data.open())

    def export():
        with atomic_files(Path()) as scratch:
            write(scratch / graph, "new")
            write(scratch / data, "new")

    with pytest.raises(PermissionError):
        export()
    assert (graph.read_text(), data.read_text()) == ("old", "old")


def test_a_spreadsheet_that_locks_a_csv_file_only_delays_its_rows(windows, held):
    pipeline = small(reporters={"csv": {"use": "csv", "every": "1 step"}})
    pipetrain.train(pipeline, out="run", until="2 steps")
    file = Path("run/csv/train.csv")
    held.enter_context(file.open())
    windows.locked.add("train.csv")
    run = pipetrain.resume("run", overrides=at_step(5, windows.locked.clear))
    assert ("train.csv" in windows.refused, events(run, "reporter_failed")) == (True, [])
    copy = pd.read_csv(file).astype(run.train.dtypes)
    pd.testing.assert_frame_equal(copy, run.train)


@pytest.mark.parametrize("change", ["most images go", "the index is lost"])
def test_an_image_cache_that_another_run_has_mapped_still_serves_both(windows, tmp_path, change):
    def images(cache):
        return image_folder(root=root, size=(10, 12), cache=tmp_path / cache).train

    root = pets(tmp_path / "photos")
    first = images("cache")
    before = everything(first)[0].clone()
    if change == "the index is lost":
        next(tmp_path.glob("cache/*/index")).unlink()
    for file in root.glob("*/[1-9].png"):
        file.unlink()
    assert torch.equal(everything(images("cache"))[0], everything(images("fresh"))[0])
    assert torch.equal(everything(first)[0], before)
    assert "pixels" in windows.refused


def test_masks_whose_names_differ_in_case_or_accent_form_get_files_of_their_own():
    written, names = set(), ["A.jpg", "a.jpg", "\u00e9.jpg", "e\u0301.jpg"]
    paths = [_free_path(name, ".png", written).name for name in names]
    assert paths == ["A.png", "a.jpg.png", "\u00e9.png", "e\u0301.jpg.png"]


def test_a_path_in_a_checkpoint_from_windows_has_its_parts_everywhere():
    stored = encode(PureWindowsPath(r"a\b.txt"), "state")
    assert decode(stored, torch.device("cpu")).parts == ("a", "b.txt")


def test_a_command_to_type_has_windows_quotes(monkeypatch, capsys):
    pipetrain.train(small(), out="my run")
    monkeypatch.setattr(disk_errors, "sys", SimpleNamespace(platform="win32"))
    errors = command(capsys, "errors", "my run", "--split=train", "--checkpoint=last")[2]
    assert 'my run" --split train' in errors


def test_an_orphaned_process_saves_before_it_exits_on_windows(monkeypatch):
    calls, gone = [], subprocess.Popen([sys.executable, "-c", ""])
    gone.wait()
    monkeypatch.setattr(orphans, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(orphans, "os", SimpleNamespace(_exit=lambda _: calls.append("exit")))
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append("save"))
    try:
        orphans._watch(gone.pid, 0.01)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert calls == ["save", "exit"]


def test_a_run_is_known_by_another_name_for_its_folder():
    hard_pipeline()
    write("hard.py", HARD_CODE.replace("time.sleep", "tim.sleep"))
    with pytest.raises(NameError):
        pipetrain.train("hard.toml", out="run")
    write("run/code/hard.py", HARD_CODE)
    run = pipetrain.train("run/pipeline.toml", out="run/code/..", resume=True, until="1 step")
    assert events(run, "resume") == [{"previous_status": "failed"}]


@pytest.fixture
def legacy_console(monkeypatch):
    """Puts Windows' stdout for a pipe in place, and gives a way to read its bytes."""

    def install():
        console = io.TextIOWrapper(io.BytesIO(), "cp1252", "surrogateescape", newline="\r\n")
        monkeypatch.setattr(sys, "stdout", console)
        return lambda: console.flush() or console.buffer.getvalue()

    return install


def test_a_console_that_lacks_a_character_stops_nothing_and_spoils_no_data(legacy_console):
    Path("rows.csv").write_text("x,y\n" + "1,猫\n9,犬\n" * 10, encoding="utf-8")
    pipeline = small(drop=None, data={"use": "table", "path": "rows.csv", "target": "y"})
    printed = legacy_console()
    assert events(pipetrain.train(pipeline, out="実験"), "reporter_failed") == []
    assert printed().startswith(b"??  ")

    for line, check in [
        ("show 実験", lambda text: r"\u5b9f\u9a13" in text),
        ("show 実験 --json", lambda text: json.loads(text)["runs"][0]["name"] == "実験"),
        ("predict 実験 rows.csv", lambda text: text.splitlines()[1].split(",")[1] in "猫犬"),
    ]:
        printed = legacy_console()
        with pytest.raises(SystemExit, match=r"^0$"):
            main(line.split())
        assert check(printed().decode())


WITHOUT_POSIX = """
import importlib, os, pkgutil, signal, sys, warnings
import filelock, psutil, torch._dynamo, pipetrain

# The libraries above have other code for Windows, and pipetrain must need none of this.
for name in ("fcntl", "resource", "termios", "pwd", "grp", "pty", "tty"):
    sys.modules[name] = None
for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGCHLD", "SIGPIPE", "SIGQUIT", "alarm",
             "setitimer", "pthread_kill", "pthread_sigmask"):
    delattr(signal, name)
signal.SIGBREAK = signal.SIGWINCH  # Which would be ignored, if it were not heeded.
for name in ("fork", "sched_getaffinity", "getpgid", "killpg", "setsid", "getloadavg", "fdatasync"):
    delattr(os, name)
warnings.filterwarnings("error", category=EncodingWarning, module="pipetrain")

for module in pkgutil.walk_packages(pipetrain.__path__, "pipetrain."):
    if not module.name.startswith(("pipetrain.__main__", "pipetrain.template")):
        importlib.import_module(module.name)
pipetrain.train("hard.toml", out="run", until="4 steps", overrides={"reporters.csv.use": "csv"})
def ctrl_break():
    return lambda split, rows: signal.raise_signal(signal.SIGBREAK)

try:
    pipetrain.resume("run", overrides={"reporters.key": {"use": ctrl_break, "every": "1 step"}})
except SystemExit:
    print(pipetrain.open_run("run").status)
run = pipetrain.resume("run", overrides={"drop": ["reporters.key"]})
print(run.status, "reporter_failed" in set(run.events["kind"]))
"""


@pytest.mark.slow
def test_a_run_needs_nothing_that_only_posix_has_and_no_default_encoding():
    hard_pipeline()
    arguments = [sys.executable, "-X", "warn_default_encoding", "-c", WITHOUT_POSIX]
    result = subprocess.run(arguments, capture_output=True, encoding="utf-8")
    assert result.stdout == "interrupted\nfinished False\n", result.stderr
