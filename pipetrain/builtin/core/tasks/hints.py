"""What the data, the pipeline and the targets say about the task, and which task that makes it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from pipetrain import DataInfo, RunView, TargetFacts
from pipetrain.builtin.core.tasks.options import USUAL_IGNORE_INDEX, WHITE
from pipetrain.builtin.core.tasks.outputs import inputs_of
from pipetrain.toolkit import loss_info, reading_version

BUILT_IN_LOSSES = {"cross_entropy", "nll", "bce", "dice", "mse", "l1", "huber"}
CLASS_METRICS = {
    *("accuracy", "top_k", "f1", "precision", "recall", "auroc", "average_precision"),
    *("confusion_matrix", "iou", "dice", "perplexity"),
}
_MOST_CLASSES_OF_A_MASK = 32


@dataclass(frozen=True)
class TaskHints:
    """All that the choice of a task rests on."""

    data: DataInfo
    version: int
    """The run's reading version. At 1 its weights have the shapes from before there were tasks."""
    loss: str | None = None
    """The `LossKind` that decides what a target is, if one does."""
    is_applied: bool = False
    """Whether the step gives every loss the output and the target. Another may do anything."""
    loss_uses: Mapping[str, str] = field(default_factory=dict)
    metric_uses: Mapping[str, str] = field(default_factory=dict)
    augmented: bool = False
    ignore_index: int | None = None
    """The label that `[task]`, the data or the loss says to leave out."""
    integers: bool = False
    target_is_input: bool = False
    facts: TargetFacts = field(default_factory=TargetFacts)
    is_elementwise: bool | None = None
    """Whether the model gives one number for each of the target's; None before it has run."""

    @property
    def is_built_in(self) -> bool:
        """Whether a built-in loss, which reads them as the task does, gets outputs and targets."""
        return self.is_applied and not BUILT_IN_LOSSES.isdisjoint(self.loss_uses.values())

    @property
    def wants_classes(self) -> bool:
        return not CLASS_METRICS.isdisjoint(self.metric_uses.values())

    @property
    def labels(self) -> set[int]:
        return self.facts.counts.keys() - {self.ignore_index, USUAL_IGNORE_INDEX}

    @property
    def zero_or_one(self) -> bool:
        """Whether the targets mark two classes, perhaps with -1 or 255 for one or for neither."""
        usual = {-1, 0, 1, WHITE} if len(self.data.target_shape or ()) > 1 else {-1, 0, 1}
        return bool(self.facts.counts) and self.labels <= usual

    @property
    def named_classes(self) -> Sequence[str]:
        """Those that the data lists. Numbered classes are only known after a pass over it."""
        return self.data.classes if isinstance(self.data.classes, list | tuple) else ()

    @property
    def renumbered(self) -> bool:
        """Whether the targets are positions in a list of classes, and not the labels themselves."""
        return any(name != str(number) for number, name in enumerate(self.named_classes))

    @property
    def spatial(self) -> bool:
        """Whether the target is laid out like the input's pixels."""
        inputs, target = self.data.input_shape, self.data.target_shape or ()
        if len(target) < 2 or min(target[-2:]) == 1:
            return False
        if inputs is None or len(inputs) < 2:
            return inputs is None and self.integers
        if len(inputs) == 2:
            return self.integers and inputs == target and "float" in str(self.data.input_dtype)
        same_aspect = inputs[-2] * target[-1] == inputs[-1] * target[-2]
        return inputs[-2:] == target[-2:] or (same_aspect and (self.integers or len(target) > 2))


def gather(run: RunView) -> TaskHints:
    """Before anything is built but the data. `run.batch` is its first sample."""
    pipeline, info = run.pipeline, loss_info()
    losses = pipeline.get("losses", {})
    kinds = set(info.kinds.values()) if info.applied else set()
    ignored = _ignored_labels(losses)
    ignored += [getattr(loss, "ignore_index", None) for loss in run.losses.values()]
    ignored = [label for label in ignored if isinstance(label, int)]
    if kinds - {"overlap"} == {"classes"} or kinds == {"overlap"}:
        ignored.append(USUAL_IGNORE_INDEX)
    hints = TaskHints(
        run.data,
        reading_version(),
        # Dice suits a score for each class as well as one for each label, so it tells nothing.
        loss=next((kind for kind in ("classes", "binary", "error", "raw") if kind in kinds), None),
        is_applied=info.applied,
        loss_uses={name: table["use"] for name, table in losses.items()},
        metric_uses={name: table["use"] for name, table in pipeline.get("metrics", {}).items()},
        augmented=bool(pipeline["loader"].get("augment")),
        ignore_index=min(ignored, key=lambda label: label == USUAL_IGNORE_INDEX, default=None),
        integers=run.data.task == "classification",
    )
    if run.batch is None or not isinstance(target := run.batch.target, Tensor):
        return hints
    is_input = any(target is it for it in inputs_of(run.batch))
    integers, facts = not target.is_floating_point(), hints.facts.with_batch(target)
    return replace(hints, integers=integers, target_is_input=is_input, facts=facts)


def task_name(hints: TaskHints) -> str:
    shape = hints.data.target_shape
    if shape is None:
        return "none"
    if not _has_classes(hints):
        return "image_to_image" if hints.spatial else "regression"
    if math.prod(shape) == 1:
        return "classification"
    if hints.spatial:
        stacked = len(shape) == len(hints.data.input_shape or ()) and shape[0] > 1
        if not stacked or hints.loss == "classes" or hints.facts.sums_to_one:
            return "segmentation"
        return "multilabel" if hints.zero_or_one else "image_to_image"
    if hints.integers:
        labels = hints.is_elementwise
        if labels is None:
            labels = hints.loss != "classes" and (hints.zero_or_one or bool(hints.loss))
        return "multilabel" if labels else "tokens"
    if hints.loss == "classes" or (hints.facts.sums_to_one and hints.loss != "binary"):
        return "classification" if len(shape) == 1 else "tokens"
    return "multilabel"


def _has_classes(hints: TaskHints) -> bool:
    data = hints.data
    stated = data.task == "classification"
    if hints.loss == "classes" or hints.wants_classes:
        return True
    if hints.loss == "binary":
        return stated or (hints.zero_or_one and not hints.target_is_input)
    is_plain = hints.version >= 3 and not hints.renumbered  # A stored run's 0 and 1 are classes.
    if hints.loss == "raw" or (hints.loss == "error" and is_plain):
        return False
    if stated and hints.integers and (hints.loss == "error" or hints.is_elementwise):
        # One number for each target can tell two classes apart, but no more.
        several = math.prod(data.target_shape or ()) > 1
        return hints.zero_or_one and (several or data.num_classes <= 2)
    # Some libraries keep class numbers as floats. One output for each would make them an image.
    has_numbers = 0 < len(hints.labels) <= _MOST_CLASSES_OF_A_MASK and not hints.is_elementwise
    is_mask = hints.spatial and (hints.zero_or_one or has_numbers) and not hints.target_is_input
    is_named = hints.zero_or_one and data.target_shape == (len(hints.named_classes),)
    return stated or ((is_mask or is_named) and hints.loss is None)


def _ignored_labels(value: Any) -> list[Any]:
    """Also those of a loss inside another's options."""
    own = [value.get("ignore_index")] if isinstance(value, Mapping) and "use" in value else []
    items = value.values() if isinstance(value, Mapping) else value if type(value) is list else ()
    return own + [label for item in items for label in _ignored_labels(item)]
