"""The summary of one run that `show` and the dashboard give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipetrain.analysis.findings import Finding, find
from pipetrain.analysis.findings.baselines import (
    Baseline,
    baselines,
    results_by_split,
    scored_splits,
)
from pipetrain.analysis.findings.failures import failure_message
from pipetrain.analysis.findings.score_drops import find_drop
from pipetrain.analysis.formatting import duration, join_words, memory, number, pluralize
from pipetrain.analysis.run.audit import describe_split, held_out_warnings, latest_audit
from pipetrain.analysis.run.loss import loss_change_notes, loss_edits, rows_with_loss
from pipetrain.analysis.run.option_changes import option_change_notes
from pipetrain.analysis.run.options import run_labels
from pipetrain.analysis.run.scores import Score, scores, sorted_by_split
from pipetrain.analysis.run.timing import time_spent, unprofiled_steps
from pipetrain.analysis.run.weights import Weights, last_weights, selected_weights, weights_notes
from pipetrain.analysis.selection import tags_or_error, with_samples
from pipetrain.api.protocols import Rows
from pipetrain.records.record import Record, columns_of
from pipetrain.records.run import Run, path_of

_RECENT_STEPS = 100


@dataclass(frozen=True)
class Overview:
    """What `show --json` prints, so the field names are public."""

    name: str
    path: str
    status: str
    error: str | None
    device: str | None
    steps: int
    epochs: int
    samples: int
    seconds: float
    samples_per_second: float | None
    tokens: int | None
    tokens_per_second: float | None
    recent_loss: float | None
    peak_memory_mib: float | None
    peak_gpu_memory_mib: float | None
    time_spent: dict[str, float]
    metrics: dict[str, Score]
    weights: Weights
    """The weights that `predict` and `export` use."""
    last: Weights
    baselines: list[Baseline]
    findings: list[Finding]
    unchecked: list[str]
    task: dict[str, Any] | None
    split: str
    notes: list[str]
    tags: list[str]
    note: str

    def facts(self) -> dict[str, str]:
        """The headline figures in words, leaving out those that are unknown."""
        length = [pluralize(self.steps, "step"), pluralize(self.samples, "sample")]
        length += [pluralize(self.tokens, "token")] if self.tokens else []
        tokens = f", {number(self.tokens_per_second)} tokens/s" if self.tokens_per_second else ""
        speed, peak, gpu = self.samples_per_second, self.peak_memory_mib, self.peak_gpu_memory_mib
        facts = {
            "status": f"{self.status}: {self.error}" if self.error else self.status,
            "tags": ", ".join(self.tags),
            "note": self.note,
            "task": self.task and self.task.get("description"),
            "split": self.split,
            "trained": f"{', '.join(length)}, to epoch {self.epochs:,}",
            "weights": f"{self.weights}, by {monitor}" if (monitor := self.weights.monitor) else "",
            "time": duration(self.seconds),
            "device": self.device,
            "throughput": speed and f"{number(speed)} samples/s{tokens}",
            "recent loss": None if self.recent_loss is None else number(self.recent_loss),
            "peak memory": peak and memory(peak),
            "peak GPU memory": gpu and memory(gpu),
        }
        return {name: str(text) for name, text in facts.items() if text}

    def verdict(self) -> str | None:
        """What to say of a run that has trained and has no findings."""
        if self.findings or not self.steps:
            return None
        return _verdict(self.unchecked, self.baselines, self.status == "finished")

    def score_table(self) -> list[list[str]]:
        """A column for the selected weights, and one for the last weights if those differ."""
        columns = (
            [self.weights] if self.last.step == self.weights.step else [self.weights, self.last]
        )
        names = [
            name for name in self.metrics if any(name in weights.metrics for weights in columns)
        ]
        rows = [
            [name, *(number(weights.metrics.get(name)) for weights in columns)] for name in names
        ]
        return [["metric", *map(str, columns)], *rows]

    def baseline_table(self) -> list[list[str]]:
        rows = [
            [
                f"{baseline.split} {baseline.measure}",
                number(baseline.score),
                number(baseline.constant),
                baseline.answer,
            ]
            for baseline in self.baselines
            if baseline.step == self.weights.step
        ]
        return [["against a constant", "model", "constant", ""], *rows]


def overviews(runs: Sequence[Run]) -> list[Overview]:
    return [_overview(run, label) for run, label in zip(runs, run_labels(runs), strict=True)]


def metric_names(runs: Sequence[Overview]) -> list[str]:
    return sorted_by_split(dict.fromkeys(name for run in runs for name in run.metrics))


def _overview(run: Run, label: str) -> Overview:
    record = with_samples(run)
    train, spent = record.tables["train"], time_spent(record)
    samples, unprofiled = int(train["size"].sum()), unprofiled_steps(record)
    busy = float(np.nansum(unprofiled["t_batch"]))
    with_loss = rows_with_loss(record)
    recent = min(_RECENT_STEPS, max(1, len(with_loss) // 10))
    weights = selected_weights(record)
    notes = [
        *record.task.get("assumed", ()),
        *held_out_warnings(record),
        *weights_notes(record, weights),
    ]
    notes += [*loss_change_notes(record), *option_change_notes(record, weights.step)]
    with np.errstate(all="ignore"):  # A diverged run overflows.
        constants = baselines(record)
    has_tokens = record.attributes.get("counts_tokens") and "tokens" in columns_of(train)
    # The sum is NaN if the run only began to count tokens at a resume.
    total = train["tokens"].sum() if has_tokens else np.nan
    tokens = int(total) if np.isfinite(total) else None
    tagged = tags_or_error(run)
    return Overview(
        name=label,
        path=str(path_of(run)),
        status=run.status,
        error=failure_message(record),
        device=run.attributes.get("device"),
        steps=len(train),
        epochs=int(train["epoch"].max(initial=0)),
        samples=samples,
        seconds=sum(spent.values()),
        samples_per_second=int(unprofiled["size"].sum()) / busy if busy else None,
        tokens=tokens,
        tokens_per_second=float(unprofiled["tokens"].sum()) / busy if tokens and busy else None,
        recent_loss=_mean_loss(with_loss[-recent:]),
        peak_memory_mib=_peak(record.tables["system"], "process_memory_mib"),
        peak_gpu_memory_mib=_peak(record.tables["system"], "gpu_memory_mib"),
        time_spent=spent,
        metrics=scores(record),
        weights=weights,
        last=last_weights(record),
        baselines=constants,
        findings=find(record),
        unchecked=list(_unchecked(record, constants)),
        task=run.attributes.get("task"),
        split=describe_split(record),
        notes=notes,
        tags=tagged.tags,
        note=tagged.note,
    )


def _mean_loss(rows: Rows) -> float | None:
    return float(np.average(rows["loss"], weights=rows["size"])) if rows["size"].sum() else None


def _peak(system: Rows, column: str) -> float | None:
    if column not in columns_of(system):
        return None
    return float(np.nanmax(system[column], initial=0))


def _unchecked(record: Record, baselines: Sequence[Baseline]) -> Iterator[str]:
    """A clause for each reason not to say "Nothing looks wrong"."""
    scored, by_split = scored_splits(record), results_by_split(baselines)
    if not scored:
        yield "there is no held-out score of these weights"
    elif latest_audit(record) is None:
        yield "there is no audit of the splits"
    elif any(held_out_warnings(record)):
        yield "the scores are not shown to be held out"
    if unknown := [split for split in scored if split not in by_split]:
        yield f"what a constant answer scores on {join_words(unknown)} is not known"
    if close := [split for split in scored if by_split.get(split, "better") != "better"]:
        yield f"on {join_words(close)}, the score cannot be told from a constant answer's"
    if record.task.get("assumed"):
        yield "see the notes on the task"
    if edits := loss_edits(record):
        yield f"the loss was changed after step {edits[-1][0]}, so its rise and fall are not judged"
    if (fall := find_drop(record)) and not fall.is_clear:
        yield f"{fall}, which so few samples cannot tell from noise"


def _verdict(unchecked: Sequence[str], baselines: Sequence[Baseline], is_finished: bool) -> str:
    so_far = "" if is_finished else " so far"
    beaten = [split for split, result in results_by_split(baselines).items() if result == "better"]
    checked = f"the {join_words(beaten)} answers beat a constant one" if beaten else ""
    if not unchecked:
        return f"Nothing looks wrong{so_far}. The audit found no leak, and {checked}."
    return (
        f"No problem was found{so_far}{checked and ', and '}{checked}. But {'; '.join(unchecked)}."
    )
