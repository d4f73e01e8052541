"""What went wrong in a run, in plain words.

Every check errs towards silence: one false alarm would teach people to ignore them all.
"""

from dataclasses import replace

import numpy as np

from pipetrain.analysis.findings import (
    collapse,
    failures,
    loss_curve,
    poor_scores,
    resources,
    score_drops,
)
from pipetrain.analysis.findings.finding import Finding
from pipetrain.records.record import Record

__all__ = ["Finding", "find"]

# These need no training rows, which a run that failed at once and an evaluation both lack.
_GENERAL_CHECKS = (
    failures.failure,
    failures.non_finite_loss,
    failures.undefined_score,
    failures.leak,
)
_TRAINING_CHECKS = (
    loss_curve.divergence,
    collapse.collapse,
    poor_scores.mismatch,
    poor_scores.lagging_average,
    poor_scores.at_chance,
    score_drops.setback,
    score_drops.better_weights,
    loss_curve.spikes,
    loss_curve.overfitting,
    loss_curve.worsening,
    loss_curve.plateau,
    resources.slow_data,
    resources.straggler,
    resources.slow_validation,
    resources.slow_saving,
    resources.stalls,
    resources.growing_memory,
    resources.contention,
    resources.full_precision,
)
# A finding hides those that are only its symptoms, whose advice would mislead.
_SYMPTOMS = {
    "non_finite": ("undefined", "chance"),
    "divergence": ("non_finite", "undefined", "chance", "worsening", "setback", "thaw"),
    "overfitting": ("worsening", "setback"),
    "worsening": ("setback",),
    "collapse": ("worsening", "plateau", "overfitting", "chance", "mismatch", "setback", "thaw"),
    "mismatch": ("plateau", "chance"),
    "lagging_average": ("chance",),
    "plateau": ("chance",),
    "contention": ("full_precision",),
    "slow_data": ("full_precision",),
}


def find(record: Record) -> list[Finding]:
    checks = list(_GENERAL_CHECKS)
    if len(record.tables["train"]):
        checks += _TRAINING_CHECKS
    with np.errstate(all="ignore"):  # A diverged run overflows.
        by_kind = {finding.kind: finding for check in checks if (finding := check(record))}
    hidden = {symptom for kind in by_kind for symptom in _SYMPTOMS.get(kind, ())}
    if "divergence" in by_kind and (collapsed := by_kind.pop("collapse", None)):
        diverged = by_kind["divergence"]
        evidence = f"{collapsed.evidence} {diverged.evidence}"
        by_kind["divergence"] = replace(diverged, title=collapsed.title, evidence=evidence)
    return [finding for kind, finding in by_kind.items() if kind not in hidden]
