"""For a step that stands in for another library's trainer, and so needs more of the loop."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from pipetrain.api.view import RunView


@runtime_checkable
class LoopHooks(Protocol):
    """A step with all of these methods switches the models' training modes itself.

    Its epoch encloses the validation that falls on the epoch's last step, so `end_pass("train")`
    and the epoch's summary come after that validation.
    """

    def begin_pass(self, split: str, /) -> None:
        """Before the first batch of an epoch or an evaluation is fetched."""

    def begin_batch(self, split: str, is_last: bool, /) -> None:
        """Once a batch is fetched, and before the schedules. `is_last` is of its pass."""

    def end_pass(self, split: str, /) -> Mapping[str, float] | None:
        """May give numbers for the pass's summary."""

    def end_training(self) -> None:
        """Before the last checkpoint and the test."""

    def stop_reason(self) -> str | None:
        """Asked after each training batch and each pass. A string ends the run."""


@runtime_checkable
class RestoresModels(Protocol):
    """The factory of a step that adds layers or attributes to the models in training."""

    def restore_models(
        self, run: RunView, state: Mapping[str, Any], build_data: Callable[[], object], /
    ) -> None:
        """Adds them again where a run's models are rebuilt without the step, as by `load_model`.

        It comes before the weights are loaded. `state` is the step's, from the checkpoint, and
        `build_data` calls the data's factory.
        """
