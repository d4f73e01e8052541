"""Keeps a copy of the record's tables as text, one file a table, growing as the run goes."""

import csv
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import pipetrain
from pipetrain import ReporterMethods, Rows, RunView, Span, Summary
from pipetrain.toolkit import escape_formula

_SPLITS = ("train", "valid", "test")
_ROWS_PER_WRITE = 10_000
_JSON_MEMBER = re.compile(r'"(?:[^"\\]|\\.)*": [^,}]*')


@dataclass
class _File:
    """A table's file, and the rows that are still to go into it."""

    path: Path
    columns: list[str]
    """In the record's order, so that a resumed run has the same file as an unbroken one."""
    written: list[str] | None = None
    """The columns that the file has. None until this attempt first writes to the file."""
    waiting: list[Rows] = field(default_factory=list)


class _TextTables(ReporterMethods):
    """A reporter that keeps each table of the record as a text file, in a subclass's format.

    Files are changed in place, which `tail -f` follows and Windows allows under most readers.
    """

    reads_checkpoints = False
    suffix: str

    def __init__(self, run: RunView, every: Span) -> None:
        self.every = every
        self._run = run
        self._files: dict[str, _File] = {}

    def start(self, step: int) -> None:
        """Rewrites the files from the record, since a resume may have dropped later rows."""
        folder = self._run.folder / self.suffix
        folder.mkdir(exist_ok=True)
        record = pipetrain.open_run(self._run.folder)
        for split in _SPLITS:
            tables = {split: getattr(record, split), f"summary-{split}": record.summary[split]}
            for table, frame in tables.items():
                file = self._files[table] = _File(folder / f"{table}.{self.suffix}", list(frame))
                if len(frame):
                    self.report(table, frame.to_records(index=False))
                elif file.path.exists():
                    _clear(file.path)

    def report(self, split: str, rows: Rows) -> None:
        file = self._files[split]
        for name in rows.dtype.names or ():
            if name not in file.columns:
                # The only column with a fixed place that a table may begin without.
                place = file.columns.index("loss") + 1 if name == "accuracy" else len(file.columns)
                file.columns.insert(place, name)
        starts = range(0, len(rows), _ROWS_PER_WRITE)
        file.waiting += [rows[start : start + _ROWS_PER_WRITE] for start in starts]
        with suppress(PermissionError):  # A spreadsheet on Windows locks the file while it is open.
            self._write(file)

    def summary(self, split: str, summary: Summary) -> None:
        types = [(name, _stored_type(name)) for name in summary]
        with np.errstate(over="ignore"):
            self.report(f"summary-{split}", np.array([tuple(summary.values())], types))

    def end(self, status: str) -> None:
        errors = []
        for file in self._files.values():
            try:
                self._write(file)
            except PermissionError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _write(self, file: _File) -> None:
        if not file.waiting:
            return
        if file.written != file.columns:
            self._rewrite(file)
        with file.path.open("a", encoding="utf-8") as text:
            for rows in file.waiting:
                cells = (self._cells(rows, name) for name in file.columns)
                text.write("".join(map(self._line, zip(*cells, strict=True))))
        file.waiting = []

    def _rewrite(self, file: _File) -> None:
        """Rewrites the file with all the columns. A new column is empty in the earlier rows."""
        with (
            file.path.open("r+" if file.written else "w+", encoding="utf-8") as text,
            tempfile.TemporaryFile("w+", encoding="utf-8", dir=file.path.parent) as new,
        ):
            new.write(self._header(file.columns))
            empty = {name: self._empty(name) for name in file.columns}
            for cells in self._read(text):
                row = empty | dict(zip(file.written or (), cells, strict=True))
                new.write(self._line(list(row.values())))
            new.seek(0)
            text.seek(0)
            shutil.copyfileobj(new, text)
        file.written = list(file.columns)

    def _cells(self, rows: Rows, name: str) -> list[str]:
        if name not in (rows.dtype.names or ()):
            return [self._empty(name)] * len(rows)
        return list(self._texts(name, rows[name]).tolist())

    def _empty(self, name: str) -> str:
        return str(self._texts(name, np.array([np.nan]))[0])

    def _header(self, columns: Sequence[str]) -> str:
        return ""

    def _texts(self, name: str, values: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _line(self, cells: Sequence[str]) -> str:
        raise NotImplementedError

    def _read(self, lines: Iterator[str]) -> Iterator[list[str]]:
        raise NotImplementedError


class Csv(_TextTables):
    """Writes CSV. Only the header can need quotes, since the values are numbers."""

    suffix = "csv"

    def _header(self, columns: Sequence[str]) -> str:
        names = map(escape_formula, columns)
        csv.writer(line := io.StringIO(), lineterminator="\n").writerow(names)
        return line.getvalue()

    def _texts(self, name: str, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), "", values.astype(str))

    def _line(self, cells: Sequence[str]) -> str:
        return ",".join(cells) + "\n"

    def _read(self, lines: Iterator[str]) -> Iterator[list[str]]:
        next(csv.reader(lines), None)
        return (line[:-1].split(",") for line in lines)


class JsonLines(_TextTables):
    """Writes one JSON object for each row."""

    suffix = "jsonl"

    def _texts(self, name: str, values: np.ndarray) -> np.ndarray:
        texts = np.where(np.isfinite(values), values.astype(str), "null")
        return np.char.add(f"{json.dumps(name)}: ", texts)

    def _line(self, cells: Sequence[str]) -> str:
        return f"{{{', '.join(cells)}}}\n"

    def _read(self, lines: Iterator[str]) -> Iterator[list[str]]:
        return map(_JSON_MEMBER.findall, lines)


def _stored_type(name: str) -> str:
    if name in ("step", "epoch", "size"):
        return "i8"
    return "f8" if name == "time" or name.startswith("t_") else "f4"


def _clear(path: Path) -> None:
    try:
        path.unlink()
    except PermissionError:
        # The file is in use. If it is also locked, the first write replaces it.
        with suppress(PermissionError):
            path.write_bytes(b"")
