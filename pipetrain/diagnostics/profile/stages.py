"""Times the stages of a step, by wrapping the host's functions while that step runs.

The loop itself has no timers for these stages, so a step that is not profiled costs no more.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import record_function

from pipetrain.data.loading import loader, streams
from pipetrain.distributed.replica import Replica
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.torch_utils import compat
from pipetrain.training.recording.recorder import Recorder
from pipetrain.training.state import RunState
from pipetrain.training.step.optimizer_set import OptimizerSet
from pipetrain.training.step.schedules import Schedules
from pipetrain.training.step.update import BatchUpdate

LOADING, RECORDING, REST = "loading", "metrics and recording", "the rest"
# A nested stage's time is subtracted from the outer one, so `loss` is the objective's time less the
# models'.
_FUNCTIONS: dict[str, list[tuple[Any, str]]] = {
    LOADING: [],
    "augmentation": [(loader, "augmented"), (streams, "augmented")],
    "forward": [],
    "loss": [(BatchUpdate, "_forward")],
    "backward": [(BatchUpdate, "_backward"), (Replica, "_unused_everywhere")],
    "optimizer": [(BatchUpdate, "_step_optimizers"), (OptimizerSet, "step_with_closure")],
    "schedules": [(Schedules, "before_step"), (Schedules, "after_step")],
    RECORDING: [(Recorder, name) for name in ("record_metrics", "record_terms", "end_row")],
    REST: [],
}


class Stages:
    """Charges elapsed time to the innermost open stage, and labels the stages in the trace."""

    def __init__(self, state: RunState) -> None:
        self.seconds = dict.fromkeys(_FUNCTIONS, 0.0)
        self._state = state
        self._open: list[str] = []
        self._since = 0.0

    @contextmanager
    def stage(self, name: str, label: str | None = None) -> Iterator[None]:
        with record_function(label or name):
            self._charge()
            self._open.append(name)
            try:
                yield
            finally:
                self._charge()
                self._open.pop()

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            # Activation checkpointing calls layers again, as a part of the backward pass.
            if self._open[-1:] in ([], [name], ["backward"]):
                return function(*arguments, **keywords)
            with self.stage(name):
                return function(*arguments, **keywords)

        return wrapper

    @contextmanager
    def installed(self) -> Iterator[None]:
        plan = self._state.plan
        # A step of the user's may call a model's parts, and not the model itself.
        wraps_submodules = plan.step.use != DEFAULT_STEP and not plan.run.compile
        models = torch.nn.ModuleList(self._state.models.values())
        with ExitStack() as stack:
            for name, functions in _FUNCTIONS.items():
                for owner, attribute in functions:
                    timed = self.timed(name, getattr(owner, attribute))
                    stack.enter_context(patch.object(owner, attribute, timed))
            for module in models.modules() if wraps_submodules else models:
                stack.enter_context(
                    compat.wrap_calls(module, lambda call: self.timed("forward", call))
                )
            yield

    def _charge(self) -> None:
        # Otherwise a GPU's work would count for whichever later stage had to wait for it.
        if (device := self._state.device).type != "cpu":
            torch.get_device_module(device).synchronize()
        now = perf_counter()
        if self._open:
            self.seconds[self._open[-1]] += now - self._since
        self._since = now
