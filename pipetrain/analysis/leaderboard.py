"""The old names that sweeps/ still imports."""

from pipetrain.analysis.comparison.leaderboard import leaderboard

__all__ = ["leaderboard"]
