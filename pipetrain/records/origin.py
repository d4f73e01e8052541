"""A backup of the record's attributes, so that the weights are usable without `stats.h5`.

A checkpoint cannot hold them: they name the preprocessor's class, and a checkpoint must never
decide which code is run.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.records import run_folder, weights
from pipetrain.records.log import Log
from pipetrain.records.paths import ORIGIN_FILE, SPLITS_FILE
from pipetrain.records.reader import Unreadable, read_record
from pipetrain.toolkit.disk_errors import FileInUse


def write_origin(folder: Path, attributes: Mapping[str, Any]) -> None:
    changing = ("resume_points", weights.ATTRIBUTE)
    kept = {name: value for name, value in attributes.items() if name not in changing}
    with suppress(FileInUse):  # The copy from an earlier attempt will do.
        run_folder.write(folder / ORIGIN_FILE, json.dumps(kept, default=str).encode())


def read_attributes(folder: Path) -> dict[str, Any]:
    """The record's attributes, or their backup if the record cannot be read."""
    try:
        return read_record(folder).attributes
    except Unreadable:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((folder / ORIGIN_FILE).read_bytes()))
        raise


def attributes_for_weights(folder: Path, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes needed to use the checkpoint `saved`, even if the record is lost."""
    try:
        return read_attributes(folder)
    except Unreadable as error:
        Log().say(f"{error}. The preprocessing is taken from the training data instead.")
    guessed = 2 if (folder / SPLITS_FILE).exists() else 1  # Earlier checkpoints do not say.
    return {
        "run_id": saved.get("run_id"),
        "pipeline": saved["pipeline"],
        # No class has this name, so the data's factory is asked for it.
        "preprocess": "the data's preprocessor",
        "reading_version": saved.get("reading_version", guessed),
    }
