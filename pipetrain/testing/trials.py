"""The short runs that the checks make."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pipetrain.api.span import Span
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.stats.record import Record
from pipetrain.training.attempt import Attempt
from pipetrain.training.log import Log
from pipetrain.trials.brief import briefly

Pipeline = str | PathLike[str] | Mapping[str, Any]
Overrides = Mapping[str, Any] | Sequence[str]

STEPS = 12
_EPOCH_BATCHES = 4
_INTERVALS = {"reporters": Span("1 step"), "savers": Span("5 steps")}


def fresh_plan(pipeline: Pipeline, overrides: Overrides) -> Plan:
    """Live objects are copied, so that no trial starts from what another has trained."""
    source = pipeline if isinstance(pipeline, Mapping) else Path(pipeline)
    return load_plan(*copy.deepcopy((source, overrides)))


def trial_plan(pipeline: Pipeline, overrides: Overrides) -> Plan:
    """A few steps, in which the reporters and savers that the pipeline names all come round."""
    plan = fresh_plan(pipeline, overrides)
    observers = {
        section: {
            name: _at_interval(component, every)
            for name, component in plan.sections[section].items()
            if not component.implicit
        }
        for section, every in _INTERVALS.items()
    }
    return briefly(plan, STEPS, _EPOCH_BATCHES, **observers)


def _at_interval(component: Component, every: Span) -> Component:
    if isinstance(component.options.get("every"), Span):
        component = replace(component, options={**component.options, "every": every})
    return replace(component, settings={**component.settings, "every": every})


def with_sections(plan: Plan, **sections: Mapping[str, Component]) -> Plan:
    return replace(plan, sections={**plan.sections, **sections})


def attempt(plan: Plan, folder: Path, record: Record | None = None) -> Attempt:
    folder.mkdir(exist_ok=True)
    return Attempt(plan, folder, Log(quiet=True), record)


def raise_reporters_errors(done: Attempt) -> None:
    """A real run only switches a failing reporter off."""
    __tracebackhide__ = True
    for key, error in done.loop.reporters.failures.items():
        component = done.run.plan.sections["reporters"][key.partition(".")[2]]
        raise AssertionError(f"{title(component)} failed: {error!r}") from error


def title(component: Component) -> str:
    return f'{component.key} ("{component.use}")'


def refuse(heading: str, faults: Sequence[str]) -> None:
    __tracebackhide__ = True
    if faults:
        raise AssertionError("\n  ".join([f"{heading}:", *dict.fromkeys(faults)]))
