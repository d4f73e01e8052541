"""The run's task, which the first batch may still replace by a better informed one."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.task import Task
from pipetrain.training.parallel.strategy import Strategy
from pipetrain.training.torch_utils import nested


class CurrentTask:
    """Holds the task. It is settled once: by the first batch, or from a checkpoint."""

    def __init__(self, task: Task, use: str, strategy: Strategy) -> None:
        self.task, self.settled, self._use = task, False, use
        self.notes: list[str] = []
        """What the host itself has to add to the task's own assumptions."""
        self.on_settled: Callable[[], None] = lambda: None
        self._strategy = strategy

    def settle(self, batch: Batch, output: Any, losses: Mapping[str, Tensor]) -> None:
        task = self.task.settle(batch, output, losses)
        # Each rank has seen other samples, and all must score alike.
        agreed = self._strategy.all_gather(task.state_dict())[0]
        self.task = task if self._strategy.is_rank0 else self.task.restored(agreed)
        self.settled, self.notes = True, [*self.notes, *task.assumed]
        self.on_settled()

    def restore(self, stored: Mapping[str, Any] | None) -> None:
        """From what `stored` gave, unless the pipeline's `use` now names another task."""
        if stored is not None and self._use in (stored["component"], stored["use"]):
            self.task, self.settled = self.task.restored(stored["state"]), True
            self.notes = list(stored["assumed"])

    def stored(self) -> dict[str, Any]:
        """As records, checkpoints and exports hold it."""
        task, state = self.task, self.task.state_dict()
        return {
            "use": task.name,
            "description": task.describe(),
            "outputs": state.get("outputs"),
            "ignore_index": task.ignore_index,
            "assumed": list(self.notes),
            "component": self._use,
            "state": state,
        }


def keep_gradients(output: Any) -> None:
    """So that `Task.settle` can see what the losses want of the output. No number changes."""
    for tensor in nested.tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.retain_grad()
