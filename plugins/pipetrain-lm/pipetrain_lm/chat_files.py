"""Reads files of chats: JSON Lines, a JSON array, Parquet or CSV."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import pipetrain
from pipetrain import InputError
from pipetrain_lm import text_files
from pipetrain_lm.chat_records import (
    USUAL_KEYS,
    Chat,
    ChatFormat,
    DuplicateKeyObject,
    InvalidChat,
    strings_in,
)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES, CSV_SUFFIXES = (".parquet", ".pq"), (".csv", ".tsv")
_UNSUPPORTED_SUFFIXES = (".gz", ".zst", ".zip", ".xlsx", ".arrow")
_MAX_FAULTS = 20


class Record(NamedTuple):
    """`value` is an InvalidChat if it is unreadable. `unit` is what `number` counts, from 1."""

    unit: str
    number: int
    value: Any

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def parse(self, form: ChatFormat) -> Chat:
        if isinstance(self.value, InvalidChat):
            raise self.value
        return form.parse(self.value)


class LocatedChat(NamedTuple):
    """A chat, with its `place` for messages and its `name` as a sample."""

    chat: Chat
    file: Path
    place: str
    name: str


class Faults:
    """Collects the records that cannot be trained on, so that one run names many of them."""

    def __init__(self, skips: bool) -> None:
        self._skips, self._count = skips, 0
        self._lines: dict[Path, list[str]] = {}

    def add(self, file: Path, place: str, error: InvalidChat) -> None:
        self._count += 1
        if self._count <= _MAX_FAULTS:
            self._lines.setdefault(file, []).append(f"{place}: {error}")
        if self._count == _MAX_FAULTS:
            self.check()

    def check(self, has_valid_chats: bool = True) -> None:
        if self._count and not (self._skips and has_valid_chats):
            heading = "has records that cannot be trained on"
            heading += "" if self._skips else ", which skip_faulty = true under [data] leaves out"
            raise InputError(self._listed(heading))

    def notes(self) -> list[str]:
        heading = f"has faulty records, and {self._count:,} in all are left out"
        return [self._listed(heading)] if self._count else []

    def _listed(self, heading: str) -> str:
        files = ("\n  ".join([f"{file} {heading}:", *lines]) for file, lines in self._lines.items())
        return "\n".join(files) + "\n  and perhaps more" * (self._count >= _MAX_FAULTS)


def read_chats(
    files: Mapping[str, Sequence[Path]],
    encoding: str,
    form: ChatFormat,
    faults: Mapping[str, Faults],
) -> tuple[dict[str, list[LocatedChat]], list[str]]:
    """Each split's chats, and notes on the keys that the model is not given."""
    chats: dict[str, list[LocatedChat]] = {split: [] for split in files}
    unused: dict[str, None] = {}
    unread: dict[str, str] = {}
    notes: list[str] = []
    for split, paths in files.items():
        for file in paths:
            for record in records(file, encoding, form, notes):
                try:
                    chat = record.parse(form)
                except InvalidChat as error:
                    faults[split].add(file, record.place, error)
                    continue
                chats[split].append(
                    LocatedChat(chat, file, record.place, f"{file.name}:{record.number}")
                )
                unused |= chat.unused
                for name, what in chat.unread.items():
                    unread.setdefault(name, f"{file}, {record.place}: {what}")
        faults[split].check(has_valid_chats=bool(chats[split]))
    if unread:
        names = json.dumps([*form.ignore, *unread][:100], ensure_ascii=False)
        advice = (
            f"To train without it, set ignore = {names} under [data]. To train on a key's text, "
            'name it in `keys`, as in keys.prompt = ["passage", "question"]'
        )
        lines = ["this would be left out of training:", *list(unread.values())[:_MAX_FAULTS]]
        raise InputError("\n  ".join(lines) + f"\n{advice}")
    listed = ", ".join(f'"{name:.40}"' for name in list(unused)[:_MAX_FAULTS])
    return chats, notes + [f"The model is not given {listed}."] * bool(unused)


