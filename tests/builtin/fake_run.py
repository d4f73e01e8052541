"""A stand-in for the host's view of a run, moved along by hand."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch

from pipetrain import DataInfo, Span, Task
from pipetrain.builtin.core import tasks

BATCH_SIZE = 8
STEPS_PER_EPOCH = 10


def class_data(counts=(40, 30, 10), **changes):
    known = {
        "input_shape": (4,),
        "task": "classification",
        "classes": [str(label) for label in range(len(counts))],
        "class_counts": counts,
        "sizes": {"train": sum(counts), "valid": 20},
    }
    return DataInfo(**known | changes)


@dataclass
class FakeRun:
    name: str = "trial"
    folder: Path = Path()
    data: DataInfo = field(default_factory=class_data)
    length: Span = Span("10 epochs")
    step: int = 0
    time: float = 0.0
    models: dict = field(default_factory=dict)
    losses: dict = field(default_factory=dict)
    logged: list = field(default_factory=list)
    task: Task = field(default_factory=Task)
    batch: object = None
    device = torch.device("cpu")

    @property
    def pipeline(self):
        return {"step": {"use": "supervised"}, "loader": {}}

    @property
    def epoch(self):
        return max(1, math.ceil(self.step / STEPS_PER_EPOCH))

    def passed(self, span):
        done = {
            "steps": self.step,
            "epochs": self.step / STEPS_PER_EPOCH,
            "samples": self.step * BATCH_SIZE,
            "seconds": self.time,
        }
        return done[span.unit] / span.count

    def steps_in(self, span):
        steps = {"steps": 1, "epochs": STEPS_PER_EPOCH, "samples": 1 / BATCH_SIZE}
        if span.never or span.unit not in steps:
            return None
        return math.ceil(span.count * steps[span.unit])

    def log(self, message, **fields):
        self.logged.append(message)


def run_on(data=None, use="auto", **options):
    """A run with a built-in task that has seen no batch."""
    run = FakeRun(data=data or class_data())
    run.task = getattr(tasks, use)(run, **options)
    run.data = run.task.adapt(run.data)
    return run
