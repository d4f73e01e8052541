"""Findings about how the computing itself could be faster."""

import numpy as np

from pipetrain.analysis.findings.advice import setting
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.wording import duration
from pipetrain.records import core_waits
from pipetrain.records.record import Record

# In a quicker step, the casts to bf16 cost as much as they save.
_HEAVY_STEP_SECONDS = 0.015
_NOTABLE_SECONDS = 60


def contention(record: Record) -> Finding | None:
    samples, threads = record.tables["system"], record.attributes.get("threads", 1)
    if (evidence := core_waits.contention(samples, threads)) is None:
        return None
    remedy = core_waits.remedy(samples, threads)
    return Finding("contention", "The run was short of cores", evidence, remedy)


def full_precision(record: Record) -> Finding | None:
    if not record.attributes.get("suits_bf16") or setting(record, "run.precision") != "fp32":
        return None
    train = record.tables["train"]
    computing = train["t_batch"] - train["t_data"]
    usual = float(np.median(computing))
    if usual < _HEAVY_STEP_SECONDS or computing.sum() < _NOTABLE_SECONDS:
        return None
    return Finding(
        "full_precision",
        "bf16 would probably be faster",
        f"Computing in float32 took {duration(usual)} a step and {duration(computing.sum())} in "
        "all, on a device that has instructions for bf16.",
        "Try --set run.precision=bf16, and compare the scores, since outputs then keep only about "
        "three digits.",
    )
