"""The old names that sweeps/ still imports."""

from pipetrain.analysis.formatting import duration, number, printable
from pipetrain.analysis.formatting import join_words as listed
from pipetrain.analysis.formatting import pluralize as counted

__all__ = ["counted", "duration", "listed", "number", "printable"]
