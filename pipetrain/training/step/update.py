"""Takes one batch through the pipeline's step.

`Updater.run_step` calls the step with the batch and a `BatchUpdate`. The step hands the update an
objective, a function from a batch to its losses and output. The update runs the objective and the
backward pass on each micro-batch, and then steps the optimizers.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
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
from pipetrain.torch_utils.modes import sparse_tables
from pipetrain.training.recording.recorder import LossTerm, PublishSink
from pipetrain.training.step.losses import denominator_of, is_a_sum, sum_by_name, to_scalar
from pipetrain.training.step.micro_outputs import MicroOutputs
from pipetrain.training.step.optimizer_set import (
    OptimizerSet,
    misses_overflow,
    parameters_of,
)
from pipetrain.training.step.single_sample_batch_norm import SingleSampleBatchNorm

Objective = Callable[[Batch], Outcome]
Weights = Mapping[str, float] | None


class Updater:
    """Holds what is the same for every batch: the step, the optimizers and the run's settings."""

    def __init__(self, step: Step, parts: RunParts, cuda_graphs: bool) -> None:
        plan, device, strategy = parts.plan, parts.device, parts.strategy
        self.step, self.task, self.strategy, self.settings = step, parts.task, strategy, plan.run
        self.step_methods = members_of(step, StepMethods)
        self.returned_update = self.step_methods.returns_update  # Its number from 1, or None.
        self.cuda_graphs = cuda_graphs
        self._parts, self._modules = parts, parts.attached.values()
        self._is_custom_step = plan.step.use != DEFAULT_STEP

        self.micro_batch_size = plan.loader.micro_batch_size if strategy.layout.can_cut else None
        self.single_sample_runner = SingleSampleBatchNorm(self._modules, plan, strategy) or strategy
        """Runs `forward_backward` where BatchNorm would get a micro-batch of one sample."""

        self.autocast = autocast_for(plan.run.precision, device)
        self.scaler = torch.amp.GradScaler(device.type) if plan.run.precision == "fp16" else None
        self.shares_overflow = (
            bool(self.scaler and plan.run.clip_norm) and Rule.SHARED_OVERFLOW.applies()
        )

        self.denominators = {
            name: denominator
            for name, loss in parts.losses.items()
            if (denominator := denominator_of(loss)) is not None
        }
        self.summed_losses: set[str] = set()
        """Losses with `reduction="sum"`, but not under a custom step, which may average them."""
        if not self._is_custom_step:
            self.summed_losses = {name for name, loss in parts.losses.items() if is_a_sum(loss)}
        self._records_weighted_total = Rule.TOTAL_LOSS.applies()

        self._parameters = list(nn.ModuleList(self._modules).parameters())
        self._unoptimized: list[Tensor] = []
        """Parameters in no optimizer. A custom step may update them, so each batch zeroes them."""
        if self._is_custom_step:
            optimized = set(chain.from_iterable(map(parameters_of, parts.optimizers.values())))
            self._unoptimized = [param for param in self._parameters if param not in optimized]
        self._sparse_tables = sparse_tables(self._modules)
        self._optimizer_sets: dict[tuple[str, ...] | None, OptimizerSet] = {}

    def run_step(self, batch: Batch, sink: PublishSink, training: bool) -> Any:
        """Calls the pipeline's step, records its losses and metrics, and returns its output."""
        update = BatchUpdate(self, batch, sink, training)
        sink.counted = has_real_samples = not self.strategy.is_padding(batch)
        if training:
            for parameter in self._unoptimized:
                parameter.grad = None
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()

        if self.task.settled:
            output = self.step(batch, update)
        else:
            # The first batch decides the task, which needs autograd's graph even in an evaluation.
            with torch.enable_grad(), self._checking_indices():
                output = self.step(batch, update)
            if not self.task.settled:
                self.task.settle(*update.forward_pass_of(output))
        output = output.detach() if type(output) is Tensor else nested.detached(output)
        if self.cuda_graphs:  # The graph's next replay would overwrite the output.
            output = nested.map_tensors(Tensor.clone, output)

        self._parts.loss_weights = update.weights
        if has_real_samples:
            if self.task.checks_targets:
                self.task.check_targets(batch.target)
            is_weighted = bool(update.weights) and self._records_weighted_total
            sink.recorder.record_terms(update.terms, update.term_count > 1 or is_weighted)
            if not update.has_recorded_metrics:
                sink.recorder.record_metrics(output, batch.target, batch.size)
        sink.counted = True
        return output

    def collecting(self, sink: PublishSink) -> AbstractContextManager[None]:
        """Sends whatever components publish to `sink`."""
        # If torch.compile traced the recorder, its growing lists would recompile every step.
        compiled = self.settings.compile
        return columns.collecting(torch.compiler.disable(sink.__call__) if compiled else sink)

    def _checking_indices(self) -> AbstractContextManager[Any]:
        """Not under torch.compile, which would compile twice: with the checks and without."""
        if self.settings.compile:
            return nullcontext()
        return checking_indices(self._parts.device, self._modules)

    def optimizer_set(self, names: Sequence[str] | None) -> OptimizerSet:
        """None stands for all the optimizers."""
        key = None if names is None else tuple(names)
        if key not in self._optimizer_sets:
            self._optimizer_sets[key] = self._new_optimizer_set(key)
        return self._optimizer_sets[key]

    def _new_optimizer_set(self, chosen: Sequence[str] | None) -> OptimizerSet:
        optimizers = self._parts.optimizers
        names = list(optimizers if chosen is None else chosen)
        for name in names:
            if name not in optimizers:
                hint = suggest(name, optimizers)
                raise InputError(f"step: there is no [optimizers.{name}]; {hint}")
        is_subset = len(names) < len(optimizers)
        self._parts.has_separate_objectives |= is_subset and bool(names) and self._is_custom_step
        return OptimizerSet(
            [optimizers[name] for name in names],
            others=self._parameters if is_subset or not self._is_custom_step else (),
            sparse_tables=self._sparse_tables,
            norm_column="_".join(["grad_norm", *names]) if is_subset else "grad_norm",
        )


