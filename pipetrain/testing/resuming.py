"""Checks that a run with the plugin can be stopped and resumed."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.errors import InputError
from pipetrain.api.span import Span
from pipetrain.build.stored_plan import Overrides
from pipetrain.diagnostics.attributes import attributes
from pipetrain.diagnostics.short_plan import quiet_session
from pipetrain.diagnostics.verify import verify_resume
from pipetrain.records.reader import read_record
from pipetrain.testing.digests import Digests, differences, digests
from pipetrain.testing.short_runs import (
    STEPS,
    Pipeline,
    fresh_plan,
    raise_reporters_errors,
    refuse,
    short_plan,
    title,
)
from pipetrain.training.saving import contents
from pipetrain.training.state import RunState

_STATE_METHODS = ("state_dict", "load_state_dict")
_HEADING = "State does not survive a checkpoint"


def check_resume(pipeline: Pipeline, *, overrides: Overrides = ()) -> None:
    """A run that is stopped and resumed has the records and weights of one that is not."""
    __tracebackhide__ = True
    verdict = verify_resume(lambda: fresh_plan(pipeline, overrides), STEPS)
    if not verdict.identical and verdict.cause != "kernels":
        raise AssertionError(str(verdict))


def check_state(pipeline: Pipeline, *, overrides: Overrides = ()) -> None:
    """What each component saves comes back from a safe load, and the run then goes on."""
    __tracebackhide__ = True
    plan = short_plan(pipeline, overrides)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            stopped = quiet_session(plan, folder)
            refuse(_HEADING, list(_half_stateful(stopped.state)))
            at_first = attributes(stopped.state)
            stopped.train(until=Span(f"{STEPS // 2} steps"))
        except InputError as error:
            raise AssertionError(str(error)) from error
        raise_reporters_errors(stopped)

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
        refuse(_HEADING, faults[:10] or list(_forgotten(at_first, stopped.state, resumed.state)))
        resumed.train()
        raise_reporters_errors(resumed)


def _half_stateful(state: RunState) -> Iterator[str]:
    for component, built in state.parts.components.items():
        # A task's state comes back through `restored`.
        for has, lacks in () if component.key == "task" else (_STATE_METHODS, _STATE_METHODS[::-1]):
            if hasattr(built, has) and not hasattr(built, lacks):
                yield f"{title(component)} has {has} but no {lacks}, so it is never restored"


def _component_states(checkpoint: Mapping[str, Any]) -> Digests:
    named = {
        f"{section}.{name}": value
        for section in ("models", "optimizers")
        for name, value in checkpoint[section].items()
    }
    return digests(named | checkpoint["components"])


def _forgotten(at_first: Mapping[str, str], stopped: RunState, resumed: RunState) -> Iterator[str]:
    """A saver that forgets its best score trains the same, so `check_resume` cannot see it."""
    after = attributes(resumed)
    for path, before in attributes(stopped).items():
        if path.startswith("savers.") and before != after.get(path) == at_first.get(path):
            yield f"{path} starts anew on a resume; keep it with state_dict and load_state_dict"
