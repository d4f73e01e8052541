"""For a step whose models give their answers in a way of their own, and not by `forward`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

from pipetrain.api.data import Batch
from pipetrain.api.view import RunView


class Predicted(NamedTuple):
    """The output for one batch of `size` samples: tensors, numbers and texts, in any containers."""

    output: Any
    size: int
    part: str | None = None
    """Which of several sets of samples the batch is from. Each is numbered by itself."""


@runtime_checkable
class Predicts(Protocol):
    """The factory of such a step. `predict` writes its outputs as they are."""

    def predict(
        self, run: RunView, batches: Iterable[Batch] | None, data_option: Callable[[str], Any], /
    ) -> Iterator[Predicted]:
        """`run.models` have their trained weights. Without `batches`, it is for the data's own
        new samples. `data_option(name)` builds one option of `[data]`, but not the data.

        Each `batch.input` is a tensor, or a list or dict of them, on the CPU and as in its file.
        """
