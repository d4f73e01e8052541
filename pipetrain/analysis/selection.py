"""Opening many runs, of which a few may be damaged."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipetrain.api.errors import InputError
from pipetrain.records.paths import TRIALS_FOLDER
from pipetrain.records.reader import has_record, read_record
from pipetrain.records.record import Record
from pipetrain.records.run import Run, open_run, path_of, record_of, tags_of
from pipetrain.records.samples import ATTRIBUTE
from pipetrain.records.sweep import SweepState, is_sweep, read_sweep
from pipetrain.records.tags import TagsAndNote, read_tags

Source = str | os.PathLike[str] | Run


@dataclass
class Selection:
    """The runs that a command was given."""

    runs: list[Run] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    """For each path that does not open, why."""
    sweep: SweepState | None = None
    """If all that was given is one sweep's folder."""


def open_selection(sources: Iterable[Source], tags: Sequence[str] = ()) -> Selection:
    """Each source is a run, a sweep's folder, or a folder that holds runs or sweeps.

    Only runs with all the `tags` are kept. A sweep's own tags count for each of its runs.
    """
    found, members = Selection(), [each for source in sources for each in _members(source)]
    for member in members:
        if isinstance(member, Run) or not _is_sweep(Path(member)):
            runs, unreadable = open_readable([member], least=0)
        else:
            try:
                sweep_state = read_sweep(Path(member))
            except InputError as error:
                found.unreadable[os.fspath(member)] = str(error)
                continue
            runs, unreadable = open_trials(Path(member), sweep_state)
            found.sweep = sweep_state if len(members) == 1 else None
        if tags and (isinstance(member, Run) or not read_tags(Path(member)).has(tags)):
            runs, found.sweep = [run for run in runs if tags_of(run).has(tags)], None
        found.runs += runs
        found.unreadable |= unreadable
    if tags and not found.runs:
        raise InputError(f"no run has the tag {' and '.join(map(repr, tags))}")
    if members and not found.runs and found.sweep is None:
        raise InputError("\n".join(found.unreadable.values()) or "no run has begun yet")
    return found


def tags_or_error(run: Run) -> TagsAndNote:
    """If they are damaged, the note says so, and the run can still be looked at."""
    try:
        return tags_of(run)
    except InputError as error:
        return TagsAndNote(note=str(error))


def with_samples(run: Run) -> Record:
    """A run is opened without them. They are not kept, since many runs' may not fit in memory."""
    record = record_of(run)
    if ATTRIBUTE in record.attributes and not record.samples:
        with suppress(InputError):
            return replace(record, samples=read_record(path_of(run), with_batches=False).samples)
    return record


def open_readable(runs: Iterable[Source], least: int = 1) -> tuple[list[Run], dict[str, str]]:
    """The runs that open, and for each other path why it does not.

    It is an error if a path does not exist, or if fewer than `least` runs are left.
    """
    opened, unreadable = [], {}
    for run in runs:
        if isinstance(run, Run):
            opened.append(run)
            continue
        try:
            opened.append(open_run(run))
        except InputError as error:
            if not Path(run).exists():
                raise
            unreadable[os.fspath(run)] = str(error)
    if unreadable and len(opened) < least:
        raise InputError("\n".join(unreadable.values()))
    return opened, unreadable


def _members(source: Source) -> list[Source]:
    """The runs and sweeps in a folder that is itself neither."""
    if isinstance(source, Run):
        return [source]
    folder = Path(source)
    try:
        if not folder.is_dir() or has_record(folder) or is_sweep(folder):
            return [source]
        inside = [each for each in sorted(folder.iterdir()) if not each.name.startswith(".")]
    except OSError:
        return [source]  # Opening it will say what is wrong.
    return [each for each in inside if _may_hold_runs(each)] or [source]


def _is_sweep(folder: Path) -> bool:
    try:
        return is_sweep(folder)
    except OSError:
        return False


def _may_hold_runs(folder: Path) -> bool:
    try:
        return has_record(folder) or is_sweep(folder)
    except OSError:
        return True


def open_trials(folder: Path, sweep_state: SweepState) -> tuple[list[Run], dict[str, str]]:
    """Only the winner keeps its test scores, so that nobody chooses among trials by them."""
    runs: list[Run] = []
    unreadable: dict[str, str] = {}
    for trial in sweep_state.trials:
        paths = [folder / TRIALS_FOLDER / run.name for run in trial.runs]
        opened, damaged = open_readable([it for it in paths if _may_hold_runs(it)], least=0)
        if trial.number != sweep_state.winner:
            for run in opened:
                hide_test(record_of(run))
        runs += opened
        unreadable |= damaged
    return runs, unreadable


def hide_test(record: Record) -> None:
    record.tables |= {key: record.tables[key][:0] for key in ("test", "summary/test")}
    record.arrays = {key: it for key, it in record.arrays.items() if not key.startswith("test/")}
    record.samples.pop("test", None)
