"""Metrics of how well the scores rank each class against the rest, over a whole pass."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain import MetricMethods, RunView
from pipetrain.builtin.core.metrics.sample_means import mask_label
from pipetrain.builtin.core.outputs import to_float64

Area = Callable[[Tensor, Tensor], float | None]
"""From the true and the false positives at each threshold, highest first. None if undefined."""


class Ranking(MetricMethods):
    """Ranks by log-odds, since the probabilities of a confident model round to 0 and 1."""

    higher_is_better = True
    takes = "logits"

    def __init__(self, area: Area, average: str | None, run: RunView, ignore_index: int) -> None:
        self._area, self._average, self._run = area, average, run
        self._ignore_index = ignore_index
        self.reset()

    def reset(self) -> None:
        self._log_odds: list[Tensor] = []
        self._targets: list[Tensor] = []

    def update(self, logits: Tensor, target: Tensor) -> None:
        target = mask_label(target, self._ignore_index)
        rows = logits.movedim(1, -1).flatten(0, -2)
        if logits.ndim == target.ndim:
            self._log_odds.append(rows.clone())
            self._targets.append(target.movedim(1, -1).flatten(0, -2))
        else:
            self._log_odds.append(_one_vs_rest_log_odds(to_float64(rows)))
            self._targets.append(target.flatten())

    def compute(self) -> float:
        log_odds = torch.cat([batch.cpu().double() for batch in self._log_odds])
        target = torch.cat([batch.cpu() for batch in self._targets])
        classes = list(range(log_odds.shape[1]))
        if self._average is None and (positive := self._run.task.positive) is not None:
            classes = [positive]
        elif self._average is None and target.ndim == 1 and len(classes) == 2:
            classes = [1]
        total = weights = 0.0
        for number in classes:
            labels, wanted = (target, number) if target.ndim == 1 else (target[:, number], 1)
            scores, is_positive = log_odds[labels >= 0, number], labels[labels >= 0] == wanted
            if scores.isnan().any():
                return math.nan
            if is_positive.any() and (area := self._area(*_curve(scores, is_positive))) is not None:
                weight = float(is_positive.sum()) if self._average == "weighted" else 1.0
                total, weights = total + area * weight, weights + weight
        return total / weights if weights else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"log_odds": list(self._log_odds), "target": list(self._targets)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._targets = list(state["target"])
        if "log_odds" in state:
            self._log_odds = list(state["log_odds"])
        else:  # Format 1 stored probabilities.
            self._log_odds = [to_float64(batch).logit() for batch in state["preds"]]


def area_under_roc(true: Tensor, false: Tensor) -> float | None:
    if not false[-1]:
        return None
    start = true.new_zeros(1)
    area = torch.trapezoid(torch.cat([start, true]), torch.cat([start, false]))
    return float(area / (true[-1] * false[-1]))


def area_under_precision_recall(true: Tensor, false: Tensor) -> float:
    found = true.diff(prepend=true.new_zeros(1))
    return float((found * true / (true + false)).sum() / true[-1])


def _curve(scores: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """The true and the false positives at each threshold. Equal scores share one threshold."""
    ordered, order = scores.sort(descending=True)
    ends = ordered.unique_consecutive(return_counts=True)[1].cumsum(0)
    true = is_positive[order].cumsum(0)[ends - 1]
    return true.double(), (ends - true).double()


def _one_vs_rest_log_odds(logits: Tensor) -> Tensor:
    """log(p / (1 - p)). For the likeliest class, 1 - p is summed from the other classes."""
    if logits.shape[1] == 2:
        return logits - logits.flip(1)
    highest, likeliest = logits.max(1, keepdim=True)
    others = logits.scatter(1, likeliest, -torch.inf).logsumexp(1, keepdim=True)
    log_p = logits.log_softmax(1)
    return (log_p - (-log_p.exp()).log1p()).scatter(1, likeliest, highest - others)
