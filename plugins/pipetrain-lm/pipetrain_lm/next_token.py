"""The task. An output is (samples, positions, vocabulary), and a target has -100 for padding."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from pipetrain import Batch, DataInfo, InputError, Metric, MetricMethods, Task, members_of
from pipetrain_lm.vocabularies import Vocabulary

IGNORED = -100


class NextToken(Task):
    """Each position's scores are for its target, which the data has shifted already."""

    name = "lm.next_token"
    ignore_index = IGNORED

    def __init__(self, vocabulary: Vocabulary, strict: bool = True) -> None:
        self._vocabulary, self._strict = vocabulary, strict

    def describe(self) -> str:
        return f"the next token, of {self._vocabulary.size:,} ({self._vocabulary.source})"

    def adapt(self, data: DataInfo) -> DataInfo:
        # Numbered classes would be counted by a pass over all of the text.
        return dataclasses.replace(
            data, classes=(), class_counts=(), output_shape=(self._vocabulary.size,)
        )

    def settle(self, batch: Batch, output: Any, losses: Mapping[str, Tensor]) -> Task:
        scores = output.get("logits") if isinstance(output, Mapping) else output
        if not (self._strict and isinstance(scores, Tensor) and scores.ndim == 3):
            return self
        first = scores[0].detach().float()
        if first.min() >= 0 and (first.sum(1) - 1).abs().max() < 0.02:
            problem = (
                "the model gives probabilities, but perplexity needs logits; remove its softmax"
            )
        elif first.logsumexp(1).abs().max() > 0.02 and _is_nll(losses, scores, batch.target):
            problem = "the loss expects log-probabilities, but gets logits; use cross_entropy"
        else:
            return self
        raise InputError(f"task: {problem}. To train like this anyway, set task.strict = false")

    def class_axis(self, output: Tensor) -> int:
        return -1

    def default_metrics(self) -> dict[str, Metric]:
        return {"perplexity": Perplexity()}

    def metric_inputs(self, metric: Metric, output: Any, target: Any) -> tuple[Any, Any]:
        takes = members_of(metric, MetricMethods).takes
        if takes == "values":
            raise InputError("that metric is for numbers, and the targets are tokens")
        logits = output if isinstance(output, Tensor) else output["logits"]
        return (logits.movedim(-1, 1) if takes else logits), target

    def chance_perplexity(self, targets: Iterable[Any]) -> float | None:
        """The perplexity of always predicting the tokens' frequencies."""
        tokens = np.concatenate([target[target != IGNORED].cpu().numpy() for target in targets])
        shares = np.unique(tokens, return_counts=True)[1] / max(len(tokens), 1)
        return float(np.exp(-(shares * np.log(shares)).sum())) if len(tokens) else None

    def count_tokens(self, batch: Batch) -> Tensor:
        counted: Tensor = batch.target != IGNORED
        return counted.sum(1)

    def name_targets(self, target: Any, size: int) -> list[Any]:
        return [
            self._vocabulary.decode([token for token in row if token >= 0])
            for row in target.tolist()
        ]

    def sample_records(
        self, output: Any, target: Any, size: int, training: bool
    ) -> Mapping[str, Tensor]:
        return {} if training else {"tokens": (target != IGNORED).sum(1).int()}


def _is_nll(losses: Mapping[str, Tensor], scores: Tensor, target: Tensor) -> bool:
    if scores.shape[:2] != target.shape:
        return False
    target_scores = scores.detach().gather(2, target.clamp(min=0)[..., None])[..., 0]
    value = -float(target_scores[target != IGNORED].float().mean())
    return any(
        math.isclose(float(loss.detach().sum()), value, rel_tol=1e-3) for loss in losses.values()
    )


class Perplexity(MetricMethods):
    """The exponential of the mean cross-entropy over all tokens that count, without smoothing."""

    higher_is_better = False

    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        losses = functional.cross_entropy(output.flatten(0, 1), target.flatten(), reduction="none")
        return losses.view_as(target).sum(1), (target != IGNORED).sum(1)

    def from_mean(self, mean: Any) -> Any:
        with np.errstate(over="ignore"):
            return np.exp(mean)
