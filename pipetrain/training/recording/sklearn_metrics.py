"""Calls a `(y_true, y_pred)` function as scikit-learn would: with arrays, once for a whole pass."""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import MetricMethods
from pipetrain.build.current_task import CurrentTask
from pipetrain.pipeline.signature import unwrapped

PredictionKind = Literal["predictions", "probabilities", "logits"]

_TARGET_NAMES = "y_true labels_true target targets label labels truth ground_truth actual true y gt"
_PREDICTION_KINDS: dict[str, PredictionKind] = {
    **dict.fromkeys(("y_pred", "labels_pred"), "predictions"),
    **dict.fromkeys(("y_score", "y_scores", "y_prob", "y_proba", "probas_pred"), "probabilities"),
    "pred_decision": "logits",
}
_NUMBER = re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]+)?")


def is_sklearns(function: Any) -> bool:
    return (getattr(unwrapped(function), "__module__", None) or "").partition(".")[0] == "sklearn"


def takes_target_first(function: Any) -> bool:
    """Judged by its parameters' names. pipetrain's order is torch's: output, then target."""
    first, second = _first_names(function)
    return first in _TARGET_NAMES.split() and second not in (*_TARGET_NAMES.split(), "")


def prediction_kind(function: Any) -> PredictionKind | None:
    """What the function's second parameter holds, if it has one of scikit-learn's names."""
    names = _first_names(function)
    if is_sklearns(function) and names == ("y1", "y2"):  # Cohen's kappa.
        return "predictions"
    return _PREDICTION_KINDS.get(names[1]) if takes_target_first(function) else None


def _first_names(function: Any) -> tuple[str, str]:
    called = function.forward if isinstance(function, torch.nn.Module) else function
    first, second, *_ = *_parameters(called), "", ""
    return first, second


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


