"""The host's side of `pipetrain.RunView`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Plan
from pipetrain.training.log import Log
from pipetrain.training.processes.world import World
from pipetrain.training.progress import Progress, steps_in


@dataclass(slots=True)
class Latest:
    batch: Batch | None = None
    output: Any = None


@dataclass
class Facts:
    """What the view shows. The host fills it in as the run is assembled."""

    plan: Plan
    folder: Path
    device: torch.device
    log: Log
    world: World
    progress: Progress = field(default_factory=Progress)
    latest: Latest = field(default_factory=Latest)
    data: DataInfo | None = None
    epoch_samples: int | None = None
    models: dict[str, torch.nn.Module] = field(default_factory=dict)
    losses: dict[str, Any] = field(default_factory=dict)
    optimizers: dict[str, torch.optim.Optimizer] = field(default_factory=dict)


class View:
    __slots__ = ("__weakref__", "_facts")

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    @property
    def name(self) -> str:
        return self._facts.folder.name

    @property
    def folder(self) -> Path:
        return self._facts.folder

    @property
    def seed(self) -> int:
        return self._facts.plan.run.seed

    @property
    def device(self) -> torch.device:
        return self._facts.device

    @property
    def data(self) -> DataInfo:
        if self._facts.data is None:
            raise RuntimeError("the data is still being built, so nothing is known about it")
        return self._facts.data

    @property
    def length(self) -> Span:
        return self._facts.plan.run.length

    @property
    def step(self) -> int:
        return self._facts.progress.step

    @property
    def epoch(self) -> int:
        return self._facts.progress.epoch

    @property
    def samples(self) -> int:
        return self._facts.progress.samples

    @property
    def time(self) -> float:
        return self._facts.progress.seconds

    @property
    def models(self) -> Mapping[str, torch.nn.Module]:
        return MappingProxyType(self._facts.models)

    @property
    def losses(self) -> Mapping[str, Any]:
        return MappingProxyType(self._facts.losses)

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        return MappingProxyType(self._facts.optimizers)

    @property
    def batch(self) -> Batch | None:
        return self._facts.latest.batch

    @property
    def output(self) -> Any:
        return self._facts.latest.output

    def passed(self, span: Span) -> float:
        return self._facts.progress.passed(span)

    def steps_in(self, span: Span) -> int | None:
        return steps_in(span, self._facts.epoch_samples, self._facts.plan.loader.batch_size)

    def log(self, message: str, **fields: Any) -> None:
        self._facts.log.say(message, **fields)

    def __repr__(self) -> str:
        return f"<run {self.name} at step {self.step}>"
