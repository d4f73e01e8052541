"""A training batch's update, automatic or manual, and the schedulers, as Lightning runs them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import pipetrain
from pipetrain import InputError, RunView
from pipetrain_lightning.hooks import overrides_hook
from pipetrain_lightning.trainer import Trainer

# These schedules leave the learning rate alone.
_COMPATIBLE_SCHEDULES = ("early_stop", "converged", "ema", "freeze")
_UPDATE_HOOKS = (
    *("on_before_backward", "backward", "on_after_backward", "on_before_optimizer_step"),
    *("configure_gradient_clipping", "clip_gradients", "optimizer_step"),
)


class MicroBatch(NamedTuple):
    """A micro-batch's share of the batch, and its position. The default is a whole batch."""

    share: float = 1.0
    is_first: bool = True
    is_last: bool = True


def optimizer_for_host(trainer: Trainer, run: RunView) -> Optimizer:
    optimizers = trainer.configure_optimizers()
    if not optimizers or type(optimizers[0]).__name__ == "_MockOptimizer":
        raise InputError("configure_optimizers gave no optimizer, which is not supported")
    for name, table in run.pipeline.get("schedules", {}).items():
        if trainer.lr_scheduler_configs and table["use"] not in _COMPATIBLE_SCHEDULES:
            raise InputError(f"schedules.{name} would undo the module's own scheduler; remove one")
    return optimizers[0] if len(optimizers) == 1 else _CombinedOptimizer(optimizers)


