"""Trains briefly twice, once with a stop and a resume, and compares every bit."""

import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.stats.reader import read_record
from pipetrain.stats.record import Record, columns_of
from pipetrain.training.attempt import Attempt
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.log import Log
from pipetrain.training.stops import Interrupted
from pipetrain.trials.attributes import attributes
from pipetrain.trials.brief import briefly

_EPOCH_BATCHES = 4


@dataclass(frozen=True)
class Verdict:
    steps: int
    stopped_after: int
    first_step: int | None = None
    difference: str | None = None
    suspects: list[str] = field(default_factory=list)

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
        if self.first_step <= self.stopped_after:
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


def verify_resume(fresh_plan: Callable[[], Plan], steps: int = 12) -> Verdict:
    """Each attempt loads the plan anew, so that local code starts as it would in a new process."""
    stop = steps // 2

    def attempt(folder: Path, record: Record | None = None, **reporters: Component) -> Attempt:
        plan = briefly(fresh_plan(), steps, _EPOCH_BATCHES, reporters=reporters, savers={})
        folder.mkdir(exist_ok=True)
        return Attempt(plan, folder, Log(quiet=True), record)

    def interrupt(split: str, rows: object) -> None:
        if stopped.run.view.step >= stop:
            stopped.stops.signal = signal.SIGTERM

    every = {"every": Span(f"{stop} steps")}
    stopper = Component("reporters.stop", "stop", interrupt, direct=True, settings=every)
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        unbroken = attempt(whole)
        unbroken.train()

        stopped = attempt(broken, stop=stopper)
        with suppress(Interrupted):
            stopped.train()
        before = attributes(stopped.run)
        resumed = attempt(broken, read_record(broken))
        after = attributes(resumed.run)
        resumed.train()
        found = _first_difference(read_record(whole), read_record(broken))

    done = unbroken.run.view.step
    found = found or _weights_differ(unbroken.run, resumed.run, done)
    if found is None:
        return Verdict(done, stopped.run.view.step)
    lost = [key for key in before if before[key] != after.get(key)]
    return Verdict(done, stopped.run.view.step, *found, lost[:10])


def _first_difference(one: Record, other: Record) -> tuple[int, str] | None:
    found = []
    for table, rows in one.tables.items():
        theirs = other.tables[table]
        for name in columns_of(rows) if table != "system" else ():
            if name == "time" or name.startswith("t_"):
                continue
            column = theirs[name] if name in columns_of(theirs) else np.full(len(theirs), np.nan)
            for step, a, b in zip(rows["step"], rows[name], column, strict=False):
                if a != b and not (np.isnan(a) and np.isnan(b)):
                    found.append((int(step), f"{table} {name} is {a!s} and {b!s}"))
                    break
        if len(rows) != len(theirs) and table != "system":
            step = max(rows, theirs, key=len)["step"][min(len(rows), len(theirs))]
            found.append((int(step), f"{table} has {len(rows)} rows and {len(theirs)}"))
    return min(found, key=lambda each: each[0], default=None)


def _weights_differ(one: Assembly, other: Assembly, step: int) -> tuple[int, str] | None:
    for name, model in one.facts.models.items():
        theirs = other.facts.models[name].state_dict()
        for key, value in model.state_dict().items():
            if isinstance(value, Tensor) and not torch.equal(value, theirs[key]):
                return step, f"the final {key} of models.{name} differs"
    return None
