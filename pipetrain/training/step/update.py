"""Takes one batch through the step: micro-batches, precision, clipping and the optimizers."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.errors import InputError, suggest
from pipetrain.api.members import members_of
from pipetrain.api.protocols import Outcome, Step, StepMethods
from pipetrain.api.reading import Rule
from pipetrain.build.current_task import keep_gradients
from pipetrain.build.parts import RunParts
from pipetrain.distributed.strategy import ForwardResult, MicroBatch
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.torch_utils import compat, nested
from pipetrain.torch_utils.float32_losses import autocast_for
from pipetrain.torch_utils.index_checks import checking_indices
from pipetrain.training.recording.recorder import LossTerm, Recorder
from pipetrain.training.step.losses import denominator_of, is_a_sum, one_number, summed
from pipetrain.training.step.micro_outputs import MicroOutputs
from pipetrain.training.step.optimizer_set import (
    OptimizerSet,
    misses_overflow,
    parameters_of,
    sparse_tables,
)
from pipetrain.training.step.single_sample_batch_norm import SingleSampleBatchNorm

Objective = Callable[[Batch], Outcome]
Weights = Mapping[str, float] | None


@dataclass(eq=False)
class PublishSink:
    """Receives `pipetrain.publish`, `add_loss` and `timed` during one pass over a split.

    Those functions are not told which micro-batch is running, so that is kept here.
    """

    recorder: Recorder
    counted: bool = True
    """False while a rank runs padding, whose values are dropped."""
    size: int | None = None
    """Of the micro-batch in hand; None outside an objective."""
    added_losses: list[tuple[str, Tensor]] | None = None

    def __call__(self, name: str, value: Tensor | float, kind: columns.Kind) -> None:
        if kind != "loss":
            if self.counted or kind == "time":
                self.recorder.publish(name, value, self.size, kind)
        elif self.added_losses is not None:
            if name == "total" or not isinstance(value, Tensor):
                raise ValueError('add_loss takes a tensor, under any name but "total"')
            self.added_losses.append((name, value))


class Updater:
    """Holds what is the same for every batch: the step, the optimizers and the run's settings."""

    def __init__(self, step: Step, parts: RunParts, cuda_graphs: bool) -> None:
        plan, device, strategy = parts.plan, parts.device, parts.strategy
        modules, losses, optimizers = parts.attached.values(), parts.losses, parts.optimizers
        self.step, self.task, self.strategy, self._parts = step, parts.task, strategy, parts
        self.step_methods = members_of(step, StepMethods)
        self.returns_update = self.step_methods.returns_update
        self.settings, self._modules, self._device = plan.run, modules, device
        self.micro_batch_size = plan.loader.micro_batch_size if strategy.layout.can_cut else None
        self.autocast = autocast_for(plan.run.precision, device)
        self.scaler = torch.amp.GradScaler(device.type) if plan.run.precision == "fp16" else None
        stated = {name: denominator_of(loss) for name, loss in losses.items()}
        self.denominators = {name: each for name, each in stated.items() if each is not None}
        self._parameters = list(nn.ModuleList(modules).parameters())
        self._is_own_step = plan.step.use != DEFAULT_STEP
        # A step of the user's may well divide a sum by the batch's size itself.
        self.sums = set() if self._is_own_step else {it for it in losses if is_a_sum(losses[it])}
        # It may also move parameters by hand, so under it they get each batch's gradient.
        held = {each for optimizer in optimizers.values() for each in parameters_of(optimizer)}
        self._by_hand = [it for it in self._parameters if self._is_own_step and it not in held]
        lone = SingleSampleBatchNorm(modules, plan, strategy)
        self.lone_samples = lone or strategy
        """Runs a part as the strategy does, and sees to BatchNorm if that has one sample."""
        self._optimizers, self.cuda_graphs = optimizers, cuda_graphs
        self._sparse_tables = sparse_tables(modules)
        self._sets: dict[tuple[str, ...] | None, OptimizerSet] = {}
        self._totals_a_weighted_loss = Rule.TOTAL_LOSS.applies()
        self.shares_overflow = (
            bool(self.scaler and plan.run.clip_norm) and Rule.SHARED_OVERFLOW.applies()
        )

    def collecting(self, sink: PublishSink) -> AbstractContextManager[None]:
        # Traced, the recorder's growing lists would have the model compiled again at every step.
        compiled = self.settings.compile
        return columns.collecting(torch.compiler.disable(sink.__call__) if compiled else sink)

    def run_step(self, batch: Batch, sink: PublishSink, training: bool) -> Any:
        """Call the pipeline's step, record its losses and metrics, and give its output."""
        update = BatchUpdate(self, batch, sink, training)
        sink.counted = counted = not self.strategy.is_padding(batch)
        for parameter in self._by_hand if training else ():
            parameter.grad = None
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if self.task.settled:
            output = self.step(batch, update)
        else:
            # The task reads autograd's graph, so even an evaluation needs one for this batch.
            with torch.enable_grad(), self._checking_indices():
                output = self.step(batch, update)
            if not self.task.settled:
                self.task.settle(*update.behind(output))
        output = output.detach() if type(output) is Tensor else nested.detached(output)
        if self.cuda_graphs:
            output = nested.map_tensors(Tensor.clone, output)
        self._parts.loss_weights = update.weights
        if counted:
            if self.task.is_watching:
                self.task.watch(batch.target)
            is_weighted = bool(update.weights) and self._totals_a_weighted_loss
            sink.recorder.record_terms(update.terms, update.term_count > 1 or is_weighted)
            if not update.scored:
                sink.recorder.record_metrics(output, batch.target, batch.size)
        sink.counted = True
        return output

    def _checking_indices(self) -> AbstractContextManager[Any]:
        """A compiled model would be compiled twice, with the checks and without."""
        modules, device = self._modules, self._device
        return nullcontext() if self.settings.compile else checking_indices(device, modules)

    def optimizer_set(self, names: Sequence[str] | None) -> OptimizerSet:
        key = None if names is None else tuple(names)
        if key not in self._sets:
            chosen = list(self._optimizers) if key is None else list(key)
            for name in chosen:
                if name not in self._optimizers:
                    hint = suggest(name, self._optimizers)
                    raise InputError(f"step: there is no [optimizers.{name}]; {hint}")
            some = len(chosen) < len(self._optimizers)
            self._parts.has_separate_objectives |= some and bool(chosen) and self._is_own_step
            self._sets[key] = OptimizerSet(
                [self._optimizers[name] for name in chosen],
                others=self._parameters if some or not self._is_own_step else (),
                sparse_tables=self._sparse_tables,
                norm_column="_".join(["grad_norm", *chosen]) if some else "grad_norm",
            )
        return self._sets[key]


