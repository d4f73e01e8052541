"""Updates over several processes, through DistributedDataParallel."""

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
    _place: tuple[int | str, ...]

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
        tensors = dict([*self._modules.named_parameters(), *self._modules.named_buffers()])
        self._shapeless = any(map(is_lazy, tensors.values()))
        if self._shapeless:
            return
        # A cache may have grown to another size in each process, and is then its own affair.
        own = {name: each.shape for name, each in tensors.items() if each.layout == torch.strided}
        everyone = self._world.gather(own)
        for name, shape in everyone[0].items():
            if all(shapes.get(name) == shape for shapes in everyone):
                dist.broadcast(tensors[name].data, 0)
        if self._facts.plan.run.sync_batch_norm and not self._norms:
            self._norms = synchronise(self._modules)

    def release(self) -> None:
        self._replicas.clear()
        while self._norms:
            self._norms.pop().remove()

    def process(self, batch: Batch, recorder: Recorder) -> Any:
        assert isinstance(batch, Share)
        facts = self._facts
        step = facts.progress.step if recorder.training else recorder.split
        self._place = (facts.plan.run.seed, step, recorder.batches)
        if not self._shapeless:
            self._seed_apart()
        self._wholes = self._whole_denominators(batch) if recorder.training else {}
        recorder.muted = batch.stand_in
        output = super().process(batch, recorder)
        recorder.muted = False
        self._seed_alike("schedules")
        return output

    def _seed_apart(self, *purpose: int) -> None:
        """Noise differs by process. Python's `random` does not, so a step can decide by it.

        Seeds follow from the place in the run, so a checkpoint need fetch no process's generators.
        """
        own = randomness.derive(*self._place, self._world.rank, *purpose)
        common = randomness.derive(*self._place, "python", *purpose)
        randomness.seed_globals(own, self._facts.device, python_seed=common)

    def _seed_alike(self, *purpose: int | str) -> None:
        """For whatever changes the weights, which must stay the same everywhere."""
        randomness.seed_globals(randomness.derive(*self._place, *purpose), self._facts.device)

    def _apply(self, stepped: Stepped) -> None:
        self._seed_alike("optimizers", self._updates)
        self._world.counted_once(super()._apply)(stepped)
        self._seed_apart(self._updates)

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
        most = self._micro_batch_size or batch.largest
        starts = range(0, batch.largest, most)
        own = [] if batch.stand_in else [start for start in starts if start < batch.size]
        parts = [cut_batch(batch, start, min(start + most, batch.size)) for start in own]
        # Two samples if there are two, since BatchNorm refuses to train on one.
        spare = min(2, batch.size)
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
        frozen = [each for each in stepped.parameters if not each.requires_grad] if stepped else []

        def measure() -> Tensor:
            start = perf_counter()
            results.append(self._measure(objective, part, weights))
            self._recorder.note_own_time(perf_counter() - start)
            if any(parameter.requires_grad for parameter in frozen):
                raise InputError(
                    "step: its objective or a model turned requires_grad on. With several "
                    "processes, do that before calling update, or in a schedule."
                )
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
        self._seed_apart()

    def _replica(self, stepped: Stepped) -> Replica | None:
        """One for each set of optimizers, made anew whenever layers freeze or thaw."""
        trainable = [parameter.requires_grad for parameter in stepped.parameters]
        if not any(trainable):
            return None
        if self._replicas.get(id(stepped), (None,))[0] != trainable:
            self._replicas.pop(id(stepped), None)
            self._replicas[id(stepped)] = trainable, Replica(self._modules, set(stepped.parameters))
        return self._replicas[id(stepped)][1]
