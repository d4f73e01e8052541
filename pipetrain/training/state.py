"""Everything that a run consists of."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.errors import InputError, choices
from pipetrain.build.current_task import CurrentTask
from pipetrain.build.progress import Progress
from pipetrain.build.view import RunParts, View
from pipetrain.checkpoints.encoding import PREPROCESS_KEY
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


@dataclass(kw_only=True, eq=False)
class RunState(RunParts):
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

    @property
    def minimises_one_loss(self) -> bool:
        return not self.updater.has_separate_objectives

    @property
    def loss_weights(self) -> list[dict[str, float]]:
        latest = self.updater.latest_weights
        return [{name: float(factor) for name, factor in weights.items()} for weights in latest]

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
