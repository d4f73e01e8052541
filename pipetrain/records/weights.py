"""Selects a run's weights: those that are tested, evaluated, predicted with and exported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tomli

from pipetrain.api.monitor import Monitor
from pipetrain.records.builtin_names import CHECKPOINT_SAVER
from pipetrain.records.paths import BEST_CHECKPOINT, LAST_CHECKPOINT
from pipetrain.records.record import Record, columns_of

ATTRIBUTE = "best_weights"
"""The `step`, `monitor` and `value` of best.pt. It is empty while there is no best."""


@dataclass(frozen=True)
class RunWeights:
    """A run's best weights, or its last if it has no best."""

    step: int
    file: str | None
    """Relative to the run's folder. None if the run has saved nothing."""
    monitor: str | None = None
    """The summary column that chose the best, such as "valid.loss_total"."""
    value: float | None = None

    @property
    def is_best(self) -> bool:
        return self.file == BEST_CHECKPOINT


def run_weights(record: Record) -> RunWeights:
    """The weights that the record selects now, whether the run is live, paused or has ended."""
    if best := best_weights(record):
        return RunWeights(best["step"], BEST_CHECKPOINT, best["monitor"], best["value"])
    if points := record.attributes.get("resume_points"):
        return RunWeights(max(points.values()), LAST_CHECKPOINT)
    return RunWeights(len(record.tables["train"]), None)


def best_weights(record: Record) -> dict[str, Any]:
    """The record's `best_weights`. For a run of an earlier release, they come from its events."""
    if not selects_best(record.attributes.get("pipeline", "")):
        return {}
    if ATTRIBUTE in record.attributes:
        return dict(record.attributes[ATTRIBUTE])
    pipeline = tomli.loads(record.attributes.get("pipeline", ""))
    step, savers = _step_of_best(record, pipeline), pipeline.get("savers", {}).values()
    stated = next(
        (saver.get("monitor") for saver in savers if saver["use"] == CHECKPOINT_SAVER), None
    )
    if step is None or stated == [] or (stated is None and not _had_whole_loss(record, pipeline)):
        return {}
    monitor = Monitor((stated[0] if isinstance(stated, list) else stated) or "loss")
    passes = record.tables[f"summary/{monitor.split}"]
    passes = passes[passes["step"] == step]
    has_value = len(passes) and monitor.name in columns_of(passes)
    value = float(passes[monitor.name][-1]) if has_value else None
    return {"step": step, "monitor": f"{monitor.split}.{monitor.name}", "value": value}


def selects_best(pipeline: str) -> bool:
    """False if the saver has `use_best = false`: best.pt is then kept, but not selected."""
    savers = tomli.loads(pipeline).get("savers", {}) if "use_best = false" in pipeline else {}
    return all(
        saver.get("use_best", True) for saver in savers.values() if saver["use"] == CHECKPOINT_SAVER
    )


def changes_the_loss(key: str) -> bool:
    """Whether a change to this key of the pipeline makes the loss another quantity."""
    return key.startswith(("losses.", "step."))


def _step_of_best(record: Record, pipeline: Mapping[str, Any]) -> int | None:
    """The step of best.pt. None if a resume went back before it, or changed how it is scored."""
    uses = [table["use"] for table in pipeline.get("losses", {}).values()]
    step = None
    for event in record.events:
        kind, detail = event["kind"], event["detail"]
        if kind == "checkpoint" and detail.get("path") == BEST_CHECKPOINT:
            step = event["step"]
        elif kind == "resume" and step is not None and step > event["step"]:
            step = None
        elif kind == "change":
            key = detail["key"]
            is_monitor = key.startswith("savers.") and key.endswith(".monitor")
            if changes_the_loss(key) or is_monitor or any(f"/{key}:" in use for use in uses):
                step = None
    return step


def _had_whole_loss(record: Record, pipeline: Mapping[str, Any]) -> bool:
    """Whether an old run's default monitor, which was its first loss, was its total loss too."""
    is_only_loss = "loss_total" not in columns_of(record.tables["summary/valid"])
    return is_only_loss and bool(pipeline.get("losses"))
