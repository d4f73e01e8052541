"""A run in a few numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipetrain.analysis.findings import Finding, find
from pipetrain.analysis.losses import rows_with_loss
from pipetrain.analysis.options import labels
from pipetrain.analysis.timing import time_spent
from pipetrain.analysis.wording import counted, duration, memory, number
from pipetrain.api.errors import InputError, suggest
from pipetrain.api.protocols import Rows
from pipetrain.stats.record import FIXED_COLUMNS, SPLITS, Record, columns_of
from pipetrain.stats.run import Run, path_of, record_of

_RECENT_STEPS = 100


@dataclass(frozen=True)
class Score:
    """One metric over a run's passes. There is no best if its direction is unknown."""

    final: float
    final_step: int
    higher_is_better: bool | None
    best: float | None
    best_step: int | None

    @property
    def headline(self) -> float:
        return self.final if self.best is None else self.best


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
    recent_loss: float | None
    peak_memory_mib: float | None
    peak_gpu_memory_mib: float | None
    time_spent: dict[str, float]
    metrics: dict[str, Score]
    findings: list[Finding]

    def facts(self) -> dict[str, str]:
        """The headline figures in words, leaving out those that are unknown."""
        length = counted(self.steps, "step"), counted(self.samples, "sample")
        speed, peak, gpu = self.samples_per_second, self.peak_memory_mib, self.peak_gpu_memory_mib
        facts = {
            "status": f"{self.status}: {self.error}" if self.error else self.status,
            "trained": f"{', '.join(length)}, to epoch {self.epochs:,}",
            "time": duration(self.seconds),
            "device": self.device,
            "throughput": speed and f"{number(speed)} samples/s",
            "recent loss": None if self.recent_loss is None else number(self.recent_loss),
            "peak memory": peak and memory(peak),
            "peak GPU memory": gpu and memory(gpu),
        }
        return {name: str(text) for name, text in facts.items() if text}


def overviews(runs: Sequence[Run]) -> list[Overview]:
    return [_overview(run, label) for run, label in zip(runs, labels(runs), strict=True)]


def metric_names(runs: Sequence[Overview]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.metrics)
    return sorted(names, key=lambda name: SPLITS.index(name.partition(".")[0]))


def ranked(runs: Sequence[Overview], metric: str | None) -> tuple[str | None, list[Overview]]:
    """The metric's full name, and the runs from best to worst by it. Those without it come last."""
    known = metric_names(runs)
    wanted = metric or "loss"
    candidates = (wanted, f"valid.{wanted}", f"train.{wanted}", f"test.{wanted}")
    name = next((name for name in candidates if name in known), None)
    if name is None:
        if metric is None:
            return None, list(runs)
        raise InputError(f'--sort: no run has the metric "{metric}"; {suggest(metric, known)}')

    def badness(run: Overview) -> float:
        score = run.metrics.get(name)
        if score is None or not math.isfinite(value := score.headline):
            return math.inf
        return -value if score.higher_is_better else value

    return name, sorted(runs, key=badness)


def is_metric(column: str) -> bool:
    if column in FIXED_COLUMNS:
        return column in ("loss", "accuracy")
    return not column.startswith(("t_", "lr_"))


def is_rate(column: str) -> bool:
    return column == "lr" or column.startswith("lr_")


def is_loss(column: str) -> bool:
    return column == "loss" or column.startswith("loss_")


def _overview(run: Run, label: str) -> Overview:
    record = record_of(run)
    train, spent = record.tables["train"], time_spent(record)
    samples, busy = int(train["size"].sum()), spent["data"] + spent["compute"]
    with_loss = rows_with_loss(record)
    recent = min(_RECENT_STEPS, max(1, len(with_loss) // 10))
    return Overview(
        name=label,
        path=str(path_of(run)),
        status=run.status,
        error=_error(record) if run.status == "failed" else None,
        device=run.attributes.get("device"),
        steps=len(train),
        epochs=int(train["epoch"].max(initial=0)),
        samples=samples,
        seconds=sum(spent.values()),
        samples_per_second=samples / busy if busy else None,
        recent_loss=_mean_loss(with_loss[-recent:]),
        peak_memory_mib=_peak(record.tables["system"], "process_memory_mib"),
        peak_gpu_memory_mib=_peak(record.tables["system"], "gpu_memory_mib"),
        time_spent=spent,
        metrics=_scores(record),
        findings=find(record),
    )


def _scores(record: Record) -> dict[str, Score]:
    directions = {"accuracy": True, **record.attributes.get("directions", {})}
    scores = {}
    for split in SPLITS:
        passes = record.tables[f"summary/{split}"]
        for name in filter(is_metric, columns_of(passes) if len(passes) else ()):
            higher = directions.get(name, False if is_loss(name) else None)
            scores[f"{split}.{name}"] = _score(passes, name, higher)
    return scores


def _score(passes: Rows, name: str, higher: bool | None) -> Score:
    final = float(passes[name][-1]), int(passes["step"][-1])
    finite = passes[np.isfinite(passes[name])]
    if higher is None or not len(finite):
        return Score(*final, higher, None, None)
    best = finite[finite[name].argmax() if higher else finite[name].argmin()]
    return Score(*final, higher, float(best[name]), int(best["step"]))


def _mean_loss(rows: Rows) -> float | None:
    return float(np.average(rows["loss"], weights=rows["size"])) if rows["size"].sum() else None


def _peak(system: Rows, column: str) -> float | None:
    if column not in columns_of(system):
        return None
    return float(np.nanmax(system[column], initial=0))


def _error(record: Record) -> str | None:
    failures = [event["detail"] for event in record.events if event["kind"] == "failed"]
    return "; ".join(map(str, failures[-1].values())) if failures else None
