"""A full or read-only disk, or a URL, gives each command one plain line, and costs nothing."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import typer
from disk_kit import full, read_only
from pipeline_kit import command, write
from training_kit import assert_same_run, each_batch, small

import pipetrain
from pipetrain import InputError, RunFailed
from pipetrain.cli import app
from pipetrain.toolkit import OutputGuard, atomic_files, atomic_write
from pipetrain.toolkit.disk_errors import local_path

PIPELINE = """
drop = ["reporters.progress"]
run = { length = "2 epochs", device = "cpu" }
data = { use = "random_images", train = 40, valid = 10, size = 8 }
loader = { batch_size = 20 }
model = { use = "mlp", hidden = [64] }
loss = { use = "cross_entropy" }
optimizer = { use = "adam" }
"""
# Each writes under disk/, where the run and older results lie.
WRITERS = [
    "run p.toml --out disk/new",
    "resume disk/run --set run.length=3epochs",
    "evaluate disk/run",
    "evaluate disk/run --out disk/scores",
    "predict disk/run x.npy --out disk/answers.csv",
    "export disk/run",
    "export disk/run --out disk/old.safetensors",
    "export disk/run --out disk/old.pt2",
    "plot disk/run --out disk/old.png",
    "report disk/run --out disk/old.html",
    "records disk/run --out disk/old.csv",
    "records disk/run --out disk/old.parquet",
    "init disk/start",
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    pipetrain.train(write(folder / "p.toml", PIPELINE), out=folder / "disk/run")
    np.save(folder / "x.npy", np.zeros((200, 1, 8, 8), np.uint8))
    for suffix in ("csv", "safetensors", "pt2", "png", "html", "parquet"):
        with OutputGuard(folder / f"disk/old.{suffix}", only_own=True).file() as file:
            file.write(b"an older result")
    return folder


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "project"))


def contents():
    return {file: file.read_bytes() for file in Path("disk").rglob("*") if file.is_file()}


def words(line):
    return [word.replace("3epochs", "3 epochs") for word in line.split()]


@pytest.mark.usefixtures("project")
@pytest.mark.slow
@pytest.mark.parametrize("line", WRITERS)
def test_a_disk_that_refuses_gives_one_line_and_the_command_works_later(capsys, line):
    before = contents()
    for disk, expected, cause in [
        (read_only("disk"), 2, "cannot be written: Read-only file system"),
        (full(room=100), 1, "There is no room left for"),
    ]:
        with disk:
            status, _, errors = command(capsys, *words(line))
        last = errors.splitlines()[-1]
        assert (status, cause in last, "disk" in last) == (expected, True, True), errors
        assert ("pipetrain resume" in last) == (line.startswith("resume") and expected == 1)
        assert contents() == before
    assert command(capsys, *words(line))[0] == 0


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "line", ["run p.toml --dry-run", "verify p.toml", "replay disk/run --step 1", "new-plugin mine"]
)
def test_a_full_disk_is_no_reason_to_resume_a_temporary_run(capsys, line):
    with full(room=100):
        status, _, errors = command(capsys, *line.split())
    assert (status, "There is no room left for" in errors) == (1, True), errors
    assert "resume" not in errors
    assert not Path("mine").exists()


@pytest.mark.usefixtures("project")
def test_a_machine_with_no_temporary_folder_is_said_to_have_none(capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    with read_only("/"):
        status, _, errors = command(capsys, "verify", "p.toml")
    assert (status, "a temporary folder" in errors) == (1, True)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "line",
    ["show disk/run", "records disk/run", "predict disk/run x.npy", "replay disk/run --step 1"],
)
def test_a_run_on_a_read_only_disk_can_be_read(capsys, line):
    with read_only("disk"):
        status, printed, _ = command(capsys, *line.split())
    assert (status, len(printed.splitlines()) > 4) == (0, True)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "line",
    [
        "run p.toml --out x.npy/run",
        "evaluate disk/run --out x.npy/scores",
        "predict disk/run x.npy --out p.toml/a.csv",
        "export disk/run --out x.npy/a.safetensors",
        "records disk/run --out x.npy/a.csv",
        "init x.npy/start",
        f"run p.toml --out {'long' * 99}",
        f"predict disk/run x.npy --out {'long' * 99}.csv",
        f"export disk/run --out {'long' * 99}.safetensors",
        f"evaluate disk/run --out {'long' * 99}",
    ],
    ids=lambda line: line[:50],
)
def test_a_place_that_cannot_exist_is_the_users_mistake(capsys, line):
    status, _, errors = command(capsys, *line.split())
    assert (status, line.split()[-1].partition("/")[0] in errors) == (2, True)


def test_a_disk_that_turns_read_only_under_a_run_leaves_it_resumable(tmp_path):
    disk = read_only(tmp_path)
    turn = each_batch(lambda run, split, rows: run.step == 4 and disk.__enter__())
    pipeline = small(savers={"checkpoint": {"every": "3 steps"}})
    try:
        with pytest.raises(RunFailed, match=r"Read-only file system.*pipetrain resume"):
            pipetrain.train(pipeline, out=tmp_path / "run", overrides={"reporters.turn": turn})
    finally:
        disk.__exit__(None, None, None)
    resumed = pipetrain.train(pipeline, out=tmp_path / "run", resume=True)
    assert_same_run(resumed, pipetrain.train(pipeline, out=tmp_path / "unbroken"))


def test_a_short_write_in_c_is_known_for_a_full_disk(tmp_path):
    with (
        pytest.raises(OSError, match=r"a\.npy") as caught,
        full(room=1000),
        atomic_write(tmp_path / "a.npy") as file,
    ):
        np.save(file, np.ones(9999))
    assert caught.value.errno == errno.EFBIG


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EBADF])
def test_a_mount_that_cannot_sync_link_or_change_modes_holds_a_run(tmp_path, monkeypatch, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    unbroken = pipetrain.train(small(), out=tmp_path / "unbroken")
    for name in ("fsync", "link", "chmod"):
        monkeypatch.setattr(os, name, refuse)
    pipetrain.train(small(), out=tmp_path / "run", until="3 steps")
    assert_same_run(pipetrain.resume(tmp_path / "run"), unbroken)
    with atomic_files(tmp_path) as scratch:
        (scratch / "private").touch(0o600)
    assert (tmp_path / "private").exists()


@pytest.mark.usefixtures("project")
def test_an_export_is_as_readable_as_any_new_file(capsys):
    assert command(capsys, "export", "disk/run")[0] == 0
    Path("new").touch()
    assert Path("disk/run/model.safetensors").stat().st_mode == Path("new").stat().st_mode


WITH_OUT = [
    name
    for name, subcommand in typer.main.get_command(app).commands.items()
    if any("--out" in option.opts for option in subcommand.params)
]


@pytest.mark.parametrize("name", WITH_OUT)
def test_every_commands_out_refuses_a_url(capsys, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    status, _, errors = command(capsys, name, "--out", "s3://made-up.invalid/a.csv")
    assert status == 2
    assert errors.startswith("--out s3://made-up.invalid/a.csv: pipetrain cannot write to a URL")
    assert list(tmp_path.iterdir()) == []


class CloudPath:
    def __str__(self):
        return "az://made-up.invalid/run"

    def __fspath__(self):
        pytest.fail("this would download it")


@pytest.mark.parametrize(
    "out",
    [
        *("gs://made-up.invalid/run", Path("s3://made-up.invalid"), "https://made-up.invalid/a"),
        *("file:///made-up/run", "zip::s3://made-up.invalid", "me@made-up.invalid:/runs"),
        CloudPath(),
    ],
    ids=str,
)
def test_python_refuses_a_url_too(capsys, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="cannot write to a URL"):
        pipetrain.train(small(), out=out)
    assert command(capsys, "init", str(out))[0] == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("out", ["C:/runs/a", "runs/lr:0.1/a", "10:30/a", "lr:0.1"])
def test_a_local_name_with_a_colon_is_no_url(out):
    assert local_path(out, "--out") == Path(out)
