"""An exponential moving average of the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipetrain import ModelName, RunView
from pipetrain.builtin.options import BelowOne

Weights = dict[str, Any]


class Ema:
    """Evaluates and exports a moving average of the weights and buffers, in place of the latest.

    With `warmup` the decay starts low, so that a short run soon forgets its first weights.
    """

    def __init__(
        self,
        run: RunView,
        *,
        decay: BelowOne = 0.999,
        warmup: bool = False,
        models: Sequence[ModelName] | None = None,
    ) -> None:
        self._run, self._decay, self._warmup = run, decay, warmup
        self._names = list(run.models if models is None else models)
        self._averages: dict[str, Weights] = {}

    def after_step(self) -> None:
        step = self._run.step
        decay = min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay
        for name in self._names:
            latest = self._run.models[name].state_dict()
            if name in self._averages:
                _blend(self._averages[name], latest, decay)
            else:
                self._averages[name] = self._copy(latest)

    def evaluation_weights(self) -> dict[str, Weights]:
        return self._averages

    def state_dict(self) -> dict[str, Weights]:
        return self._averages

    def load_state_dict(self, state: Mapping[str, Weights]) -> None:
        self._averages = {name: self._copy(state[name]) for name in self._names if name in state}

    def _copy(self, weights: Weights) -> Weights:
        """Tensor by tensor, so that tied weights come apart and each is averaged once."""
        import torch

        return {
            key: value.to(self._run.device, copy=True) if torch.is_tensor(value) else value
            for key, value in weights.items()
        }


def _blend(average: Weights, latest: Weights, decay: float) -> None:
    import torch

    floats = []
    for key, value in latest.items():
        if torch.is_tensor(value) and value.is_floating_point():
            floats.append(key)
        else:
            average[key] = value.clone() if torch.is_tensor(value) else value
    if floats:
        torch._foreach_lerp_(
            [average[key] for key in floats], [latest[key] for key in floats], 1 - decay
        )
