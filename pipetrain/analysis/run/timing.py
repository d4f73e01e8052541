"""Where a run's time went."""

import numpy as np

from pipetrain.api.protocols import Rows
from pipetrain.records.record import SPLITS, Record

ACTIVITIES = {
    "data": "waiting for data",
    "compute": "computing",
    "valid": "validating",
    "test": "testing",
    "save": "saving",
    "other": "other",
}


def time_spent(record: Record) -> dict[str, float]:
    """Seconds for each of `ACTIVITIES`, which add up to the run's time."""
    train, valid, test = (record.tables[split] for split in SPLITS)
    waiting = float(np.nansum(train["t_data"]))
    saves = record.events_of("checkpoint")
    spent = {
        "data": waiting,
        "compute": max(float(np.nansum(train["t_batch"])) - waiting, 0.0),
        "valid": float(np.nansum(valid["t_batch"])),
        "test": float(np.nansum(test["t_batch"])),
        "save": float(sum(event["detail"].get("seconds", 0) for event in saves)),
    }
    ends = [rows["time"][-1] for rows in (train, valid, test) if len(rows)]
    clock = float(np.nanmax([0, *ends, *(event["time"] for event in saves)]))
    return spent | {"other": max(clock - sum(spent.values()), 0.0)}


def unprofiled_steps(record: Record) -> Rows:
    """The training rows without those that `--profile` slowed, unless there are no others."""
    train = rows = record.tables["train"]
    for steps in (event["detail"] for event in record.events_of("profile")):
        rows = rows[(rows["step"] < steps["first_step"]) | (rows["step"] > steps["last_step"])]
    return rows if len(rows) else train
