"""Records each sample of a split: the task computes its columns, and the loader has its index."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipetrain.api import columns
from pipetrain.api.members import has_state, members_of
from pipetrain.api.protocols import LossMethods, Rows
from pipetrain.build.current_task import CurrentTask
from pipetrain.data.loading.loader import BatchLoader
from pipetrain.torch_utils import nested, rng
from pipetrain.training.recording.full_size import TargetPair
from pipetrain.training.recording.metrics import OutputBuffer
from pipetrain.training.recording.sample_table import Columns, SampleTable

# Beyond these, records cost enough that they are kept only with run.sample_records = true.
MOST_SAMPLES = 1_000_000
_MOST_VALUES_IN_A_COLUMN = 10_000_000
_MOST_OUTPUTS_IN_TRAINING = 10_000
HOW_TO_FORCE = "set run.sample_records = true"


class LocalSamples(NamedTuple):
    """What one rank contributes to a flush. The column `row` names each sample's batch."""

    columns: Columns
    problem: str | None


class SampleRecorder:
    """Fills one split's table. If that fails it sets `disabled_reason`, and training goes on."""

    def __init__(
        self, loader: BatchLoader, task: CurrentTask, loss: Any, training: bool, is_forced: bool
    ) -> None:
        """`loss` is the pipeline's first, if the step calls it with the output and the target."""
        self.loader, self.table = loader, SampleTable(len(loader.samples), averages=training)
        self.disabled_reason: str | None = None
        self.has_pipeline_loss = False
        """Whether the column `loss` is the pipeline's, and not the task's usual one."""
        self._task, self._loss, self._training, self._is_forced = task, loss, training, is_forced
        self._loss_methods = members_of(loss, LossMethods)
        self.buffer = OutputBuffer(self._describe)
        self._blocks: list[dict[str, Any]] = []
        self._order: tuple[int, NDArray[np.int64]] = (-1, np.empty(0, np.int64))

    def _describe(self, output: Any, target: Any, rows: Sequence[int], size: int) -> None:
        count = len(rows) * size
        if self.disabled_reason is not None:
            return
        outputs = sum(tensor.numel() for tensor in nested.tensors_in(output)) // count
        if self._training and not self._is_forced and outputs > _MOST_OUTPUTS_IN_TRAINING:
            self.disabled_reason = (
                f"the model gives {outputs:,} values for each sample; {HOW_TO_FORCE}"
            )
            return
        try:
            with torch.no_grad(), columns.collecting(None):
                found = self._columns(output, target, count)
        except Exception as error:
            self.disabled_reason = (
                f"the task could not describe them ({type(error).__name__}: {error})"
            )
            return
        if not found:
            self.disabled_reason = (
                "neither the task nor the loss gives anything for a single sample"
            )
        elif wrong := [name for name, values in found.items() if len(values) != count]:
            self.disabled_reason = f"the task's {wrong[0]} does not have one value for each sample"
        else:
            self._blocks.append(found | {"row": np.repeat(rows, size)})

    def _columns(self, output: Any, target: Any, count: int) -> dict[str, Any]:
        task, loss = self._task.task, self._loss
        found: dict[str, Any]
        if isinstance(target, TargetPair):
            found, target = dict(target.sample_records(task, output)), target.resized
        else:
            found = dict(task.sample_records(output, target, count, self._training))
        losses = None if loss is None else task.sample_losses(loss, output, target)
        if losses is None and (per_sample := self._loss_methods.per_sample) is not None:
            losses = per_sample(output, target)
        if losses is None and "loss" not in found and self._may_call_loss():
            losses = self._loss_of_each_sample(output, target, count)
        if losses is not None:
            found["loss"], self.has_pipeline_loss = losses.reshape(-1), True
        widest = np.inf if self._is_forced else _MOST_VALUES_IN_A_COLUMN / len(self.loader.samples)
        return {
            name: values
            for name, values in found.items()
            if not isinstance(values, Tensor) or values.numel() <= count * widest
        }

    def _may_call_loss(self) -> bool:
        """Calling the loss for each sample is slow, and would change a loss that has state."""
        is_affordable = self._is_forced or not self._training
        return is_affordable and self._loss is not None and not has_state(self._loss)

    def _loss_of_each_sample(self, output: Any, target: Any, count: int) -> Tensor:
        pairs = (
            [nested.cut(batch, slice(index, index + 1), count) for batch in (output, target)]
            for index in range(count)
        )
        with rng.fork_rng(self.loader.to_device.device):
            return torch.stack([self._loss(*pair) for pair in pairs])

    def local_part(self) -> LocalSamples:
        """Empties the buffers. This is where their tensors leave the device."""
        self.buffer.release()
        blocks, self._blocks = self._blocks, []
        try:
            return LocalSamples(_joined(blocks), self.disabled_reason)
        except (KeyError, ValueError, RuntimeError, TypeError) as error:
            return LocalSamples({}, f"the task's columns differ between batches ({error})")

    def add(self, ranks: Sequence[LocalSamples], batches: Rows) -> None:
        """Puts every rank's part of these finished batches into the table."""
        self.disabled_reason = next((rank.problem for rank in ranks if rank.problem), None)
        parts = [rank.columns for rank in ranks if rank.columns]
        if self.disabled_reason is not None or not parts:
            return
        found = parts[0]
        if len(parts) > 1:
            # A stable sort keeps the ranks in order within a batch, and so the samples.
            found = _joined(parts)
            order = found["row"].argsort(kind="stable")
            found = {name: values[order] for name, values in found.items()}
        counts = np.bincount(found.pop("row"), minlength=len(batches))[: len(batches)]
        starts = (batches["batch"] - 1) * self.loader.batch_size
        sizes = np.minimum(self.loader.epoch_samples - starts, self.loader.batch_size)
        if (counts != sizes).any():
            self.disabled_reason = (
                "a batch's output is not one for each of the samples that were read"
            )
            return
        offsets = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        epochs = np.repeat(batches["epoch"] - 1 if self._training else 0 * sizes, sizes)
        bounds = np.flatnonzero(np.diff(epochs, prepend=-1, append=-1))
        for start, end in pairwise(bounds):
            positions = self._order_of(int(epochs[start]))[offsets[start:end]]
            part = {name: values[start:end] for name, values in found.items()}
            if not self.table.add(positions, part, may_repeat=self.loader.balance):
                self.disabled_reason = "the task's columns differ between batches"
                return

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        if self._order[0] != epoch:
            self._order = epoch, self.loader.positions(epoch).numpy()
        return self._order[1]

    def rows(self) -> Rows | None:
        """None if there is nothing to store yet. An evaluation must have seen every sample."""
        is_ready = self.table.visits.any() if self._training else self.table.visits.all()
        if self.disabled_reason is not None or not is_ready:
            return None
        return self.table.rows(self.loader.samples.rows.numpy(), self.loader.samples.names)

    def new_pass(self) -> None:
        if not self._training:
            self.table = SampleTable(len(self.loader.samples), averages=False)

    def state_dict(self) -> dict[str, Any]:
        flags = {"why_not": self.disabled_reason, "has_own_loss": self.has_pipeline_loss}
        return flags | self.table.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["why_not"] is None or not self._is_forced:
            self.disabled_reason, self.has_pipeline_loss = state["why_not"], state["has_own_loss"]
            self.table.load_state_dict(state)


def _joined(blocks: Sequence[Mapping[str, Any]]) -> Columns:
    if not blocks:
        return {}
    found = {}
    for name in blocks[0]:
        parts = [block[name] for block in blocks]
        if isinstance(parts[0], Tensor):
            found[name] = torch.cat(parts).cpu().numpy()
        else:
            values = np.concatenate(parts)
            found[name] = values if values.dtype.kind in "biuf" else values.astype(str)
    return found
