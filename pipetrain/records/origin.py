"""A spare copy of the record's attributes, so that the weights do not depend on `stats.h5`.

Checkpoints cannot hold it: it names the preprocessor's class, and they must never choose code.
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
    with suppress(FileInUse):  # An earlier attempt's will do.
        run_folder.write(folder / ORIGIN_FILE, json.dumps(kept, default=str).encode())


def read_attributes(folder: Path) -> dict[str, Any]:
    """The record's, or the copy of them."""
    try:
        return read_record(folder).attributes
    except Unreadable:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((folder / ORIGIN_FILE).read_bytes()))
        raise


def attributes_for_weights(folder: Path, saved: Mapping[str, Any]) -> dict[str, Any]:
    """What it takes to use the checkpoint `saved`, whatever has become of the record."""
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
