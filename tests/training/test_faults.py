"""Non-finite numbers, exceptions, full disks and rival writers."""

import errno
import io
import signal
from contextlib import contextmanager
from pathlib import Path

import h5py
import pytest
import torch
from pipeline_kit import command, write
from torch import nn
from training_kit import (
    HARD_CODE,
    assert_same_run,
    checkpoint,
    each_batch,
    events,
    hard_pipeline,
    points,
    small,
    stop_at,
    train_until_stopped,
)

import pipetrain
from pipetrain import InputError, RunFailed
from pipetrain.checkpoints import files as checkpoints


def test_a_nan_stops_the_run_at_its_step_and_reaches_no_checkpoint(capsys):
    pipeline = hard_pipeline()
    write(
        "hard.py",
        HARD_CODE
        + """
def loss(output, target, run: pipetrain.RunView):
    return nn.functional.cross_entropy(output, target) * (torch.nan if run.step == 7 else 1)
""",
    )
    status, _, errors = command(
        capsys, "run", pipeline, "--out", "run", "--set", "loss.use=./hard.py:loss"
    )
    run = pipetrain.open_run("run")
    assert (status, run.status) == (1, "failed")
    assert "loss became nan at step 8" in errors
    assert list(run.train["loss"].isna()) == [False] * 7 + [True]
    assert checkpoint(run)["step"] == 6
    for file in Path("run/checkpoints").glob("*.pt"):
        assert all(
            tensor.isfinite().all()
            for tensor in checkpoint(run, file.stem)["models"]["main"].values()
        )


def test_weights_ruined_by_a_step_with_a_finite_loss_are_not_saved():
    def loss(output, target, run: pipetrain.RunView):
        ruin = (output * 0).sum().sqrt() if run.step == 3 else 0
        return nn.functional.cross_entropy(output, target) + ruin

    pipeline = small(loss={"use": loss}, savers={"checkpoint": {"every": "2 steps"}})
    with pytest.raises(RunFailed, match=r"after step 4, .* is not finite"):
        pipetrain.train(pipeline, out="run")
    assert checkpoint(pipetrain.open_run("run"))["step"] == 2


