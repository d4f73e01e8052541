"""What the first batch's output, and the losses computed from it, say about the task."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipetrain import Batch
from pipetrain.builtin.core.tasks import graph, outputs
from pipetrain.builtin.core.tasks.base import BuiltInTask
from pipetrain.builtin.core.tasks.evidence import (
    Evidence,
    LossKind,
    first_known,
    task_name,
)
from pipetrain.builtin.core.tasks.options import is_chosen

_LOSS_OPERATIONS: dict[LossKind, set[str]] = {
    "classes": {"NllLoss", "LogSoftmax"},
    "binary": {"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"},
    "error": {"MseLoss", "HuberLoss", "SmoothL1Loss"},
}
_TAKE_LOGITS = {
    *("BinaryCrossEntropyWithLogits", "Sigmoid", "LogSigmoid", "Softplus", "SoftMarginLoss"),
    *("Softmax", "LogSoftmax", "Logsumexp"),
}
_COMPARE_VECTORS = {"Mm", "Addmm", "Bmm", "Cdist", "EuclideanDist", "LinalgVectorNorm"}
_FORM_OF_ENDING = {
    **dict.fromkeys(("Sigmoid", "Softmax"), "probabilities"),
    **dict.fromkeys(("LogSigmoid", "LogSoftmax"), "log_probabilities"),
}
_MOST_VALUES_CHECKED = 2**20
_ENOUGH_ROWS = 16


@dataclass
class FirstBatch:
    """The part of the first output that answers the target, and what the losses did with it."""

    task: BuiltInTask
    batch: Batch
    key: Any
    output: Tensor
    target: Tensor
    """For `predict`, which has no targets, only its shape is real."""
    losses: Mapping[str, Tensor]
    path: dict[str, Any]
    """The operations between the output and the losses."""
    notes: list[str] = field(default_factory=list)
    misfit: str | None = None
    """Why scores of classes would be wrong for this output, if they would."""

    @classmethod
    def of(
        cls, task: BuiltInTask, batch: Batch, output: Any, losses: Mapping[str, Tensor]
    ) -> "FirstBatch | None":
        target, shape, key = batch.target, task.data.target_shape, task.stated.output
        if target is None and shape is not None:
            target = torch.zeros(()).expand(batch.size, *shape)
        parts, notes = outputs.parts_of(output), []
        if not isinstance(target, Tensor) or not (parts or isinstance(output, Tensor)):
            return None
        if key is None and not isinstance(output, Tensor):
            keys = outputs.likely_parts(output, target, task.expected_width)
            paths = {each: graph.between(parts[each], losses.values()) for each in keys}
            direct = [each for each in keys if paths[each] and not _compares(paths[each])]
            key, *others = direct or keys
            if others:
                notes.append(
                    f"Parts {key!r} and {others[0]!r} of the model's output both fit the target. "
                    f"The scores are those of {key!r}. If that is wrong, set task.output."
                )
        main = outputs.main_output(output, key)
        return cls(
            task, batch, key, main, target, losses, graph.between(main, losses.values()), notes
        )

    def evidence(self) -> Evidence:
        before = self.task.evidence
        seen = (kind for kind, names in _LOSS_OPERATIONS.items() if names & self.path.keys())
        ignored = graph.saved(self.path.get("NllLoss"), "ignore_index")
        if is_chosen(before.ignore_index):
            ignored = before.ignore_index
        evidence = replace(
            before,
            loss=before.loss or next(seen, None) or ("error" if self._is_own_error() else None),
            ignore_index=first_known(ignored, before.ignore_index),
            one_for_each=outputs.one_for_each(self.output, self.target),
        )
        if before.augmented and self.target.is_floating_point():
            return evidence  # The targets may have been blended.
        label = first_known(self.task.stated.ignore_index, evidence.ignore_index)
        now = evidence.with_targets(self.batch, label)
        return replace(now, target_is_input=before.target_is_input)

    def _is_own_error(self) -> bool:
        """Whether the loss is a squared or absolute error that is written out by hand."""
        if not graph.is_an_error(self.path) or not outputs.one_for_each(self.output, self.target):
            return False
        if self.gradient is None:
            return True
        gaps = self.output.detach() - self.target.reshape(self.output.shape).to(self.output)
        return not (self.gradient * gaps < 0).any()

    def fits_logarithms(self) -> bool:
        """Whether the loss is Poisson's, with the output as the logarithm of the mean."""
        if "Exp" not in self.path or self.gradient is None:
            return False
        if not outputs.one_for_each(self.output, self.target):
            return False
        gaps = self.output.detach().float().exp().flatten() - self.target.flatten()
        return bool(functional.cosine_similarity(self.gradient.float().flatten(), gaps, 0) > 0.9999)

    def note_broadcasting(self) -> None:
        output, target = self.output, self.target
        if output.shape == target.shape or not outputs.one_for_each(output, target):
            return
        if graph.spreads_over(self.path, output.numel() ** 2) and output.numel() > 1:
            self.notes.append(
                f"The loss compares every output with every target, since their shapes are "
                f"{list(output.shape)} and {list(target.shape)}. Give both one shape in the loss."
            )

    @property
    def has_own_loss(self) -> bool:
        """One that the pipeline does not show the kind of, and that may do anything."""
        return self.task.evidence.loss is None and bool(self.path)

    @property
    def gradient(self) -> Tensor | None:
        """None without a backward pass, and for sparse or complex numbers."""
        grad = self.output.grad if self.output.retains_grad else None
        is_plain = grad is not None and grad.layout == torch.strided and grad.is_floating_point()
        return grad if is_plain and not self.target.is_complex() else None

    def task_name(self, evidence: Evidence) -> str:
        name = task_name(evidence)
        if name in ("regression", "image_to_image") or evidence.wants_classes:
            return name
        if not (outputs.fits(self.output, self.target) or self._fits_shifted()):
            shape = list(self.output.shape)
            self.misfit = f"its shape is {shape}, where a score for each class is expected"
        elif _compares(self.path) and self.output.shape[-1] != evidence.data.num_classes:
            self.misfit = "the loss takes it as an embedding"
        elif "CtcLoss" in self.path:
            self.misfit = "the loss does not line its positions up with the target's"
        if self.misfit:
            return "none"
        if name == "multilabel" and evidence.sums_to_one and evidence.zero_or_one:
            taken = evidence.data.task == "classification" and len(self.target) >= _ENOUGH_ROWS
            name, other = ("classification", name) if taken else (name, "classification")
            self.notes.append(
                "Each sample of the first batch has just one label. The task is taken to be "
                f'{name}. If that is wrong, set task.use = "{other}".'
            )
        return name

    def form(self, scores: Tensor | None, loss: LossKind | None) -> str:
        """What the values are. `scores` has the classes first, and is None for one score each."""
        if self.task.stated.outputs is not None:
            return self.task.stated.outputs
        ending = graph.ending(self.output)
        wants_logits = bool(_TAKE_LOGITS & self.path.keys())
        form = _FORM_OF_ENDING.get(ending or "") or _normalised(scores)
        wants_logarithms = "NllLoss" in self.path and not wants_logits and "Log" not in self.path
        if form == "probabilities" and (wants_logits or wants_logarithms):
            self.notes.append(
                "The model gives probabilities, but the loss does not expect them, so it learns "
                "poorly. Remove the model's last sigmoid or softmax or, with a built-in loss, set "
                'task.outputs = "probabilities".'
            )
        elif form is None and wants_logarithms:
            self.notes.append(
                "The loss expects log-probabilities, but the model does not give them. Use "
                "cross_entropy, or end the model in a log-softmax."
            )
        if form is not None or wants_logits:
            return form or "logits"
        if loss == "error" or (scores is None and {"BinaryCrossEntropy", "Log"} & self.path.keys()):
            return "probabilities"
        unbounded = ending in graph.LINEAR_LAYERS or ending == "Convolution"
        if scores is not None or unbounded or not ((self.output >= 0) & (self.output <= 1)).all():
            return "logits"
        self.notes.append(
            "The first outputs all lie between 0 and 1, and are taken to be probabilities. If "
            'that is wrong, set task.outputs = "logits".'
        )
        return "probabilities"

    def alignment(self, may_shift: bool, ignore_index: int | None) -> tuple[int, bool]:
        """The class axis, as 1 or -1, and whether each output is about the next target."""
        stated, evidence = self.task.stated, self.task.evidence
        axes = outputs.class_axes(self.output, self.target)
        ambiguous = len(axes) > 1 and stated.class_axis is None
        if len(axes) > 1:
            axis = self.task.class_axis(self.output)
        else:
            axis = 1 if axes and axes[0] != self.output.ndim - 1 else -1
        if self._fits_shifted():
            return (1 if self.output.shape[2] == self.target.shape[1] - 1 else -1), True
        shift = bool(stated.shift)
        unsure_of_shift = may_shift and stated.shift is None and evidence.loss != "classes"
        readings = [
            (each_axis, each_shift)
            for each_axis in ((1, -1) if ambiguous else (axis,))
            for each_shift in ((False, True) if unsure_of_shift else (shift,))
        ]
        # A loss that the pipeline names is of a known kind, and cannot tell more than that.
        if evidence.loss is None and (proven := self._reading_of_loss(readings, ignore_index)):
            return proven
        if ambiguous:
            where, other = ("dimension 1", -1) if axis == 1 else ("the last dimension", 1)
            self.notes.append(
                f"The output has shape {list(self.output.shape)}, which does not tell classes "
                f"from positions. The classes are taken to be in {where}. If that is wrong, set "
                f"task.class_axis = {other}."
            )
        if may_shift and stated.shift is None and self._repeats_input():
            shift = unsure_of_shift
            self.notes.append(
                "The targets repeat the input, so each output is taken to be about the next "
                "token. If that is wrong, set task.shift = false."
                if shift
                else "The targets repeat the input, so the model learns to copy it. For a language "
                "model, set task.shift = true: each output is then about the next token."
            )
        return axis, shift

    def _reading_of_loss(
        self, readings: list[tuple[int, bool]], ignore_index: int | None
    ) -> tuple[int, bool] | None:
        """The one reading under which the cross-entropy is a loss that the step gave."""
        values = [float(each.detach()) for each in self.losses.values() if each.numel() == 1]
        if len(readings) < 2 or not values or self.target.is_floating_point():
            return None
        gaps = []
        for axis, shift in readings:
            scores, target = outputs.lined_up(self.output.detach(), self.target, axis, shift)
            counted = (target >= 0) & (target < scores.shape[1]) & (target != ignore_index)
            # One sample at a time, since a vocabulary's scores may only just fit in memory.
            samples = zip(scores.split(1), target.long().where(counted, -1).split(1), strict=True)
            total = sum(
                float(functional.cross_entropy(one.float(), its, ignore_index=-1, reduction="sum"))
                for one, its in samples
            )
            gaps.append(min(abs(total / max(int(counted.sum()), 1) - each) for each in values))
        best, second = sorted(gaps)[:2]
        return readings[gaps.index(best)] if best < second / 20 else None

    def _fits_shifted(self) -> bool:
        """Whether the output has one position fewer than the target."""
        output, target = self.output, self.target
        is_shorter = target.ndim == 2 and output.ndim == 3 and outputs.fits(output, target[:, 1:])
        return is_shorter and not outputs.fits(output, target)

    def _repeats_input(self) -> bool:
        inputs = [self.batch.input, *outputs.parts_of(self.batch.input).values()]
        return any(
            isinstance(each, Tensor)
            and each.shape == self.target.shape
            and bool(((each == self.target) | (self.target < 0)).all())
            for each in inputs
        )


def _compares(path: Mapping[str, Any]) -> bool:
    return not _COMPARE_VECTORS.isdisjoint(path)


def _normalised(scores: Tensor | None) -> str | None:
    if scores is None:
        return None
    scores = scores.detach()[: max(1, _MOST_VALUES_CHECKED // scores[0].numel())]
    tolerance = 1e-4 if scores.element_size() > 2 else 2e-2
    for form, values in (("probabilities", scores.float()), ("log_probabilities", scores.exp())):
        if (values >= 0).all() and ((values.float().sum(1) - 1).abs() < tolerance).all():
            return form
    return None
