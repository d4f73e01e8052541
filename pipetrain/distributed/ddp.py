"""The strategy for several processes, through DistributedDataParallel."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.distributed import process_group
from pipetrain.distributed.replica import Replica
from pipetrain.distributed.sharding import RankBatch, RankSharding
from pipetrain.distributed.strategy import (
    Backward,
    Denominators,
    Forward,
    ForwardResult,
    MicroBatch,
    P,
    Strategy,
    T,
)
from pipetrain.distributed.sync_batch_norm import SyncedNorm, sync_batch_norms
from pipetrain.pipeline.plan import Plan
from pipetrain.torch_utils import cuda, rng
from pipetrain.torch_utils.modes import not_training

# gloo's messages for a connection that the other end has dropped. Its time-outs, and all of NCCL's
# errors, may have any cause, so they are shown as they are.
_PEER_IS_GONE = re.compile(
    r"gloo/transport.*(closed by peer|reset by peer|Broken pipe|Socket .*closed)"
)


class PeerFailed(SystemExit):
    """Another rank has failed, and reports the error."""


def choose_strategy() -> Strategy:
    return DDPStrategy() if process_group.join() else Strategy()


class DDPStrategy(Strategy):
    """Each rank's part of a batch is weighted like a micro-batch, so uneven parts are exact."""

    is_distributed = True

    def __init__(self) -> None:
        super().__init__()
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.is_rank0 = self.rank == 0
        self._local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self._modules: dict[str, nn.Module] = {}
        self._device, self._sync_batch_norm = rng.CPU, False
        self._has_lazy_modules = False
        self._norms: list[SyncedNorm] = []
        self._replicas: dict[int, tuple[list[bool], Replica]] = {}
        self._key: Sequence[int | str] = ()

    def all_gather(self, value: T) -> list[T]:
        return process_group.all_gather(value)

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        # Before the block, since making the group is itself an exchange.
        failure, group = None, process_group.for_set_up()
        try:
            yield
        except Exception as error:
            failure = error
        local = 0 if failure is None else 2 if isinstance(failure, InputError) else 1
        statuses = [0] * self.world_size
        dist.all_gather_object(statuses, local, group)
        if failure is not None and not any(statuses[: self.rank]):
            raise failure
        if any(statuses):
            raise PeerFailed(next(filter(None, statuses)))

    def on_rank0(self, function: Callable[[], T]) -> T:
        with self.fail_together():
            result = function() if self.is_rank0 else None
        return cast(T, self.from_rank0(result))

    def local_rank0_first(self, function: Callable[[], T]) -> T:
        for is_turn in (self._local_rank == 0, self._local_rank != 0):
            with self.fail_together():
                if is_turn:
                    result = function()
        return result

    def local_plan(self, plan: Plan) -> Plan:
        return plan if self.is_rank0 else plan.with_sections(reporters={}, savers={})

    def device_name(self, plan: Plan, best: str) -> str:
        if (asked := plan.run.device) not in ("auto", "cpu", "cuda"):
            raise InputError(
                f'{plan.locate("run.device")}: several processes cannot share "{asked}"; write '
                '"cuda" and choose the GPUs with CUDA_VISIBLE_DEVICES'
            )
        on_gpu = asked == "cuda" or (asked == "auto" and cuda.is_usable())
        return f"cuda:{self._local_rank}" if on_gpu else "cpu"

    def sharding(self, batch_size: int, training: bool) -> RankSharding:
        # BatchNorm cannot train on one sample, so parts have two or more where the batch allows.
        pairs = training and batch_size >= 3 * self.world_size
        smallest = 2 if pairs else 1
        layouts = self.stored_layout, self.layout
        return RankSharding(self.rank, self.world_size, smallest, *layouts)

    def attach(self, modules: Mapping[str, nn.Module], plan: Plan, device: torch.device) -> None:
        self._modules |= modules
        self._device, self._sync_batch_norm = device, plan.run.sync_batch_norm
        if device.type != "cpu":
            return
        for key, module in modules.items():
            if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
                raise InputError(
                    f"{plan.locate(key)}: torch's SyncBatchNorm needs GPUs. Use ordinary BatchNorm "
                    "layers, and set run.sync_batch_norm = true."
                )

    def sync_modules(self) -> None:
        modules = nn.ModuleList(self._modules.values())
        tensors = dict([*modules.named_parameters(), *modules.named_buffers()])
        self._has_lazy_modules = any(map(is_lazy, tensors.values()))
        if self._has_lazy_modules:
            return
        # A buffer whose size differs between the ranks is a cache, and is left alone.
        local = {
            name: tensor.shape for name, tensor in tensors.items() if tensor.layout == torch.strided
        }
        all_shapes = self.all_gather(local)
        for name, shape in all_shapes[0].items():
            if all(shapes.get(name) == shape for shapes in all_shapes):
                process_group.copy_from_rank0(tensors[name])
        if self._sync_batch_norm and not self._norms:
            self._norms = sync_batch_norms(modules)

    def detach(self) -> None:
        self._replicas.clear()
        while self._norms:
            self._norms.pop().remove()

    def publish_once(self, function: Callable[P, T]) -> Callable[P, T]:
        return RankSharding(self.rank, self.world_size).publish_once(function)

    def hide_process_group(self) -> AbstractContextManager[None]:
        return _claiming_initialized(False)

    def show_process_group(self) -> AbstractContextManager[None]:
        return _claiming_initialized(True)

    def explain(self, error: BaseException) -> str | None:
        if _PEER_IS_GONE.search(str(error)):
            return (
                f"Process {self.rank} has lost touch with another, which has failed or was killed"
            )
        return None

    def resume_flags(self) -> str:
        on_one_machine = self.world_size <= int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size))
        return f" --nproc {self.world_size}" if on_one_machine else ", under torchrun as before"

    def begin_batch(self, batch: Batch, key: Sequence[int | str], t_data: float) -> int:
        self._key = key
        if not self._has_lazy_modules:
            self._seed_by_rank()
        self._record_rank_time(t_data)
        return cast(RankBatch, batch).global_size

    def is_padding(self, batch: Batch) -> bool:
        return cast(RankBatch, batch).is_padding

    def micro_batches(self, batch: Batch, max_size: int | None) -> list[MicroBatch]:
        """Every rank makes the same number of passes, since each may hold a collective call."""
        assert isinstance(batch, RankBatch)
        max_size = max_size or batch.largest_part
        starts = range(0, batch.largest_part, max_size)
        parts = []
        for start in starts:
            counted = start < batch.size and not batch.is_padding
            # Padding has two samples if there are two, since BatchNorm refuses to train on one.
            part = self.layout.cut(batch, *((start, start + max_size) if counted else (0, 2)))
            # DistributedDataParallel averages the ranks' gradients, where their sum is wanted.
            parts.append(MicroBatch(part, counted, start == starts[-1], self.world_size * counted))
        return parts

    def global_denominators(
        self, batch: Batch, denominators: Denominators
    ) -> tuple[int, Mapping[str, Tensor | int]]:
        assert isinstance(batch, RankBatch)
        if batch.target is None or not denominators or batch.global_target is not None:
            whole = Batch(None, batch.global_target, batch.global_size)
            return super().global_denominators(whole, denominators)
        local = [denominator(batch.target) for denominator in denominators.values()]
        # A blocking copy of a count from the host would wait for the device.
        placed = [torch.as_tensor(count).to(self._device, non_blocking=True) for count in local]
        counts = torch.stack([count.float() for count in placed])
        counts *= not batch.is_padding
        dist.all_reduce(counts)
        return batch.global_size, dict(zip(denominators, counts, strict=True))

    def forward_backward(
        self, part: MicroBatch, forward: Forward, backward: Backward | None, trained: list[Tensor]
    ) -> ForwardResult:
        if self._has_lazy_modules:
            self._materialise_lazy_modules(part, forward)
        for norm in self._norms:
            norm.counted = part.counted
        frozen = (
            [parameter for parameter in trained if not parameter.requires_grad] if backward else []
        )
        results: list[ForwardResult] = []

        def timed_forward() -> Tensor:
            start = perf_counter()
            results.append(forward(part))
            self._record_rank_time(perf_counter() - start)
            if any(parameter.requires_grad for parameter in frozen):
                raise InputError(
                    "step: its objective or a model turned requires_grad on. With several "
                    "processes, do that before calling update, or in a schedule."
                )
            return results[0].loss

        if backward is None or len(frozen) == len(trained):
            timed_forward()
        else:
            replica = self._replica(trained)
            (replica.synchronize if part.is_last else replica.accumulate)(timed_forward, backward)
        return results[0]

    def step_optimizers(self, step: Callable[[], None], update_number: int) -> None:
        self._seed_all_ranks_alike("optimizers", update_number)
        self.publish_once(step)()
        self._seed_by_rank(update_number)

    def end_batch(self) -> None:
        self._seed_all_ranks_alike("schedules")

    def _record_rank_time(self, seconds: float) -> None:
        """Records time spent working and not waiting for other ranks, to show up a straggler."""
        columns.forward(f"t_rank{self.rank}", seconds, "time")

    def _seed_by_rank(self, *purpose: int) -> None:
        """Noise differs by rank. Python's `random` does not, so a step can decide by it.

        Seeds follow from the place in the run, so a checkpoint needs no other rank's generators.
        """
        local = rng.derive(*self._key, self.rank, *purpose)
        rng.seed_globals(
            local, self._device, python_seed=rng.derive(*self._key, "python", *purpose)
        )

    def _seed_all_ranks_alike(self, *purpose: int | str) -> None:
        """Seeds optimizers and schedules, whose changes to the weights must match on all ranks."""
        rng.seed_globals(rng.derive(*self._key, *purpose), self._device)

    def _materialise_lazy_modules(self, part: MicroBatch, forward: Forward) -> None:
        """Makes the lazy modules' parameters, in a forward pass with no other effect."""
        with not_training(self._modules):
            forward(part._replace(counted=False))
        self.sync_modules()
        for name, module in self._modules.items():
            for key, tensor in (*module.named_parameters(), *module.named_buffers()):
                if is_lazy(tensor):
                    raise InputError(
                        f"{name}: {key} is lazy and the first pass did not reach it. Several "
                        "processes need its shape from the start, so give that layer its sizes."
                    )
        self._seed_by_rank()

    def _replica(self, trained: list[Tensor]) -> Replica:
        """The DDP wrapper for a set of optimizers, rebuilt when layers are frozen or unfrozen."""
        trainable = [parameter.requires_grad for parameter in trained]
        if self._replicas.get(id(trained), (None,))[0] != trainable:
            self._replicas.pop(id(trained), None)
            modules = nn.ModuleList(self._modules.values())
            self._replicas[id(trained)] = trainable, Replica(modules, set(trained))
        return self._replicas[id(trained)][1]


@contextmanager
def _claiming_initialized(answer: bool) -> Iterator[None]:
    """Libraries ask `dist.is_initialized()` before they make collective calls."""
    is_initialized, dist.is_initialized = dist.is_initialized, lambda: answer
    try:
        yield
    finally:
        dist.is_initialized = is_initialized
