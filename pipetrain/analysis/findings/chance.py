"""What a model that ignores its input would score."""

import math
from dataclasses import dataclass

from pipetrain.analysis.formatting import number
from pipetrain.analysis.run.audit import latest_audit
from pipetrain.analysis.run.options import components, setting
from pipetrain.records import builtin_names
from pipetrain.records.record import Record, columns_of


@dataclass(frozen=True)
class Chance:
    """The `level` that `guess` scores in a metric whose perfect score is 1."""

    metric: str
    level: float
    guess: str

    def __str__(self) -> str:
        return f"{self.guess} scores about {number(self.level)}"

    def error(self, samples: float) -> float:
        """The standard error of the score on so many samples."""
        variance = self.level * (1 - self.level) if self.metric == "accuracy" else 1 / 4
        return math.sqrt(variance / max(samples, 1))

    def is_matched_by(self, score: float, samples: float) -> bool:
        """Whether a score is too near the level, or below it, to show any learning."""
        room = 1 - self.level
        margin = max(min(3 * self.error(samples), room / 10), min(self.level, room) / 10)
        return score <= self.level + margin


def task_of(record: Record) -> str | None:
    """The task's name. Older records have only the data's "classification" or "regression"."""
    task: str | None = record.task.get("use") or record.attributes.get("data", {}).get("task")
    return task


def class_shares(record: Record) -> list[float]:
    """Each class's share of the training samples, taken as even if they were not counted."""
    if counts := (latest_audit(record) or {}).get("class_counts"):
        return [count / max(sum(counts.values()), 1) for count in counts.values()]
    return [1 / len(record.classes) for _ in record.classes]


def chance_of(record: Record) -> Chance | None:
    """The chance level of the run's most informative metric. None if no metric suits its task."""
    task, shares = task_of(record), class_shares(record)
    candidates = []
    sampled = record.task.get("chance_accuracy")
    if sampled is not None and sampled < 1 and not _is_balanced(record):
        candidates.append(Chance("accuracy", sampled, "always giving the most common answer"))
    elif task in builtin_names.SINGLE_LABEL_TASKS and len(shares) > 1 and max(shares) < 1:
        is_even = max(shares) < 1.1 / len(shares)
        # Balanced training aims for even answers, which may well score below the most common class.
        if is_even or _is_balanced(record):
            candidates.append(Chance("accuracy", 1 / len(shares), "a blind guess"))
        else:
            candidates.append(
                Chance("accuracy", max(shares), "always giving the most common class")
            )
    if task in (*builtin_names.SINGLE_LABEL_TASKS, builtin_names.MULTILABEL_TASK):
        # With a rare class, a good model's accuracy is hardly above the most common class's share.
        candidates.insert(0, Chance("auroc", 0.5, "a blind guess"))
    if task == builtin_names.SEGMENTATION_TASK:
        # With two classes these may score the positive one alone, however rare it is.
        count = len(shares) or record.task.get("state", {}).get("width") or 0
        if count > 2:
            # The higher of two scores: that of one class everywhere, and that of random classes.
            levels = {"iou": max((sampled or 1) / count, 1 / (2 * count - 1)), "dice": 1 / count}
        else:
            levels = {"iou": 0.0, "dice": 0.0}
        candidates[:0] = [Chance(name, level, "a blind guess") for name, level in levels.items()]
    if task == builtin_names.MULTILABEL_TASK:
        candidates.append(Chance("accuracy", 0.5, "a blind guess"))
        if sampled is not None:
            share = 1 - sampled  # How often a label is set, if labels are rare.
            candidates.append(Chance("f1", 2 * share / (1 + share), "always giving every label"))
    if task in builtin_names.REGRESSION_TASKS:
        candidates.append(Chance("r2", 0.0, "always giving the mean"))
    columns = columns_of(record.tables["summary/train"])
    return next((chance for chance in candidates if chance.metric in columns), None)


def _is_balanced(record: Record) -> bool:
    losses = components(record, "losses").values()
    weighted = any(builtin_names.CLASS_WEIGHT_OPTIONS & set(loss) for loss in losses)
    return weighted or bool(setting(record, "loader.balance"))
