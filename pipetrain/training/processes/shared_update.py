"""Updates over several processes, through DistributedDataParallel."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipetrain.api.data import Batch
from pipetrain.training import randomness
from pipetrain.training.processes.sync_batch_norm import synchronise
from pipetrain.training.processes.world import Share, cut_batch
from pipetrain.training.recorder import Recorder
from pipetrain.training.update import Measured, Objective, Stepped, Updater
from pipetrain.training.view import Facts

_BUCKETS, _USUAL_BUCKET_MB = 32, 25


class _Everything(nn.Module):
    """To DistributedDataParallel a whole objective is one forward pass, whatever it calls."""

    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        super().__init__()
        self.parts = nn.ModuleList(modules)
        # Unless some parameter goes unused, torch warns that looking for such is a waste.
        self.unused = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, measure: Callable[[], Tensor]) -> Tensor:
        return measure()


def _bucket_mb(parameters: Iterable[Tensor]) -> float:
    """A small model in one bucket would send nothing until its backward pass had ended."""
    return min(sum(each.nbytes for each in parameters) / 2**20 / _BUCKETS, _USUAL_BUCKET_MB)


class SharedUpdater(Updater):
    """Each process's part of a batch is weighted like a micro-batch, so uneven parts are exact."""

    _batch: Share

    def __init__(self, step: Any, facts: Facts) -> None:
        super().__init__(step, facts)
        self._facts, self._world = facts, facts.world
        modules = [*facts.models.values(), *facts.losses.values()]
        self._everything = _Everything(
            [each for each in modules if isinstance(each, nn.Module)], facts.device
        )
        self._norms = synchronise(self._everything) if facts.plan.run.sync_batch_norm else []
        self._replicated: dict[int, tuple[list[bool], DistributedDataParallel]] = {}
        self._wholes: dict[str, Tensor] = {}
        self._stand_ins: list[Batch] = []

    def align(self) -> None:
        for tensor in (*self._everything.parameters(), *self._everything.buffers()):
            dist.broadcast(tensor.data, 0)

    def process(self, batch: Batch, recorder: Recorder) -> Any:
        assert isinstance(batch, Share)
        facts = self._facts
        # Draws differ by process, and no process has generators that a checkpoint must fetch.
        place = (facts.progress.step if recorder.training else recorder.split, recorder.batches)
        randomness.seed_globals(
            randomness.derive(facts.plan.run.seed, *place, self._world.rank), facts.device
        )
        self._wholes = {}
        for name, denominator in self._denominators.items() if batch.target is not None else ():
            own = torch.as_tensor(denominator(batch.target), device=facts.device).float()
            self._wholes[name] = own * (not batch.stand_in)
            dist.all_reduce(self._wholes[name])
        recorder.muted = batch.stand_in
        output = super().process(batch, recorder)
        recorder.muted = False
        return output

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

    def _whole_total(self) -> Tensor:
        return super()._whole_total() * (self._batch.whole / self._world.size / self._batch.size)

    def _pass(
        self,
        objective: Objective,
        part: Batch,
        weights: Mapping[str, float] | None,
        stepped: Stepped | None,
    ) -> Measured:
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
        replicated = None if stepped is None else self._replicate(stepped)
        if stepped is None or replicated is None:
            measure()
        else:
            with nullcontext() if part is self._last_part else replicated.no_sync():
                self._backward(replicated(measure), stepped)
        self._recorder.muted = self._batch.stand_in
        return results[0]

    def _replicate(self, stepped: Stepped) -> DistributedDataParallel | None:
        """One for each set of optimizers, made anew whenever layers freeze or thaw."""
        trainable = [parameter.requires_grad for parameter in stepped.parameters]
        if not any(trainable):
            return None
        if self._replicated.get(id(stepped), (None,))[0] != trainable:
            self._replicated.pop(id(stepped), None)
            own = {*stepped.parameters, self._everything.unused}
            others = [p for p in self._everything.parameters() if p.requires_grad and p not in own]
            for parameter in others:
                parameter.requires_grad_(False)
            # Looking for unused parameters also fixes the order in which gradients are added up,
            # which would otherwise change after the first step, and so differ after a resume.
            replicated = DistributedDataParallel(
                self._everything, find_unused_parameters=True, bucket_cap_mb=_bucket_mb(own)
            )
            for parameter in others:
                parameter.requires_grad_(True)
            self._replicated[id(stepped)] = trainable, replicated
        return self._replicated[id(stepped)][1]
