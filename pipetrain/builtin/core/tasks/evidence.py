"""What the data, the pipeline and some targets say about the task, and which task that makes it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from pipetrain import Batch, DataInfo, RunView
from pipetrain.builtin.core.tasks.options import USUAL_IGNORE_INDEX
from pipetrain.builtin.core.tasks.outputs import parts_of
from pipetrain.toolkit import reading_version

LossKind = Literal["classes", "binary", "error"]

_MOST_CLASSES_OF_A_MASK = 32
_MOST_VALUES_COUNTED = 2**20
_LOSS_NAMES: dict[LossKind, str] = {
    "classes": "cross_entropy nll nll_loss CrossEntropyLoss NLLLoss",
    "binary": "bce BCELoss BCEWithLogitsLoss binary_cross_entropy binary_cross_entropy_with_logits "
    "MultiLabelSoftMarginLoss",
    "error": "mse l1 huber MSELoss L1Loss HuberLoss SmoothL1Loss mse_loss l1_loss huber_loss",
}
_CLASS_METRICS = {
    *("accuracy", "top_k", "f1", "precision", "recall", "auroc", "average_precision"),
    *("confusion_matrix", "iou", "dice", "perplexity"),
}


@dataclass(frozen=True)
class Evidence:
    """All that the choice of a task rests on."""

    data: DataInfo
    loss: LossKind | None = None
    loss_uses: Sequence[str] = ()
    metric_uses: Sequence[str] = ()
    augmented: bool = False
    ignore_index: int | None = None
    """The loss's own."""
    keeps_old_sizes: bool = False
    """The run began before there were tasks, and its weights have the shapes of that time."""
    integers: bool = False
    zero_or_one: bool = False
    few_whole_numbers: bool = False
    sums_to_one: bool = False
    target_is_input: bool = False
    one_for_each: bool | None = None
    """Whether the model gives one number for each of the target's; None before it has run."""

    @property
    def wants_classes(self) -> bool:
        return not _CLASS_METRICS.isdisjoint(self.metric_uses)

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

    def with_targets(self, batch: Batch, ignore_index: int | None) -> "Evidence":
        target = batch.target
        if not isinstance(target, Tensor):
            return self
        values = target.detach().float()
        binary = (values == 0) | (values == 1) | (values == -1) | (values == USUAL_IGNORE_INDEX)
        binary |= values.isnan() & ~values.isnan().all()  # A label that nobody has judged.
        if ignore_index is not None:
            binary |= values == ignore_index
        is_black_and_white = values.ndim > 2 and ((values == 0) | (values == 255)).all()
        sums = values.sum(1) if values.ndim > 1 and values.shape[1] > 1 else values.new_zeros(1)
        inputs = [batch.input, *parts_of(batch.input).values()]
        return replace(
            self,
            integers=not target.is_floating_point(),
            zero_or_one=bool(binary.all() or is_black_and_white),
            few_whole_numbers=bool((values == values.round()).all())
            and len(values.flatten()[:_MOST_VALUES_COUNTED].unique()) <= _MOST_CLASSES_OF_A_MASK,
            sums_to_one=bool(((sums - 1).abs() < 1e-3).all() and (values >= 0).all()),
            target_is_input=any(target is each for each in inputs),
        )


def gather(run: RunView, ignore_index: int | None) -> Evidence:
    """Before anything is built but the data. `run.batch` is its first sample."""
    pipeline = run.pipeline
    tables = [each for table in pipeline.get("losses", {}).values() for each in _components(table)]
    # The default step gives every loss the output and the target. Another step may do anything.
    plain = pipeline["step"]["use"] == "supervised"
    uses = [table["use"] for table in pipeline.get("losses", {}).values()]
    # Dice suits a score for each class as well as one for each label, so it tells nothing.
    kinds = {_loss_kind(use) for use in uses if plain and use != "dice"}
    ignored = [table.get("ignore_index") for table in tables]
    ignored += [getattr(loss, "ignore_index", None) for loss in run.losses.values()]
    ignored = [each for each in ignored if isinstance(each, int)]
    if kinds == {"classes"} or (plain and uses == ["dice"]):
        ignored.append(USUAL_IGNORE_INDEX)
    evidence = Evidence(
        run.data,
        loss=next((kind for kind in _LOSS_NAMES if kind in kinds), None),
        loss_uses=[table["use"] for table in tables],
        metric_uses=[table["use"] for table in pipeline.get("metrics", {}).values()],
        augmented=bool(pipeline["loader"].get("augment")),
        ignore_index=min(ignored, key=lambda each: each == USUAL_IGNORE_INDEX, default=None),
        keeps_old_sizes=reading_version() < 2,
        integers=run.data.task == "classification",
    )
    if run.batch is None:
        return evidence
    return evidence.with_targets(run.batch, first_known(ignore_index, evidence.ignore_index))


def first_known(*labels: int | None) -> int | None:
    return next((label for label in labels if label is not None), None)


def task_name(evidence: Evidence) -> str:
    shape = evidence.data.target_shape
    if shape is None:
        return "none"
    if not _has_classes(evidence):
        return "image_to_image" if evidence.spatial else "regression"
    if math.prod(shape) == 1:
        return "classification"
    if evidence.spatial:
        stacked = len(shape) == len(evidence.data.input_shape or ()) and shape[0] > 1
        if not stacked or evidence.loss == "classes" or evidence.sums_to_one:
            return "segmentation"
        return "multilabel" if evidence.zero_or_one else "image_to_image"
    if evidence.integers:
        labels = evidence.one_for_each
        if labels is None:
            labels = evidence.loss != "classes" and (evidence.zero_or_one or bool(evidence.loss))
        return "multilabel" if labels else "tokens"
    if evidence.loss == "classes" or (evidence.sums_to_one and evidence.loss != "binary"):
        return "classification" if len(shape) == 1 else "tokens"
    return "multilabel"


def _has_classes(evidence: Evidence) -> bool:
    data = evidence.data
    stated = data.task == "classification"
    if evidence.loss == "classes" or evidence.wants_classes:
        return True
    if evidence.loss == "binary":
        return stated or (evidence.zero_or_one and not evidence.target_is_input)
    if stated and evidence.integers and (evidence.loss == "error" or evidence.one_for_each):
        # One number for each target can tell two classes apart, but no more.
        several = math.prod(data.target_shape or ()) > 1
        return evidence.zero_or_one and (several or data.num_classes <= 2)
    # Some libraries keep class numbers as floats. One output for each would make them an image.
    has_numbers = evidence.few_whole_numbers and not evidence.one_for_each
    is_mask = evidence.spatial and (evidence.zero_or_one or has_numbers)
    is_mask = is_mask and not evidence.target_is_input
    is_named = evidence.zero_or_one and data.target_shape == (len(evidence.named_classes),)
    return stated or ((is_mask or is_named) and evidence.loss is None)


def _components(value: Any) -> Iterator[Mapping[str, Any]]:
    """A table with a `use`, and those inside its options."""
    if isinstance(value, Mapping):
        if "use" in value:
            yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _components(item)


def _loss_kind(use: str) -> LossKind | None:
    """Of a built-in loss or one of torch's. The name of a user's own proves nothing."""
    source, _, name = use.replace("<live> ", "torch:").rpartition(":")
    if source.partition(".")[0] not in ("", "torch"):
        return None
    return next((kind for kind, names in _LOSS_NAMES.items() if name in names.split()), None)