class SklearnMetric(MetricMethods):
    """Keeps a pass's targets and outputs on their device, and calls the function at its end."""

    def __init__(
        self,
        function: Callable[..., Any],
        kind: PredictionKind,
        task: CurrentTask,
        place: str,
        log: Callable[[str], None],
    ) -> None:
        self._function, self._kind, self._current_task = function, kind, task
        self._place, self._log = place, log
        self.higher_is_better = _direction(function)
        self._is_checked = self._has_failed = False
        self.reset()

    @property
    def takes(self) -> str:
        if not self._current_task.task.class_names():
            return "values"
        return "scores" if self._kind == "predictions" else "logits"

    def reset(self) -> None:
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor] = []

    def condense(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        """A row for each sample, or for each pixel or position that has a class."""
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            raise InputError(f"{self._place}: it takes arrays, and this task has none to give it")
        takes, is_multilabel = self.takes, output.ndim == target.ndim
        if takes == "values":
            return output.reshape(len(output), -1).clone(), target.reshape(len(target), -1).clone()
        output = output.movedim(1, -1).flatten(0, -2)
        target = target.movedim(1, -1).flatten(0, -2) if is_multilabel else target.flatten()
        if takes == "logits":
            return output.clone(), target
        # A NaN predicts no class.
        if is_multilabel:
            return (output > 0).long().masked_fill(output.isnan(), -1), target
        highest, classes = output.max(1)
        return classes.masked_fill(highest.isnan(), -1), target

    def update(self, outputs: Tensor, targets: Tensor) -> None:
        if not self._is_checked:
            self._dry_run(outputs, targets)
        self._outputs.append(outputs)
        self._targets.append(targets)

    def _dry_run(self, outputs: Tensor, targets: Tensor) -> None:
        """Calls the function on dummy values, so that a mismatch stops the run at step 1."""
        self._is_checked, classes = True, len(self._current_task.task.class_names())
        steps = torch.arange(4 * (classes if targets.ndim == 1 else 2))
        if self.takes == "values":
            targets = (1 + steps.double() / 8)[:, None].repeat(1, targets.shape[1])
            outputs = targets.roll(1, 0)
        elif targets.ndim > 1:
            targets = (steps[:, None] + torch.arange(targets.shape[1])) % 2
            outputs = targets if self.takes == "scores" else targets - 0.5
        else:
            targets = steps % classes
            outputs = targets if self.takes == "scores" else torch.eye(classes)[targets]
        try:
            np.asarray(self._score(outputs, targets), dtype=float)
        except Exception as error:
            given = "numbers" if self.takes == "values" else f"classes and {self._kind}"
            raise InputError(
                f"{self._place}: it gives no score for arrays of {given}: {error!s:.200}"
            ) from error

    def compute(self) -> Any:
        [outputs], [targets] = _joined(self._outputs), _joined(self._targets)
        if self.takes != "values":
            if targets.ndim > 1 and (targets < 0).any():
                raise InputError(f"{self._place}: it cannot leave out single ignored labels")
            counted = targets >= 0 if targets.ndim == 1 else slice(None)
            outputs, targets = outputs[counted], targets[counted]
            if not len(targets) or (self.takes == "scores" and (outputs < 0).any()):
                return math.nan
        try:
            score = np.asarray(self._score(outputs, targets), dtype=float)
        except ValueError as error:  # Such as the logarithm of a prediction that is still negative.
            if not self._has_failed:
                self._log(f"{self._place}: it is NaN for a pass that it refuses: {error}")
            self._has_failed = True
            return math.nan
        return score if score.ndim else float(score)

    def _score(self, outputs: Tensor, targets: Tensor) -> Any:
        options: dict[str, Any] = {}
        if self.takes == "values":
            y_true, y_pred = (part.double().squeeze(1).numpy() for part in (targets, outputs))
        elif targets.ndim > 1:
            outputs = outputs.double().sigmoid() if self._kind == "probabilities" else outputs
            y_true, y_pred = targets.numpy(), outputs.numpy()
        else:
            y_true, y_pred, options = self._with_labels(outputs, targets)
        call = partial(self._function, **options)
        with warnings.catch_warnings(action="ignore"):  # Or each pass warns of undefined scores.
            try:
                return call(y_true, y_pred)
            except (TypeError, AttributeError):
                with suppress(TypeError, AttributeError):  # The function may expect tensors.
                    return call(torch.from_numpy(y_true), torch.from_numpy(y_pred))
                raise

    def _with_labels(
        self, outputs: Tensor, targets: Tensor
    ) -> tuple[NDArray[Any], NDArray[Any], dict[str, Any]]:
        task, parameters = self._current_task.task, _parameters(self._function)
        names = list(task.class_names())
        positive = 1 if task.positive is None else task.positive
        labels = _labels(names, positive)
        y_true, order = labels[targets.numpy()], labels.argsort()
        # Without `pos_label`, a score is that of the greater label.
        scored, options = order[-1], {}
        if "pos_label" in parameters and len(names) == 2:
            scored = self._positive_class(parameters["pos_label"].default, names, positive)
            options["pos_label"] = labels[scored].item()
        if self.takes == "scores":
            return y_true, labels[outputs.numpy()], options
        logits = outputs.double()
        if len(names) == 2:
            log_odds = logits[:, scored] - logits[:, 1 - scored]
            scores = log_odds.sigmoid() if self._kind == "probabilities" else log_odds
        else:
            scores = (logits.softmax(1) if self._kind == "probabilities" else logits)[:, order]
        if "labels" in parameters and parameters["labels"].default is None:
            options["labels"] = labels[order]  # A pass may lack a class.
        return y_true, scores.numpy(), options

    def _positive_class(self, pos_label: Any, names: Sequence[str], positive: int) -> int:
        """The task's positive class, unless the pipeline has given the function its own."""
        if pos_label == _parameters(unwrapped(self._function))["pos_label"].default:
            return positive
        normalised = [name.lower().removesuffix(".0") for name in names]
        if (wanted := str(pos_label).lower().removesuffix(".0")) not in normalised:
            raise ValueError(f"pos_label is {pos_label!r}, and the classes are {', '.join(names)}")
        return normalised.index(wanted)

    def state_dict(self) -> dict[str, Any]:
        # In one piece, since the pieces depend on when flushes came.
        return {"answers": _joined(self._outputs), "targets": _joined(self._targets)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._outputs, self._targets = list(state["answers"]), list(state["targets"])


def _joined(parts: Sequence[Tensor]) -> list[Tensor]:
    return [torch.cat([part.cpu() for part in parts])] if parts else []


def _labels(names: Sequence[str], positive: int) -> NDArray[Any]:
    """Each class's name as a number, or else its position. Of two classes, the positive is 1."""
    if all(map(_NUMBER.fullmatch, names)) and len(set(map(float, names))) == len(names):
        numbers = np.array(names, dtype=float)
        # scikit-learn takes fractions for measurements, and refuses them as classes.
        if (numbers == numbers.round()).all():
            return numbers.astype(np.int64)
    positions = np.arange(len(names))
    return (positions == positive).astype(np.int64) if len(names) == 2 else positions


def _direction(function: Any) -> bool | None:
    """In scikit-learn's names, a score is better higher, and an error or a loss lower."""
    if not is_sklearns(function):
        return members_of(unwrapped(function), MetricMethods).higher_is_better
    ending = unwrapped(function).__name__.rpartition("_")[2]
    if ending in ("score", "corrcoef"):
        return True
    return False if ending in ("error", "loss", "deviance") else None
