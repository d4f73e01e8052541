"""The work that a sweep hands out, and what it asks of whoever does it."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.reading import LATEST
from pipetrain.api.span import Span
from pipetrain.pipeline.merge import plural_key
from pipetrain.sweeps.source import Source

_AFTER_THE_DATA = (
    *("models", "losses", "optimizers", "schedules", "metrics", "reporters", "savers"),
    *("task", "step", "run.length", "run.validate_every", "run.clip_norm", "run.precision"),
    *("loader.batch_size", "loader.micro_batch_size", "loader.augment", "loader.balance"),
)


@dataclass(frozen=True)
class Result:
    """What came of a job."""

    kind: Literal["done", "failed", "unstarted", "crashed", "halt"]
    """
    - "failed": the run itself is at fault, and would fail again.
    - "unstarted": it could not be built. The next command tries again, in case that is mended.
    - "crashed": its process died or ran out of memory. It is tried again at once.
    - "halt": the whole sweep must stop, with `error`.
    """
    cause: str | None = None
    score: float | None = None
    finished: bool = False
    """Whether the run ended before the job's `until`."""
    higher_is_better: bool | None = None
    column: str | None = None
    """Where the score was read, as in "valid.loss_total" for the monitor "valid.loss"."""
    samples: Mapping[str, Any] | None = None
    """After `only_check`, the attributes by which the run's record will describe its samples."""
    error: InputError | RunFailed | None = None
    remarks: Sequence[str] = ()
    """What `pipetrain run` would have said about the data, such as a leak between the splits."""


@dataclass(frozen=True, eq=False)
class Job:
    """Bring the run in `folder` as far as `until`, or to its end, and say what it scored there.

    It can be pickled, run on any machine that shares the files, and run again after any kill.
    """

    source: Source
    options: Mapping[str, Any]
    """The trial's, with this run's seed, fold and threads."""
    folder: Path
    monitor: str
    """As in "valid.accuracy", after "max" or "min" if the sweep states that."""
    until: Span | None = None
    peers: Sequence[Path] = ()
    """Runs that must have had the same data as this one, if they have begun."""
    only_check: bool = False
    """Prepare the data, compare it with the peers', and train nothing."""
    reading_version: int = LATEST
    """The sweep's."""


class Executor(Protocol):
    """Has jobs run somewhere. Nothing that a sweep decides depends on where, or in what order."""

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Result] | None]:
        """Each job with its result as it ends, and None about once a second while none does.

        A job whose process dies has the result "crashed".
        """

    def close(self) -> None:
        """Have the runs under way save and stop, and free everything."""


def data_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that may change the data, its splits or its preprocessing."""
    return {key: value for key, value in options.items() if not _is_under(key, _AFTER_THE_DATA)}


def sample_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that may change which samples are scored."""
    return {key: value for key, value in options.items() if _is_under(key, ("data", "split"))}


def _is_under(key: str, tables: Sequence[str]) -> bool:
    return f"{'.'.join(plural_key(key))}.".startswith(tuple(f"{each}." for each in tables))
