"""Gives a finished run's models the weights that `evaluate` and `predict` will use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.build.builder import Builder
from pipetrain.build.weights import evaluation_weights, load_weights
from pipetrain.checkpoints import files as checkpoints
from pipetrain.checkpoints.best import read_best
from pipetrain.checkpoints.encoding import decode
from pipetrain.checkpoints.other_device import load_state
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Ref, nested_parts
from pipetrain.records.log import Log
from pipetrain.records.paths import BEST_CHECKPOINT
from pipetrain.torch_utils import rng
from pipetrain.training.state import RunState

POSITION_FIELDS = ("step", "whole_epochs", "batch", "epochs", "samples")
"""The fields of `Progress` that a loss or a step may read while weights are scored."""


@contextmanager
def best_weights_loaded(state: RunState, best: Mapping[str, Any], run_id: str) -> Iterator[None]:
    """The models keep the best weights after the block. Only the progress is put back."""
    saved, device = _read_on_every_rank(state, best, run_id), state.device
    _load_weights(state, saved)
    for component in _scoring_components(state):
        if component.key in saved["components"]:
            restored = decode(saved["components"][component.key], device)
            load_state(state.parts.components[component], restored, device)
    at_end = replace(state.progress)
    for name in POSITION_FIELDS:
        setattr(state.progress, name, saved["progress"][name])
    del saved
    try:
        yield
    finally:
        for name in POSITION_FIELDS:
            setattr(state.progress, name, getattr(at_end, name))


def _read_on_every_rank(state: RunState, best: Mapping[str, Any], run_id: str) -> dict[str, Any]:
    strategy, read = state.strategy, partial(_read, state, best, run_id)
    if not all(strategy.all_gather((state.folder / BEST_CHECKPOINT).exists())):
        return strategy.on_rank0(read)  # The machines need not share a disk.
    with strategy.fail_together():
        return read()


def _read(state: RunState, best: Mapping[str, Any], run_id: str) -> dict[str, Any]:
    try:
        saved = read_best(state.folder, best, run_id)
    except checkpoints.Damaged as error:
        raise RunFailed(
            f"{error}, and it held the run's best weights, of step {best['step']}. The last "
            "weights are saved, and a resume says how to go on."
        ) from None
    del saved["optimizers"]
    return saved


def _load_weights(state: RunState, saved: Mapping[str, Any]) -> None:
    source = str(state.folder / BEST_CHECKPOINT)
    try:
        weights = evaluation_weights(state.parts, saved, source)
    except InputError:
        # The file lacks weights that were frozen then and are trained now, so build them again.
        builder = Builder(state.plan, state.folder, Log(quiet=True), Strategy())
        builder.data, builder.data_info, builder.task = state.data, state.view.data, state.task
        with rng.fork_rng(state.device):
            builder.build_models()
        weights = evaluation_weights(builder, saved, source)
    load_weights(state.parts, weights, source)


def _scoring_components(state: RunState) -> list[Component]:
    """The losses and the step, with any schedule that they or the models refer to."""
    users = [
        component
        for component in state.parts.components
        if component.section in ("models", "losses", "step")
    ]
    schedules = [
        state.plan.sections["schedules"][part.name]
        for user in users
        for part in nested_parts(user.options)
        if isinstance(part, Ref) and part.section == "schedules"
    ]
    return [user for user in users if user.section != "models"] + list(dict.fromkeys(schedules))
