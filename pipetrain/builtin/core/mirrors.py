"""Keeps a copy of the record's tables as text, one file a table, growing as the run goes."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import pipetrain
from pipetrain import Rows, RunView, Span, Summary

_SPLITS = ("train", "valid", "test")
_ROWS_AT_ONCE = 10_000


class _Mirror:
    suffix: str

    def __init__(self, run: RunView, every: Span) -> None:
        self.every = every
        self._run = run
        self._folder = run.folder / self.suffix

    def start(self, step: int) -> None:
        """Written afresh from the record, which alone knows what a resume has dropped."""
        self._folder.mkdir(exist_ok=True)
        record = pipetrain.open_run(self._run.folder)
        for split in _SPLITS:
            tables = {split: getattr(record, split), f"summary-{split}": record.summary[split]}
            for table, frame in tables.items():
                self._path(table).unlink(missing_ok=True)
                self.report(table, frame.to_records(index=False))

    def report(self, split: str, rows: Rows) -> None:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            self._append(self._path(split), rows[start : start + _ROWS_AT_ONCE])

    def summary(self, split: str, summary: Summary) -> None:
        types = [(name, _stored_type(name)) for name in summary]
        with np.errstate(over="ignore"):
            self.report(f"summary-{split}", np.array([tuple(summary.values())], types))

    def _path(self, table: str) -> Path:
        return self._folder / f"{table}.{self.suffix}"

    def _append(self, path: Path, rows: Rows) -> None:
        raise NotImplementedError


class Csv(_Mirror):
    """No cell needs quotes: values are numbers, and a column's name has no comma."""

    suffix = "csv"

    def __init__(self, run: RunView, every: Span) -> None:
        super().__init__(run, every)
        self._columns: dict[Path, list[str]] = {}

    def _append(self, path: Path, rows: Rows) -> None:
        present = rows.dtype.names or ()
        known = self._columns.get(path, [])
        if added := [name for name in present if name not in known]:
            self._columns[path] = [*known, *added]
            _rewrite(path, self._columns[path], len(added))
        columns = [
            np.where(np.isnan(rows[name]), "", rows[name].astype(str)).tolist()
            if name in present
            else [""] * len(rows)
            for name in self._columns[path]
        ]
        _append_lines(path, map(",".join, zip(*columns, strict=True)))


class JsonLines(_Mirror):
    suffix = "jsonl"

    def _append(self, path: Path, rows: Rows) -> None:
        members = [
            np.char.add(
                f"{json.dumps(name)}: ",
                np.where(np.isfinite(rows[name]), rows[name].astype(str), "null"),
            ).tolist()
            for name in rows.dtype.names or ()
        ]
        _append_lines(path, (f"{{{', '.join(row)}}}" for row in zip(*members, strict=True)))


def _stored_type(name: str) -> str:
    if name in ("step", "epoch", "size"):
        return "i8"
    return "f8" if name == "time" or name.startswith("t_") else "f4"


def _append_lines(path: Path, lines: Iterator[str]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("\n".join(lines) + "\n")


def _rewrite(path: Path, columns: Sequence[str], added: int) -> None:
    """Under a new header, with empty cells in the rows from before the added columns."""
    # A spreadsheet would run a heading that starts like a formula.
    header = ",".join(f"'{name}" if name.startswith("-") else name for name in columns)
    wider = path.with_name(f".{path.name}.tmp")
    with wider.open("w", encoding="utf-8") as new:
        new.write(f"{header}\n")
        if path.exists():
            with path.open(encoding="utf-8") as old:
                next(old)
                new.writelines(f"{line[:-1]}{',' * added}\n" for line in old)
    wider.replace(path)
