"""Everything that a run consists of, and the read-only view of it that components get."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.errors import InputError, choices
from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.api.task import Task
from pipetrain.build.current_task import CurrentTask
from pipetrain.build.progress import Progress, steps_in
from pipetrain.data.kept.batches import KeptLoader
from pipetrain.data.late_test import with_test
from pipetrain.data.loading.loader import BatchLoader
from pipetrain.data.prepare import Loader, PreparedData
from pipetrain.data.token_counts import TokenCounts
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.load import dump
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records.log import Log
from pipetrain.torch_utils.modes import Flags
from pipetrain.torch_utils.switches import TorchSwitches
from pipetrain.training.recording.recorder import Recorder
from pipetrain.training.step.schedules import Schedules
from pipetrain.training.step.update import Updater

if TYPE_CHECKING:
    from pipetrain.build.builder import Builder

PREPROCESS_KEY = "data:preprocess"


@dataclass(kw_only=True, eq=False)
class RunState:
    """A run's built parts and its progress. `build_run` makes it whole; a `Session` runs it."""

    plan: Plan
    folder: Path
    device: torch.device
    switches: TorchSwitches
    log: Log
    strategy: Strategy
    view: View
    progress: Progress
    data: PreparedData
    data_info: DataInfo
    task: CurrentTask
    epoch_samples: int | None
    epoch_batches: int | None
    token_counts: Mapping[str, TokenCounts | None]
    loaders: dict[str, Loader]
    recorders: Mapping[str, Recorder]
    models: dict[str, nn.Module]
    losses: Mapping[str, Any]
    optimizers: Mapping[str, torch.optim.Optimizer]
    schedules: Schedules
    updater: Updater
    components: Mapping[Component, Any]
    """Everything that a factory has built, nested components included."""
    initial_flags: Mapping[str, Flags]
    """Each model's training modes and `requires_grad` as built, before any schedule acted."""
    frozen_digests: Mapping[str, Mapping[str, str]]
    """For each model that says so, of the weights that its checkpoints may leave out."""
    directions: Mapping[str, bool | None]
    """For each metric in use, whether higher is better."""
    monitored: Mapping[tuple[str, str], str]
    """Where the pipeline asks to watch each split and name."""
    batch: Batch | None = None
    output: Any = None
    stage: str = "train"
    """The split being evaluated, "save", or else "train". After an error, where it happened."""
    on_test_loaded: Callable[[], None] = lambda: None

    @contextmanager
    def in_stage(self, stage: str) -> Iterator[None]:
        outer, self.stage = self.stage, stage
        yield
        self.stage = outer

    @property
    def pipeline(self) -> str:
        """The resolved pipeline, as the record and checkpoints store it."""
        return dump(self.plan.resolved)

    def section(self, section: str) -> dict[str, Any]:
        return {name: self.components[each] for name, each in self.plan.sections[section].items()}

    def modules(self) -> dict[str, nn.Module]:
        """The models by name, and by key any loss or step that is a module too."""
        return self.models | {
            component.key: built
            for component, built in self.components.items()
            if isinstance(built, nn.Module) and component.section in ("losses", "step")
        }

    def stateful(self) -> dict[str, Any]:
        """What has state to save besides the models and optimizers, by its key in a checkpoint."""
        found = {
            component.key: built
            for component, built in self.components.items()
            if component.section not in ("models", "optimizers", "metrics", "task")
        }
        for name, loader in self.loaders.items():
            dataset = loader.samples.dataset
            if found.get("data") is dataset:
                del found["data"]
            found[f"data:{name}"] = dataset if isinstance(loader, BatchLoader) else loader
        found |= {f"records:{name}": recorder for name, recorder in self.recorders.items()}
        found |= {PREPROCESS_KEY: self.data_info.preprocess, "run:scaler": self.updater.scaler}
        return {
            key: each
            for key, each in found.items()
            if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
        }

    def open_split(self, split: str) -> bool:
        """Whether the data has it. A test split may be loaded only now."""
        loader = self.loaders.get(split)
        if isinstance(loader, KeptLoader) and not loader.is_open:
            with self.in_stage(split):
                self.data = with_test(self.data, self.plan)
                self.on_test_loaded()
            if split in self.data.splits:
                loader.open(self.data.splits[split])
            else:
                del self.loaders[split]
        return split in self.loaders

    def close_loaders(self) -> None:
        for loader in self.loaders.values():
            if isinstance(loader, KeptLoader):
                loader.close()

    def require_monitored(self, split: str, summary: Mapping[str, float]) -> None:
        for (watched, name), place in self.monitored.items():
            if watched == split and name not in summary:
                raise InputError(f'{place}: "{name}" gave no single number; {choices(summary)}')


class View:
    """The host's `pipetrain.RunView`. It shows the builder at first, and then the run's state."""

    __slots__ = ("__weakref__", "_monitors", "_source", "_step_losses")

    def __init__(self, builder: Builder) -> None:
        self._source: Builder | RunState = builder
        self._monitors, self._step_losses = builder.monitors, builder.step_losses

    def follow(self, state: RunState) -> None:
        self._source = state

    @property
    def name(self) -> str:
        return self._source.folder.name

    @property
    def folder(self) -> Path:
        return self._source.folder

    @property
    def is_rehearsal(self) -> bool:
        return self._source.plan.trial_samples is not None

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
        if not isinstance(self._source, RunState):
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
        source = self._source
        return not (isinstance(source, RunState) and source.updater.has_separate_objectives)

    @property
    def loss_weights(self) -> list[dict[str, float]]:
        source = self._source
        latest = source.updater.latest_weights if isinstance(source, RunState) else ()
        return [{name: float(factor) for name, factor in each.items()} for each in latest]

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
