"""Makes the task: before training from the evidence at hand, and again after the first batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from pipetrain import Batch, InputError, RunView
from pipetrain.builtin.core.tasks.base import BuiltInTask, NoTask
from pipetrain.builtin.core.tasks.classes import Classification, Tokens
from pipetrain.builtin.core.tasks.evidence import Evidence, gather, task_name
from pipetrain.builtin.core.tasks.first_batch import FirstBatch
from pipetrain.builtin.core.tasks.labels import Multilabel
from pipetrain.builtin.core.tasks.numbers import ImageToImage, Regression
from pipetrain.builtin.core.tasks.options import USUAL_IGNORE_INDEX, Options, is_chosen
from pipetrain.builtin.core.tasks.pixels import Segmentation

_TASKS: dict[str, type[BuiltInTask]] = {
    kind.name: kind
    for kind in (NoTask, Classification, Segmentation, Tokens, Multilabel, Regression, ImageToImage)
}
_FOLLOW_THE_TASK = {"cross_entropy", "nll", "bce", "dice"}


def make(evidence: Evidence, stated: Options, found: Options) -> BuiltInTask:
    options = stated.over(found)
    return _TASKS[options.use or "none"](evidence, stated, options)


def before_training(run: RunView, stated: Options) -> BuiltInTask:
    # Data that marks its own void pixels states the label, as [task] would.
    stated = stated.over(Options(ignore_index=getattr(run.data.preprocess, "ignore_index", None)))
    evidence = gather(run, stated.ignore_index)
    _refuse_conflicts(evidence, stated)
    return make(evidence, stated, Options(task_name(evidence), ignore_index=evidence.ignore_index))


def after_first_batch(
    task: BuiltInTask, batch: Batch, output: Any, losses: Mapping[str, Tensor]
) -> BuiltInTask:
    first = FirstBatch.of(task, batch, output, losses)
    if first is None:
        # A step of the user's own may give no output, or one that is not about the target.
        return make(task.evidence, task.stated, Options("none"))
    evidence = first.evidence()
    first.note_broadcasting()
    name = task.stated.use or first.task_name(evidence)
    found = Options(name, output=first.key, ignore_index=evidence.ignore_index)
    settled = make(evidence, task.stated, found)
    settled.options = task.stated.over(settled.examine(first).over(found))
    notes = [*first.notes, *settled.doubts()]
    if first.misfit and (task.stated.use or evidence.wants_classes):
        notes.append(f"The scores of classes are likely to be wrong: {first.misfit}.")
    elif first.misfit:
        settled = make(evidence, task.stated, Options("none", output=first.key))
        notes = [
            f"accuracy is not recorded, since it does not fit the output: {first.misfit}. If "
            "this is another kind of task, set task.use."
        ]
    settled.assumed = notes
    return settled


def restored(task: BuiltInTask, state: Mapping[str, Any]) -> BuiltInTask:
    """What the pipeline says now wins over the state, since `--set` may have changed it."""
    evidence, found = task.evidence, Options(**{k: v for k, v in state.items() if k != "names"})
    if "names" in state:
        evidence = replace(evidence, data=replace(evidence.data, classes=state["names"]))
    if is_chosen(evidence.ignore_index):
        found = replace(found, ignore_index=evidence.ignore_index)
    return make(evidence, task.stated, found)


def _refuse_conflicts(evidence: Evidence, stated: Options) -> None:
    """Only what would train wrongly."""
    ours, theirs = stated.ignore_index, evidence.ignore_index
    follows = theirs == USUAL_IGNORE_INDEX and _FOLLOW_THE_TASK.issuperset(evidence.loss_uses)
    if ours is not None and theirs not in (None, ours) and not follows:
        raise InputError(
            f"it is {ours}, but the loss ignores {theirs}; give both the same label",
            option="ignore_index",
        )
    if stated.use == "regression" and evidence.integers and evidence.renumbered:
        raise InputError(
            "the data has replaced its targets by class numbers, and the model would learn "
            'those; set task = "regression" under [data]'
        )
    if stated.use is not None and evidence.data.target_shape is None:
        raise InputError(f"{stated.use} needs a target that is one tensor; see loader.target")
