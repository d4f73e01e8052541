"""What each stage's component looks like. None is a base class: any object of this shape will do.

A component with `state_dict` and `load_state_dict` is saved and restored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol, TypeAlias

from pipetrain.api.data import Batch

if TYPE_CHECKING:
    import numpy as np
    import torch

    Rows: TypeAlias = np.ndarray[Any, np.dtype[np.void]]
    """A read-only structured array, one row a batch."""
else:
    Rows = Annotated[Any, "numpy.ndarray"]  # `import pipetrain` does not wait for NumPy.

Summary: TypeAlias = Mapping[str, float]
"""The exact values over one epoch or evaluation, with its `step`, `epoch` and `size`."""


class Loss(Protocol):
    """Gives a mean over samples.

    If it divides by something else, such as the targets not ignored, `denominator(target)` says
    by what.
    """

    def __call__(self, output: Any, target: Any, /) -> torch.Tensor: ...


class Metric(Protocol):
    """Gives a mean over the batch's samples; `higher_is_better` gives its direction.

    Two other shapes are accepted. `tally(output, target)` gives a sum and a count for each sample,
    and is called on many batches at once. torchmetrics' `update`, `compute` and `reset` give one
    value, or an array, for each pass.
    """

    def __call__(self, output: Any, target: Any, /) -> torch.Tensor | float: ...


class Transform(Protocol):
    """Augments a whole batch, drawing from `generator` (which is on the CPU) alone.

    A plain callable, such as a torchvision transform, is applied to each sample's input instead.
    """

    def transform_batch(self, batch: Batch, generator: torch.Generator, /) -> Batch: ...


class Outcome(NamedTuple):
    """Named losses, each a mean over samples, and the output that metrics and reporters see."""

    losses: Mapping[str, torch.Tensor]
    output: Any = None


class Update(Protocol):
    """The host's way to minimise an objective, handed to a step."""

    def __call__(
        self,
        objective: Callable[[Batch], Outcome],
        /,
        *,
        optimizers: Sequence[str] | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> Any:
        """Record the objective's losses, step `optimizers` (all by default) on their weighted sum
        and return the output. In evaluation nothing is stepped.

        The host sees to micro-batches, precision, clipping and other processes.
        """


class Step(Protocol):
    """What one batch does: calls `update` once or more, and returns the output."""

    def __call__(self, batch: Batch, update: Update, /) -> Any: ...


class Schedule(Protocol):
    """Alters training. It has one or more of these methods, or is a torch scheduler.

    - `before_step()` and `after_step()`
    - `summary(split, summary)`, after each epoch and each validation
    - `rate(lr)`: the rate for the coming step, given what it would otherwise be
    - `evaluation_weights()`: `{model name: state dict}` to evaluate and export in place of the
      trained weights

    `after_step` and `summary` end the run by returning the reason as a string.
    """


class Reporter(Protocol):
    """Observes. `every`, a Span, is its interval (by default one second).

    Rows that wait are also handed over before a summary or a checkpoint. Optional methods:
    `start(step)`, where anything written for later steps should be discarded;
    `summary(split, summary)`; `pause()`, before the terminal is used for a question; and
    `end(status)`.
    """

    def report(self, split: str, rows: Rows, /) -> None: ...


class Snapshot(Protocol):
    """The run's whole state at this moment, which costs nothing unless it is written."""

    @property
    def reason(self) -> Literal["interval", "summary", "request", "end"]:
        """The saver's `every` came round, a pass ended, the run is stopping, or it is complete."""

    def write(self, path: Path, *, resume_point: bool = True) -> None:
        """Write it, atomically and synced. A resume starts from the latest sound resume point."""

    def weights(self) -> Mapping[str, Mapping[str, torch.Tensor]]:
        """Each model's state dict as it is evaluated, for savers with a format of their own."""


class Saver(Protocol):
    """Decides when and where to save. `every`, a Span, is its interval (by default never).

    It gets the training rows, and the `(split, summary)` pairs, since its last call.
    """

    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]], /
    ) -> None: ...
