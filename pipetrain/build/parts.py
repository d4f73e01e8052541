"""The parts of a run that have been built so far."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pipetrain.api.data import Batch, DataInfo
from pipetrain.api.monitor import Monitor
from pipetrain.build.current_task import CurrentTask
from pipetrain.build.devices import choose_device
from pipetrain.build.progress import Progress
from pipetrain.checkpoints.frozen import Digests
from pipetrain.data.prepare import PreparedData
from pipetrain.data.token_counts import TokenCounts
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.records.log import Log
from pipetrain.torch_utils.modes import Flags
from pipetrain.torch_utils.switches import TorchSwitches


class RunParts:
    """Filled in by its subclass `Builder`, held as `RunState.parts`, and shown by a `View`."""

    def __init__(self, plan: Plan, folder: Path, log: Log, strategy: Strategy) -> None:
        self.plan, self.folder, self.log, self.strategy = plan, folder, log, strategy
        self.device = choose_device(plan, strategy)
        self.switches = TorchSwitches(plan, self.device)
        self.progress = Progress()

        self.data: PreparedData | None = None
        self.data_info: DataInfo | None = None
        self.epoch_samples: int | None = None
        self.epoch_batches: int | None = None
        self.token_counts: Mapping[str, TokenCounts | None] = {}
        self._task: CurrentTask | None = None

        self.components: dict[Component, Any] = {}
        """Everything that a factory has built, nested components included."""
        self.models: dict[str, nn.Module] = {}
        self.losses: dict[str, Any] = {}
        self.float32_losses: dict[str, Any] = {}
        """With 16-bit outputs, the losses wrapped to compute in float32. Components get these."""
        self.optimizers: dict[str, Optimizer] = {}
        self.attached: dict[str, nn.Module] = {}
        """The models, and losses that are modules, that the strategy has taken over, by key."""
        self.initial_flags: dict[str, Flags] = {}
        """Each model's training modes and `requires_grad` as built, before any schedule acted."""
        self.frozen_digests: dict[str, Digests] = {}
        """For each model, hashes of the frozen weights that its checkpoints may leave out."""

        self.higher_is_better: dict[str, bool | None] = {}
        """By the name of each metric in use. None if the metric does not say."""
        self.monitors: dict[str, Monitor] = {}
        """The monitors that options name, by each option's key."""
        self.monitored: dict[tuple[str, str], str] = {}
        """For each monitored split and metric, the place in the pipeline that asks for it."""

        # What the latest step left.
        self.batch: Batch | None = None
        self.output: Any = None
        self.loss_weights: Sequence[Mapping[str, float]] = ()
        self.has_separate_objectives = False
        """Whether a custom step has updated only some of the optimizers, as a GAN's does."""

    @property
    def has_task(self) -> bool:
        return self._task is not None

    @property
    def task(self) -> CurrentTask:
        if self._task is None:
            raise RuntimeError("the task is built after the data, so it is not known yet")
        return self._task

    @task.setter
    def task(self, task: CurrentTask) -> None:
        self._task = task
