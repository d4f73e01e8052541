"""Calls the schedules, which are the only components that change training as it goes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import ScheduleMethods, Summary
from pipetrain.distributed.strategy import Strategy

P = ParamSpec("P")
T = TypeVar("T")


class Schedules:
    """Calls the schedules around each step, and sets the learning rates.

    Between steps each parameter group holds its base rate, the one that `rate` starts from.
    """

    def __init__(
        self,
        schedules: Mapping[str, Any],
        driven: Mapping[str, Sequence[str]],
        optimizers: Mapping[str, Optimizer],
        strategy: Strategy,
    ) -> None:
        """`driven` names the optimizers that each schedule applies to."""

        def present(found: Iterable[Callable[P, T] | None]) -> list[Callable[P, T]]:
            return [strategy.publish_once(method) for method in found if method is not None]

        by_name = {name: members_of(built, ScheduleMethods) for name, built in schedules.items()}
        methods = by_name.values()
        self._before_step = present(schedule.before_step for schedule in methods)
        self._after_step = present(schedule.after_step for schedule in methods)
        self._summary = present(schedule.summary for schedule in methods)
        self._evaluation_weights = present(schedule.evaluation_weights for schedule in methods)
        self._optimizers = optimizers
        self._rate_methods = {
            optimizer: present(by_name[name].rate for name in by_name if optimizer in driven[name])
            for optimizer in optimizers
        }
        self._group_counts = {
            name: len(optimizer.param_groups) for name, optimizer in optimizers.items()
        }
        self._base_rates: list[tuple[dict[str, Any], float]] = []

    def rate(self, optimizer: str, base: float) -> float:
        for method in self._rate_methods[optimizer]:
            base = method(base)
        return base

    def before_step(self) -> list[float]:
        """Sets the coming step's learning rates. Returns that of each optimizer's first group."""
        for method in self._before_step:
            method()
        rates = []
        for name, optimizer in self._optimizers.items():
            if len(optimizer.param_groups) != self._group_counts[name]:
                raise InputError(
                    f"optimizers.{name}: its groups cannot change during a run; give it every "
                    'parameter from the start, and hold some back with the "freeze" schedule'
                )
            if self._rate_methods[name]:
                for group in optimizer.param_groups:
                    self._base_rates.append((group, group["lr"]))
                    group["lr"] = self.rate(name, group["lr"])
            rate = optimizer.param_groups[0].get("lr")
            rates.append(torch.nan if rate is None else float(rate))
        return rates

    def after_step(self) -> str | None:
        """Returns a reason to end the run, if a schedule has one."""
        while self._base_rates:
            group, group["lr"] = self._base_rates.pop()
        reason = None
        for method in self._after_step:
            reason = _reason(method()) or reason
        return reason

    def summary(self, split: str, summary: Summary) -> str | None:
        reasons = [_reason(method(split, summary)) for method in self._summary]
        return next(filter(None, reasons), None)

    def evaluation_weights(self) -> dict[str, Mapping[str, Tensor]]:
        weights: dict[str, Mapping[str, Tensor]] = {}
        for method in self._evaluation_weights:
            weights |= method()
        return weights


def _reason(returned: object) -> str | None:
    return returned if isinstance(returned, str) else None
