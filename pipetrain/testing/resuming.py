"""Checks that a run with the plugin can be stopped and resumed."""

import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pipetrain.api.errors import InputError
from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Component
from pipetrain.stats.reader import read_record
from pipetrain.testing.digests import Digests, differences, digests
from pipetrain.testing.trials import (
    STEPS,
    Overrides,
    Pipeline,
    attempt,
    fresh_plan,
    raise_reporters_errors,
    refuse,
    title,
    trial_plan,
    with_sections,
)
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.resuming import state
from pipetrain.training.stops import Interrupted
from pipetrain.trials.attributes import attributes
from pipetrain.trials.verify import verify_resume

_STATE_METHODS = ("state_dict", "load_state_dict")
_HEADING = "State does not survive a checkpoint"


def check_resume(pipeline: Pipeline, *, overrides: Overrides = ()) -> None:
    """A run that is stopped and resumed has the records and weights of one that is not."""
    __tracebackhide__ = True
    verdict = verify_resume(lambda: fresh_plan(pipeline, overrides), STEPS)
    if not verdict.identical:
        raise AssertionError(str(verdict))


def check_state(pipeline: Pipeline, *, overrides: Overrides = ()) -> None:
    """What each component saves comes back from a safe load, and the run then goes on."""
    __tracebackhide__ = True

    def interrupt(split: str, rows: object) -> None:
        if stopped.run.view.step >= STEPS // 2:
            stopped.stops.signal = signal.SIGTERM

    every = {"every": Span("1 step")}
    stopper = Component("reporters.(stop)", "stop", interrupt, direct=True, settings=every)
    plan = trial_plan(pipeline, overrides)
    plan = with_sections(plan, reporters={**plan.sections["reporters"], "(stop)": stopper})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            stopped = attempt(plan, folder)
            refuse(_HEADING, list(_half_stateful(stopped.run)))
            at_first = attributes(stopped.run)
            with suppress(Interrupted):
                stopped.train()
        except InputError as error:
            raise AssertionError(str(error)) from error
        raise_reporters_errors(stopped)

        record = read_record(folder)
        points: Mapping[str, int] = record.attributes.get("resume_points", {})
        if record.attributes["status"] == "finished":
            raise AssertionError(f"The pipeline ended before its step {STEPS // 2}; let it go on.")
        latest = max(reversed(list(points)), key=points.__getitem__)
        saved = torch.load(folder / latest, weights_only=True)
        resumed = attempt(trial_plan(pipeline, overrides), folder, record)
        loaded = state.capture(resumed.run, state.ambient(resumed.run))
        faults = [
            f"{path} is not what was saved; load_state_dict must restore all of state_dict"
            for path in differences(_component_states(saved), _component_states(loaded))
        ]
        refuse(_HEADING, faults[:10] or list(_forgotten(at_first, stopped.run, resumed.run)))
        resumed.train()
        raise_reporters_errors(resumed)


def _half_stateful(run: Assembly) -> Iterator[str]:
    for component, built in run.builder.built.items():
        for has, lacks in (_STATE_METHODS, _STATE_METHODS[::-1]):
            if hasattr(built, has) and not hasattr(built, lacks):
                yield f"{title(component)} has {has} but no {lacks}, so it is never restored"


def _component_states(checkpoint: Mapping[str, Any]) -> Digests:
    named = {
        f"{section}.{name}": value
        for section in ("models", "optimizers")
        for name, value in checkpoint[section].items()
    }
    return digests(named | checkpoint["components"])


def _forgotten(at_first: Mapping[str, str], stopped: Assembly, resumed: Assembly) -> Iterator[str]:
    """A saver that forgets its best score trains the same, so `check_resume` cannot see it."""
    after = attributes(resumed)
    for path, before in attributes(stopped).items():
        if path.startswith("savers.") and before != after.get(path) == at_first.get(path):
            yield f"{path} starts anew on a resume; keep it with state_dict and load_state_dict"
