"""Checkpoints that are written once, and while training goes on."""

import errno
import os
import threading
from pathlib import Path

import disk_kit
import pytest
import torch
from disk_kit import windows  # noqa: F401
from pipeline_kit import command
from torch import nn
from training_kit import (
    assert_same_run,
    checkpoint,
    each_batch,
    events,
    hard_pipeline,
    small,
    stop_at,
    train_until_stopped,
)

import pipetrain
from pipetrain.analysis.run.weights import kept_checkpoints
from pipetrain.checkpoints import copies
from pipetrain.checkpoints import files as checkpoints
from pipetrain.records.reader import read_record
from pipetrain.training.saving import writer

FOLDER = Path("run/checkpoints")


@pytest.fixture(autouse=True)
def _even_small_ones(monkeypatch):
    monkeypatch.setattr(writer, "LEAST_BYTES_FOR_BACKGROUND", 0)


def pipeline(background=True, **tables):
    saver = {"use": "checkpoint", "every": "3 steps", "keep": "all", "background": background}
    own = {
        "run": {"length": "14 steps"},
        "optimizer": {"use": "adam", "lr": 0.01},
        "savers": {"checkpoint": saver},
    }
    return small(**own | tables)


def after_step(step, action):
    def call(run, split, rows):
        if (split, run.step) == ("train", step):
            action()

    return {f"reporters.at{step}": each_batch(call)}


@pytest.fixture
def slow_disk(monkeypatch):
    """A background write starts only once `go` is set, or training waits for it."""

    class Disk:
        go, error, saves = threading.Event(), None, 0

    def save(*arguments, real=torch.save):
        Disk.saves += 1
        if threading.current_thread() is not threading.main_thread():
            assert Disk.go.wait(60)
            Disk.go.clear()
            if Disk.error:
                raise Disk.error
        real(*arguments)

    def wait(futures, real=writer.wait):
        Disk.go.set()
        real(futures)
        Disk.go.clear()

    monkeypatch.setattr(torch, "save", save)
    monkeypatch.setattr(writer, "wait", wait)
    return Disk


def join_writer():
    for thread in threading.enumerate():
        if thread.name.startswith("pipetrain-checkpoint"):
            thread.join(60)


def test_a_late_write_holds_the_state_of_its_own_step(slow_disk):
    seen = []
    look = after_step(5, lambda: seen.append((FOLDER / "step-00000003.pt").exists()))
    late = pipetrain.train(pipeline(), out="run", overrides=look)
    prompt = pipetrain.train(pipeline(background=False), out="prompt")
    assert seen == [False]
    assert_same_run(late, prompt)
    names = sorted(file.stem for file in FOLDER.iterdir())
    assert names == sorted(file.stem for file in Path("prompt/checkpoints").iterdir())
    for name in names:
        one, other = checkpoint(late, name), checkpoint(prompt, name)
        assert one["step"] == other["step"]
        states = [
            (trained["models"], trained["optimizers"]["main"]["state"]) for trained in (one, other)
        ]
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("in_kernel", [True, False])
def test_a_new_best_is_serialised_once_and_copied(slow_disk, monkeypatch, in_kernel):
    def refuse(*_):
        raise OSError(errno.EXDEV, "not on this disk")

    if not in_kernel:
        monkeypatch.setattr(os, "copy_file_range", refuse, raising=False)
    pipetrain.train(pipeline(savers=None), out="run", until="7 steps")
    run = pipetrain.resume("run")
    best, step, last = (FOLDER / f"{name}.pt" for name in ("best", "step-00000014", "last"))
    assert slow_disk.saves == 3  # A best, the pause, and the best at the end.
    assert best.read_bytes() == step.read_bytes() == last.read_bytes()
    assert (best.samefile(step), best.samefile(last)) == (False, False)
    written = [event for event in events(run, "checkpoint") if "copy_of" not in event]
    assert len(written) == 3


def test_the_record_names_a_file_as_soon_as_it_is_there_and_no_sooner(slow_disk):
    seen = []

    def look():
        seen.append(kept_checkpoints(read_record(Path("run"))))
        slow_disk.go.set()
        join_writer()
        seen.append(kept_checkpoints(read_record(Path("run"))))

    pipetrain.train(pipeline(), out="run", overrides=after_step(8, look))
    assert seen == [{"last": 6}, {"last": 7, "best": 7}]


@pytest.mark.parametrize("step", [4, 13])
def test_a_failed_write_fails_the_run_which_then_resumes_exactly(slow_disk, step):
    def fill():
        slow_disk.error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises((OSError, pipetrain.RunFailed), match="No space left"):
        pipetrain.train(pipeline(), out="run", overrides=after_step(step, fill))
    failed = pipetrain.open_run("run")
    assert failed.status == "failed"
    assert f"step-{step - 1:08d}.pt" in events(failed, "failed")[0]["error"]
    assert all(f"{step - 1:08d}" not in event["path"] for event in events(failed, "checkpoint"))
    assert not list(FOLDER.glob(".*"))
    slow_disk.error = None
    resumed = pipetrain.resume("run", overrides={"drop": [f"reporters.at{step}"]})
    assert_same_run(resumed, pipetrain.train(pipeline()))


def test_a_full_disk_is_explained_without_waiting_for_the_next_checkpoint(capsys):
    wide = {"model.use": "mlp", "model.hidden": [300, 300]}
    overrides = wide | after_step(4, join_writer) | {"savers.checkpoint.every": "3 steps"}
    hard_pipeline()
    with disk_kit.full(room=300_000), pytest.raises((OSError, pipetrain.RunFailed)) as raised:
        pipetrain.train("hard.toml", out="run", overrides=overrides)
    assert "step-00000003.pt" in str(raised.value)
    assert len(pipetrain.open_run("run").train) < 6
    assert command(capsys, "resume", "run", "--set", "drop=reporters.at4")[0] == 0


