"""The run's task, which the first batch may still replace by a better informed one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.api.task import Task
from pipetrain.build.first_step import Probing
from pipetrain.distributed.strategy import Strategy
from pipetrain.torch_utils import nested


class CurrentTask:
    """Holds the task. It is settled once: by the first batch, or from a checkpoint."""

    def __init__(self, task: Task, use: str, strategy: Strategy, probing: Probing) -> None:
        self.task, self.settled, self._use = task, False, use
        self.notes: list[str] = []
        """What the host itself has to add to the task's own assumptions."""
        self.on_settled: Callable[[], None] = lambda: None
        self._strategy, self._probing = strategy, probing
        self.is_watching = True
        self._unexpected: Tensor | None = None
        """The largest target that the task would misread, or minus infinity."""

    def settle(
        self,
        batch: Batch,
        output: Any,
        losses: Mapping[str, Tensor],
        objective: Callable[[Batch], Any] | None = None,
    ) -> None:
        task, problem = self.task, None
        try:
            task = task.examine(self._probing.first_step(batch, output, losses, objective))
        except InputError as error:
            problem = error
        # Each rank has seen other samples, and all must score alike or stop together.
        ranks = self._strategy.all_gather((task.state_dict(), problem and str(problem)))
        if theirs := next((said for _, said in ranks if said), None):
            raise problem or InputError(theirs)
        self.task = task if self._strategy.is_rank0 else self.task.restored(ranks[0][0])
        self.settled, self.notes = True, [*self.notes, *task.assumed]
        self.on_settled()

    def watch(self, target: Any) -> None:
        """Notes a target that contradicts the task, without a wait for the device."""
        if (marked := self.task.unexpected(target)) is None:
            self.is_watching = False
        elif marked.numel():
            found = target.float().masked_fill(~marked, -torch.inf).max()
            self._unexpected = found if self._unexpected is None else found.max(self._unexpected)

    def take_contradiction(self) -> str | None:
        """What `watch` has found since the last call. It waits for the device."""
        found, self._unexpected = self._unexpected, None
        if found is None or (value := float(found)) == -torch.inf:
            return None
        return (
            f"task: a batch has the target {value:g}, which does not fit the task as it was read "
            f"from the data's first samples ({self.task.describe()}). Mend the targets, or set "
            "task.ignore_index to the label that does not count. task.strict = false overrides this"
        )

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
