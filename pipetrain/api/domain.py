"""What a plugin knows about a kind of data, whichever components a pipeline uses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from pipetrain.api.data import Batch, DataInfo
    from pipetrain.api.task import AnswerFile, Task

_Answer = TypeVar("_Answer")


class Domain:
    """The base class of domains. Override what you know, and give None for data of another kind.

    A user's own dataset, transform or task comes from no plugin, so it has no factory to supply
    this knowledge. The host asks the domains of the plugins that the pipeline uses, then the
    built-in ones, and takes the first answer that is not None.
    """

    def sample_keys(self, dataset: Any) -> Any:
        """The `sample_keys` of another library's dataset, which spare the host reading it."""
        return None

    def with_target(
        self,
        transform: Any,
        task: Task,
        *,
        example: Tensor | None,
        seeded: Callable[[Any], Callable[[Tensor, int], Tensor]],
        notes: list[str] | None,
    ) -> Any:
        """For a task that `moves_target`: what to use in place of a transform of one input.

        The result has `transform_samples`. An `InputError` refuses a transform that would leave the
        target behind, and a mere doubt goes into `notes`. `notes` is None if the target is taken
        from the input afterwards.

        `example` is one sample's input. `seeded(transform)` gives a function `(input, seed)` that
        tries a copy of the transform with repeatable random draws, and does not affect the run.
        """
        return None

    def thumbnailer(self, data: DataInfo) -> Callable[[Batch], Sequence[np.ndarray]] | None:
        """A function from a batch in stored form to a small picture of each sample, for the record.

        The pictures are RGB bytes of one shape, (height, width, 3). It may give an empty list.
        """
        return None

    def draw_samples(
        self,
        data: DataInfo,
        task: Task,
        batch: Batch,
        *,
        captions: Mapping[int, Sequence[str]],
        outputs: Sequence[Any],
        targets: Sequence[Any],
    ) -> bytes | None:
        """A PNG of some of a batch's samples, for `replay`.

        `captions` has the lines under each sample to draw, by its position in the batch and in the
        order to draw them. `outputs` and `targets` have a batch of one for every position.
        """
        return None

    def answer_file(self, answer: Tensor, source: Path, data: DataInfo) -> AnswerFile | None:
        """As `Task.answer_file`, and asked if the task gives None."""
        return None


def first_answer(answers: Iterable[_Answer | None]) -> _Answer | None:
    return next((answer for answer in answers if answer is not None), None)
