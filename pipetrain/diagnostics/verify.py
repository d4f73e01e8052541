"""Trains a few steps twice, once with a stop and a resume, and compares every bit.

If they differ, it does so again with deterministic kernels, to tell noise from unsaved state.
"""

import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pipetrain.api.span import Span
from pipetrain.diagnostics.attributes import attributes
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
    """Whether the two runs were identical, and if not, where they part and what was lost."""

    steps: int
    stopped_after: int
    first_step: int | None = None
    difference: str | None = None
    suspects: list[str] = field(default_factory=list)
    cause: Literal["kernels", "pipeline", "unknown"] | None = None
    """With "kernels", nothing differs under `run.deterministic`."""
    kernel: str | None = None
    """One with no deterministic form, which leaves the cause unknown."""

    @property
    def identical(self) -> bool:
        return self.difference is None

    def as_dict(self) -> dict[str, Any]:
        return {"identical": self.identical, **asdict(self)}

    def __str__(self) -> str:
        trial = f"{self.steps} steps, with and without a stop after step {self.stopped_after}"
        if self.first_step is None:
            return f"Identical: {trial}, gave the same records and weights, bit for bit."
        lines = [f"Different: {trial}, part at step {self.first_step}: {self.difference}."]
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
    usual = _compare(fresh_plan, steps)
    if usual.identical or fresh_plan().run.deterministic:
        return usual
    try:
        strict = _compare(fresh_plan, steps, deterministic=True)
    except NoDeterministicKernel as error:
        return replace(usual, cause="unknown", kernel=error.kernel)
    if not strict.identical:
        return strict  # Without the noise, it names the step at which the fault itself shows.
    # What a process does only once, such as filling a cache, would be gone by now too.
    return usual if _compare(fresh_plan, steps).identical else replace(usual, cause="kernels")


def _compare(fresh_plan: Callable[[], Plan], steps: int, **settings: Any) -> Verdict:
    def session(folder: Path, record: Record | None = None) -> Session:
        plan = shortened(fresh_plan(), steps).with_sections(reporters={}, savers={})
        plan = replace(plan, run=replace(plan.run, **settings))
        return quiet_session(plan, folder, record)

    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        unbroken = session(whole)
        unbroken.train()

        stopped = session(broken)
        stopped.train(until=Span(f"{steps // 2} steps"))
        before = attributes(stopped.state)
        resumed = session(broken, read_record(broken))
        after = attributes(resumed.state)
        resumed.train()
        found = _first_difference(read_record(whole), read_record(broken))

    done = unbroken.state.view.step
    found = found or _weights_differ(unbroken.state, resumed.state, done)
    if found is None:
        return Verdict(done, stopped.state.view.step)
    lost = [key for key in before if before[key] != after.get(key)]
    return Verdict(done, stopped.state.view.step, *found, lost[:10], "pipeline")


def _first_difference(one: Record, other: Record) -> tuple[int, str] | None:
    found = []
    for table in (name for name in one.tables if name != "system"):
        rows, theirs = one.tables[table], other.tables[table]
        for name in columns_of(rows):
            if name == "time" or is_timing(name):
                continue
            column = theirs[name] if name in columns_of(theirs) else np.full(len(theirs), np.nan)
            for step, a, b in zip(rows["step"], rows[name], column, strict=False):
                if a != b and not (np.isnan(a) and np.isnan(b)):
                    found.append((int(step), f"{table} {name} is {a!s} and {b!s}"))
                    break
        if len(rows) != len(theirs):
            step = max(rows, theirs, key=len)["step"][min(len(rows), len(theirs))]
            found.append((int(step), f"{table} has {len(rows)} rows and {len(theirs)}"))
    return min(found, key=lambda each: each[0], default=None)


def _weights_differ(one: RunState, other: RunState, step: int) -> tuple[int, str] | None:
    for name, model in one.models.items():
        theirs = other.models[name].state_dict()
        for key, value in model.state_dict().items():
            if isinstance(value, Tensor) and not nested.equal(value, theirs[key]):
                return step, f"the final {key} of models.{name} differs"
    return None