class BatchUpdate:
    """The `update` that a step is handed. Each batch gets a new one."""

    def __init__(self, updater: Updater, batch: Batch, sink: PublishSink, training: bool) -> None:
        self._updater, self._batch, self._sink, self.training = updater, batch, sink, training
        self.split, self.index = sink.recorder.split, sink.recorder.batches
        self.terms: list[LossTerm] = []
        self.term_count = self._calls = 0
        self.weights: list[Mapping[str, float]] = []
        self._firsts: list[tuple[Any, Batch, ForwardResult]] = []
        """Until the task is settled: what each call returned, and its first micro-batch."""
        self.scored = False
        """Whether the metrics have had the output already, part by part."""
        self._denominators: tuple[int, Mapping[str, Tensor | int]] | None = None
        """Of the whole batch, if it is trained on in parts."""

    def __call__(
        self,
        objective: Objective,
        /,
        *,
        optimizers: Sequence[str] | None = None,
        weights: Weights = None,
    ) -> Any:
        updater, strategy, batch = self._updater, self._updater.strategy, self._batch
        chosen = updater.optimizer_set(optimizers)
        if weights:
            self.weights.append(dict(weights))
        parts = strategy.micro_batches(batch, updater.micro_batch_size)
        forward, backward = partial(self._forward, objective, weights, True), None
        if self.training and chosen.optimizers:
            backward = partial(self._backward, chosen)
            for parameter in chosen.parameters:
                parameter.grad = None
            if parts[0].batch is not batch and self._denominators is None:
                self._denominators = strategy.global_denominators(batch, updater.denominators)

        is_returned = updater.returns_update == self._calls + 1
        outputs = self._micro_outputs(is_returned) if len(parts) > 1 else None
        most_terms, shares = 0, []
        for part in parts:
            runner = strategy if part.batch.size > 1 else updater.lone_samples
            result = runner.forward_backward(part, forward, backward, chosen.parameters)
            if chosen.with_closure:
                shares.append(result.loss.detach())
            most_terms = max(most_terms, result.term_count)
            if not updater.task.settled and part is parts[0]:
                first = part.batch, result
                if is_returned:
                    updater.task.settle(part.batch, result.output, result.losses, objective)
            if outputs is not None:
                if part.counted or part is parts[0]:
                    outputs.add(result.output, part.batch)
                del result  # Or it would take up memory all through the next part.
        self.term_count += most_terms
        self._calls += 1
        if backward is not None:
            strategy.step_optimizers(partial(self._step_optimizers, chosen), self._calls)
            if chosen.with_closure:
                again = partial(self._again, objective, weights, parts, chosen)
                step = partial(chosen.step_with_closure, self._whole_loss(shares), again)
                strategy.step_optimizers(step, self._calls)
        self.scored = outputs is not None and is_returned and outputs.scored
        returned = result.output if outputs is None else outputs.result()
        if not updater.task.settled:
            self._firsts.append((returned, *first))
        return returned

    def behind(self, output: Any) -> tuple[Batch, Any, Mapping[str, Tensor]]:
        """The samples, output and losses of the forward pass that the step's output came from."""
        for returned, batch, result in self._firsts:
            if returned is output:
                return batch, result.output, result.losses
        losses = (loss for *_, result in self._firsts for loss in result.losses.values())
        return self._batch, output, {str(at): loss for at, loss in enumerate(losses)}

    def _micro_outputs(self, is_returned: bool) -> MicroOutputs:
        layout = self._updater.strategy.layout
        if self._updater.returns_update is None:
            return MicroOutputs(layout, None)  # The step may need all of the output.
        is_scored = is_returned and self._sink.counted
        return MicroOutputs(layout, self._sink.recorder.record_metrics if is_scored else _drop)

    def _forward(
        self, objective: Objective, weights: Weights, is_recorded: bool, part: MicroBatch
    ) -> ForwardResult:
        """Record each of the objective's losses, and add them up as they are to be minimised."""
        updater, sink, (_, target, size) = self._updater, self._sink, part.batch
        added: list[tuple[str, Tensor]] = []
        is_recorded, counted = is_recorded and part.counted, sink.counted
        sink.counted, sink.size, sink.added_losses = is_recorded, size, added
        with updater.autocast:
            losses, output = objective(part.batch)
        sink.counted, sink.size, sink.added_losses = counted, None, None
        if not updater.task.settled:
            keep_gradients(output)

        total = None
        for name, loss in (*losses.items(), *summed(added)) if added else losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                loss = one_number(name, loss)
            if name in updater.sums and part.batch is not self._batch:
                # From here on parts are averaged, so each must stand for the whole batch.
                loss = loss * (updater.strategy.global_denominators(self._batch, {})[0] / size)
            denominator = None if target is None else updater.denominators.get(name)
            weight = size if denominator is None else denominator(target)
            if denominator is not None:
                # A mean over no targets is NaN, yet it only means that there is nothing to learn.
                loss = _zero_unless(weight > 0, loss)
            factor = None if weights is None else weights.get(name)
            if is_recorded:
                # The next replay of a CUDA graph overwrites a loss that the model itself made.
                value = loss.detach().clone() if updater.cuda_graphs else loss.detach()
                sink.recorder.record(f"loss_{name}", value, weight, "loss")
                denominator_key = None if denominator is None else f"{name} {self._calls}"
                self.terms.append(LossTerm(value, factor, weight, denominator_key))
            if self._denominators is not None:
                # This part's share of the whole batch's mean.
                whole = self._denominators[1].get(name, self._denominators[0])
                loss = loss * (weight / (whole + (whole == 0)) * part.gradient_scale)
            if factor is not None:
                loss = loss * factor
            total = loss if total is None else total + loss
        if total is None:
            if self.training:
                raise InputError("step: its objective gave no loss")
            total = torch.zeros(())  # Some models, such as detectors, have none in evaluation.
        return ForwardResult(total, output, losses, len(losses) + len(added))

    def _backward(self, chosen: OptimizerSet, loss: Tensor) -> None:
        if (scaler := self._updater.scaler) is not None:
            loss = scaler.scale(loss)
        if chosen.others or not loss.requires_grad:
            chosen.backward(loss)
        else:
            loss.backward()

    def _step_optimizers(self, chosen: OptimizerSet) -> None:
        scaler, clip_norm = self._updater.scaler, self._updater.settings.clip_norm
        for table in chosen.to_densify:
            table.grad = None if table.grad is None else table.grad.to_dense()
        if self._updater.shares_overflow and len(chosen.optimizers) > 1:
            chosen.share_overflow()
        optimizers = chosen.without_closure if scaler is None else chosen.unscale(scaler)
        if clip_norm is not None:
            norm = chosen.clip(clip_norm)
            weight: Tensor | int = self._batch.size
            if scaler is not None:  # A step that overflowed is skipped, and has no norm.
                norm, weight = norm.nan_to_num(0, 0), norm.isfinite() * weight
            if self._sink.counted:
                self._sink.recorder.record(chosen.norm_column, norm, weight, "mean")
        for optimizer in optimizers:
            if scaler is None:
                compat.step_optimizer(optimizer)
            elif not misses_overflow(optimizer):
                scaler.step(optimizer)
        if scaler is not None and optimizers:
            scaler.update()

    def _again(
        self, objective: Objective, weights: Weights, parts: list[MicroBatch], chosen: OptimizerSet
    ) -> Tensor:
        """An optimizer's closure. The row has the batch's first pass, so this records nothing."""
        forward = partial(self._forward, objective, weights, False)
        backward = partial(self._backward, chosen)
        for parameter in chosen.parameters:
            parameter.grad = None
        run = self._updater.lone_samples.forward_backward
        with torch.enable_grad(), self._updater.collecting(self._sink):
            passes = (run(part, forward, backward, chosen.parameters) for part in parts)
            return self._whole_loss([result.loss.detach() for result in passes])

    def _whole_loss(self, shares: list[Tensor]) -> Tensor:
        """The same on every rank, so that all take the same steps of a line search."""
        ranks = self._updater.strategy.all_gather(sum(map(float, shares)))
        return torch.tensor(sum(ranks) / len(ranks), dtype=torch.float64)


def _zero_unless(counts: Tensor | bool, loss: Tensor) -> Tensor:
    """Given a condition that lies on the CPU, `where` would copy it to the device, and wait."""
    if not isinstance(counts, Tensor) or (counts.is_cpu and not loss.is_cpu):
        if counts:
            return loss
        counts = torch.zeros_like(loss, dtype=torch.bool)
    return torch.where(counts, loss, 0.0)


def _drop(output: Any, target: Any, size: int) -> None:
    pass
