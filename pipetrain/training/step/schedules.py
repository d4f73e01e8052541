"""Calls the schedules, which are the only components that alter training as it goes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipetrain.api.errors import InputError
from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import Summary
from pipetrain.api.reading import Rule
from pipetrain.api.restoring import loss_has_changed
from pipetrain.api.span import Span
from pipetrain.api.view import RunView
from pipetrain.distributed.strategy import Strategy

METHODS = ("before_step", "after_step", "summary", "rate", "evaluation_weights")

# Only where torch's docs leave no doubt. The others count "iterations", which may be either, and a
# subclass may count anything.
_DOCUMENTED_INTERVALS: dict[type, str] = {
    lr_scheduler.StepLR: "1 epoch",
    lr_scheduler.MultiStepLR: "1 epoch",
    lr_scheduler.ExponentialLR: "1 epoch",
    lr_scheduler.OneCycleLR: "1 step",
    lr_scheduler.CyclicLR: "1 step",
}


class TorchSchedule:
    """Steps a torch scheduler at an interval; ReduceLROnPlateau, with each validation loss."""

    def __init__(self, scheduler: Any, every: Span | None, run: RunView) -> None:
        self.scheduler = scheduler
        self._every, self._run = _interval(scheduler, every), run
        self._stepped = 0

    def before_step(self) -> None:
        if self._every is not None:
            while self._stepped < int(self._run.passed(self._every)):
                self.scheduler.step()
                self._stepped += 1

    def summary(self, split: str, summary: Summary) -> None:
        watched = "valid" if "valid" in self._run.data.sizes else "train"
        if self._every is None and split == watched:
            self.scheduler.step(Monitor(f"{watched}.loss").read(split, summary))

    def state_dict(self) -> dict[str, Any]:
        return {"stepped": self._stepped, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped = state["stepped"]
        self.scheduler.load_state_dict(state["scheduler"])
        if self._every is None and loss_has_changed():  # The plateau's best is of another loss.
            self.scheduler.best, self.scheduler.num_bad_epochs = self.scheduler.mode_worse, 0


def _interval(scheduler: Any, every: Span | None) -> Span | None:
    """How often a torch scheduler is stepped. None means with each validation's loss."""
    is_stored = not Rule.SCHEDULER_INTERVALS.applies()
    if isinstance(scheduler, ReduceLROnPlateau):
        if every is not None:
            raise InputError(
                "this scheduler is stepped at each validation; remove it", option="every"
            )
        if scheduler.mode == "max" and not is_stored:
            raise InputError(
                "this scheduler is given the loss, which should fall; to watch a metric, write "
                'use = "plateau" and monitor = "accuracy"',
                option="mode",
            )
        return None
    if every is not None:
        return every
    if documented := "1 step" if is_stored else _DOCUMENTED_INTERVALS.get(type(scheduler)):
        return Span(documented)
    raise InputError(
        f"{type(scheduler).__name__} may count batches or epochs; say when it is stepped, with "
        'every = "1 step" or every = "1 epoch"'
    )


class Schedules:
    """Calls the schedules around each step, and sets the learning rates.

    Between steps each parameter group holds its base rate, the one that `rate` starts from.
    """

    def __init__(
        self,
        schedules: Mapping[str, Any],
        drives: Mapping[str, Sequence[str]],
        optimizers: Mapping[str, Optimizer],
        strategy: Strategy,
    ) -> None:
        """`drives` names the optimizers that each schedule applies to."""
        self._methods = {
            method: [
                strategy.publish_once(getattr(each, method))
                for each in schedules.values()
                if hasattr(each, method)
            ]
            for method in METHODS
        }
        self._optimizers = optimizers
        self._rate_methods = {
            optimizer: [
                strategy.publish_once(schedule.rate)
                for name, schedule in schedules.items()
                if hasattr(schedule, "rate") and optimizer in drives[name]
            ]
            for optimizer in optimizers
        }
        self._group_counts = {name: len(each.param_groups) for name, each in optimizers.items()}
        self._base_rates: list[tuple[dict[str, Any], float]] = []

    def rate(self, optimizer: str, base: float) -> float:
        for method in self._rate_methods[optimizer]:
            base = method(base)
        return base

    def before_step(self) -> list[float]:
        """Set the coming step's rates, and give that of each optimizer's first group."""
        for method in self._methods["before_step"]:
            method()
        rates = []
        for name, optimizer in self._optimizers.items():
            if len(optimizer.param_groups) != self._group_counts[name]:
                raise InputError(
                    f"optimizers.{name}: its groups cannot change during a run; give it every "
                    'parameter from the start, and hold some back with the "freeze" schedule'
                )
            for group in optimizer.param_groups if self._rate_methods[name] else ():
                self._base_rates.append((group, group["lr"]))
                group["lr"] = self.rate(name, group["lr"])
            rate = optimizer.param_groups[0].get("lr")
            rates.append(torch.nan if rate is None else float(rate))
        return rates

    def after_step(self) -> str | None:
        """Gives a reason to end the run, if a schedule has one."""
        while self._base_rates:
            group, group["lr"] = self._base_rates.pop()
        reason = None
        for method in self._methods["after_step"]:
            reason = _reason(method()) or reason
        return reason

    def summary(self, split: str, summary: Summary) -> str | None:
        reasons = [_reason(method(split, summary)) for method in self._methods["summary"]]
        return next(filter(None, reasons), None)

    def evaluation_weights(self) -> dict[str, Mapping[str, Tensor]]:
        weights: dict[str, Mapping[str, Tensor]] = {}
        for method in self._methods["evaluation_weights"]:
            weights |= method()
        return weights


def _reason(returned: object) -> str | None:
    return returned if isinstance(returned, str) else None
