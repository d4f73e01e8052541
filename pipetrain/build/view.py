"""What has been built of a run, and the read-only view of it that components get."""

import copy
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.api.task import Task
from pipetrain.build.current_task import CurrentTask
from pipetrain.build.progress import Progress, steps_in
from pipetrain.data.prepare import PreparedData
from pipetrain.data.token_counts import TokenCounts
from pipetrain.pipeline.plan import Plan
from pipetrain.records.log import Log


class RunParts:
    """What a `View` shows: the parts that `Builder` and training's `RunState` both have."""

    plan: Plan
    folder: Path
    device: torch.device
    log: Log
    progress: Progress
    data: PreparedData | None
    data_info: DataInfo | None
    task: CurrentTask
    epoch_samples: int | None
    epoch_batches: int | None
    token_counts: Mapping[str, TokenCounts | None]
    models: Mapping[str, nn.Module]
    losses: Mapping[str, Any]
    optimizers: Mapping[str, torch.optim.Optimizer]
    batch: Batch | None
    output: Any

    @property
    def minimises_one_loss(self) -> bool:
        return True

    @property
    def loss_weights(self) -> list[dict[str, float]]:
        return []

    def build_models_early(self) -> None:
        """Builds the models, if a data factory asks for them before their turn."""


class View:
    """The host's `pipetrain.RunView`. It shows the builder at first, and then the run's state."""

    __slots__ = ("__weakref__", "_monitors", "_source", "_step_losses")

    def __init__(
        self, source: RunParts, monitors: Mapping[str, Monitor], step_losses: Mapping[str, Any]
    ) -> None:
        self._source, self._monitors, self._step_losses = source, monitors, step_losses

    def follow(self, state: RunParts) -> None:
        self._source = state

    @property
    def name(self) -> str:
        return self._source.folder.name

    @property
    def folder(self) -> Path:
        return self._source.folder

    @property
    def is_rehearsal(self) -> bool:
        return self._source.plan.limit_samples is not None

    @property
    def seed(self) -> int:
        return self._source.plan.run.seed

    @property
    def device(self) -> torch.device:
        return self._source.device

    @property
    def data(self) -> DataInfo:
        if self._source.data_info is None:
            raise RuntimeError("the data is still being built, so nothing is known about it")
        return self._source.data_info

    @property
    def task(self) -> Task:
        if not hasattr(self._source, "task"):
            raise RuntimeError("the task is built after the data, so it is not known yet")
        return self._source.task.task

    @property
    def pipeline(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._source.plan.resolved)

    @property
    def length(self) -> Span:
        return self._source.plan.run.length

    @property
    def step(self) -> int:
        return self._source.progress.step

    @property
    def epoch(self) -> int:
        return self._source.progress.epoch

    @property
    def samples(self) -> int:
        return self._source.progress.samples

    @property
    def time(self) -> float:
        return self._source.progress.seconds

    @property
    def models(self) -> Mapping[str, torch.nn.Module]:
        self._source.build_models_early()
        return MappingProxyType(self._source.models)

    @property
    def losses(self) -> Mapping[str, Any]:
        return MappingProxyType(self._step_losses or self._source.losses)

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        return MappingProxyType(self._source.optimizers)

    @property
    def monitors(self) -> Mapping[str, Monitor]:
        return MappingProxyType(self._monitors)

    @property
    def minimises_one_loss(self) -> bool:
        return self._source.minimises_one_loss

    @property
    def loss_weights(self) -> list[dict[str, float]]:
        return self._source.loss_weights

    @property
    def batch(self) -> Batch | None:
        return self._source.batch

    @property
    def output(self) -> Any:
        return self._source.output

    def training_samples(self, count: int) -> Batch | None:
        data = self._source.data
        return None if data is None else data.training_samples(count, self._source.plan)

    def passed(self, span: Span) -> float:
        return self._source.progress.passed(span)

    def steps_in(self, span: Span) -> int | None:
        source, counts = self._source, self._source.token_counts.get("train")
        each = None if counts is None else counts.of_every_sample
        if span.unit == "epochs":  # The data's own loader may make batches of several sizes.
            return steps_in(span, source.epoch_batches, 1)
        return steps_in(span, source.epoch_samples, source.plan.loader.batch_size, each)

    def log(self, message: str, **fields: Any) -> None:
        self._source.log.say(message, **fields)

    def warn(self, message: str, **fields: Any) -> None:
        self._source.log.say(message, "warning", **fields)

    def __repr__(self) -> str:
        return f"<run {self.name} at step {self.step}>"
