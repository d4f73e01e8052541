"""Everything that a run consists of while it trains."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from pipetrain.api.errors import InputError, choices
from pipetrain.api.members import is_stateful
from pipetrain.build.parts import RunParts
from pipetrain.build.view import View
from pipetrain.checkpoints.encoding import PREPROCESS_KEY
from pipetrain.data.loading.loader import Loader
from pipetrain.data.prepare import PreparedData, load_late_test
from pipetrain.pipeline.load import dump
from pipetrain.training.recording.recorder import Recorder
from pipetrain.training.step.schedules import Schedules
from pipetrain.training.step.update import Updater


@dataclass(eq=False)
class RunState:
    """The built parts, and what training adds to them. `build_run` makes it for a `Session`."""

    parts: RunParts
    view: View
    loaders: dict[str, Loader]
    recorders: Mapping[str, Recorder]
    schedules: Schedules
    updater: Updater
    stage: str = "train"
    """The split being evaluated, "save", or else "train". After an error, where it happened."""
    on_test_loaded: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        # Short names for the parts that are used throughout. They stay the same objects.
        parts = self.parts
        self.plan, self.folder, self.log = parts.plan, parts.folder, parts.log
        self.device, self.strategy, self.progress = parts.device, parts.strategy, parts.progress
        self.task, self.models = parts.task, parts.models

    @property
    def data(self) -> PreparedData:
        assert self.parts.data is not None
        return self.parts.data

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
        return {
            name: self.parts.components[component]
            for name, component in self.plan.sections[section].items()
        }

    def modules(self) -> dict[str, nn.Module]:
        """The models by name, and by key any loss or step that is a module too."""
        return self.models | {
            component.key: built
            for component, built in self.parts.components.items()
            if isinstance(built, nn.Module) and component.section in ("losses", "step")
        }

    def stateful(self) -> dict[str, Any]:
        """The objects with state to save, other than models and optimizers, by checkpoint key."""
        candidates = {
            component.key: built
            for component, built in self.parts.components.items()
            if component.section not in ("models", "optimizers", "metrics", "task")
        }
        for name, loader in self.loaders.items():
            if candidates.get("data") is loader.samples.dataset:
                del candidates["data"]
            candidates[f"data:{name}"] = loader.stateful
        candidates |= {f"records:{name}": recorder for name, recorder in self.recorders.items()}
        candidates |= {PREPROCESS_KEY: self.view.data.preprocess, "run:scaler": self.updater.scaler}
        return {key: part for key, part in candidates.items() if is_stateful(part)}

    def open_split(self, split: str) -> bool:
        """Returns whether the data has the split. A lazy test split is loaded here."""
        loader = self.loaders.get(split)
        if loader is not None and not loader.is_open:
            with self.in_stage(split):
                self.parts.data = load_late_test(self.data, self.plan)
                self.on_test_loaded()
            if split in self.data.splits:
                loader.open(self.data.splits[split])
            else:
                del self.loaders[split]
        return split in self.loaders

    def close_loaders(self) -> None:
        for loader in self.loaders.values():
            loader.close()

    def require_monitored(self, split: str, summary: Mapping[str, float]) -> None:
        """Refuses a summary that lacks a metric that a schedule or saver monitors."""
        for (monitored_split, name), place in self.parts.monitored.items():
            if monitored_split == split and name not in summary:
                raise InputError(f'{place}: "{name}" gave no single number; {choices(summary)}')
