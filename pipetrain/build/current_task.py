"""The run's task, which the first batch may still refine."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.api.task import Task
from pipetrain.build.first_step import Prober
from pipetrain.distributed.strategy import Strategy
from pipetrain.torch_utils import nested


class CurrentTask:
    """Holds the task. The first batch, or a checkpoint, "settles" it: makes it final."""

    def __init__(self, task: Task, use: str, strategy: Strategy, prober: Prober) -> None:
        self.task, self.settled, self._use = task, False, use
        self.notes: list[str] = []
        """The assumptions to show the user: the task's, and those that the host adds."""
        self.on_settled: Callable[[], None] = lambda: None
        self._strategy, self._prober = strategy, prober
        self.checks_targets = True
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
            task = task.examine(self._prober.first_step(batch, output, losses, objective))
        except InputError as error:
            problem = error
        # Each rank has seen other samples, and all must score alike or stop together.
        ranks = self._strategy.all_gather((task.state_dict(), problem and str(problem)))
        if other_problem := next((message for _, message in ranks if message), None):
            raise problem or InputError(other_problem)
        self.task = task if self._strategy.is_rank0 else self.task.restored(ranks[0][0])
        self.settled, self.notes = True, [*self.notes, *task.assumed]
        self.on_settled()

    def check_targets(self, target: Any) -> None:
        """Remembers a target that contradicts the task, without waiting for the device."""
        if (is_unexpected := self.task.unexpected(target)) is None:
            self.checks_targets = False
        elif is_unexpected.numel():
            found = target.float().masked_fill(~is_unexpected, -torch.inf).max()
            self._unexpected = found if self._unexpected is None else found.max(self._unexpected)

    def take_target_error(self) -> str | None:
        """A message on what `check_targets` has found since the last call. Waits for the device."""
        found, self._unexpected = self._unexpected, None
        if found is None or (value := float(found)) == -torch.inf:
            return None
        return (
            f"task: a batch has the target {value:g}, which does not fit the task as it was read "
            f"from the data's first samples ({self.task.describe()}). Fix the targets, or set "
            "task.ignore_index to the label that does not count. task.strict = false overrides this"
        )

    def restore(self, stored: Mapping[str, Any] | None) -> None:
        """Loads the result of `stored`, unless the pipeline's `use` now names another task."""
        if stored is not None and self._use in (stored["component"], stored["use"]):
            self.task, self.settled = self.task.restored(stored["state"]), True
            self.notes = list(stored["assumed"])

    def stored(self) -> dict[str, Any]:
        """The task as records, checkpoints and exports hold it."""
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
    """Lets the task read the losses' gradients with respect to the output. No value changes."""
    for tensor in nested.tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.retain_grad()
