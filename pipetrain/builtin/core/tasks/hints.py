"""What the data, the pipeline and the targets reveal about the task."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from pipetrain import DataInfo, LossMethods, RunView, TargetFacts, members_of
from pipetrain.builtin.core.outputs import model_inputs
from pipetrain.builtin.core.tasks.options import DEFAULT_IGNORE_INDEX, WHITE
from pipetrain.toolkit import Rule, component_tables, loss_info, reading_version

BUILT_IN_LOSSES = {"cross_entropy", "nll", "bce", "dice", "mse", "l1", "huber"}
CLASS_METRICS = {
    *("accuracy", "top_k", "f1", "precision", "recall", "auroc", "average_precision"),
    *("confusion_matrix", "iou", "dice", "perplexity"),
}


@dataclass(frozen=True)
class TaskHints:
    """Everything that the guess of a task is based on."""

    data: DataInfo
    reading_version: int
    loss_kind: str | None = None
    """The `LossKind` that decides what a target is, if any loss has one."""
    step_applies_losses: bool = False
    """Whether the step calls each loss with the output and the target. A custom step may not."""
    loss_uses: Mapping[str, str] = field(default_factory=dict)
    metric_uses: Mapping[str, str] = field(default_factory=dict)
    is_augmented: bool = False
    ignore_index: int | None = None
    """The label that `[task]`, the data or the loss says to leave out."""
    has_integer_targets: bool = False
    target_is_input: bool = False
    facts: TargetFacts = field(default_factory=TargetFacts)
    is_elementwise: bool | None = None
    """Whether the model gives one number for each target value. None before the model has run."""

    def follows(self, rule: Rule) -> bool:
        return rule.applies(self.reading_version)

    @property
    def has_built_in_loss(self) -> bool:
        """Whether the step applies a built-in loss, which reads outputs as the task does."""
        return self.step_applies_losses and not BUILT_IN_LOSSES.isdisjoint(self.loss_uses.values())

    @property
    def has_class_metric(self) -> bool:
        return not CLASS_METRICS.isdisjoint(self.metric_uses.values())

    @property
    def labels(self) -> set[int]:
        return self.facts.counts.keys() - {self.ignore_index, DEFAULT_IGNORE_INDEX}

    @property
    def is_binary(self) -> bool:
        """Whether the targets mark two classes, perhaps with -1 or 255 as a class or as void."""
        allowed = {-1, 0, 1, WHITE} if len(self.data.target_shape or ()) > 1 else {-1, 0, 1}
        return bool(self.facts.counts) and self.labels <= allowed

    @property
    def class_names(self) -> Sequence[str]:
        """The classes that the data lists. Empty if counting them would take a pass over it."""
        return self.data.classes if isinstance(self.data.classes, list | tuple) else ()

    @property
    def is_label_encoded(self) -> bool:
        """Whether the targets are indices into `class_names`, and not the labels themselves."""
        return any(name != str(index) for index, name in enumerate(self.class_names))

    @property
    def is_spatial(self) -> bool:
        """Whether the target is laid out like the input's pixels."""
        inputs, target = self.data.input_shape, self.data.target_shape or ()
        integers = self.has_integer_targets
        if len(target) < 2 or min(target[-2:]) == 1:
            return False
        if inputs is None or len(inputs) < 2:
            return inputs is None and integers
        if len(inputs) == 2:
            return integers and inputs == target and "float" in str(self.data.input_dtype)
        same_aspect = inputs[-2] * target[-1] == inputs[-1] * target[-2]
        return inputs[-2:] == target[-2:] or (same_aspect and (integers or len(target) > 2))


def gather_hints(run: RunView) -> TaskHints:
    """The hints when only the data has been built. `run.batch` is its first sample."""
    pipeline, info = run.pipeline, loss_info()
    losses = pipeline.get("losses", {})
    kinds = set(info.kinds.values()) if info.applied else set()
    ignored = [table.get("ignore_index") for table in component_tables(losses)]
    ignored += [members_of(loss, LossMethods).ignore_index for loss in run.losses.values()]
    ignored = [label for label in ignored if isinstance(label, int)]
    if kinds - {"overlap"} == {"classes"} or kinds == {"overlap"}:
        ignored.append(DEFAULT_IGNORE_INDEX)
    # Dice suits a score for each class as well as a score for each label, so it decides nothing.
    deciding = (kind for kind in ("classes", "binary", "error", "raw") if kind in kinds)
    hints = TaskHints(
        run.data,
        reading_version(),
        loss_kind=next(deciding, None),
        step_applies_losses=info.applied,
        loss_uses={name: table["use"] for name, table in losses.items()},
        metric_uses={name: table["use"] for name, table in pipeline.get("metrics", {}).items()},
        is_augmented=bool(pipeline["loader"].get("augment")),
        ignore_index=min(ignored, key=lambda label: label == DEFAULT_IGNORE_INDEX, default=None),
        has_integer_targets=run.data.task == "classification",
    )
    if run.batch is None or not isinstance(target := run.batch.target, Tensor):
        return hints
    return replace(
        hints,
        has_integer_targets=not target.is_floating_point(),
        target_is_input=any(target is given for given in model_inputs(run.batch)),
        facts=hints.facts.with_batch(target),
    )
