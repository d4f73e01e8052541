"""The short runs that the checks make."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipetrain.api.span import Span
from pipetrain.build.stored_plan import Location, Overrides
from pipetrain.diagnostics.short_plan import shortened
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.training.session import Session

Pipeline = Location | Mapping[str, Any]

STEPS = 12
_INTERVALS = {"reporters": Span("1 step"), "savers": Span("5 steps")}


def fresh_plan(pipeline: Pipeline, overrides: Overrides) -> Plan:
    """Copies any live objects, so that no run starts from another's trained weights."""
    source = pipeline if isinstance(pipeline, Mapping) else Path(pipeline)
    plan = load_plan(*copy.deepcopy((source, overrides)))
    # The checks compare bits, which some of a GPU's kernels do not repeat.
    return replace(plan, run=replace(plan.run, device="cpu")) if plan.run.device == "auto" else plan


def short_plan(pipeline: Pipeline, overrides: Overrides) -> Plan:
    """A few steps, in which every reporter and saver that the pipeline names is called."""
    plan = fresh_plan(pipeline, overrides)
    observers = {
        section: {
            name: _at_interval(component, every)
            for name, component in plan.sections[section].items()
            if not component.implicit
        }
        for section, every in _INTERVALS.items()
    }
    return shortened(plan, STEPS).with_sections(**observers)


def _at_interval(component: Component, every: Span) -> Component:
    if isinstance(component.options.get("every"), Span):
        component = replace(component, options={**component.options, "every": every})
    return replace(component, settings={**component.settings, "every": every})


def raise_reporter_errors(session: Session) -> None:
    """A real run only switches a failing reporter off."""
    __tracebackhide__ = True
    for key, error in session.reporters.failures.items():
        component = session.state.plan.sections["reporters"][key.partition(".")[2]]
        raise AssertionError(f"{component.label} failed: {error!r}") from error


def assert_no_faults(heading: str, faults: Sequence[str]) -> None:
    __tracebackhide__ = True
    if faults:
        raise AssertionError("\n  ".join([f"{heading}:", *dict.fromkeys(faults)]))
