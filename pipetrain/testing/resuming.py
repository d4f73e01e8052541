"""Checks that a run with the plugin can be stopped and resumed."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.errors import InputError
from pipetrain.api.members import StateMethods, members_of
from pipetrain.api.span import Span
from pipetrain.build.stored_plan import Overrides
from pipetrain.diagnostics.attributes import attribute_digests
from pipetrain.diagnostics.short_plan import quiet_session
from pipetrain.diagnostics.verify import verify_resume
from pipetrain.records.reader import read_record
from pipetrain.testing.digests import Digests, differences, digests
from pipetrain.testing.short_runs import (
    STEPS,
    Pipeline,
    assert_no_faults,
    fresh_plan,
    raise_reporter_errors,
    short_plan,
)
from pipetrain.training.saving import contents
from pipetrain.training.state import RunState

_STATE_METHODS = ("state_dict", "load_state_dict")
_HEADING = "State does not survive a checkpoint"


def check_resume(pipeline: Pipeline, *, overrides: Overrides = ()) -> None:
    """A run that is stopped and resumed has the records and weights of an unbroken run."""
    __tracebackhide__ = True
    verdict = verify_resume(lambda: fresh_plan(pipeline, overrides), STEPS)
    if not verdict.identical and verdict.cause != "kernels":
        raise AssertionError(str(verdict))


def check_state(pipeline: Pipeline, *, overrides: Overrides = ()) -> None:
    """Each component's state survives a `weights_only` load, and training then goes on."""
    __tracebackhide__ = True
    plan = short_plan(pipeline, overrides)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            stopped = quiet_session(plan, folder)
            assert_no_faults(_HEADING, list(_half_stateful(stopped.state)))
            initial = attribute_digests(stopped.state)
            stopped.train(until=Span(f"{STEPS // 2} steps"))
        except InputError as error:
            raise AssertionError(str(error)) from error
        raise_reporter_errors(stopped)

        record = read_record(folder)
        points: Mapping[str, int] = record.attributes.get("resume_points", {})
        if record.attributes["status"] == "finished":
            raise AssertionError(f"The pipeline ended before its step {STEPS // 2}; let it go on.")
        latest = max(reversed(list(points)), key=points.__getitem__)
        saved = torch.load(folder / latest, weights_only=True)
        resumed = quiet_session(short_plan(pipeline, overrides), folder, record)
        loaded = contents.capture(resumed.state, contents.rng_and_modes(resumed.state))
        faults = [
            f"{path} is not what was saved; load_state_dict must restore all of state_dict"
            for path in differences(_component_states(saved), _component_states(loaded))
        ]
        assert_no_faults(
            _HEADING,
            faults[:10] or list(_unsaved_saver_state(initial, stopped.state, resumed.state)),
        )
        resumed.train()
        raise_reporter_errors(resumed)


def _half_stateful(state: RunState) -> Iterator[str]:
    for component, built in state.parts.components.items():
        methods = members_of(built, StateMethods)
        saves, loads = methods.state_dict is not None, methods.load_state_dict is not None
        if saves != loads and component.key != "task":  # A task has `restored` for loading.
            has, lacks = _STATE_METHODS if saves else reversed(_STATE_METHODS)
            yield f"{component.label} has {has} but no {lacks}, so it is never restored"


def _component_states(checkpoint: Mapping[str, Any]) -> Digests:
    named = {
        f"{section}.{name}": value
        for section in ("models", "optimizers")
        for name, value in checkpoint[section].items()
    }
    return digests(named | checkpoint["components"])


def _unsaved_saver_state(
    initial: Mapping[str, str], stopped: RunState, resumed: RunState
) -> Iterator[str]:
    """A saver that forgets its best score trains the same, so `check_resume` cannot see it."""
    after = attribute_digests(resumed)
    for path, before in attribute_digests(stopped).items():
        if path.startswith("savers.") and before != after.get(path) == initial.get(path):
            yield f"{path} starts anew on a resume; keep it with state_dict and load_state_dict"
