"""What a data source makes of its target: classes and their labels, or numbers on some scale."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pipetrain.api.data import TaskKind
from pipetrain.api.errors import InputError, choices
from pipetrain.api.losses import LossKind, loss_info
from pipetrain.api.reading import Rule, trained_classes, trained_task

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    from torch import Tensor

TargetForm = Literal["classes", "raw", "standardized"]

_MAX_FRACTIONAL_CLASSES = 20
# With several losses, the first of these kinds decides.
_PRECEDENCE: tuple[LossKind, ...] = ("classes", "binary", "overlap", "raw", "error")
_TASKS: dict[str | None, TaskKind] = {
    **dict.fromkeys(("classification", "multilabel", "segmentation", "tokens"), "classification"),
    **dict.fromkeys(("regression", "image_to_image"), "regression"),
}


def target_form(
    distinct: np.ndarray,
    place: str,
    *,
    usual: TaskKind,
    task: TaskKind | None = None,
    standardize: bool | None = None,
) -> TargetForm:
    """The form to give a scalar target, whose `distinct` values are numbers or else text.

    `usual` is what the values look like, which counts only where the loss does not tell. `task` and
    `standardize` are the source's options. `place` is the subject of an error's sentence.
    """
    if not _follows_loss():
        if (task or usual) == "classification":
            return "classes"
        return "raw" if standardize is False else "standardized"
    values, losses = _TargetValues(distinct), loss_info()
    if task is not None and _TASKS.get(losses.task, task) != task:
        raise InputError(f'it is "{task}", but task.use is "{losses.task}"', option="task")
    stated = task or _TASKS.get(losses.task)
    chosen = stated or trained_task() or _infer_task(values, usual, place)
    if losses.applied and (problem := _mismatch(values, chosen)):
        key = "data.task" if task else "task.use" if stated else None
        cause = f"{'it' if task else key} asks for {chosen}" if key else f"{place} holds {values}"
        advice = f"remove {key}" if key else "choose another target"
        if key is None and _mismatch(values, "classification") is None and values.count == 2:
            advice = 'set task.use = "classification"'
        raise InputError(
            f"{cause}, but {problem}; {advice}, or change losses.{_deciding_loss()[0]}.use",
            option="task" if task else None,
        )
    if chosen == "regression" and not values.are_numbers:
        raise InputError(f"{place} holds {values}, and a regression needs numbers")
    if standardize and (chosen == "classification" or _deciding_loss()[1] == "binary"):
        raise InputError("classes and probabilities are never standardised", option="standardize")
    if chosen == "classification":
        return "classes"
    if standardize is None:
        # Zeros and ones stay so, since a metric may still score them as classes.
        standardize = _allows_any_scale() and not (values.are_binary and values.count == 2)
    return "standardized" if standardize else "raw"


def expected_task() -> TaskKind | None:
    """The task that the pipeline implies before any target is read, or None."""
    if not _follows_loss():
        return None
    losses = loss_info()
    task_by_loss: dict[LossKind, TaskKind] = {
        "classes": "classification",
        "raw": "regression",
        "error": "regression",
    }
    stated = _TASKS.get(losses.task) or trained_task()
    return stated or (task_by_loss.get(_deciding_loss()[1]) if losses.applied else None)


def _follows_loss() -> bool:
    """Whether the loss decides the target's form, which needs a pipeline and a recent run."""
    return loss_info().task is not None and Rule.LOSS_DECIDES_TASK.applies()


def _deciding_loss() -> tuple[str, LossKind]:
    kinds = loss_info().kinds
    known = ((name, kind) for kind in _PRECEDENCE for name in kinds if kinds[name] == kind)
    return next(known, ("", "unknown"))


def _allows_any_scale() -> bool:
    losses = loss_info()
    return losses.applied and set(losses.kinds.values()) == {"error"}


class _TargetValues:
    def __init__(self, distinct: np.ndarray) -> None:
        self._distinct, self.count = distinct, len(distinct)
        self.are_numbers = distinct.dtype.kind in "biuf"
        numbers = distinct.astype(float) if self.are_numbers else None
        self.are_integers = numbers is not None and bool((numbers == numbers.round()).all())
        self.are_probabilities = numbers is not None and bool(
            ((numbers >= 0) & (numbers <= 1)).all()
        )
        self.are_binary = self.are_integers and self.are_probabilities
        self.are_class_indices = numbers is not None and (
            self.are_integers and (numbers.min(), numbers.max()) == (0, self.count - 1)
        )

    def __str__(self) -> str:
        if not self.are_numbers:
            return f"{self.count:,} different texts, such as {str(self._distinct[0])!r:.60}"
        lowest, highest = float(self._distinct.min()), float(self._distinct.max())
        return f"{self.count:,} different numbers from {lowest:g} to {highest:g}"


