"""Builds the task from the guesses, and builds it again each time that more becomes known."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pipetrain import FirstStep, InputError, RunView, Targets
from pipetrain.builtin.core import outputs
from pipetrain.builtin.core.tasks.base import UNCONFIRMED, BuiltInTask, NoTask
from pipetrain.builtin.core.tasks.class_task import ClassTask
from pipetrain.builtin.core.tasks.classification_task import (
    Classification,
    Tokens,
    positive_by_name,
)
from pipetrain.builtin.core.tasks.contradictions import refuse_contradictions
from pipetrain.builtin.core.tasks.first_output import FirstOutput
from pipetrain.builtin.core.tasks.guess import guess_options
from pipetrain.builtin.core.tasks.hints import (
    BUILT_IN_LOSSES,
    CLASS_METRICS,
    TaskHints,
    gather_hints,
)
from pipetrain.builtin.core.tasks.multilabel_task import Multilabel
from pipetrain.builtin.core.tasks.options import UNKNOWN, Options, is_explicit
from pipetrain.builtin.core.tasks.output_guess import guess_from_output
from pipetrain.builtin.core.tasks.regression_task import ImageToImage, Regression
from pipetrain.builtin.core.tasks.segmentation_task import Segmentation
from pipetrain.toolkit import Rule

_TASKS: dict[str, type[BuiltInTask]] = {
    task.name: task
    for task in (NoTask, Classification, Segmentation, Tokens, Multilabel, Regression, ImageToImage)
}
_BUILT_IN_METRICS = {*CLASS_METRICS, "mae", "mse", "rmse", "r2"}


def initial_task(run: RunView, stated: Options) -> BuiltInTask:
    """The first guess, from the pipeline and one sample."""
    # Data that marks its own void pixels states the label, as [task] would.
    void_label = run.data.preprocess_methods.ignore_index
    stated, hints = stated.with_defaults(Options(ignore_index=void_label)), gather_hints(run)
    if (label := stated.ignore_index) is not None:
        of_loss = hints.ignore_index
        follows_task = not is_explicit(of_loss) and {*hints.loss_uses.values()} <= BUILT_IN_LOSSES
        if of_loss not in (None, label) and not follows_task:
            problem = f"it is {label}, but the loss ignores {of_loss}; give both the same label"
            raise InputError(problem, option="ignore_index")
        hints = replace(hints, ignore_index=label)
    if stated.use is not None and hints.data.target_shape is None:
        raise InputError(f"{stated.use} needs a target that is one tensor; see loader.target")
    return TaskChooser(stated).guess(hints)


@dataclass(frozen=True)
class TaskChooser:
    """The `Chooser` that each built-in task is given. Stated options win over any guess."""

    stated: Options

    def build(self, hints: TaskHints, guessed: Options) -> BuiltInTask:
        options = self.stated.with_defaults(guessed)
        task_class = _TASKS[options.use or "none"]
        # Unknown outputs are predicted as plain numbers, and never as classes.
        if options.outputs == UNKNOWN and issubclass(task_class, ClassTask):
            task_class = NoTask
        return task_class(self, hints, options)

    def guess(self, hints: TaskHints) -> BuiltInTask:
        return self.build(hints, guess_options(hints, self.stated))

    def with_targets(self, task: BuiltInTask, targets: Targets) -> BuiltInTask:
        """Reads the targets only if they can change the guess, since that may take a while."""
        hints, names = task.hints, task.hints.class_names
        if hints.data.target_shape is None or not hints.follows(Rule.TASK_FROM_ALL_TARGETS):
            return task
        needs_counts = len(names) == 2 and positive_by_name(names) is None
        is_needed = isinstance(task, ClassTask) or hints.loss_kind in (None, "binary")
        if hints.loss_kind == "classes" and hints.has_integer_targets and not needs_counts:
            is_needed = hints.is_spatial or hints.data.may_ignore_targets  # torch checks the rest.
        if is_needed and (facts := targets.facts()).low <= facts.high:
            return self.guess(replace(hints, facts=facts))
        return task

    def examine(self, task: BuiltInTask, step: FirstStep) -> BuiltInTask:
        hints, target, output = task.hints, step.batch.target, step.output
        if target is None and task.data.target_shape is not None:
            target = torch.zeros(()).expand(step.batch.size, *task.data.target_shape)
        elif isinstance(target, Tensor) and not hints.facts.complete:
            is_blend = hints.is_augmented and target.is_floating_point()
            hints = hints if is_blend else replace(hints, facts=hints.facts.with_batch(target))
        has_output = isinstance(output, Tensor) or outputs.tensor_parts(output)
        if not isinstance(target, Tensor) or not has_output:
            return self.build(hints, Options("none"))  # A custom step need not give an output.
        keys = [self.stated.output]
        if self.stated.output is None and not isinstance(output, Tensor):
            keys = outputs.likely_parts(output, target, task.expected_width)
        guesses = []
        for key in keys:
            first = FirstOutput(step, hints, key, outputs.main_output(output, key), target)
            draft = self.guess(first.informed_hints()).with_options(output=key)
            guesses.append((guess_from_output(draft, first, task.options), first))
        # Of several parts, prefer one whose meaning is known, and then one that a loss uses.
        guessed, first = min(
            guesses, key=lambda guess: (guess[0].outputs == UNKNOWN, not guess[1].consumers)
        )
        settled = self.build(first.informed_hints(), guessed)
        if task.is_strict and step.losses:
            refuse_contradictions(settled, first, guessed)
        if settled.options.outputs == UNKNOWN and step.losses:
            for name, use in hints.metric_uses.items():
                if use in _BUILT_IN_METRICS or use.startswith("torchmetrics"):
                    raise InputError(f"metrics.{name}: {UNCONFIRMED}")
            settled.assumed = [f"No score is recorded, since {UNCONFIRMED}."]
        return settled

    def restored(self, task: BuiltInTask, state: Mapping[str, Any]) -> BuiltInTask:
        """The pipeline's options win over the stored ones, since `--set` may have changed them."""
        hints = task.hints
        stored = Options(**{key: value for key, value in state.items() if key != "names"})
        if "names" in state:
            hints = replace(hints, data=replace(hints.data, classes=state["names"]))
        if is_explicit(hints.ignore_index):
            stored = replace(stored, ignore_index=hints.ignore_index)
        task = self.build(hints, stored)
        if stored.width in (None, 1) and task.largest_invalid_target() is not None:
            # The run was not trained on these targets, so have each batch checked.
            task.hints = replace(hints, facts=replace(hints.facts, complete=False))
        return task
