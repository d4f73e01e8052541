"""A run's record as DataFrames."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import tomli

from pipetrain.records.paths import STATS_FILE
from pipetrain.records.process import is_alive
from pipetrain.records.reader import read_record, record_files
from pipetrain.records.record import SPLITS, Record
from pipetrain.records.samples import ATTRIBUTE, THUMBNAILS, as_columns
from pipetrain.records.tags import TagsAndNote, read_tags
from pipetrain.records.weights import RunWeights, run_weights

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import NDArray


def open_run(path: str | os.PathLike[str]) -> Run:
    """Read a run's folder, or a bare stats.h5. The run may be live, killed or finished."""
    path = Path(path)
    record = read_record(path, with_samples=False)
    files = record_files(path.resolve() if path.is_dir() else path.absolute())
    if record.attributes.get("status") == "running" and not is_being_written(record, files):
        # It may have ended normally since the first reading.
        record = read_record(path, with_samples=False)
        if record.attributes["status"] == "running" and not is_being_written(record, files):
            record.attributes["status"] = "killed"
    return Run(files[0], record)


def record_of(run: Run) -> Record:
    """The run's plain arrays, for code that should not wait for pandas to load."""
    return run._record


def path_of(run: Run) -> Path:
    """The run's folder, or its file if that is a renamed copy with no folder of its own."""
    return run.folder if run._file.name == STATS_FILE else run._file


def tags_of(run: Run) -> TagsAndNote:
    return read_tags(path_of(run))


def sample_columns(run: Run) -> dict[str, dict[str, Any]]:
    record = read_record(run._file, with_batches=False)
    classes = record.attributes.get(ATTRIBUTE, {}).get("classes", ())
    tables = {key: rows for key, (_, rows) in record.samples.items() if key != THUMBNAILS}
    return {key: as_columns(rows, classes) for key, rows in tables.items()}


class LastBatch(NamedTuple):
    """The last training batch, with the model's output for it."""

    input: Any
    target: Any
    output: Any


class Run:
    """A record as it stood when `open_run` read it. It keeps no file open."""

    def __init__(self, file: Path, record: Record) -> None:
        self._file = file
        self._record = record
        self.last_batch: LastBatch | None = None
        """The last training batch, on the CPU, if a call that trained returned this object."""

    @property
    def folder(self) -> Path:
        return self._file.parent

    @property
    def name(self) -> str:
        return str(self.attributes.get("name") or path_of(self).name)

    @property
    def status(self) -> str:
        """One of "running", "finished", "paused", "interrupted", "failed" and "killed"."""
        return str(self.attributes["status"])

    @property
    def attributes(self) -> dict[str, Any]:
        return self._record.attributes

    @cached_property
    def pipeline(self) -> dict[str, Any]:
        """The resolved pipeline."""
        return tomli.loads(self.attributes.get("pipeline", ""))

    @cached_property
    def train(self) -> pd.DataFrame:
        return self._table("train")

    @cached_property
    def valid(self) -> pd.DataFrame:
        return self._table("valid")

    @cached_property
    def test(self) -> pd.DataFrame:
        return self._table("test")

    @cached_property
    def summary(self) -> dict[str, pd.DataFrame]:
        """For each split, one row an epoch or evaluation."""
        return {split: self._table(f"summary/{split}") for split in SPLITS}

    @cached_property
    def system(self) -> pd.DataFrame:
        return self._table("system")

    @cached_property
    def events(self) -> pd.DataFrame:
        """`step`, `time`, `kind`, and `detail`, which is a dict."""
        import pandas as pd

        return pd.DataFrame(self._record.events, columns=["step", "time", "kind", "detail"])

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """The latest value of each metric that is not one number, such as "valid/confusion"."""
        return {key: array for key, (_, array) in self._record.arrays.items()}

    @cached_property
    def samples(self) -> dict[str, pd.DataFrame]:
        """One row a sample, under keys such as "valid" and "best/valid". Read on first use."""
        import pandas as pd

        return {key: pd.DataFrame(columns) for key, columns in sample_columns(self).items()}

    @property
    def weights(self) -> RunWeights:
        """The `step` and `file` of the weights that are tested and used, and what chose them."""
        return run_weights(self._record)

    @property
    def tags(self) -> list[str]:
        return tags_of(self).tags

    @property
    def note(self) -> str:
        return tags_of(self).note

    def __repr__(self) -> str:
        steps = len(self._record.tables["train"])
        return f"<Run {self.name}: {self.status}, {steps} steps, in {self.folder}>"

    def _table(self, name: str) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(self._record.tables[name])


def is_being_written(record: Record, files: list[Path]) -> bool:
    last_write = 0.0
    for file in files:
        with suppress(FileNotFoundError):
            last_write = max(last_write, file.stat().st_mtime)
    return is_alive(record.attributes.get("process", {}), last_write)
