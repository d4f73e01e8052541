"""`Job`, its `Result`, and the `Executor` protocol that runs jobs."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.api.reading import LATEST
from pipetrain.api.span import Span
from pipetrain.pipeline.merge import plural_key
from pipetrain.sweeps.source import Source

# Keys that cannot change the data, its splits or its preprocessing.
_NON_DATA_KEYS = (
    *("models", "losses", "optimizers", "schedules", "metrics", "reporters", "savers"),
    *("task", "step", "run.length", "run.validate_every", "run.clip_norm", "run.precision"),
    *("loader.batch_size", "loader.micro_batch_size", "loader.augment", "loader.balance"),
)


@dataclass(frozen=True)
class Result:
    """How a job ended."""

    kind: Literal["done", "failed", "unstarted", "crashed", "halt"]
    """
    - "failed": the run itself is at fault, and would fail again.
    - "unstarted": it could not be built. The next command tries again, in case that is fixed.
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
    notes: Sequence[str] = ()
    """What `pipetrain run` would have said about the data, such as a leak between the splits."""


@dataclass(frozen=True, eq=False)
class Job:
    """Train the run in `folder` up to `until`, or to its end, and report its score there.

    A job can be pickled, run on any machine that shares the files, and run again after any kill.
    """

    source: Source
    options: Mapping[str, Any]
    """The trial's options, with this run's seed, fold and threads."""
    folder: Path
    monitor: str
    """As in "valid.accuracy", after "max" or "min" if the sweep states that."""
    until: Span | None = None
    peers: Sequence[Path] = ()
    """Runs that must have had the same data as this one, if they have begun."""
    only_check: bool = False
    """Prepare the data, compare it with the peers', and train nothing."""
    reading_version: int = LATEST
    """The reading version that the sweep began with."""

    @property
    def data_key(self) -> str:
        """Jobs with the same key have the same prepared data, and import the same code."""
        code = {key: value for key, value in self.options.items() if ":" in str(value)}
        return repr(data_options(self.options) | code)


class Executor(Protocol):
    """Runs jobs. No decision of a sweep depends on where they run, or in what order."""

    def run(self, jobs: Sequence[Job]) -> Generator[tuple[Job, Result] | None]:
        """Yield each job with its result as it ends, and None about once a second in between.

        A job whose process dies has the result "crashed".
        """

    def close(self) -> None:
        """Make the running jobs save and stop, and release all resources."""


def data_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that may change the data, its splits or its preprocessing."""
    return {key: value for key, value in options.items() if not _is_under(key, _NON_DATA_KEYS)}


def sample_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that may change which samples are scored."""
    return {key: value for key, value in options.items() if _is_under(key, ("data", "split"))}


def _is_under(key: str, tables: Sequence[str]) -> bool:
    return f"{'.'.join(plural_key(key))}.".startswith(tuple(f"{table}." for table in tables))