class _CombinedOptimizer(Optimizer):
    """Presents a module's optimizers as one, which the host saves and never steps."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self.defaults = optimizers, {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {
            key: value for optimizer in self._optimizers for key, value in optimizer.state.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self._optimizers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for optimizer, saved in zip(self._optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


class Optimization:
    """Runs `training_step` with the backward pass, clipping and hooks that Lightning adds."""

    def __init__(self, trainer: Trainer, has_micro_batches: bool) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._strategy = strategy = trainer.strategy
        self._optimizers = list(strategy.optimizers)
        self._schedulers = [config.scheduler for config in strategy.lr_scheduler_configs]
        self.has_plateaus = any(
            config.reduce_on_plateau for config in strategy.lr_scheduler_configs
        )
        # Lightning's calls to hooks that do nothing would take a seventh of a small model's step.
        has_hooks = any(overrides_hook(self._module, hook) for hook in _UPDATE_HOOKS)
        self._skips_hooks = not (has_hooks or trainer.gradient_clip_val or trainer.scaler)
        trainer.precision_plugin.clip_grad_by_norm = _clip_and_record
        self.is_accumulating = False
        """Whether the latest batch only accumulated gradients, with no optimizer step."""
        self.loss: Tensor | None = None
        """The first loss that the latest batch's step returned, or else passed to backward."""
        if not self._module.automatic_optimization:
            if (
                trainer.gradient_clip_val
                or trainer.accumulate_grad_batches > 1
                or has_micro_batches
            ):
                raise InputError(
                    "with manual optimisation the module clips and accumulates by itself; remove "
                    "run.clip_norm, step.accumulate_grad_batches and loader.micro_batch_size"
                )
            self._backward, strategy.backward = strategy.backward, self._recording_backward

    @property
    def reads_old_gradients(self) -> bool:
        """Whether the next batch may depend on the gradients that the parameters hold."""
        is_manual = not self._module.automatic_optimization
        hooks = ("optimizer_zero_grad", "on_before_zero_grad")
        return (
            self.is_accumulating
            or is_manual
            or any(overrides_hook(self._module, hook) for hook in hooks)
        )

    def run(self, step: Callable[[], Any], index: int, micro_batch: MicroBatch) -> dict[str, Any]:
        """Gives the `outputs` for `on_train_batch_end`."""
        self.loss = None
        for number, optimizer in enumerate(self._optimizers[1:], 1):  # The host logs the first.
            if (rate := optimizer.param_groups[0].get("lr")) is not None:
                pipetrain.publish(f"optimizer_{number}_lr", rate)
        is_automatic = self._module.automatic_optimization
        outputs = self._automatic(step, index, micro_batch) if is_automatic else self._manual(step)
        schedulers = [config.scheduler for config in self._strategy.lr_scheduler_configs]
        if self._strategy.optimizers != self._optimizers or schedulers != self._schedulers:
            raise InputError("replacing optimizers or schedulers in training is not supported")
        return outputs

    def _automatic(
        self, step: Callable[[], Any], index: int, micro_batch: MicroBatch
    ) -> dict[str, Any]:
        trainer, module, optimizer = self._trainer, self._module, self._optimizers[0]
        every, results = trainer.accumulate_grad_batches, []
        divisor = every / micro_batch.share

        def closure() -> Tensor | None:
            with torch.enable_grad():
                outputs = _as_dict(returned := step())
                loss = outputs.get("loss")
                if returned is not None and not isinstance(loss, Tensor):
                    raise InputError(
                        'training_step must return its loss, a dict with "loss" or None'
                    )
                if loss is not None:
                    self.loss = loss.detach() if self.loss is None else self.loss
                    loss = loss / divisor if divisor > 1 else loss
                    outputs["loss"] = loss.detach().clone()
                if index % every == 0 and micro_batch.is_first:
                    module.on_before_zero_grad(optimizer)
                    module.optimizer_zero_grad(trainer.current_epoch, index, optimizer)
                if loss is not None and self._skips_hooks:
                    loss.backward()
                elif loss is not None:
                    self._strategy.backward(loss, optimizer)
            results.append(outputs)
            return outputs.get("loss")

        is_due = (index + 1) % every == 0 or trainer.is_last_batch
        self.is_accumulating = not (is_due and micro_batch.is_last)
        if self.is_accumulating:
            closure()
        elif self._skips_hooks:
            optimizer.step(closure=closure)
        else:
            wrapped = self._strategy._lightning_optimizers[0]
            module.optimizer_step(trainer.current_epoch, index, wrapped, closure)
        trainer.global_step += not self.is_accumulating
        if not results:
            raise InputError("optimizer_step must call its optimizer_closure, or pass it to step")
        return results[-1]

    def _manual(self, step: Callable[[], Any]) -> dict[str, Any]:
        # As in Lightning, only steps inside training_step count, unless the module unhooks them.
        wrapped, outputs = self._strategy._lightning_optimizers, {}
        for optimizer in wrapped:
            optimizer._on_after_step = self._count_step
        with suppress(StopIteration):
            outputs = _as_dict(step())
        for optimizer in wrapped:
            optimizer._on_after_step = lambda: None
        if isinstance(outputs.get("loss"), Tensor):
            outputs["loss"] = loss = outputs["loss"].detach()
            self.loss = loss if loss.numel() == 1 else self.loss
        return outputs

    def _count_step(self) -> None:
        self._trainer.global_step += 1

    def _recording_backward(self, loss: Tensor, *arguments: Any, **options: Any) -> Any:
        if self.loss is None and loss.numel() == 1:
            self.loss = loss.detach().clone()
        return self._backward(loss, *arguments, **options)

    def step_schedulers(self, interval: str, number: int, plateaus: bool) -> None:
        """Steps the plateau schedulers, or the others, if due after batch or epoch `number`."""
        if self._module.automatic_optimization and not (
            interval == "step" and self.is_accumulating
        ):
            for config in self._strategy.lr_scheduler_configs:
                is_due = config.interval == interval and number % config.frequency == 0
                if is_due and config.reduce_on_plateau == plateaus:
                    self.step_scheduler(config)

    def step_scheduler(self, config: Any) -> None:
        value = None
        if config.reduce_on_plateau:
            logged = self._trainer.callback_metrics
            if (value := logged.get(config.monitor)) is None:
                if not config.strict or self._trainer.may_lack_validation:
                    return
                known = ", ".join(logged) or "nothing"
                raise InputError(
                    f'a scheduler watches "{config.monitor}", but the module logs {known}'
                )
        self._module.lr_scheduler_step(config.scheduler, value)


def _clip_and_record(optimizer: Optimizer, clip_val: float) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    pipetrain.publish("grad_norm_before_clip", torch.nn.utils.clip_grad_norm_(parameters, clip_val))


def _as_dict(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Tensor):
        return {"loss": returned}
    if not isinstance(returned, Mapping | None):
        kind = type(returned).__name__
        raise InputError(f"training_step returned a {kind}, and not a tensor, a dict or None")
    return dict(returned or {})
