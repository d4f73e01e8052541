"""Plans and sessions for the short runs that the diagnostics and the test kit make."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipetrain.api.span import Span
from pipetrain.api.view import RunView
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records.log import Log
from pipetrain.records.record import Record
from pipetrain.training.session import Session


def shortened(plan: Plan, steps: int, epoch_batches: int = 4) -> Plan:
    """A few steps on a few samples, with a short last batch and a validation inside an epoch."""
    size = plan.loader.batch_size
    length, validate_every = Span(f"{steps} steps"), Span(f"{max(1, steps // 3)} steps")
    return replace(
        plan,
        run=replace(plan.run, length=length, validate_every=validate_every),
        limit_samples=epoch_batches * size - (size // 2 if size > 3 else 0),
    )


def probe_table(section: str, use: str, attach: Callable[[RunView], Any]) -> dict[str, Component]:
    """An entry for a plan's section, which adds the object that `attach(run)` gives."""
    name = f"({use})"  # No table of a pipeline can have this name.
    return {name: Component(f"{section}.{name}", use, attach, injected={"run": RunView})}


def quiet_session(plan: Plan, folder: Path, record: Record | None = None) -> Session:
    folder.mkdir(exist_ok=True)
    return Session.open(plan, folder, Log(quiet=True), record)
