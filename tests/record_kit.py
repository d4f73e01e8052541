"""Records of made-up runs, written through the real writer, and the commands that read them."""

import json

import numpy as np
import pytest

from pipetrain.cli import main
from pipetrain.records.record import TABLES, Record, joined, make_rows
from pipetrain.records.writer import Writer

MEMORY_COLUMNS = "process_memory_mib", "process_heap_mib"
STEPS, EPOCH = 1000, 100
STEP = np.arange(1, STEPS + 1)


def healthy_loss(seed=0):
    noise = np.random.default_rng(seed).lognormal(0, 0.15, STEPS)
    return (0.2 + 2.1 * np.exp(-STEP / 120)) * noise


def made_up(name="trial", lr=0.001, valid_loss=None, valid_accuracy=None, memory=500, **columns):
    """Ten epochs of 100 steps, 10 ms each, with any training columns replaced."""
    columns = {"size": 64, "loss": healthy_loss(), "t_data": 0.001, "t_batch": 0.01, **columns}
    train = make_rows(
        {
            **{"step": STEP, "epoch": (STEP - 1) // EPOCH + 1, "batch": (STEP - 1) % EPOCH + 1},
            **{"accuracy": STEP / STEPS, "lr": lr, "samples": 0, "time": 0, **columns},
        }
    )
    train["samples"], train["time"] = train["size"].cumsum(), train["t_batch"].cumsum()
    ends = train[EPOCH - 1 :: EPOCH]
    each_pass = {"step": ends["step"], "epoch": ends["epoch"], "time": ends["time"], "size": 640}
    valid = {
        **each_pass,
        "loss": 0.3 + 1 / ends["epoch"] if valid_loss is None else valid_loss,
        "accuracy": valid_accuracy or [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.875, 0.8, 0.75],
    }
    samples = train[24::25]
    tables = {
        **{name: joined([], columns) for name, columns in TABLES.items()},
        "train": train,
        "summary/train": make_rows({**each_pass, "loss": train["loss"].reshape(10, -1).mean(1)}),
        "summary/valid": make_rows(valid),
        "system": make_rows(
            {
                "step": samples["step"],
                "time": samples["time"],
                **dict.fromkeys(MEMORY_COLUMNS, memory),
            }
        ),
    }
    attributes = {
        "name": name,
        "status": "finished",
        "pipeline": f'[optimizers.main]\nuse = "adam"\nlr = {lr}\n[models.main]\nhidden = [8, 4]\n',
        "directions": {"loss": False, "accuracy": True},
        "torch_version": "2.11.0",
        "data": {"classes": ["cat", "dog"]},
    }
    return Record(attributes, tables, [], {"valid/confusion": (STEPS, np.array([[7, 1], [2, 6]]))})


def with_tables(record, text):
    """The same record, with more TOML at the end of its pipeline."""
    record.attributes["pipeline"] += f"{text}\n"
    return record


def save(folder, record, status="finished"):
    folder.mkdir(parents=True)
    Writer(folder, record).close(status)
    return folder


def command(capsys, *arguments, status=0):
    """What a command prints: its output, or its error if it is expected to fail."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    printed = capsys.readouterr()
    assert ended.value.code == status, printed.err
    return printed.err if status else printed.out


def as_json(capsys, *arguments):
    return json.loads(command(capsys, *arguments, "--json"), parse_constant=pytest.fail)
