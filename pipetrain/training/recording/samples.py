"""Has the task describe each sample of a split's batches, and finds out which samples those are."""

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
from pipetrain.training.recording.metrics import HeldOutputs
from pipetrain.training.recording.sample_table import Columns, SampleTable

# Beyond these, records cost enough that they are kept only with run.sample_records = true.
MOST_SAMPLES = 1_000_000
_MOST_VALUES_IN_A_COLUMN = 10_000_000
_MOST_OUTPUTS_IN_TRAINING = 10_000
INSIST = "set run.sample_records = true"


class LocalSamples(NamedTuple):
    """What one rank contributes to a flush. The column `row` names each sample's batch."""

    columns: Columns
    problem: str | None


class SampleRecorder:
    """Fills one split's table. If that goes wrong it says `why_not`, and training goes on."""

    def __init__(
        self, loader: BatchLoader, task: CurrentTask, loss: Any, training: bool, insists: bool
    ) -> None:
        """`loss` is the pipeline's first, if the step calls it with the output and the target."""
        self.loader, self.table = loader, SampleTable(len(loader.samples), averages=training)
        self.why_not: str | None = None
        self.has_own_loss = False
        """Whether the column `loss` is the pipeline's, and not the task's usual one."""
        self._task, self._loss, self._training, self._insists = task, loss, training, insists
        self._loss_methods = members_of(loss, LossMethods)
        self.held = HeldOutputs(self._describe)
        self._blocks: list[dict[str, Any]] = []
        self._order: tuple[int, NDArray[np.int64]] = (-1, np.empty(0, np.int64))

    def _describe(self, output: Any, target: Any, rows: Sequence[int], size: int) -> None:
        count = len(rows) * size
        if self.why_not is not None:
            return
        outputs = sum(tensor.numel() for tensor in nested.tensors_in(output)) // count
        if self._training and not self._insists and outputs > _MOST_OUTPUTS_IN_TRAINING:
            self.why_not = f"the model gives {outputs:,} values for each sample; {INSIST}"
            return
        try:
            with torch.no_grad(), columns.collecting(None):
                found = self._columns(output, target, count)
        except Exception as error:
            self.why_not = f"the task could not describe them ({type(error).__name__}: {error})"
            return
        if not found:
            self.why_not = "neither the task nor the loss gives anything for a single sample"
        elif wrong := [name for name, values in found.items() if len(values) != count]:
            self.why_not = f"the task's {wrong[0]} does not have one value for each sample"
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
            losses = self._one_at_a_time(output, target, count)
        if losses is not None:
            found["loss"], self.has_own_loss = losses.reshape(-1), True
        widest = np.inf if self._insists else _MOST_VALUES_IN_A_COLUMN / len(self.loader.samples)
        return {
            name: values
            for name, values in found.items()
            if not isinstance(values, Tensor) or values.numel() <= count * widest
        }

    def _may_call_loss(self) -> bool:
        """That is slow, and a loss with a state would be changed by it."""
        is_worth_it = self._insists or not self._training
        return is_worth_it and self._loss is not None and not has_state(self._loss)

    def _one_at_a_time(self, output: Any, target: Any, count: int) -> Tensor:
        pairs = (
            [nested.cut(each, slice(at, at + 1), count) for each in (output, target)]
            for at in range(count)
        )
        with rng.fork_rng(self.loader.to_device.device):
            return torch.stack([self._loss(*pair) for pair in pairs])

    def local_part(self) -> LocalSamples:
        """Empty the buffers. This is where their tensors leave the device."""
        self.held.release()
        blocks, self._blocks = self._blocks, []
        try:
            return LocalSamples(_joined(blocks), self.why_not)
        except (KeyError, ValueError, RuntimeError, TypeError) as error:
            return LocalSamples({}, f"the task's columns differ between batches ({error})")

    def add(self, ranks: Sequence[LocalSamples], batches: Rows) -> None:
        """Put every rank's part of these finished batches into the table."""
        self.why_not = next((rank.problem for rank in ranks if rank.problem), None)
        parts = [rank.columns for rank in ranks if rank.columns]
        if self.why_not is not None or not parts:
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
            self.why_not = "a batch's output is not one for each of the samples that were read"
            return
        offsets = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        epochs = np.repeat(batches["epoch"] - 1 if self._training else 0 * sizes, sizes)
        bounds = np.flatnonzero(np.diff(epochs, prepend=-1, append=-1))
        for start, end in pairwise(bounds):
            places = self._order_of(int(epochs[start]))[offsets[start:end]]
            part = {name: values[start:end] for name, values in found.items()}
            if not self.table.add(places, part, may_repeat=self.loader.balance):
                self.why_not = "the task's columns differ between batches"
                return

    def _order_of(self, epoch: int) -> NDArray[np.int64]:
        if self._order[0] != epoch:
            self._order = epoch, self.loader.positions(epoch).numpy()
        return self._order[1]

    def rows(self) -> Rows | None:
        """None unless there is something to store, which for an evaluation is the whole pass."""
        is_ready = self.table.visits.any() if self._training else self.table.visits.all()
        if self.why_not is not None or not is_ready:
            return None
        return self.table.rows(self.loader.samples.rows.numpy(), self.loader.samples.names)

    def new_pass(self) -> None:
        if not self._training:
            self.table = SampleTable(len(self.loader.samples), averages=False)

    def state_dict(self) -> dict[str, Any]:
        own = {"why_not": self.why_not, "has_own_loss": self.has_own_loss}
        return own | self.table.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["why_not"] is None or not self._insists:
            self.why_not, self.has_own_loss = state["why_not"], state["has_own_loss"]
            self.table.load_state_dict(state)


def _joined(blocks: Sequence[Mapping[str, Any]]) -> Columns:
    found = {}
    for name in blocks[0] if blocks else ():
        parts = [block[name] for block in blocks]
        if isinstance(parts[0], Tensor):
            found[name] = torch.cat(parts).cpu().numpy()
        else:
            values = np.concatenate(parts)
            found[name] = values if values.dtype.kind in "biuf" else values.astype(str)
    return found
