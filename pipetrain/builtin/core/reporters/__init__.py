"""The reporters with bare names."""

import sys

from pipetrain import Factories, Reporter, RunView, Span, hookimpl
from pipetrain.builtin.shared import by_name


@hookimpl
def pipetrain_reporters() -> Factories[Reporter]:
    return by_name(progress, csv, jsonl)


def progress(run: RunView, *, every: Span | None = None) -> Reporter:
    """A progress bar on a terminal, curves in a notebook, and plain lines when piped."""
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        from pipetrain.builtin.core.reporters.notebook import Curves

        return Curves(run, every)

    from pipetrain.builtin.core.reporters.terminal import Bar, Lines

    # Windows gives a program with no console no stream at all.
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    return Bar(run, every) if is_terminal else Lines(run, every)


progress.shows_progress = True  # type: ignore[attr-defined]


def csv(run: RunView, *, every: Span = Span("1 second")) -> Reporter:
    """Keeps each table of batches or summaries as a file under the run's csv/."""
    from pipetrain.builtin.core.reporters.csv_and_jsonl import Csv

    return Csv(run, every)


def jsonl(run: RunView, *, every: Span = Span("1 second")) -> Reporter:
    """Keeps each table under the run's jsonl/, as one JSON object a line."""
    from pipetrain.builtin.core.reporters.csv_and_jsonl import JsonLines

    return JsonLines(run, every)
