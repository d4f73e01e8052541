"""Calls the schedules, which are the only components that alter training as it goes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pipetrain.api.errors import InputError
from pipetrain.api.protocols import Summary
from pipetrain.api.span import Span
from pipetrain.api.view import RunView
from pipetrain.training.parallel.strategy import Strategy

METHODS = ("before_step", "after_step", "summary", "rate", "evaluation_weights")


class TorchSchedule:
    """Steps a torch scheduler at an interval; ReduceLROnPlateau, with each validation loss."""

    def __init__(self, scheduler: Any, every: Span, run: RunView) -> None:
        self.scheduler = scheduler
        self._every, self._run = every, run
        self._stepped = 0

    def before_step(self) -> None:
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            while self._stepped < int(self._run.passed(self._every)):
                self.scheduler.step()
                self._stepped += 1

    def summary(self, split: str, summary: Summary) -> None:
        watched = "valid" if "valid" in self._run.data.sizes else "train"
        if isinstance(self.scheduler, ReduceLROnPlateau) and split == watched:
            self.scheduler.step(summary["loss"])

    def state_dict(self) -> dict[str, Any]:
        return {"stepped": self._stepped, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped = state["stepped"]
        self.scheduler.load_state_dict(state["scheduler"])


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
