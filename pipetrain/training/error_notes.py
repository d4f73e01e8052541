"""Adds notes to an error in training: which component raised it, and with what inputs."""

import inspect
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import FactoryMethods
from pipetrain.build.error_context import explain_devices, raised_in
from pipetrain.build.loss_info import loss_info_of
from pipetrain.data.kept.batches import KeptLoader
from pipetrain.data.loading.loader import BatchLoader
from pipetrain.data.loading.streams import StreamLoader
from pipetrain.data.samples import IndexedSplit, StreamSplit
from pipetrain.pipeline.plan import Component
from pipetrain.torch_utils import nested
from pipetrain.training.state import RunState

_TORCH_CLASS_LOSSES = {"torch.nn:CrossEntropyLoss", "torch.nn:NLLLoss"}
_OUT_OF_MEMORY = (
    "To need less of the GPU's memory, resume with a smaller loader.micro_batch_size or, for data "
    "that is tensors in memory, with loader.keep_on_gpu = false."
)
_DEVICE_ASSERT = (
    "A kernel got a value out of range, most often a class or a token. The GPU reports that late, "
    "so the traceback may point elsewhere. To find the place, resume with --set run.device=cpu."
)


def add_error_context(state: RunState, error: BaseException) -> None:
    """Finds the component from the traceback, so that a healthy run pays nothing."""
    notes = getattr(error, "__notes__", ())
    if any(note.startswith("Raised in ") for note in notes):
        return
    for culprit, frame in components_entered(state, error)[-1:]:
        # torch raises one of these for shapes that do not fit.
        is_torchs = type(error) in (RuntimeError, ValueError)
        if is_torchs and _is_regression_loss(state, culprit, _tensors_passed(frame)):
            raise InputError(
                f"{state.plan.locate(culprit.key)}: it takes one output for each target, but the "
                f"targets were read as {state.view.data.num_classes:,} classes, with an output for "
                'each. If they are amounts, set data.task = "regression", or task.use for data '
                "without that option. For two classes, give the model one output, as model.outputs "
                "= 1 does"
            ) from error
        error.add_note(raised_in(state.plan, culprit))
        if mismatch := _describe_inputs(state, culprit, _tensors_passed(frame)):
            error.add_note(mismatch)
        explain_devices(error)
    if isinstance(error, torch.OutOfMemoryError) and _OUT_OF_MEMORY not in notes:
        error.add_note(_OUT_OF_MEMORY)
    if "device-side assert" in str(error) and _DEVICE_ASSERT not in notes:
        error.add_note(_DEVICE_ASSERT)


def _is_regression_loss(state: RunState, culprit: Component, given: list[Tensor]) -> bool:
    """Whether a loss that failed on the first batch's logits works with one output a target."""
    info = state.view.data
    if culprit.section != "losses" or state.progress.step or info.task != "classification":
        return False
    if len(given) != 2 or loss_info_of(state.plan).kinds.get(culprit.name) != "unknown":
        return False
    target, output = sorted(given, key=Tensor.is_floating_point)
    if target.is_floating_point() or output.shape != (*target.shape, info.num_classes):
        return False
    for single_output in (output.detach()[..., 0], output.detach()[..., :1]):
        with suppress(Exception):
            state.parts.losses[culprit.name](single_output, target.to(output.dtype))
            return True
    return False


def components_entered(state: RunState, error: BaseException) -> list[tuple[Component, FrameType]]:
    """The components in the traceback, outermost first, each with its first frame."""
    readers = (
        *(BatchLoader.batches, StreamLoader.batches, IndexedSplit.read, StreamSplit.head),
        *(KeptLoader._passes, KeptLoader._begin),
    )
    owners = {id(reader.__code__): state.plan.data for reader in readers}
    for component, built in state.parts.components.items():
        function = component.factory if component.is_plain_function else built
        code = getattr(function, "__code__", None)
        for marker in (built, code, getattr(built, "scheduler", None)):
            if marker is not None:
                owners[id(marker)] = component
    entered: list[tuple[Component, FrameType]] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = owners.get(id(frame.f_locals.get("self"))) or owners.get(id(frame.f_code))
        if owner is not None and (not entered or owner is not entered[-1][0]):
            entered.append((owner, frame))
    return entered


def _tensors_passed(frame: FrameType) -> list[Tensor]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    return nested.tensors_in([values.get(name) for name in (*names, rest, keywords) if name])


def _describe_inputs(state: RunState, culprit: Component, given: list[Tensor]) -> str | None:
    models = list(state.plan.sections["models"].values())
    if not given or (state.progress.step > 0 and culprit in models):
        return None
    if culprit in models:
        position = models.index(culprit)
        source = models[position - 1] if position else state.plan.data
        return f"{culprit.label} was given {shapes(given)} by {source.label}."
    if culprit.section in ("losses", "metrics"):
        return class_mismatch(state, given[0]) or (
            f"{culprit.label} was given {shapes(given[0])} by {models[-1].label}, and the "
            f"target {shapes(given[1:])} by {state.plan.data.label}."
        )
    return None


def class_mismatch(state: RunState, output: Any) -> str | None:
    """Too many outputs raise no error in torch, and too few only when a late class comes up."""
    info, sections = state.view.data, state.plan.sections
    has_class_loss = any(map(_scores_each_class, sections["losses"].values()))
    scores = isinstance(output, Tensor) and output.ndim > 1 and has_class_loss
    if not scores or info.task != "classification" or info.target_shape is None:
        return None
    # The classes lie along the dimension that the target does not have.
    is_last = tuple(output.shape[1:-1]) == info.target_shape != tuple(output.shape[2:])
    width = output.shape[-1 if is_last else 1]
    if info.num_classes in (width, 0):  # A language model's data lists no classes.
        return None
    model = list(sections["models"].values())[-1]
    return (
        f"{model.label} gives {width:,} outputs, but {state.plan.data.label} has "
        f"{info.num_classes:,} classes."
    )


def _scores_each_class(loss: Component) -> bool:
    is_torchs = loss.use.replace("<live> ", "torch.nn:") in _TORCH_CLASS_LOSSES
    return is_torchs or bool(members_of(loss.factory, FactoryMethods).scores_each_class)


def shapes(value: Any) -> str:
    described = [
        f"{nested.dtype_name(tensor.dtype)} {list(tensor.shape)}"
        for tensor in nested.tensors_in(value)
    ]
    return ", ".join(described) or "none"
