"""The one interface through which the host deals with processes, and its single-process form.

`ddp.py` overrides these methods for a job of several processes.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from pipetrain.api.data import Batch
from pipetrain.pipeline.plan import Plan
from pipetrain.torch_utils.layout import Layout

P = ParamSpec("P")
T = TypeVar("T")


class MicroBatch(NamedTuple):
    """What one forward and backward pass computes on."""

    batch: Batch
    counted: bool = True
    """False for padding, which a rank runs only to join the others' collective calls."""
    is_last: bool = True
    gradient_scale: int = 1


class ForwardResult(NamedTuple):
    """What a forward pass gave. In training, `loss` is its share of the whole batch's loss."""

    loss: Tensor
    output: Any
    losses: Mapping[str, Tensor]
    term_count: int


Forward = Callable[[MicroBatch], ForwardResult]
Backward = Callable[[Tensor], None]
Denominators = Mapping[str, Callable[[Any], Any]]
StateDicts = dict[str, dict[str, Any]]
"""State dicts by name, under "models", "evaluation_models", "optimizers" and "components"."""


class Sharding:
    """Which samples of each batch this process takes: here, all. Loader workers get a copy."""

    world_size = 1

    def positions(self, size: int) -> range:
        return range(size)

    def is_padding(self, size: int) -> bool:
        return False

    def publish_once(self, function: Callable[P, T]) -> Callable[P, T]:
        return function

    def augment(self, part: Batch, size: int, augment: Callable[[Batch], Batch]) -> Batch:
        """Augments this process's samples of a batch of `size`."""
        return augment(part)

    def shard_all(self, batches: list[Batch]) -> list[Batch]:
        """This process's part of each batch. The batches are ready for the model."""
        return batches

    def shard_to_device(self, batch: Batch, to_device: Any) -> Batch:
        """This process's part of a batch in stored form, ready for the model."""
        return to_device(batch)  # type: ignore[no-any-return]

    def to_device(self, part: Batch, size: int, to_device: Callable[[Batch], Batch]) -> Batch:
        """As `shard_to_device`, where only this process's `positions` were read."""
        return to_device(part)


class Strategy:
    """Trains in one process."""

    is_distributed = False
    """Whether the process is in a torchrun job, even a job of one."""
    rank = 0
    world_size = 1
    is_rank0 = True
    """Rank 0 alone reports, saves and writes the record."""
    stored_layout = layout = Layout()
    """The layouts of stored batches and of the model's. Measured only if batches are split."""

    # Collective calls. Every rank must make each of these.

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def from_rank0(self, value: T) -> T:
        return self.all_gather(value)[0]

    def barrier(self) -> None:
        self.all_gather(None)

    def fail_together(self) -> AbstractContextManager[None]:
        """If the block fails on some ranks, the first of them raises and all the others exit."""
        return nullcontext()

    def on_rank0(self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0, and returns its result on every rank."""
        return function()

    def local_rank0_first(self, function: Callable[[], T]) -> T:
        """One rank on each machine calls `function` first, so the rest find its downloads."""
        return function()

    def gather_state(self, local: StateDicts) -> StateDicts:
        """Turns each rank's state dicts into whole ones, for a checkpoint or `snapshot.weights()`.

        Only rank 0's result is used. A strategy that shards gathers here, with collective calls.
        It must not change the dicts in `local`, which may belong to the components.
        """
        return local

    # Setting up and ending a run.

    def local_plan(self, plan: Plan) -> Plan:
        return plan

    def device_name(self, plan: Plan, best: str) -> str:
        """This process's device for `run.device`, where `best` is the machine's first."""
        return {"auto": best, "cuda": "cuda:0"}.get(plan.run.device, plan.run.device)

    def sharding(self, batch_size: int, training: bool) -> Sharding:
        return Sharding()

    def place(self, model: nn.Module, device: torch.device) -> None:
        """Moves a newly built model to the device. To shard it first, leave that to `attach`."""
        model.to(device)

    def attach(self, modules: Mapping[str, nn.Module], plan: Plan, device: torch.device) -> None:
        """Takes over the models, and in a second call any losses that are modules.

        It may replace their parameters, since no optimizer holds them yet. It must make no
        collective call, since another rank may have failed to build. Use `sync_modules` for those.
        """

    def sync_modules(self) -> None:
        """Makes the attached modules the same on every rank. Called before each pass."""

    def detach(self) -> None:
        """Leaves the attached modules fit for use outside the run."""

    def publish_once(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wraps work that every rank repeats, so that only rank 0's call publishes values."""
        return function

    def hide_process_group(self) -> AbstractContextManager[None]:
        """Makes `dist.is_initialized()` false, so that work on one rank waits for no others."""
        return nullcontext()

    def show_process_group(self) -> AbstractContextManager[None]:
        """Suspends `hide_process_group`, for work that all ranks do together."""
        return nullcontext()

    def explain(self, error: BaseException) -> str | None:
        """A message to show in place of `error`, if it only means that another rank has gone."""
        return None

    def resume_flags(self) -> str:
        """The flags that `pipetrain resume RUN` needs to use the same processes."""
        return ""

    # One batch, in the order of the calls.

    def begin_batch(self, batch: Batch, key: Sequence[int | str], t_data: float) -> int:
        """Returns the batch's size over all ranks. `key` is its place in the run, for seeds."""
        return batch.size

    def is_padding(self, batch: Batch) -> bool:
        """Whether a short batch left no samples for this rank, so that it repeats another's."""
        return False

    def micro_batches(self, batch: Batch, max_size: int | None) -> list[MicroBatch]:
        if max_size is None or batch.size <= max_size:
            return [MicroBatch(batch)]
        starts = range(0, batch.size, max_size)
        return [MicroBatch(self.layout.cut(batch, start, start + max_size)) for start in starts]

    def global_denominators(
        self, batch: Batch, denominators: Denominators
    ) -> tuple[int, Mapping[str, Tensor | int]]:
        """What the whole batch's means divide by: its size, and each loss's own denominator."""
        applicable = denominators.items() if batch.target is not None else ()
        return batch.size, {name: denominator(batch.target) for name, denominator in applicable}

    def forward_backward(
        self,
        micro_batch: MicroBatch,
        forward: Forward,
        backward: Backward | None,
        trained: list[Tensor],
    ) -> ForwardResult:
        """`trained` are the parameters that this update steps."""
        result = forward(micro_batch)
        if backward is not None:
            backward(result.loss)
        return result

    def step_optimizers(self, step: Callable[[], None], update_number: int) -> None:
        step()

    def end_batch(self) -> None:
        pass
