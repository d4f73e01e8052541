"""What went wrong in a run, in plain words.

Every check errs towards silence: one false alarm would teach people to ignore them all.
"""

import numpy as np

from pipetrain.analysis.findings import learning, resources
from pipetrain.analysis.findings.finding import Finding
from pipetrain.stats.record import Record

__all__ = ["Finding", "find"]

_CHECKS = (
    learning.divergence,
    learning.spikes,
    learning.overfitting,
    learning.plateau,
    resources.slow_data,
    resources.straggler,
    resources.slow_validation,
    resources.slow_saving,
    resources.stalls,
    resources.growing_memory,
)


def find(record: Record) -> list[Finding]:
    if not len(record.tables["train"]):
        return []
    with np.errstate(all="ignore"):  # A diverged run overflows.
        return [finding for check in _CHECKS if (finding := check(record))]
