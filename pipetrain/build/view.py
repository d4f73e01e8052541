"""The read-only view of a run that components get."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.api.task import Task
from pipetrain.build.parts import RunParts
from pipetrain.build.progress import steps_in


class View:
    """Implements `pipetrain.RunView`."""

    __slots__ = ("__weakref__", "_parts", "_require_models")

    def __init__(self, parts: RunParts, require_models: Callable[[], None]) -> None:
        """`require_models` builds the models, if a data factory asks for them before their turn."""
        self._parts, self._require_models = parts, require_models

    @property
    def name(self) -> str:
        return self._parts.folder.name

    @property
    def folder(self) -> Path:
        return self._parts.folder

    @property
    def is_rehearsal(self) -> bool:
        return self._parts.plan.limit_samples is not None

    @property
    def seed(self) -> int:
        return self._parts.plan.run.seed

    @property
    def device(self) -> torch.device:
        return self._parts.device

    @property
    def data(self) -> DataInfo:
        if self._parts.data_info is None:
            raise RuntimeError("the data is still being built, so nothing is known about it")
        return self._parts.data_info

    @property
    def task(self) -> Task:
        return self._parts.task.task

    @property
    def pipeline(self) -> Mapping[str, Any]:
        return copy.deepcopy(self._parts.plan.resolved)

    @property
    def length(self) -> Span:
        return self._parts.plan.run.length

    @property
    def step(self) -> int:
        return self._parts.progress.step

    @property
    def epoch(self) -> int:
        return self._parts.progress.epoch

    @property
    def samples(self) -> int:
        return self._parts.progress.samples

    @property
    def time(self) -> float:
        return self._parts.progress.seconds

    @property
    def models(self) -> Mapping[str, torch.nn.Module]:
        self._require_models()
        return MappingProxyType(self._parts.models)

    @property
    def losses(self) -> Mapping[str, Any]:
        return MappingProxyType(self._parts.float32_losses or self._parts.losses)

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]:
        return MappingProxyType(self._parts.optimizers)

    @property
    def monitors(self) -> Mapping[str, Monitor]:
        return MappingProxyType(self._parts.monitors)

    @property
    def minimises_one_loss(self) -> bool:
        return not self._parts.has_separate_objectives

    @property
    def loss_weights(self) -> list[dict[str, float]]:
        updates = self._parts.loss_weights
        return [{name: float(factor) for name, factor in weights.items()} for weights in updates]

    @property
    def batch(self) -> Batch | None:
        return self._parts.batch

    @property
    def output(self) -> Any:
        return self._parts.output

    def training_samples(self, count: int) -> Batch | None:
        data = self._parts.data
        return None if data is None else data.training_samples(count, self._parts.plan)

    def passed(self, span: Span) -> float:
        return self._parts.progress.passed(span)

    def steps_in(self, span: Span) -> int | None:
        parts, counts = self._parts, self._parts.token_counts.get("train")
        sample_tokens = None if counts is None else counts.uniform_count
        if span.unit == "epochs":  # The data's own loader may make batches of several sizes.
            return steps_in(span, parts.epoch_batches, 1)
        return steps_in(span, parts.epoch_samples, parts.plan.loader.batch_size, sample_tokens)

    def log(self, message: str, **fields: Any) -> None:
        self._parts.log.say(message, **fields)

    def warn(self, message: str, **fields: Any) -> None:
        self._parts.log.say(message, "warning", **fields)

    def __repr__(self) -> str:
        return f"<run {self.name} at step {self.step}>"
