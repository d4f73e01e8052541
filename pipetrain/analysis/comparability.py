"""The old names that sweeps/ still imports."""

from pipetrain.analysis.comparison.comparability import sample_keys

__all__ = ["sample_keys"]
