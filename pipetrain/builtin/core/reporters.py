"""The reporters with bare names."""

import sys

from pipetrain import Reporter, RunView, Span


def progress(run: RunView, *, every: Span | None = None) -> Reporter:
    """A progress bar on a terminal, curves in a notebook, and plain lines when piped."""
    if _in_notebook():
        from pipetrain.builtin.core.notebook import Curves

        return Curves(run, every)

    from pipetrain.builtin.core.display import Bar, Lines

    return Bar(run, every) if sys.stdout.isatty() else Lines(run, every)


def csv(run: RunView, *, every: Span = Span("1 second")) -> Reporter:
    """Keeps each table of batches or summaries as a file under the run's csv/."""
    from pipetrain.builtin.core.mirrors import Csv

    return Csv(run, every)


def jsonl(run: RunView, *, every: Span = Span("1 second")) -> Reporter:
    """Keeps each table under the run's jsonl/, as one JSON object a line."""
    from pipetrain.builtin.core.mirrors import JsonLines

    return JsonLines(run, every)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
