"""Freezes parts of the models for a stretch of the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, ref

from pipetrain import InputError, RunView, ScheduleMethods, Span
from pipetrain.builtin.core.schedules.learning_rates import reached
from pipetrain.toolkit import Rule, matches_pattern

if TYPE_CHECKING:
    from torch import nn

# For each model, how many schedules keep each parameter or layer (by id) frozen. It thaws only when
# that count is 0, so schedules may overlap.
_freeze_counts: WeakKeyDictionary[nn.Module, tuple[ref[RunView], Counter[int]]] = (
    WeakKeyDictionary()
)


class Freeze(ScheduleMethods):
    """Freezes the layers that match `patterns`, with their BatchNorm statistics.

    Args:
        patterns: Each matches a parameter or a module, with or without its model's name in front.
        after: When they freeze. The default is the start of the run.
        until: When they thaw. By default they never do.
    """

    freezes_parameters = True

    def __init__(
        self,
        run: RunView,
        *,
        patterns: str | Sequence[str],
        after: Span | None = None,
        until: Span | None = None,
    ) -> None:
        self._run, self._after, self._until = run, after, until
        patterns = [patterns] if isinstance(patterns, str) else patterns
        for pattern in patterns:
            _require_match(run, pattern)
        self._parameters: list[tuple[Counter[int], nn.Parameter]] = []
        self._norms: list[tuple[Counter[int], nn.Module]] = []
        for name, model in run.models.items():
            if model not in _freeze_counts or _freeze_counts[model][0]() is not run:
                # A live model may have been in another run.
                _freeze_counts[model] = ref(run), Counter()
            counts = _freeze_counts[model][1]
            parameters, norms = _matching(run, name, patterns)
            # A parameter that the model itself froze is never thawed.
            self._parameters += [(counts, weight) for weight in parameters if weight.requires_grad]
            # Nor is a layer that the model keeps in evaluation mode.
            thaws_all = not Rule.TRAIN_MODE_AT_BUILD.applies()
            self._norms += [(counts, norm) for norm in norms if norm.training or thaws_all]
        self._frozen = False

    def before_step(self) -> None:
        begun = self._after is None or reached(self._run, self._after)
        frozen = begun and not (self._until is not None and reached(self._run, self._until))
        if frozen != self._frozen:
            self._switch(frozen)
            event = "Froze" if frozen else "Thawed"
            self._run.log(
                f"{event} {len(self._parameters)} tensors before step {self._run.step + 1}."
            )

    def state_dict(self) -> dict[str, bool]:
        return {"frozen": self._frozen}

    def load_state_dict(self, state: Mapping[str, bool]) -> None:
        if state["frozen"] != self._frozen:
            self._switch(state["frozen"])

    def _switch(self, frozen: bool) -> None:
        self._frozen = frozen
        change = 1 if frozen else -1
        for counts, parameter in self._parameters:
            counts[id(parameter)] += change
            parameter.requires_grad = not counts[id(parameter)]
            # An optimizer goes on moving any parameter that has a gradient, even a zero one.
            parameter.grad = None
        for counts, norm in self._norms:
            counts[id(norm)] += change
            norm.train(not counts[id(norm)])


def _matching(
    run: RunView, name: str, patterns: Sequence[str]
) -> tuple[list[nn.Parameter], list[nn.Module]]:
    """A model's matching parameters, and its matching layers with running statistics."""

    def matches(path: str) -> bool:
        return any(matches_pattern(pattern, f"{name}.{path}", run.models) for pattern in patterns)

    model, norms = run.models[name], []
    for path, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            matched = [matches(inner) for inner, _ in module.named_parameters(path)]
            if matches(path) or (matched and all(matched)):
                norms.append(module)
    parameters = model.named_parameters(remove_duplicate=False)
    return [parameter for path, parameter in parameters if matches(path)], norms


def _require_match(run: RunView, pattern: str) -> None:
    if any(any(_matching(run, name, [pattern])) for name in run.models):
        return
    layers = dict.fromkeys(
        f"{name}.{path.partition('.')[0]}"
        for name, model in run.models.items()
        for path, _ in model.named_parameters()
    )
    raise InputError(
        f'"{pattern}" matches no parameter; the top layers are {", ".join(list(layers)[:30])}',
        option="patterns",
    )
