"""An exponential moving average of the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipetrain import ModelName, RunView, ScheduleMethods
from pipetrain.toolkit import BelowOne, Rule

Weights = dict[str, Any]


class Ema(ScheduleMethods):
    """Evaluates and exports a moving average of the weights and buffers, in place of the latest.

    Args:
        decay: The share of the average that each step keeps.
        warmup: Whether the decay starts low, so that a short run soon forgets its first weights.
            It does unless this is false.
        models: The models to average. The default is all of them.
    """

    def __init__(
        self,
        run: RunView,
        *,
        decay: BelowOne = 0.999,
        warmup: bool | None = None,
        models: Sequence[ModelName] | None = None,
    ) -> None:
        self._run, self._decay = run, decay
        self._warmup = Rule.EMA_WARMUP.applies() if warmup is None else warmup
        self._names = list(run.models if models is None else models)
        self._averages: dict[str, Weights] = {}

    def after_step(self) -> None:
        step = self._run.step
        decay = min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay
        for name in self._names:
            _update_average(
                self._averages.setdefault(name, {}), self._run.models[name].state_dict(), decay
            )

    def evaluation_weights(self) -> dict[str, Weights]:
        weights = {}
        for name, average in self._averages.items():
            latest = self._run.models[name].state_dict()
            weights[name] = {
                key: _for_evaluation(average.get(key), value) for key, value in latest.items()
            }
        return weights

    def state_dict(self) -> dict[str, Weights]:
        return self._averages

    def load_state_dict(self, state: Mapping[str, Weights]) -> None:
        self._averages = {
            name: {key: _copy(value, self._run.device) for key, value in state[name].items()}
            for name in self._names
            if name in state
        }


def _update_average(average: Weights, latest: Weights, decay: float) -> None:
    from torch.optim.swa_utils import get_ema_multi_avg_fn

    kept, new = [], []
    for key, value in latest.items():
        if _can_update(average.get(key), value):
            kept.append(average[key])
            new.append(value if value.dtype == kept[-1].dtype else value.to(kept[-1].dtype))
        else:
            average[key] = _copy(value, None)
    if kept:
        get_ema_multi_avg_fn(decay)(kept, new, None)


def _can_average(value: Any) -> bool:
    import torch

    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and (value.is_floating_point() or value.is_complex())


def _can_update(average: Any, latest: Any) -> bool:
    """False for a buffer that is new or has changed its shape, whose average starts again."""
    return _can_average(latest) and _can_average(average) and average.shape == latest.shape


def _copy(value: Any, device: Any) -> Any:
    """Tied weights get separate copies, or the shared tensor would be updated twice."""
    import torch

    if not torch.is_tensor(value) or torch.nn.parameter.is_lazy(value):
        return value
    # In 16 bits, a thousandth of a weight's change would be rounded away at every step.
    is_narrow = _can_average(value) and value.element_size() < 4
    return value.to(device, torch.float32 if is_narrow else None, copy=True)


def _for_evaluation(average: Any, latest: Any) -> Any:
    """The average in the model's dtype. An infinity, as in a mask, takes the latest value."""
    if not _can_update(average, latest):
        return latest if average is None else average
    finite, average = average.isfinite(), average.to(latest.dtype)
    return average if finite.all() else average.where(finite, latest)
