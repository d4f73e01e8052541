"""Updates over several processes, through DistributedDataParallel."""

import math
from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError
from pipetrain.training import randomness
from pipetrain.training.modes import not_training
from pipetrain.training.processes.replica import Replica
from pipetrain.training.processes.sync_batch_norm import SyncedNorm, synchronise
from pipetrain.training.processes.world import Share, cut_batch
from pipetrain.training.recorder import Recorder
from pipetrain.training.update import Measured, Objective, Stepped, Updater
from pipetrain.training.view import Facts


class SharedUpdater(Updater):
    """Each process's part of a batch is weighted like a micro-batch, so uneven parts are exact."""

    _batch: Share

    def __init__(self, step: Any, facts: Facts) -> None:
        super().__init__(step, facts)
        self._facts, self._world = facts, facts.world
        sections = {"models": facts.models, "losses": facts.losses}
        self._named = {
            f"{section}.{name}": each
            for section, built in sections.items()
            for name, each in built.items()
            if isinstance(each, nn.Module)
        }
        self._modules = nn.ModuleList(self._named.values())
        self._norms: list[SyncedNorm] = []
        self._shapeless = False
        self._replicas: dict[int, tuple[list[bool], Replica]] = {}
        self._wholes: dict[str, Tensor | int] = {}
        self._stand_ins: list[Batch] = []

    def align(self) -> None:
        tensors = [*self._modules.parameters(), *self._modules.buffers()]
        self._shapeless = any(map(is_lazy, tensors))
        if self._shapeless:
            return
        for tensor in tensors:
            dist.broadcast(tensor.data, 0)
        if self._facts.plan.run.sync_batch_norm and not self._norms:
            self._norms = synchronise(self._modules)

    def process(self, batch: Batch, recorder: Recorder) -> Any:
        assert isinstance(batch, Share)
        if not self._shapeless:
            self._seed(recorder)
        self._wholes = self._whole_denominators(batch) if recorder.training else {}
        recorder.muted = batch.stand_in
        output = super().process(batch, recorder)
        recorder.muted = False
        return output

    def _seed(self, recorder: Recorder) -> None:
        """Draws differ by process, and no process has generators that a checkpoint must fetch."""
        facts = self._facts
        place = (facts.progress.step if recorder.training else recorder.split, recorder.batches)
        randomness.seed_globals(
            randomness.derive(facts.plan.run.seed, *place, self._world.rank), facts.device
        )

    def _whole_denominators(self, batch: Share) -> dict[str, Tensor | int]:
        if batch.target is None or not self._denominators:
            return {}
        if batch.whole_target is not None:
            return {name: each(batch.whole_target) for name, each in self._denominators.items()}
        counts = torch.stack(
            [
                torch.as_tensor(each(batch.target), device=self._facts.device).float()
                for each in self._denominators.values()
            ]
        )
        counts *= not batch.stand_in
        dist.all_reduce(counts)
        return dict(zip(self._denominators, counts, strict=True))

    def _micro_batches(self) -> list[Batch]:
        """Every process makes the same number of passes, for each may hold a collective call."""
        batch = self._batch
        largest = math.ceil(batch.whole / self._world.size)
        most = self._micro_batch_size or largest
        starts = range(0, largest, most)
        own = [] if batch.stand_in else [start for start in starts if start < batch.size]
        parts = [cut_batch(batch, start, min(start + most, batch.size)) for start in own]
        # Two samples if there are two, since BatchNorm refuses to train on one.
        spare = batch.size if batch.stand_in else min(2, batch.size)
        self._stand_ins = [cut_batch(batch, 0, spare) for _ in starts[len(own) :]]
        self._last_part = [*parts, *self._stand_ins][-1]
        return [*parts, *self._stand_ins]

    def _counts(self, part: Batch) -> bool:
        return not any(part is each for each in self._stand_ins)

    def _joined(self, outputs: list[Any], parts: list[Batch]) -> Any:
        own = max(len(parts) - len(self._stand_ins), 1)
        return super()._joined(outputs[:own], parts[:own])

    def _share(self, loss: str, weight: Tensor | int, part: Batch) -> Tensor | float:
        whole = self._wholes.get(loss, self._batch.whole)
        # DistributedDataParallel averages the processes' gradients, where their sum is wanted.
        return weight / (whole + (whole == 0)) * self._world.size * self._counts(part)

    def _pass(
        self,
        objective: Objective,
        part: Batch,
        weights: Mapping[str, float] | None,
        stepped: Stepped | None,
    ) -> Measured:
        if self._shapeless:
            self._take_shape(objective, part)
        results: list[Measured] = []

        def measure() -> Tensor:
            start = perf_counter()
            results.append(self._measure(objective, part, weights))
            self._recorder.note_own_time(perf_counter() - start)
            return results[0].total

        counts = self._counts(part)
        for norm in self._norms:
            norm.counts = counts
        self._recorder.muted = not counts
        replica = None if stepped is None else self._replica(stepped)
        if stepped is None or replica is None:
            measure()
        else:
            take = replica.exchange if part is self._last_part else replica.accumulate
            take(measure, partial(self._backward, stepped=stepped))
        self._recorder.muted = self._batch.stand_in
        return results[0]

    def _take_shape(self, objective: Objective, part: Batch) -> None:
        """Lazy modules make their parameters in a pass that leaves no other trace."""
        self._recorder.muted = True
        with not_training(self._named), self._precision:
            objective(part)
        self.align()
        for name, module in self._named.items():
            for key, tensor in (*module.named_parameters(), *module.named_buffers()):
                if is_lazy(tensor):
                    raise InputError(
                        f"{name}: {key} is lazy and the first pass did not reach it. Several "
                        "processes need its shape from the start, so give that layer its sizes."
                    )
        self._seed(self._recorder)

    def _replica(self, stepped: Stepped) -> Replica | None:
        """One for each set of optimizers, made anew whenever layers freeze or thaw."""
        trainable = [parameter.requires_grad for parameter in stepped.parameters]
        if not any(trainable):
            return None
        if self._replicas.get(id(stepped), (None,))[0] != trainable:
            self._replicas.pop(id(stepped), None)
            self._replicas[id(stepped)] = trainable, Replica(self._modules, set(stepped.parameters))
        return self._replicas[id(stepped)][1]
