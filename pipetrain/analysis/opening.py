"""The old names that sweeps/ still imports."""

from pipetrain.analysis.selection import Selection, open_trials

__all__ = ["Selection", "open_trials"]
