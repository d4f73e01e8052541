"""Protocols for a step that replaces another library's trainer, such as Lightning's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from pipetrain.api.data import Batch
from pipetrain.api.view import RunView


@runtime_checkable
class LoopHooks(Protocol):
    """A step with all of these methods switches the models' training modes itself.

    For such a step, a validation after an epoch's last step is part of that epoch. So
    `end_pass("train")` and the epoch's summary come after that validation.
    """

    def begin_pass(self, split: str, /) -> None:
        """Before the first batch of an epoch or an evaluation is fetched."""

    def begin_batch(self, split: str, is_last: bool, /) -> None:
        """After a batch is fetched, and before the schedules.

        `is_last` marks a pass's last batch.
        """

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
        """Adds those layers again when the models are rebuilt without the step, as in `load_model`.

        It is called before the weights are loaded. `state` is the step's state in the checkpoint,
        and `build_data` calls the data's factory.
        """


class Predicted(NamedTuple):
    """The output for one batch of `size` samples: tensors, numbers and texts, in any containers."""

    output: Any
    size: int
    part: str | None = None
    """The name of the batch's set of samples, if there are several. Each is numbered separately."""


@runtime_checkable
class Predicts(Protocol):
    """The factory of a step that predicts without `forward`. `predict` writes its outputs as is."""

    def predict(
        self, run: RunView, batches: Iterable[Batch] | None, data_option: Callable[[str], Any], /
    ) -> Iterator[Predicted]:
        """Yields the outputs for `batches`, or without them for the data's own new samples.

        `run.models` have their trained weights. `data_option(name)` builds one option of `[data]`,
        but not the data. Each `batch.input` is a tensor, or a list or dict of tensors, on the CPU
        and as it was in its file.
        """