class BatchUpdate:
    """The `update` that a step is handed. Each batch gets a new one."""

    def __init__(self, updater: Updater, batch: Batch, sink: PublishSink, training: bool) -> None:
        self._updater, self._batch, self._sink, self.training = updater, batch, sink, training
        self.split, self.index = sink.recorder.split, sink.recorder.batches
        self.terms: list[LossTerm] = []
        self.term_count = self._update_count = 0
        self.weights: list[Mapping[str, float]] = []
        self._first_passes: list[tuple[Any, Batch, ForwardResult]] = []
        """Until the task is settled: each update's output, first micro-batch and forward pass."""
        self.has_recorded_metrics = False
        """Whether the metrics have had the output already, one micro-batch at a time."""
        self._whole_batch: tuple[int, Mapping[str, Tensor | int]] | None = None
        """The whole batch's size and each loss's denominator, if the batch is split up."""

    def __call__(
        self,
        objective: Objective,
        /,
        *,
        optimizers: Sequence[str] | None = None,
        weights: Weights = None,
    ) -> Any:
        """Runs `objective` on the batch and, in training, takes one step. Returns the output."""
        updater, strategy, batch = self._updater, self._updater.strategy, self._batch
        optimizer_set = updater.optimizer_set(optimizers)
        micro_batches = strategy.micro_batches(batch, updater.micro_batch_size)
        if weights:
            self.weights.append(dict(weights))

        # Zero the gradients.
        forward, backward = partial(self._forward, objective, weights, True), None
        if self.training and optimizer_set.optimizers:
            backward = partial(self._backward, optimizer_set)
            for parameter in optimizer_set.parameters:
                parameter.grad = None
            if micro_batches[0].batch is not batch and self._whole_batch is None:
                self._whole_batch = strategy.global_denominators(batch, updater.denominators)

        # Run forward and backward on each micro-batch.
        is_step_output = updater.returned_update == self._update_count + 1
        outputs = self._micro_outputs(is_step_output) if len(micro_batches) > 1 else None
        term_count, micro_losses = 0, []
        for micro_batch in micro_batches:
            runner = strategy if micro_batch.batch.size > 1 else updater.single_sample_runner
            result = runner.forward_backward(
                micro_batch, forward, backward, optimizer_set.parameters
            )
            term_count = max(term_count, result.term_count)
            if optimizer_set.with_closure:
                micro_losses.append(result.loss.detach())
            if not updater.task.settled and micro_batch is micro_batches[0]:
                first_pass = micro_batch.batch, result
                if is_step_output:
                    updater.task.settle(micro_batch.batch, result.output, result.losses, objective)
            if outputs is not None:
                if micro_batch.counted or micro_batch is micro_batches[0]:
                    outputs.add(result.output, micro_batch.batch)
                del result  # Or it would take up memory all through the next micro-batch.
        self.term_count += term_count
        self._update_count += 1

        # Step the optimizers.
        if backward is not None:
            step = partial(self._step_optimizers, optimizer_set)
            strategy.step_optimizers(step, self._update_count)
            if optimizer_set.with_closure:
                closure = partial(self._closure, objective, weights, micro_batches, optimizer_set)
                loss = self._global_loss(micro_losses)
                step = partial(optimizer_set.step_with_closure, loss, closure)
                strategy.step_optimizers(step, self._update_count)

        self.has_recorded_metrics = outputs is not None and is_step_output and outputs.has_scored
        output = result.output if outputs is None else outputs.result()
        if not updater.task.settled:
            self._first_passes.append((output, *first_pass))
        return output

    def _forward(
        self, objective: Objective, weights: Weights, is_recorded: bool, micro_batch: MicroBatch
    ) -> ForwardResult:
        """Calls the objective, records each of its losses, and adds up the loss to minimise."""
        updater, sink, (_, target, size) = self._updater, self._sink, micro_batch.batch
        added: list[tuple[str, Tensor]] = []  # What the objective passes to `pipetrain.add_loss`.
        is_recorded, was_counted = is_recorded and micro_batch.counted, sink.counted
        # The sink attributes whatever the objective publishes to this micro-batch.
        sink.counted, sink.size, sink.added_losses = is_recorded, size, added
        with updater.autocast:
            losses, output = objective(micro_batch.batch)
        sink.counted, sink.size, sink.added_losses = was_counted, None, None
        if not updater.task.settled:
            keep_gradients(output)

        total = None
        for name, loss in (*losses.items(), *sum_by_name(added)) if added else losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                loss = to_scalar(name, loss)
            if name in updater.summed_losses and micro_batch.batch is not self._batch:
                # Micro-batches are averaged below, so scale this sum up to the whole batch.
                loss = loss * (updater.strategy.global_denominators(self._batch, {})[0] / size)
            denominator = None if target is None else updater.denominators.get(name)
            count = size if denominator is None else denominator(target)
            if denominator is not None:
                # A mean over no targets is NaN, yet it only means that there is nothing to learn.
                loss = _zero_unless(count > 0, loss)
            factor = None if weights is None else weights.get(name)
            if is_recorded:
                # The next replay of a CUDA graph overwrites a loss that the model itself made.
                value = loss.detach().clone() if updater.cuda_graphs else loss.detach()
                sink.recorder.record(f"loss_{name}", value, count, "loss")
                denominator_key = None if denominator is None else f"{name} {self._update_count}"
                self.terms.append(LossTerm(value, factor, count, denominator_key))
            if self._whole_batch is not None:
                # This micro-batch's share of the whole batch's mean.
                batch_size, batch_counts = self._whole_batch
                whole = batch_counts.get(name, batch_size)
                loss = loss * (count / (whole + (whole == 0)) * micro_batch.gradient_scale)
            if factor is not None:
                loss = loss * factor
            total = loss if total is None else total + loss
        if total is None:
            if self.training:
                raise InputError("step: its objective gave no loss")
            total = torch.zeros(())  # Some models, such as detectors, have none in evaluation.
        return ForwardResult(total, output, losses, len(losses) + len(added))

    def _backward(self, optimizer_set: OptimizerSet, loss: Tensor) -> None:
        if (scaler := self._updater.scaler) is not None:
            loss = scaler.scale(loss)
        if optimizer_set.others or not loss.requires_grad:
            optimizer_set.backward(loss)
        else:
            loss.backward()

    def _step_optimizers(self, optimizer_set: OptimizerSet) -> None:
        """Unscales and clips the gradients, and steps the optimizers that need no closure."""
        scaler, clip_norm = self._updater.scaler, self._updater.settings.clip_norm
        for table in optimizer_set.to_densify:
            table.grad = None if table.grad is None else table.grad.to_dense()
        if self._updater.shares_overflow and len(optimizer_set.optimizers) > 1:
            optimizer_set.share_overflow()
        optimizers = optimizer_set.without_closure
        if scaler is not None:
            optimizers = optimizer_set.unscale(scaler)
        if clip_norm is not None:
            norm = optimizer_set.clip(clip_norm)
            weight: Tensor | int = self._batch.size
            if scaler is not None:  # A step that overflowed is skipped, and has no norm.
                norm, weight = norm.nan_to_num(0, 0), norm.isfinite() * weight
            if self._sink.counted:
                self._sink.recorder.record(optimizer_set.norm_column, norm, weight, "mean")
        for optimizer in optimizers:
            if scaler is None:
                compat.step_optimizer(optimizer)
            elif not misses_overflow(optimizer):
                scaler.step(optimizer)
        if scaler is not None and optimizers:
            scaler.update()

    def _closure(
        self,
        objective: Objective,
        weights: Weights,
        micro_batches: list[MicroBatch],
        optimizer_set: OptimizerSet,
    ) -> Tensor:
        """For an optimizer such as L-BFGS. Only the first forward pass is recorded."""
        forward = partial(self._forward, objective, weights, False)
        backward = partial(self._backward, optimizer_set)
        for parameter in optimizer_set.parameters:
            parameter.grad = None
        runner = self._updater.single_sample_runner
        with torch.enable_grad(), self._updater.collecting(self._sink):
            passes = (
                runner.forward_backward(micro_batch, forward, backward, optimizer_set.parameters)
                for micro_batch in micro_batches
            )
            return self._global_loss([result.loss.detach() for result in passes])

    def _global_loss(self, micro_losses: list[Tensor]) -> Tensor:
        """The mean over all ranks, so that all take the same steps in a line search."""
        losses = self._updater.strategy.all_gather(sum(map(float, micro_losses)))
        return torch.tensor(sum(losses) / len(losses), dtype=torch.float64)

    def forward_pass_of(self, output: Any) -> tuple[Batch, Any, Mapping[str, Tensor]]:
        """The samples, output and losses of the forward pass that the step's output came from."""
        for returned, batch, result in self._first_passes:
            if returned is output:
                return batch, result.output, result.losses
        losses = (loss for *_, result in self._first_passes for loss in result.losses.values())
        return self._batch, output, {str(index): loss for index, loss in enumerate(losses)}

    def _micro_outputs(self, is_step_output: bool) -> MicroOutputs:
        layout = self._updater.strategy.layout
        if self._updater.returned_update is None:
            return MicroOutputs(layout, None)  # The step may need all of the output.
        is_scored = is_step_output and self._sink.counted
        return MicroOutputs(
            layout, self._sink.recorder.record_metrics if is_scored else lambda *_: None
        )


def _zero_unless(condition: Tensor | bool, loss: Tensor) -> Tensor:
    """`torch.where` alone would copy a condition from the CPU to the device, and wait."""
    if not isinstance(condition, Tensor) or (condition.is_cpu and not loss.is_cpu):
        if condition:
            return loss
        condition = torch.zeros_like(loss, dtype=torch.bool)
    return torch.where(condition, loss, 0.0)