def records(
    file: Path, encoding: str, form: ChatFormat, notes: list[str] | None = None
) -> Iterator[Record]:
    """`notes` gains a line for each part of a table that is not a record, such as its title."""
    if file.is_dir():
        raise InputError(f"{file} is a folder; name a file in it, or a list of them")
    if file.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"{file} cannot be read; unpack it, or save it as JSON, Parquet or CSV")
    if file.suffix.lower() in PARQUET_SUFFIXES:
        return _read_parquet(file)
    if file.suffix.lower() in CSV_SUFFIXES:
        return _read_csv(file, encoding, form, [] if notes is None else notes)
    return _read_json(file, encoding)


def _read_json(file: Path, encoding: str) -> Iterator[Record]:
    """The first line tells the layout, since JSON Lines are often named .json."""
    lines, blank = text_files.read(file, encoding, by_line=True), ""
    while (first := next(lines, "")).isspace():
        blank += "\n"
    if first.lstrip().startswith("[") or first.strip() == "{":
        yield from _read_json_document(file, "".join([blank, first, *lines]))
        return
    for number, line in enumerate(itertools.chain([first], lines), len(blank) + 1):
        if line.strip():
            try:
                value = _DECODER.decode(line.strip())
            except (ValueError, RecursionError) as error:
                value = InvalidChat(f"it is not valid JSON ({_cause(error)})")
            yield Record("line", number, value)


def _read_json_document(file: Path, text: str) -> Iterator[Record]:
    """One array, or else objects that each take several lines."""
    values, offset = [], 0
    try:
        while (offset := json.decoder.WHITESPACE.match(text, offset).end()) < len(text):  # type: ignore[attr-defined]
            value, offset = _DECODER.raw_decode(text, offset)
            values.append(value)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}," if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{file}{line} is not valid JSON ({_cause(error)})") from None
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return (Record("record", number, value) for number, value in enumerate(values, 1))


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "it is nested too deep" if isinstance(error, RecursionError) else "a number is too long"


def _object_noting_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed = dict(pairs)
    if len(parsed) < len(pairs):
        for key in (
            key for key, value in pairs if value is not parsed[key] and value != parsed[key]
        ):
            marked = DuplicateKeyObject(parsed)
            marked.key = key
            return marked
    return parsed


_DECODER = json.JSONDecoder(object_pairs_hook=_object_noting_duplicates)


def _read_parquet(file: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file) as table:
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record("row", number, {key: _as_json(cell) for key, cell in row.items()})
    except (OSError, pyarrow.ArrowException) as error:
        cause = "it does not exist" if not file.exists() else f"{error!s:.200}"
        raise InputError(f"{file} cannot be read as Parquet: {cause}") from None


def _as_json(value: Any) -> Any:
    """Parquet gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, date):
        return value.isoformat()
    return value if isinstance(value, str | int | float | None) else str(value)


def _read_csv(file: Path, encoding: str, form: ChatFormat, notes: list[str]) -> Iterator[Record]:
    """Tries each column name that the file seems to have, since `read_table` needs one."""
    start = "".join(itertools.islice(text_files.read(file, encoding, by_line=True), 20)).lower()
    names = [*strings_in(dict(form.keys)), *USUAL_KEYS["completion"], *USUAL_KEYS["messages"]]
    errors = []
    for name in sorted(
        (name for name in names if name.lower() in start), key=lambda name: start.find(name)
    ):
        try:
            table = pipetrain.read_table(
                file,
                {name: "verbatim"},
                others="verbatim",
                encoding=encoding,
                multiline=form.multiline,
            )
        except InputError as error:
            errors.append(error)
        else:
            notes += table.attrs["notes"]
            rows = zip(table.index, table.fillna("").to_dict("records"), strict=True)
            return (Record("row", number, row) for number, row in rows)
    advice = "set keys.prompt and keys.completion under [data]"
    raise errors[0] if errors else InputError(f'{file} has no column "completion"; {advice}')
