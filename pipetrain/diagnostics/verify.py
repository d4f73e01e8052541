"""Trains a few steps twice, once with a stop and a resume, and compares every bit.

If the runs differ, both are repeated with deterministic kernels, to tell noise from unsaved state.
"""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pipetrain.api.span import Span
from pipetrain.diagnostics.attributes import attribute_digests
from pipetrain.diagnostics.short_plan import quiet_session, shortened
from pipetrain.pipeline.plan import Plan
from pipetrain.records.reader import read_record
from pipetrain.records.record import Record, columns_of, is_timing
from pipetrain.torch_utils import nested
from pipetrain.torch_utils.switches import NoDeterministicKernel
from pipetrain.training.session import Session
from pipetrain.training.state import RunState


@dataclass(frozen=True)
class Verdict:
    """Whether the two runs were identical, and if not, where they diverge and what was lost."""

    steps: int
    stopped_after: int
    first_step: int | None = None
    difference: str | None = None
    suspects: list[str] = field(default_factory=list)
    cause: Literal["kernels", "pipeline", "unknown"] | None = None
    """With "kernels", nothing differs under `run.deterministic`."""
    kernel: str | None = None
    """A kernel with no deterministic form, if that leaves the cause unknown."""

    @property
    def identical(self) -> bool:
        return self.difference is None

    def as_dict(self) -> dict[str, Any]:
        return {"identical": self.identical, **asdict(self)}

    def __str__(self) -> str:
        compared = f"{self.steps} steps, with and without a stop after step {self.stopped_after}"
        if self.first_step is None:
            return f"Identical: {compared}, gave the same records and weights, bit for bit."
        lines = [f"Different: {compared}, part at step {self.first_step}: {self.difference}."]
        if self.cause == "kernels":
            lines.append(
                "With deterministic kernels they are identical, so no state is lost: the device's "
                "usual kernels do not repeat themselves. For exact runs, set "
                "run.deterministic = true."
            )
        elif self.cause == "unknown":
            lines.append(
                f"torch has no deterministic form of {self.kernel}, so this may be only its noise. "
                "To be sure, verify with --set run.device=cpu."
            )
            if self.suspects:
                lines.append("Besides, this state did not come back from the checkpoint:")
                lines += [f"  {suspect}" for suspect in self.suspects]
        elif self.first_step <= self.stopped_after:
            lines.append(
                "That is before the stop, so the pipeline does not repeat itself. Look for a "
                "generator without a seed, the clock, or a global variable."
            )
        elif self.suspects:
            lines.append("This state did not come back from the checkpoint:")
            lines += [f"  {suspect}" for suspect in self.suspects]
            lines.append("Make it a buffer, or give its owner state_dict and load_state_dict.")
        else:
            lines.append(
                "No component's attributes were lost. Look at global variables, and at what a "
                "dataset keeps in its workers (--set loader.workers=0 shows that)."
            )
        return "\n".join(lines)


def verify_resume(fresh_plan: Callable[[], Plan], steps: int) -> Verdict:
    """Each session loads the plan anew, so that local code starts as it would in a new process."""
    verdict = _compare(fresh_plan, steps)
    if verdict.identical or fresh_plan().run.deterministic:
        return verdict
    try:
        deterministic = _compare(fresh_plan, steps, deterministic=True)
    except NoDeterministicKernel as error:
        return replace(verdict, cause="unknown", kernel=error.kernel)
    if not deterministic.identical:
        return deterministic  # Without the noise, it has the step at which the fault shows.
    # A third try rules out what a process does only once, such as filling a cache.
    return verdict if _compare(fresh_plan, steps).identical else replace(verdict, cause="kernels")


def _compare(fresh_plan: Callable[[], Plan], steps: int, **settings: Any) -> Verdict:
    def session(folder: Path, record: Record | None = None) -> Session:
        plan = shortened(fresh_plan(), steps).with_sections(reporters={}, savers={})
        plan = replace(plan, run=replace(plan.run, **settings))
        return quiet_session(plan, folder, record)

    with tempfile.TemporaryDirectory() as scratch:
        unbroken_folder, resumed_folder = Path(scratch, "unbroken"), Path(scratch, "resumed")
        unbroken = session(unbroken_folder)
        unbroken.train()

        stopped = session(resumed_folder)
        stopped.train(until=Span(f"{steps // 2} steps"))
        before = attribute_digests(stopped.state)
        resumed = session(resumed_folder, read_record(resumed_folder))
        after = attribute_digests(resumed.state)
        resumed.train()
        difference = _first_difference(read_record(unbroken_folder), read_record(resumed_folder))

    last_step = unbroken.state.view.step
    difference = difference or _weights_differ(unbroken.state, resumed.state, last_step)
    if difference is None:
        return Verdict(last_step, stopped.state.view.step)
    lost = [key for key in before if before[key] != after.get(key)]
    return Verdict(last_step, stopped.state.view.step, *difference, lost[:10], "pipeline")


def _first_difference(unbroken: Record, resumed: Record) -> tuple[int, str] | None:
    differences = []
    for table in (name for name in unbroken.tables if name != "system"):
        rows, resumed_rows = unbroken.tables[table], resumed.tables[table]
        for name in columns_of(rows):
            if name == "time" or is_timing(name):
                continue
            column = (
                resumed_rows[name]
                if name in columns_of(resumed_rows)
                else np.full(len(resumed_rows), np.nan)
            )
            for step, first, second in zip(rows["step"], rows[name], column, strict=False):
                if first != second and not (np.isnan(first) and np.isnan(second)):
                    differences.append((int(step), f"{table} {name} is {first!s} and {second!s}"))
                    break
        if len(rows) != len(resumed_rows):
            step = max(rows, resumed_rows, key=len)["step"][min(len(rows), len(resumed_rows))]
            differences.append((int(step), f"{table} has {len(rows)} rows and {len(resumed_rows)}"))
    return min(differences, key=itemgetter(0), default=None)


def _weights_differ(unbroken: RunState, resumed: RunState, step: int) -> tuple[int, str] | None:
    for name, model in unbroken.models.items():
        resumed_weights = resumed.models[name].state_dict()
        for key, value in model.state_dict().items():
            if isinstance(value, Tensor) and not nested.equal(value, resumed_weights[key]):
                return step, f"the final {key} of models.{name} differs"
    return None
