"""Reading a record: stats.h5, and whatever the journal has beyond it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Rows
from pipetrain.records import hdf5, journal
from pipetrain.records.paths import JOURNAL_FILE, STATS_FILE, TRIALS_FOLDER
from pipetrain.records.record import FORMAT_VERSION, SPLITS, TABLES, Record, joined
from pipetrain.records.sweep import is_sweep
from pipetrain.toolkit.disk_errors import retry_while_in_use


class Unreadable(InputError):
    """stats.h5 is missing or damaged, which a journal can make up for."""


def has_record(folder: Path) -> bool:
    return (folder / STATS_FILE).is_file() or (folder / JOURNAL_FILE).is_file()


def record_files(path: Path) -> list[Path]:
    """The path of a run's HDF5 file, and then that of its journal if it can have one."""
    stats = path / STATS_FILE if path.is_dir() else path
    return [stats, stats.with_name(JOURNAL_FILE)] if stats.name == STATS_FILE else [stats]


def read_record(path: str | Path, with_samples: bool = True, with_batches: bool = True) -> Record:
    """Everything written so far, from a run's folder or a bare HDF5 file."""
    stats, *journals = record_files(Path(path))
    tables = [name for name in TABLES if with_batches or name not in SPLITS]
    with ExitStack() as stack:
        # The journal is opened first: a run that ends removes it, but only after publishing it.
        journal_file = open_journal(journals[0], stack) if journals else None
        try:
            record = _read_published(stats, tables, with_samples)
        except Unreadable:
            if journal_file is None:
                raise
            record = Record()
        reached = record.attributes.pop("revision", 0)
        if journal_file is not None:
            # Ignore a stats.h5 that an earlier attempt published.
            if reached < journal.revisions(journal_file).start:
                record = Record()
            frames = journal.frames(journal_file, after=reached)
            extend(
                record, (frame for frame in frames if frame.kind != "rows" or frame.key in tables)
            )
    extend(record, ())
    check_version(stats, record.attributes.get("format_version"))
    record.samples = record.samples if with_samples else {}
    return record


def latest_revision(folder: Path) -> int:
    """The highest revision in either file, whatever state they are in."""
    published = journalled = 0
    with suppress(*hdf5.DAMAGE), (folder / STATS_FILE).open("rb") as file:
        published = int(hdf5.read_attributes(file)["revision"])
    with suppress(FileNotFoundError), (folder / JOURNAL_FILE).open("rb") as file:
        journalled = journal.revisions(file).stop
    return max(published, journalled)


def _open(path: Path) -> BinaryIO:
    # Windows refuses for a moment while the writer replaces or deletes the file.
    return retry_while_in_use(lambda: path.open("rb"), seconds=0.25)


def open_journal(path: Path, stack: ExitStack) -> BinaryIO | None:
    try:
        file = stack.enter_context(_open(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    return file if journal.revisions(file) else None


def _read_published(path: Path, tables: Collection[str], with_samples: bool) -> Record:
    if not path.is_file():
        hint = ""
        if path.name == STATS_FILE and any(path.parent.glob(f"*/{STATS_FILE}")):
            hint = f". For all the runs in it, write {path.parent / '*'}"
        elif path.name == STATS_FILE and is_sweep(path.parent):
            hint = f". This is a sweep, whose runs are in {path.parent / TRIALS_FOLDER}"
        raise Unreadable(f"{path}: no such file; give a run's folder or its {STATS_FILE}{hint}")
    try:
        with _open(path) as file:
            check_version(path, hdf5.read_attributes(file).get("format_version"))
            return hdf5.read(file, tables, with_samples)
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except hdf5.DAMAGE as error:
        raise damaged(path, error) from None


def damaged(path: Path, error: Exception) -> Unreadable:
    return Unreadable(f"{path}: not a pipetrain record, or a damaged one ({error})")


def check_version(path: Path, version: object) -> None:
    if not isinstance(version, int):
        raise Unreadable(f"{path}: not a pipetrain record: it has no format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: the record has format {version}, and this pipetrain reads up to "
            f"{FORMAT_VERSION}; upgrade pipetrain"
        )


def extend(record: Record, frames: Iterable[journal.Frame]) -> None:
    """Applies the frames to `record`, and adds an empty table for any that it lacks."""
    blocks: dict[str, list[Rows]] = defaultdict(list)
    for frame in frames:
        if frame.kind == "rows":
            blocks[frame.key].append(frame.value)
        frame.apply(record)
    for name, columns in TABLES.items():
        if name not in record.tables:
            record.tables[name] = joined(blocks[name], columns)
        elif blocks[name]:
            record.tables[name] = joined([record.tables[name], *blocks[name]])