class Brittle(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        if self.calls == 4:
            raise ZeroDivisionError("mine")
        return super().forward(inputs)


class BrittleData(list):
    classes, fingerprint = "abc", "same"

    def __getitem__(self, index):
        return 1 / 0 if index == 25 else super().__getitem__(index)


@pytest.mark.parametrize(
    ("tables", "culprit"),
    [
        ({"model": Brittle(4, 3)}, "model"),
        ({"data": {"train": BrittleData(points(50))}}, "data"),
        ({"data": {"train": BrittleData(points(50))}, "loader": {"workers": 2}}, "data"),
    ],
)
def test_an_exception_keeps_its_traceback_names_the_component_and_every_row(tables, culprit):
    with pytest.raises(ZeroDivisionError) as caught:
        pipetrain.train(small(**tables), out="run")
    assert caught.value.__notes__[0].endswith(f": {culprit}")
    with h5py.File("run/stats.h5") as file:
        assert (file.attrs["status"], list(file["train"]["step"])) == ("failed", [1, 2, 3])


def test_an_exception_while_the_classes_are_counted_names_the_data():
    data = BrittleData(points(50))
    data.classes = None
    with pytest.raises(ZeroDivisionError) as caught:
        pipetrain.train(small(data={"train": data}))
    assert caught.value.__notes__[0].endswith(": data")


@pytest.mark.slow
def test_a_run_that_failed_before_its_first_row_starts_afresh_with_the_mended_code():
    pipeline = hard_pipeline()
    write("hard.py", HARD_CODE.replace("time.sleep", "tim.sleep"))
    with pytest.raises(NameError):
        pipetrain.train(pipeline, out="run")
    write("hard.py", HARD_CODE)
    run = pipetrain.train(pipeline, out="run", resume=True, overrides={"run.seed": 1})
    assert run.status == "finished"
    assert "tim.sleep" not in Path("run/code/hard.py").read_text()


def test_other_code_lying_in_the_folder_is_neither_adopted_nor_overwritten():
    other = write("run/code/hard.py", "mine")
    with pytest.raises(InputError, match="holds another copy of hard"):
        pipetrain.train(hard_pipeline(), out="run")
    assert other.read_text() == "mine"


def test_one_ctrl_c_that_arrives_twice_still_saves():
    def echo(run, split, rows):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        pipetrain.train(small(reporters={"echo": each_batch(echo)}), out="run")
    assert checkpoint(pipetrain.open_run("run"))["step"] == 1


def test_a_failing_reporter_is_switched_off_and_training_goes_on():
    calls = []

    def fail(run, split, rows):
        calls.append(run.step)
        raise KeyError("mine")

    run = pipetrain.train(hard_pipeline(), overrides={"reporters.bad": each_batch(fail)})
    assert calls == [1]
    assert events(run, "reporter_failed") == [
        {"reporter": "reporters.bad", "error": "KeyError: 'mine'"}
    ]
    assert "Traceback" in (run.folder / "log.jsonl").read_text()
    assert_same_run(run, pipetrain.train("hard.toml"))


def test_a_second_writer_is_refused():
    refusals = []

    def intrude(run, split, rows):
        if (split, run.step) == ("train", 2):
            with pytest.raises(InputError) as caught:
                pipetrain.resume(run.folder)
            refusals.append((str(caught.value), pipetrain.open_run(run.folder).status))

    run = pipetrain.train(small(reporters={"intruder": each_batch(intrude)}))
    [(message, status)] = refusals
    assert "being written by another process" in message
    assert (status, run.status) == ("running", "finished")


@pytest.mark.slow
def test_a_reader_that_holds_the_file_open_blocks_nothing():
    train_until_stopped(hard_pipeline(), "run", stop_at(4))
    with h5py.File("run/stats.h5") as held:
        run = pipetrain.train("hard.toml", out="run", resume=True)
        assert (len(held["train"]), len(run.train)) == (4, 16)


class Filling(io.RawIOBase):
    def __init__(self, file, writes):
        self.file, self.left = file, writes

    def write(self, content):
        self.left -= 1
        if self.left < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return self.file.write(content)


def test_a_full_disk_at_any_write_of_a_checkpoint_leaves_the_old_one(monkeypatch):
    path, atomic = Path("last.pt"), checkpoints.atomic_write
    checkpoints.write(path, {"format_version": 1, "models": {"main": torch.zeros(9)}})
    for writes in range(1000):

        @contextmanager
        def filling(target, writes=writes):
            with atomic(target) as file:
                yield Filling(file, writes)

        monkeypatch.setattr(checkpoints, "atomic_write", filling)
        try:
            checkpoints.write(path, {"format_version": 1, "models": {"main": torch.ones(9)}})
            break
        except OSError as error:
            failure = error
        assert failure.errno == errno.ENOSPC
        assert checkpoints.read(path)["models"]["main"].sum() == 0
        assert list(Path().iterdir()) == [path]
    assert writes > 10
    assert checkpoints.read(path)["models"]["main"].sum() == 9


@pytest.mark.slow
@pytest.mark.parametrize("limit", [2_000, 12_000, 40_000])
def test_a_run_out_of_room_says_so_and_resumes_once_there_is_room(limit):
    resource = pytest.importorskip("resource")
    pipeline = small(
        run={"length": "20 steps"},
        model={"use": "mlp", "hidden": [2000]},
        savers={"checkpoint": {"every": "3 steps"}},
    )
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(run, split, rows):
        if run.step == 8:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))

    try:
        with pytest.raises(RunFailed, match="no room left"):
            pipetrain.train(pipeline, out="run", overrides={"reporters.fill": each_batch(fill)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(pipetrain.open_run("run").train) >= 7
    assert_same_run(pipetrain.train(pipeline, out="run", resume=True), pipetrain.train(pipeline))