def test_a_failed_write_is_reported_though_the_run_fails_for_another_cause(slow_disk, capsys):
    class Breaks:
        def __init__(self, run: pipetrain.RunView):
            self.run = run

        def after_step(self):
            if self.run.step == 4:
                slow_disk.error = OSError(errno.EIO, "the disk is gone")
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pipetrain.train(pipeline(schedule={"use": Breaks}), out="run")
    assert "step 3 was not finished: [Errno 5] the disk is gone" in capsys.readouterr().err


def test_a_stop_waits_for_the_write_and_then_saves(slow_disk):
    stopped = train_until_stopped(pipeline(), "run", stop_at(4))
    assert [checkpoint(stopped, name)["step"] for name in ("step-00000003", "last")] == [3, 4]


def test_a_second_ctrl_c_abandons_the_write(slow_disk):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pipetrain.train(pipeline(), out="run", overrides=after_step(7, interrupt))
    assert sorted(file.name for file in FOLDER.iterdir()) == ["last.pt", "step-00000003.pt"]
    resumed = pipetrain.resume("run", overrides={"drop": ["reporters.at7"]})
    assert_same_run(resumed, pipetrain.train(pipeline()))


def test_a_users_components_never_see_a_write_in_progress(slow_disk):
    own, at_save, at_summary = [], [], []

    def step_of(path):
        return torch.load(path, weights_only=True)["step"]

    def uploader(run: pipetrain.RunView):
        def save(snapshot, rows, summaries):
            at_save.append(step_of(FOLDER / "last.pt"))
            snapshot.write(run.folder / "own.pt", resume_point=False)
            own.append(step_of(run.folder / "own.pt"))

        return save

    class Reader:
        def report(self, split, rows):
            pass

        def summary(self, split, summary):
            at_summary.append(step_of(FOLDER / "last.pt"))

    saver = {"savers.upload": {"use": uploader, "every": "4 steps"}}
    pipetrain.train(pipeline(), out="run", overrides=saver)
    assert (own, at_save) == ([4, 7, 8, 12, 14], [3, 6, 7, 9, 12])
    for section in ("reporters", "schedules"):
        Path("run").rename(f"before-{section}")
        pipetrain.train(pipeline(), out="run", overrides={f"{section}.own": {"use": Reader}})
    assert at_summary == [6, 6, 12, 12] * 2


def test_a_best_that_is_open_on_windows_is_replaced_later(windows):  # noqa: F811
    held = []
    hold = after_step(8, lambda: (join_writer(), held.append((FOLDER / "best.pt").open("rb"))))
    let_go = after_step(18, lambda: held[0].close())
    longer = pipeline(run={"length": "21 steps"})
    run = pipetrain.train(longer, out="run", overrides=hold | let_go)
    assert "best.pt" in windows.refused
    assert [checkpoint(run, name)["step"] for name in ("best", "last")] == [21, 21]
    assert not [*FOLDER.glob("*.new"), *FOLDER.glob(".*")]


def test_damage_to_a_checkpoint_is_damage_to_a_best_that_an_earlier_release_linked_to_it():
    pipetrain.train(pipeline(), out="run", until="8 steps")
    (FOLDER / "best.pt").unlink()
    (FOLDER / "best.pt").hardlink_to(FOLDER / "step-00000007.pt")
    (FOLDER / "step-00000008.pt").unlink()
    for name in ("step-00000007.pt", "last.pt"):
        (FOLDER / name).write_bytes(b"rubbish")
    run = pipetrain.resume("run", until="7 steps")
    assert (FOLDER / "best.pt.damaged").exists()
    assert checkpoint(run, "best")["step"] == 7


def test_without_memory_to_spare_training_waits(monkeypatch, capsys):
    monkeypatch.setattr(copies, "spare_memory", lambda: 0)
    run = pipetrain.train(pipeline(), out="run")
    assert capsys.readouterr().err.count("no memory to spare") == 1
    assert not any("background_seconds" in event for event in events(run, "checkpoint"))
    assert checkpoints.read(FOLDER / "step-00000003.pt")["step"] == 3


@pytest.mark.slow
def test_workers_that_start_in_the_middle_of_a_write_do_it_no_harm(monkeypatch):
    midway, go = threading.Event(), threading.Event()

    def write(self, content, real=checkpoints._Cancellable.write):
        written = real(self, content)
        if threading.current_thread() is not threading.main_thread():
            midway.set()
            assert go.wait(60)
        return written

    def check(self, real=writer.CheckpointWriter.rename_staged):
        assert self._in_flight is None or midway.wait(60)
        real(self)

    monkeypatch.setattr(checkpoints._Cancellable, "write", write)
    monkeypatch.setattr(writer.CheckpointWriter, "rename_staged", check)
    options = {"savers.checkpoint": {"every": "4 steps", "keep": "all"}, "loader.workers": 1}
    starts_late = options | {"savers.checkpoint.monitor": []} | after_step(7, go.set)
    run = pipetrain.train(hard_pipeline(), out="run", overrides=starts_late)
    prompt = pipetrain.train(
        "hard.toml", overrides={"savers.checkpoint.keep": "all"}, until="4 steps"
    )
    saved = checkpoints.read(run.folder / "checkpoints/step-00000004.pt")
    torch.testing.assert_close(saved["models"], checkpoint(prompt)["models"], rtol=0, atol=0)


def test_tied_weights_stay_one_in_the_file():
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3))
        model[1].weight = model[0].weight
        return model

    run = pipetrain.train(pipeline(model={"use": tied}), out="run")
    saved = checkpoint(run, "step-00000003")["models"]["main"]
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()
    tied().load_state_dict(saved)
