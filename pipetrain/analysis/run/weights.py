"""Which checkpoints a run has kept, and their scores, according to its record."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipetrain.analysis.run.options import components_using
from pipetrain.analysis.run.scores import history, scores_at
from pipetrain.api.monitor import Monitor
from pipetrain.records import builtin_names
from pipetrain.records.paths import CHECKPOINT_SUFFIX, CHECKPOINTS_FOLDER
from pipetrain.records.record import Record, columns_of
from pipetrain.records.weights import run_weights

_FILE = re.compile(rf"{CHECKPOINTS_FOLDER}/(.+){re.escape(CHECKPOINT_SUFFIX)}")


@dataclass(frozen=True)
class Weights:
    """A run's weights at one step, and their scores. `checkpoint` is None if they were not kept."""

    checkpoint: str | None
    step: int
    metrics: dict[str, float]
    monitor: str | None = None
    """The metric that chose these weights, if they are the best."""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.checkpoint, f"step {self.step}"]))


def kept_checkpoints(record: Record) -> dict[str, int]:
    """Each checkpoint's step, by the name that `--checkpoint` takes."""
    kept = {}
    for event in record.events_of("checkpoint"):
        if path := event["detail"].get("path"):
            name = match[1] if (match := _FILE.fullmatch(path)) else path
            # The default saver keeps its newest numbered file as last.pt, and deletes the rest.
            kept["last" if re.fullmatch(r"step-\d+", name) else name] = event["step"]
    return kept


def selected_weights(record: Record) -> Weights:
    """The weights that `predict` and `export` use: the best, or the last if there is no best."""
    chosen = run_weights(record)
    if not chosen.is_best:
        return last_weights(record)
    metrics = scores_at(record, chosen.step)
    # Extending a finished run drops its closing validation, which may have been the best.
    if chosen.monitor and chosen.value is not None:
        metrics.setdefault(chosen.monitor, chosen.value)
    return Weights("best", chosen.step, metrics, chosen.monitor)


def last_weights(record: Record) -> Weights:
    """The latest weights that were scored. A run that trained further may not have kept them."""
    steps = (record.tables[f"summary/{split}"]["step"] for split in ("valid", "train", "test"))
    trained = record.last_step
    step = int(next((split_steps[-1] for split_steps in steps if len(split_steps)), trained))
    is_kept = kept_checkpoints(record).get("last") == step
    return Weights("last" if is_kept else None, step, scores_at(record, step))


def best_monitor(record: Record) -> str | None:
    """The metric that chooses best.pt, such as "valid.loss", even if no score is finite yet."""
    if monitor := run_weights(record).monitor:
        return monitor
    for saver in components_using(record, "savers", builtin_names.CHECKPOINT_SAVER).values():
        stated = saver.get("monitor", "loss")
        if stated:
            first = Monitor(stated if isinstance(stated, str) else stated[0])
            return f"{first.split}.{first.name}"
    return None


def default_metric(records: Sequence[Record]) -> str | None:
    """The metric to rank by: the runs' shared monitor, or their total loss. None means "loss"."""
    monitors = {run_weights(record).monitor for record in records} - {None}
    totals = [
        "loss_total" in columns_of(passes)
        for record in records
        if len(passes := record.tables["summary/valid"])
    ]
    if len(monitors) == 1 and any(history(record, str(*monitors)) for record in records):
        return monitors.pop()
    return "valid.loss_total" if totals and all(totals) else None


def weights_notes(record: Record, weights: Weights) -> Iterator[str]:
    """A warning if the test is not of `weights`: earlier releases always tested the last ones."""
    tests = record.tables["summary/test"]["step"]
    if len(tests) and tests[-1] != weights.step:
        yield (
            "The test on record is of the last weights, and not of the best, which `predict` and "
            "`export` use. `pipetrain evaluate RUN --split test` tests the best."
        )
