"""Lists a folder of data, leaving out what pipetrain itself has written there."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from pipetrain.api.errors import InputError
from pipetrain.api.reading import reads_runs_before
from pipetrain.toolkit.manifest import MANIFEST, WHOLE_FOLDER, checksum, read_manifest

_RECORD_FILES = {"stats.h5", "stats.journal"}
_TRAINING_FILES = ("log.jsonl", "pipeline.toml", "stats.origin.json")
_SCHEMA = "pipeline.schema.json"


def list_data(folder: Path) -> list[Path]:
    """What is directly in a folder, by name, except for pipetrain's own output.

    That is a run, a sweep, an evaluation, a cache, and whatever a command wrote to its `--out`.
    """
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}") from error
    outputs = _output_files(folder, {entry.name for entry in entries})
    return [
        folder / entry.name
        for entry in entries
        if entry.name not in outputs and not (_is_folder(entry) and _is_output(folder / entry.name))
    ]


def walk_data(folder: Path) -> Iterator[Path]:
    """The files that `list_data` leads to, in order. Skips hidden files and linked folders."""
    for path in list_data(folder):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK):
            yield from walk_data(path)


def is_run(folder: Path) -> bool:
    """Whether it is a run's folder or an evaluation's. A user's data may have a stats.h5 too."""
    return (
        _has(folder, "stats.origin.json")
        or _has(folder, "stats.journal")
        or _has(folder, ".lock", "log.jsonl")
        or (_has(folder, "stats.h5") and _started(folder) is not None)
    )


def is_sweep(folder: Path) -> bool:
    for name in ("sweep.json", "sweep.backup.json"):
        with suppress(OSError, ValueError, TypeError, RecursionError):
            return {"monitor", "pipeline", "trials"} <= set(
                json.loads((folder / name).read_bytes())
            )
    return False


def _output_files(folder: Path, names: set[str]) -> set[str]:
    outputs = {MANIFEST}
    # An evaluation is just its record, which may have been put among the user's files.
    if names & _RECORD_FILES and reads_runs_before() is None and is_run(folder):
        outputs |= _RECORD_FILES
    if _SCHEMA in names and reads_runs_before() is None:
        outputs |= {_SCHEMA, "pipeline.toml"}
    if MANIFEST in names and WHOLE_FOLDER not in (listed := read_manifest(folder)):
        for name in {name for name, _ in listed if name in names}:
            with suppress(OSError):
                if (name, checksum(folder / name)) in listed:
                    outputs.add(name)
    return outputs


def _is_output(folder: Path) -> bool:
    if WHOLE_FOLDER in read_manifest(folder):
        return True
    before = reads_runs_before()
    if is_run(folder) and any(_has(folder, name) for name in _TRAINING_FILES):
        return before is None or (_started(folder) or before) >= before
    return (before is None and is_sweep(folder)) or _holds_only_output(folder)


def _holds_only_output(folder: Path) -> bool:
    """Whether the folder is like runs/. It stops at the first data file, so it is quick."""
    is_empty = True
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                is_output = _is_output(folder / entry.name)
            else:
                is_output = entry.name in _RECORD_FILES and is_run(folder)
            if not is_output:
                return False
            is_empty = False
    return not is_empty


def _started(folder: Path) -> datetime | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        origin = json.loads((folder / "stats.origin.json").read_bytes())
        return datetime.fromisoformat(origin["started"])
    import h5py

    with (
        suppress(OSError, ValueError, KeyError, TypeError),
        (folder / "stats.h5").open("rb") as file,
        h5py.File(file, "r") as record,
    ):
        if "run_id" in record.attrs and "format_version" in record.attrs:
            return datetime.fromisoformat(record.attrs["started"])
    return None


def _has(folder: Path, *names: str) -> bool:
    return all(os.path.lexists(folder / name) for name in names)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # Such as a loop of links.
        return entry.is_dir()
    return False
