"""The old names that sweeps/ still imports."""

from pipetrain.analysis.run.options import differing_values as differing
from pipetrain.analysis.run.options import flatten as flattened
from pipetrain.analysis.run.options import option_text
from pipetrain.analysis.run.options import pipeline_tables as tables

__all__ = ["differing", "flattened", "option_text", "tables"]