def _infer_task(values: _TargetValues, usual: TaskKind, place: str) -> TaskKind:
    kind, applied = _deciding_loss()[1], loss_info().applied
    scored = loss_info().scored
    if kind == "error" and applied and "classification" in scored and not values.are_binary:
        if values.count > 2:
            raise InputError(
                f"{place} holds {values}. The loss takes them for numbers, and a metric for "
                f"classes; remove the metric, or change losses.{_deciding_loss()[0]}.use"
            )
        return "classification"
    if kind in ("raw", "error") and (values.are_numbers or applied):
        return "regression"
    if kind in ("binary", "overlap") and values.are_probabilities:
        return "classification" if values.are_binary else "regression"
    if kind in ("classes", "binary", "overlap"):
        # A few fractions, such as half stars, can be classes. Many are measurements.
        is_measured = (
            values.are_numbers
            and not values.are_integers
            and values.count > _MAX_FRACTIONAL_CLASSES
        )
        return "regression" if is_measured else "classification"
    if scored == {"classification"} and (values.are_integers or not values.are_numbers):
        return "classification"
    # With two values, an error such as the Brier score may still be about classes.
    if scored == {"regression"} and values.are_numbers and values.count > 2:
        return "regression"
    # Numbering 0, 1, 2 as classes leaves them as they are, so either reading gets the same target.
    if usual == "classification" and values.are_numbers and not values.are_class_indices:
        raise InputError(
            f"{place} holds {values}, and the loss does not tell whether those are classes or "
            'amounts; set data.task to "classification" or "regression"',
            option="task",
        )
    return usual


def _mismatch(values: _TargetValues, task: str) -> str | None:
    """What the loss needs, if the task and the values do not suit the loss."""
    kind = _deciding_loss()[1]
    # `evaluate` leaves out the classes that a new file adds.
    has_more = values.count > 2 and trained_task() is None
    if task == "regression":
        if kind == "classes":
            return "the loss takes classes"
        if kind in ("binary", "overlap") and not values.are_probabilities:
            return "the loss takes two classes, or numbers from 0 to 1"
        if kind in ("raw", "error") and not values.are_numbers:
            return "the loss takes numbers"
    # One output can tell two classes apart, but no more.
    elif kind == "raw" or (kind == "error" and has_more):
        return "the loss takes numbers"
    elif kind == "binary" and has_more:
        return "the loss takes two classes, or numbers from 0 to 1"
    return None


def check_target_scale(was_standardized: bool, is_standardized: bool) -> None:
    """Refuses a resume whose new loss needs the raw target, if the run's is standardised."""
    if was_standardized and not is_standardized:
        raise InputError(
            "the run's target is standardised, and this loss may need the target's own scale; "
            "start a new run, with run.weights set to this one's folder"
        )


def ignored_label(labels: Sequence[str]) -> str | None:
    """The label that the pipeline's `ignore_index` names, if numbering classes would lose it."""
    ignored = loss_info().ignore_index
    if ignored is None or not _follows_loss():
        return None
    if not 0 <= ignored < len(labels):
        return str(ignored) if str(ignored) in labels else None
    if labels[ignored] != str(ignored) and all(label.lstrip("-").isdigit() for label in labels):
        raise InputError(
            f"ignore_index = {ignored} would leave out the class {labels[ignored]}, since the "
            f"{len(labels):,} labels are numbered from 0; remove it, and leave those samples out "
            "of the data"
        )
    return None


def labels_as_written(labels: Sequence[str], form: Mapping[str, Any]) -> list[str]:
    """Undoes `read_table`'s one spelling for 1.0 and TRUE. `form` is the column's form."""
    if not Rule.LABELS_AS_WRITTEN.applies():
        return list(labels)
    written = {name.lower(): name for name in reversed(form.get("booleans", ()))}
    if form.get("point_zero"):
        written |= {label: f"{label}.0" for label in labels if label.lstrip("-").isdigit()}
    # Another file may spell them in another way, but the classes keep the training file's.
    for name in trained_classes():
        is_boolean = name.lower() in ("true", "false")
        written[name.lower() if is_boolean else name.removesuffix(".0")] = name
    written |= {label: label for label in trained_classes() if label in labels}
    return [written.get(label, label) for label in labels]


def list_classes(labels: Iterable[str], *, by_number: bool = True) -> list[str]:
    """The distinct labels in order: numbers first, as 1, 2, 10, or else all as text."""
    return sorted(set(labels), key=_numbers_first if by_number else None)


def _numbers_first(label: str) -> tuple[float, str]:
    return float(label) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label) else float("inf"), label


def encode_labels(labels: pd.Series[str], classes: Sequence[str], path: Path) -> Tensor:
    """The class numbers of a column that `read_table` read from `path`."""
    import pandas as pd
    import torch

    numbers = pd.Index(classes).get_indexer(pd.Index(labels, dtype="str"))
    for row, label in labels[numbers < 0].head(1).items():
        raise InputError(
            f'{path}: row {row}, column "{labels.name}": {label!r:.60} is not a class of the '
            f"training file; {choices(name[:60] for name in classes)}"
        )
    return torch.tensor(numbers, dtype=torch.long)
