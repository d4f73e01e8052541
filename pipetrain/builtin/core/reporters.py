"""The default reporter."""

import sys

from pipetrain import Reporter, RunView, Span


def progress(run: RunView, *, every: Span | None = None) -> Reporter:
    """A progress bar on a terminal, and plain lines when the output is piped."""
    from pipetrain.builtin.core.display import Bar, Lines

    return Bar(run, every) if sys.stdout.isatty() else Lines(run, every)
