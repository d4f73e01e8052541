"""Opens the runs that a command was given, and sets aside those that are damaged."""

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

RunSource = str | os.PathLike[str] | Run


@dataclass
class Selection:
    """The runs that a command was given."""

    runs: list[Run] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    """The error of each path that does not open."""
    sweep: SweepState | None = None
    """The sweep's state, if the only source was a sweep's folder."""


def open_selection(sources: Iterable[RunSource], tags: Sequence[str] = ()) -> Selection:
    """Each source is a run, a sweep's folder, or a folder that holds runs or sweeps.

    Only runs with all the `tags` are kept. A sweep's own tags count for each of its runs.
    """
    selection = Selection()
    expanded = [inner for source in sources for inner in _expand(source)]
    for source in expanded:
        if isinstance(source, Run) or not _is_sweep(Path(source)):
            runs, unreadable = open_readable([source], at_least=0)
        else:
            try:
                sweep_state = read_sweep(Path(source))
            except InputError as error:
                selection.unreadable[os.fspath(source)] = str(error)
                continue
            runs, unreadable = open_trials(Path(source), sweep_state)
            selection.sweep = sweep_state if len(expanded) == 1 else None
        if tags and (isinstance(source, Run) or not read_tags(Path(source)).has(tags)):
            runs, selection.sweep = [run for run in runs if tags_of(run).has(tags)], None
        selection.runs += runs
        selection.unreadable |= unreadable
    if tags and not selection.runs:
        raise InputError(f"no run has the tag {' and '.join(map(repr, tags))}")
    if expanded and not selection.runs and selection.sweep is None:
        raise InputError("\n".join(selection.unreadable.values()) or "no run has begun yet")
    return selection


def tags_or_error(run: Run) -> TagsAndNote:
    """A run's tags and note. If their file is damaged, the error takes the note's place."""
    try:
        return tags_of(run)
    except InputError as error:
        return TagsAndNote(note=str(error))


def with_samples(run: Run) -> Record:
    """The run's record with its per-sample tables.

    They are read anew each time, since those of many runs may not fit in memory.
    """
    record = record_of(run)
    if ATTRIBUTE in record.attributes and not record.samples:
        with suppress(InputError):
            return replace(record, samples=read_record(path_of(run), with_batches=False).samples)
    return record


def open_readable(runs: Iterable[RunSource], at_least: int = 1) -> tuple[list[Run], dict[str, str]]:
    """The runs that open, and the error of each path that does not.

    Raises if a path does not exist, or if fewer than `at_least` runs are left.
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
    if unreadable and len(opened) < at_least:
        raise InputError("\n".join(unreadable.values()))
    return opened, unreadable


def _expand(source: RunSource) -> list[RunSource]:
    """The runs and sweeps inside a folder that is itself neither, or else the source alone."""
    if isinstance(source, Run):
        return [source]
    folder = Path(source)
    try:
        if not folder.is_dir() or has_record(folder) or is_sweep(folder):
            return [source]
        inside = [child for child in sorted(folder.iterdir()) if not child.name.startswith(".")]
    except OSError:
        return [source]  # Opening it will say what is wrong.
    return [child for child in inside if _may_be_run_or_sweep(child)] or [source]


def _is_sweep(folder: Path) -> bool:
    try:
        return is_sweep(folder)
    except OSError:
        return False


def _may_be_run_or_sweep(folder: Path) -> bool:
    try:
        return has_record(folder) or is_sweep(folder)
    except OSError:
        return True


def open_trials(folder: Path, sweep_state: SweepState) -> tuple[list[Run], dict[str, str]]:
    """Opens a sweep's runs.

    Only the winner keeps its test scores, so that nobody chooses among trials by them.
    """
    runs: list[Run] = []
    unreadable: dict[str, str] = {}
    for trial in sweep_state.trials:
        paths = [folder / TRIALS_FOLDER / run.name for run in trial.runs]
        opened, damaged = open_readable(
            [path for path in paths if _may_be_run_or_sweep(path)], at_least=0
        )
        if trial.number != sweep_state.winner:
            for run in opened:
                hide_test(record_of(run))
        runs += opened
        unreadable |= damaged
    return runs, unreadable


def hide_test(record: Record) -> None:
    record.tables |= {key: record.tables[key][:0] for key in ("test", "summary/test")}
    record.arrays = {
        key: array for key, array in record.arrays.items() if not key.startswith("test/")
    }
    record.samples.pop("test", None)
