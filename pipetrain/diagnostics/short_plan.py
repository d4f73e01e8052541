"""A plan cut down to a few steps over a few samples, for `verify`, `--dry-run` and the test kit."""

from dataclasses import replace
from pathlib import Path

from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Plan
from pipetrain.records.log import Log
from pipetrain.records.record import Record
from pipetrain.training.session import Session


def shortened(plan: Plan, steps: int, epoch_batches: int = 4) -> Plan:
    """Epochs end in a short batch, and validation comes both inside one and at the end."""
    size = plan.loader.batch_size
    length, validate_every = Span(f"{steps} steps"), Span(f"{max(1, steps // 3)} steps")
    return replace(
        plan,
        run=replace(plan.run, length=length, validate_every=validate_every),
        limit_samples=epoch_batches * size - (size // 2 if size > 3 else 0),
    )


def quiet_session(plan: Plan, folder: Path, record: Record | None = None) -> Session:
    folder.mkdir(exist_ok=True)
    return Session.open(plan, folder, Log(quiet=True), record)
