"""Names the component behind an error. It reads the traceback, so a healthy run pays nothing."""

import inspect
import traceback
from types import FrameType
from typing import Any

from torch import Tensor

from pipetrain.pipeline.plan import Component
from pipetrain.training import nested
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.data.feed import Feed
from pipetrain.training.data.samples import Samples
from pipetrain.training.data.streams import Stream, StreamFeed

_CLASS_LOSSES = {"cross_entropy", "nll", "torch.nn:CrossEntropyLoss", "torch.nn:NLLLoss"}


def name_culprit(run: Assembly, error: BaseException) -> None:
    if any(note.startswith("Raised in ") for note in getattr(error, "__notes__", ())):
        return
    owners: dict[int, Component] = {}
    for reader in (Feed.batches, StreamFeed.batches, Samples.read, Stream.head):
        owners[id(reader.__code__)] = run.plan.data
    for component, built in run.builder.built.items():
        function = getattr(component.factory if component.direct else built, "__code__", None)
        for each in (built, function, getattr(built, "scheduler", None)):
            if each is not None:
                owners[id(each)] = component
    culprit, entered = None, None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = owners.get(id(frame.f_locals.get("self"))) or owners.get(id(frame.f_code))
        if owner is not None and owner is not culprit:
            culprit, entered = owner, frame
    if culprit is not None and entered is not None:
        error.add_note(run.builder.note(culprit))
        if mismatch := _what_it_was_given(run, culprit, _tensors_passed(entered)):
            error.add_note(mismatch)
    if run.facts.world.size > 1 and "more than 1 value per channel" in str(error):
        error.add_note(
            "A process's part of the batch was one sample. Set run.sync_batch_norm = true, or "
            "choose batch sizes that give each process more."
        )


def _tensors_passed(frame: FrameType) -> list[Tensor]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    return nested.tensors_in([values.get(name) for name in (*names, rest, keywords) if name])


def _what_it_was_given(run: Assembly, culprit: Component, given: list[Tensor]) -> str | None:
    models = list(run.plan.sections["models"].values())
    if not given or (run.facts.progress.step > 0 and culprit in models):
        return None
    if culprit in models:
        position = models.index(culprit)
        source = models[position - 1] if position else run.plan.data
        return f"{_named(culprit)} was given {shapes(given)} by {_named(source)}."
    if culprit.key.startswith(("losses.", "metrics.")):
        return class_mismatch(run, given[0]) or (
            f"{_named(culprit)} was given {shapes(given[0])} by {_named(models[-1])}, and the "
            f"target {shapes(given[1:])} by {_named(run.plan.data)}."
        )
    return None


def class_mismatch(run: Assembly, output: Any) -> str | None:
    """Too many outputs raise no error in torch, and too few only when a late class comes up."""
    info, sections = run.view.data, run.plan.sections
    uses = {loss.use.replace("<live> ", "torch.nn:") for loss in sections["losses"].values()}
    scores = isinstance(output, Tensor) and output.ndim > 1 and uses & _CLASS_LOSSES
    if not scores or info.task != "classification" or output.shape[1] == info.num_classes:
        return None
    model = list(sections["models"].values())[-1]
    return (
        f"{_named(model)} gives {output.shape[1]} outputs, but {_named(run.plan.data)} has "
        f"{info.num_classes} classes."
    )


def shapes(value: Any) -> str:
    described = [
        f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
        for tensor in nested.tensors_in(value)
    ]
    return ", ".join(described) or "none"


def _named(component: Component) -> str:
    return f'{component.key} ("{component.use}")'
