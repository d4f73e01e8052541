"""Checks that reporters and savers do not change training.

The host gives them their own random numbers and evaluation mode. Guarding the tensors that they
reach through the run's view would slow every run, so only this check does it.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipetrain.api.view import RunView
from pipetrain.build.stored_plan import Overrides
from pipetrain.diagnostics.short_plan import quiet_session
from pipetrain.pipeline.plan import Component
from pipetrain.records.reader import read_record
from pipetrain.testing.digests import Digests, differences, digests
from pipetrain.testing.short_runs import (
    Pipeline,
    assert_no_faults,
    raise_reporter_errors,
    short_plan,
)
from pipetrain.training.session import Session

_MAIN_METHODS = {"reporters": "report", "savers": "save"}
_METHODS = ("report", "save", "start", "summary", "end")
_HEADING = "Observing changes training"


def check_reporters(pipeline: Pipeline, *, overrides: Overrides = ()) -> None:
    """No reporter or saver fails, or changes the weights, gradients, optimizers or batch."""
    __tracebackhide__ = True
    plan = short_plan(pipeline, overrides)
    observers = [table for section in _MAIN_METHODS for table in plan.sections[section].values()]
    if not observers:
        return
    faults: dict[Component, str] = {}

    def guarded(component: Component, method: Callable[..., Any], *arguments: Any) -> None:
        before = _training_state(observed.state.view)
        method(*arguments)
        for path in differences(before, _training_state(observed.state.view))[:1]:
            step = observed.state.view.step
            faults.setdefault(component, f"{component.label} changed {path} after step {step}")

    sections = {
        section: {
            name: _watched(component, method, partial(guarded, component))
            for name, component in plan.sections[section].items()
        }
        for section, method in _MAIN_METHODS.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        observed = quiet_session(plan.with_sections(**sections), Path(scratch, "observed"))
        try:
            observed.train()
        finally:
            # If the run failed too, what was changed is the likely cause.
            assert_no_faults(_HEADING, list(faults.values()))
        raise_reporter_errors(observed)

        # A factory, or a hook that it puts on a model, acts outside the calls watched above.
        plan = short_plan(pipeline, overrides).with_sections(reporters={}, savers={})
        unobserved = quiet_session(plan, Path(scratch, "unobserved"))
        unobserved.train()
        names = ", ".join(observer.label for observer in observers)
        changed = differences(_result(unobserved), _result(observed))[:1]
    assert_no_faults(_HEADING, [f"{path} differs with and without {names}" for path in changed])


def _watched(component: Component, main: str, guard: Callable[..., None]) -> Component:
    def factory(**options: Any) -> _Watched:
        built = partial(component.factory, **options)
        return _Watched(built if component.is_plain_function else built(), main, guard)

    return replace(component, factory=factory, is_plain_function=False)


class _Watched:
    """Stands in for an observer, and sends the host's calls through `guard`."""

    def __init__(self, observer: Any, main: str, guard: Callable[..., None]) -> None:
        self._observer, self._main, self._guard = observer, main, guard

    def __getattr__(self, name: str) -> Any:
        is_plain_function = name == self._main and not hasattr(self._observer, name)
        member = self._observer if is_plain_function else getattr(self._observer, name)
        return partial(self._guard, member) if name in _METHODS else member


def _training_state(run: RunView) -> Digests:
    parts: dict[str, Any] = {}
    for name, model in run.models.items():
        parameters = dict(model.named_parameters())
        parts[f"the weights of models.{name}"] = parameters | dict(model.named_buffers())
        parts[f"the gradient of models.{name}"] = {
            key: parameter.grad for key, parameter in parameters.items()
        }
        parts[f"requires_grad of models.{name}"] = {
            key: parameter.requires_grad for key, parameter in parameters.items()
        }
    for name, optimizer in run.optimizers.items():
        parts[f"optimizers.{name}"] = optimizer.state_dict()
    if run.batch is not None:
        parts |= {"the batch's input": run.batch.input, "the batch's target": run.batch.target}
    return digests(parts)


def _result(session: Session) -> Digests:
    run = session.state.view
    rows = read_record(run.folder).tables["train"]
    return digests(
        {f"the loss at step {row['step']}": float(row["loss"]) for row in rows}
        | {f"the final models.{name}": model.state_dict() for name, model in run.models.items()}
    )
