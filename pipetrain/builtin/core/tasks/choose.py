"""Makes the task, from the pipeline and the targets or from a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipetrain import InputError, RunView, Targets
from pipetrain.builtin.core.tasks.base import BuiltInTask, NoTask
from pipetrain.builtin.core.tasks.classes import Classification, Tokens, positive_by_name
from pipetrain.builtin.core.tasks.hints import BUILT_IN_LOSSES, TaskHints, gather, task_name
from pipetrain.builtin.core.tasks.labels import Multilabel
from pipetrain.builtin.core.tasks.numbers import ImageToImage, Regression
from pipetrain.builtin.core.tasks.options import UNKNOWN, WHITE, Options, is_chosen
from pipetrain.builtin.core.tasks.pixels import Segmentation
from pipetrain.builtin.core.tasks.with_classes import WithClasses

_TASKS: dict[str, type[BuiltInTask]] = {
    kind.name: kind
    for kind in (NoTask, Classification, Segmentation, Tokens, Multilabel, Regression, ImageToImage)
}


def make(hints: TaskHints, stated: Options, found: Options) -> BuiltInTask:
    options = stated.over(found)
    kind = _TASKS[options.use or "none"]
    # Unknown outputs are still predicted as the numbers that they are, but never as classes.
    is_unread = options.outputs == UNKNOWN and issubclass(kind, WithClasses)
    return (NoTask if is_unread else kind)(hints, stated, options)


def before_training(run: RunView, stated: Options) -> BuiltInTask:
    # Data that marks its own void pixels states the label, as [task] would.
    stated = stated.over(Options(ignore_index=getattr(run.data.preprocess, "ignore_index", None)))
    hints = gather(run)
    ours, theirs = stated.ignore_index, hints.ignore_index
    follows = not is_chosen(theirs) and BUILT_IN_LOSSES.issuperset(hints.loss_uses.values())
    if ours is not None and theirs not in (None, ours) and not follows:
        problem = f"it is {ours}, but the loss ignores {theirs}; give both the same label"
        raise InputError(problem, option="ignore_index")
    if stated.use is not None and hints.data.target_shape is None:
        raise InputError(f"{stated.use} needs a target that is one tensor; see loader.target")
    return from_hints(hints if ours is None else replace(hints, ignore_index=ours), stated)


def with_targets(task: BuiltInTask, targets: Targets) -> BuiltInTask:
    hints, named = task.hints, task.hints.named_classes
    needs_counts = len(named) == 2 and positive_by_name(named) is None
    is_needed = isinstance(task, WithClasses) or hints.loss in (None, "binary")
    if hints.loss == "classes" and hints.integers and not needs_counts:
        is_needed = hints.spatial or hints.data.may_ignore_targets  # torch checks the rest.
    # A stored run goes by its first sample, on which the shapes of its weights rest.
    if not is_needed or hints.version < 3 or hints.data.target_shape is None:
        return task
    facts = targets.facts()
    return from_hints(replace(hints, facts=facts), task.stated) if facts.low <= facts.high else task


def from_hints(hints: TaskHints, stated: Options, name: str | None = None) -> BuiltInTask:
    """With all but what only an output can tell."""
    if stated.outputs in ("values", "logarithms", "log1p"):
        name = "image_to_image" if hints.spatial else "regression"
    name, labels, named = stated.use or name or task_name(hints), hints.labels, hints.named_classes
    found, counts = Options(name, ignore_index=hints.ignore_index), hints.facts.counts
    is_stored = hints.version < 3
    if not issubclass(_TASKS[name], WithClasses) or (is_stored and not hints.is_elementwise):
        return make(hints, stated, found)
    if labels == {-1, 1} or (labels == {-1} and hints.loss != "classes"):
        found = replace(found, signed=True)
    elif labels != {1} and (hints.zero_or_one or not hints.facts.whole):
        found = replace(found, signed=False)
    may_be_read = hints.is_built_in or (hints.zero_or_one and hints.loss != "classes")
    if WHITE in labels and hints.spatial and may_be_read and max(len(named), len(labels)) < WHITE:
        # Beside 0 alone, the label 255 is white. Beside 0, 1 and so on, it marks void pixels.
        if labels <= {0, WHITE}:
            found = replace(found, white=True)
        elif labels == {*range(len(labels) - 1), WHITE} and not is_chosen(found.ignore_index):
            found = replace(found, ignore_index=WHITE)
    is_pair = len(named) == 2 and name != "multilabel" and not is_stored
    if is_pair and positive_by_name(named) is None:
        found = replace(found, positive=named[0] if 0 < counts[0] < counts[1] else named[1])
    return make(hints, stated, found)


def restored(task: BuiltInTask, state: Mapping[str, Any]) -> BuiltInTask:
    """What the pipeline says now wins over the state, since `--set` may have changed it."""
    hints, found = task.hints, Options(**{k: v for k, v in state.items() if k != "names"})
    if "names" in state:
        hints = replace(hints, data=replace(hints.data, classes=state["names"]))
    if is_chosen(hints.ignore_index):
        found = replace(found, ignore_index=hints.ignore_index)
    task = make(hints, task.stated, found)
    if found.width in (None, 1) and task.misread_target() is not None:
        # These are other targets than the run's, so each batch is watched.
        task.hints = replace(hints, facts=replace(hints.facts, complete=False))
    return task
