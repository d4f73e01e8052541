"""Minimises a step's objectives: micro-batches, precision, clipping and the optimizers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipetrain.api import columns
from pipetrain.api.columns import Kind
from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError, suggest
from pipetrain.api.protocols import Outcome, Step
from pipetrain.training import cuda, nested
from pipetrain.training.losses import denominator_of, one_number, summed
from pipetrain.training.optimizers import parameters_of, step_optimizer
from pipetrain.training.processes.world import Share, cut_batch
from pipetrain.training.recorder import Recorder
from pipetrain.training.view import Facts

Objective = Callable[[Batch], Outcome]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Stepped:
    """The optimizers that one update steps."""

    optimizers: list[Optimizer]
    parameters: list[Tensor]
    partial: bool
    """Other optimizers have parameters too, and those must get no gradient from this update."""
    norm_column: str


class Measured(NamedTuple):
    total: Tensor
    """In training, a micro-batch's share of the whole batch's weighted loss."""
    output: Any
    terms: int


class _Term(NamedTuple):
    """One loss of one micro-batch, kept in case `loss_total` is recorded."""

    loss: Tensor
    factor: float
    weight: Tensor | int
    mean: str | None
    """Which mean it is part of, if that is not one over the batch's samples."""


class Updater:
    """Takes a batch through the step, and is the `Update` that the step calls."""

    def __init__(self, step: Step, facts: Facts) -> None:
        settings, device, losses = facts.plan.run, facts.device, facts.losses
        self.always_total = False
        """Record `loss_total` even if there is one term, because something monitors it."""
        self.scaler = torch.amp.GradScaler(device.type) if settings.precision == "fp16" else None
        self._step = step
        self._optimizers = facts.optimizers
        stated = {name: denominator_of(loss) for name, loss in losses.items()}
        self._denominators = {name: each for name, each in stated.items() if each is not None}
        self._compiled = settings.compile
        self._graphs = settings.compile and cuda.suits_graphs(facts)
        self._clip_norm = settings.clip_norm
        self._micro_batch_size = facts.plan.loader.micro_batch_size
        dtype = _DTYPES.get(settings.precision)
        self._precision = torch.autocast(device.type, dtype) if dtype else nullcontext()
        self._stepped: dict[tuple[str, ...] | None, Stepped] = {}
        self._added: list[tuple[str, Tensor]] | None = None
        self._part_size = 1

    def process(self, batch: Batch, recorder: Recorder) -> Any:
        """Train on the batch or evaluate it, as the recorder says."""
        self._batch, self._recorder, self._part_size = batch, recorder, batch.size
        self._terms: list[_Term] = []
        self._term_count = self._updates = 0
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        output = nested.map_tensors(Tensor.detach, self._step(batch, self))
        if self._graphs:
            output = nested.map_tensors(Tensor.clone, output)
        if has_total := self._term_count > 1 or self.always_total:
            recorder.ask_for_total()
        # Another process may have a term that this one has not.
        if has_total or isinstance(batch, Share):
            for loss, factor, weight, mean in self._terms:
                recorder.note_term((loss * factor).detach(), weight, mean)
        recorder.measure(output, batch.target, batch.size)
        return output

    def align(self) -> None:
        """Make every process's copy of the models the same. One process has nothing to do."""

    def release(self) -> None:
        """Leave the models fit for use outside the run."""

    def collecting(self, recorder: Recorder) -> AbstractContextManager[None]:
        """Inside this block, `pipetrain.publish`, `add_loss` and `timed` reach the recorder."""
        sink = partial(self._publish, recorder)
        # Traced, its growing lists would have the model compiled again at every step.
        return columns.collecting(torch.compiler.disable(sink) if self._compiled else sink)

    def _publish(self, recorder: Recorder, name: str, value: Tensor | float, kind: Kind) -> None:
        if kind != "loss":
            recorder.publish(name, value, self._part_size, kind)
        elif self._added is not None:
            if name == "total" or not isinstance(value, Tensor):
                raise ValueError('add_loss takes a tensor, under any name but "total"')
            self._added.append((name, value))

    def __call__(
        self,
        objective: Objective,
        /,
        *,
        optimizers: Sequence[str] | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> Any:
        stepped = self._choose(optimizers)
        training = self._recorder.training and bool(stepped.optimizers)
        if training:
            for parameter in stepped.parameters:
                parameter.grad = None
        parts = self._micro_batches()
        outputs, most_terms = [], 0
        for part in parts:
            _, output, terms = self._pass(objective, part, weights, stepped if training else None)
            outputs.append(output)
            most_terms = max(most_terms, terms)
        self._term_count += most_terms
        self._updates += 1
        if training:
            self._apply(stepped)
        return output if len(parts) == 1 else self._joined(outputs, parts)

    def _joined(self, outputs: list[Any], parts: list[Batch]) -> Any:
        outputs = nested.map_tensors(Tensor.detach, outputs)
        return nested.join(outputs, [part.size for part in parts])

    def _micro_batches(self) -> list[Batch]:
        batch, most = self._batch, self._micro_batch_size
        if most is None or batch.size <= most:
            return [batch]
        return [
            cut_batch(batch, start, min(start + most, batch.size))
            for start in range(0, batch.size, most)
        ]

    def _pass(
        self,
        objective: Objective,
        part: Batch,
        weights: Mapping[str, float] | None,
        stepped: Stepped | None,
    ) -> Measured:
        measured = self._measure(objective, part, weights)
        if stepped is not None:
            self._backward(measured.total, stepped)
        return measured

    def _measure(
        self, objective: Objective, part: Batch, weights: Mapping[str, float] | None
    ) -> Measured:
        batch, recorder = self._batch, self._recorder
        added: list[tuple[str, Tensor]] = []
        self._added, self._part_size = added, part.size
        with self._precision:
            losses, output = objective(part)
        self._added, self._part_size = None, batch.size
        total = None
        for name, loss in (*losses.items(), *summed(added)) if added else losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                loss = one_number(name, loss)
            denominator = None if part.target is None else self._denominators.get(name)
            weight = part.size if denominator is None else denominator(part.target)
            if denominator is not None:
                # A mean over no targets is NaN, yet it only means that there is nothing to learn.
                loss = torch.where(torch.as_tensor(weight) > 0, loss, 0.0)
            value, factor = loss.detach(), 1 if weights is None else weights.get(name, 1)
            if not recorder.muted:
                recorder.note(f"loss_{name}", value, weight, "loss")
                mean = None if denominator is None else f"{name} {self._updates}"
                self._terms.append(_Term(value, factor, weight, mean))
            if part is not batch and recorder.training:
                loss = loss * self._share(name, weight, part)
            if weights is not None and name in weights:
                loss = loss * factor
            total = loss if total is None else total + loss
        if total is None:
            raise InputError("step: its objective gave no loss")
        return Measured(total, output, len(losses) + len(added))

    def _share(self, loss: str, weight: Tensor | int, part: Batch) -> Tensor | float:
        """How much of the whole batch's mean this part's mean is."""
        batch = self._batch
        denominator = None if batch.target is None else self._denominators.get(loss)
        whole = batch.size if denominator is None else denominator(batch.target)
        return weight / (whole + (whole == 0))

    def _backward(self, total: Tensor, stepped: Stepped) -> None:
        if self.scaler is not None:
            total = self.scaler.scale(total)
        if stepped.partial or not total.requires_grad:
            trainable = [parameter for parameter in stepped.parameters if parameter.requires_grad]
            if trainable:
                total.backward(inputs=trainable)
        else:
            total.backward()

    def _apply(self, stepped: Stepped) -> None:
        scaler = self.scaler
        optimizers = stepped.optimizers
        if scaler is not None:
            optimizers = [each for each in optimizers if _has_gradient(each)]
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if self._clip_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(stepped.parameters, self._clip_norm)
            self._recorder.note(stepped.norm_column, norm, self._batch.size, "mean")
        for optimizer in optimizers:
            step_optimizer(optimizer) if scaler is None else scaler.step(optimizer)
        if scaler is not None and optimizers:
            scaler.update()

    def _choose(self, names: Sequence[str] | None) -> Stepped:
        key = None if names is None else tuple(names)
        if key not in self._stepped:
            chosen = list(self._optimizers) if key is None else list(key)
            for name in chosen:
                if name not in self._optimizers:
                    hint = suggest(name, self._optimizers)
                    raise InputError(f"step: there is no [optimizers.{name}]; {hint}")
            optimizers = [self._optimizers[name] for name in chosen]
            parameters = dict.fromkeys(each for one in optimizers for each in parameters_of(one))
            some = len(chosen) < len(self._optimizers)
            column = "_".join(["grad_norm", *chosen]) if some else "grad_norm"
            self._stepped[key] = Stepped(optimizers, list(parameters), some, column)
        return self._stepped[key]


def _has_gradient(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))
