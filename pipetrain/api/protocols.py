"""What each stage's component looks like. No base class is needed: the shape is enough.

A component with `state_dict` and `load_state_dict` is saved and restored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from pipetrain.api.data import Batch
from pipetrain.api.span import Span

if TYPE_CHECKING:
    import numpy as np
    import torch

    Rows: TypeAlias = np.ndarray[Any, np.dtype[np.void]]
    """A read-only structured array, one row a batch."""
else:
    Rows = Annotated[Any, "numpy.ndarray"]  # `import pipetrain` does not wait for NumPy.

Summary: TypeAlias = Mapping[str, float]
"""The exact values over one epoch or evaluation, with its `step`, `epoch` and `size`."""

_Built = TypeVar("_Built")
# Not a Mapping: mypy would then take a mix of classes for plain `type`, which builds anything.
Factories: TypeAlias = dict[str, Callable[..., _Built] | _Built]
"""What a hook returns. With `Factories[Loss]`, a type checker tests what each factory builds.

A plain function may be the component itself.
"""


class Loss(Protocol):
    """Gives a mean over samples.

    If it divides by something else, such as the targets not ignored, `denominator(target)` says
    by what. `per_sample(output, target)` may give what it would be for each sample alone.
    """

    def __call__(self, output: Any, target: Any, /) -> torch.Tensor: ...


class _BatchMetric(Protocol):
    def __call__(self, output: Any, target: Any, /) -> torch.Tensor | float: ...


class _Tally(Protocol):
    def tally(self, output: Any, target: Any, /) -> tuple[torch.Tensor, torch.Tensor]: ...


class _PassMetric(Protocol):
    def update(self, output: Any, target: Any, /) -> object: ...
    def compute(self) -> Any: ...
    def reset(self) -> object: ...


if TYPE_CHECKING:
    Metric: TypeAlias = _BatchMetric | _Tally | _PassMetric
else:

    class Metric(Protocol):
        """A callable that gives a mean over the batch; `higher_is_better` gives its direction.

        Two other shapes are accepted. `tally(output, target)` gives a sum and a count for each
        sample, and is called on many batches at once. torchmetrics' `update`, `compute` and
        `reset` give one value, or an array, for each pass.
        """


class Transform(Protocol):
    """Augments a whole batch, drawing from `generator` (which is on the CPU) alone.

    A plain callable, such as a torchvision transform, is applied to each sample's input instead.

    If it has `for_samples(indices, epoch)`, each batch goes to the transform that this returns.
    It is told the samples' places in the data's own split, and the epoch, from 1. A stream has no
    such places, so there it is not called.
    """

    def transform_batch(self, batch: Batch, generator: torch.Generator, /) -> Batch: ...


class Outcome(NamedTuple):
    """Named losses, each a mean over samples, and the output that metrics and reporters see."""

    losses: Mapping[str, torch.Tensor]
    output: Any = None


class Update(Protocol):
    """The host's way to minimise an objective, handed to a step."""

    @property
    def split(self) -> str:
        """That of the batch in hand."""

    @property
    def index(self) -> int:
        """The batch's place in its pass, from 0."""

    @property
    def training(self) -> bool: ...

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
    """What one batch does: calls `update` once or more, and returns the output.

    A step that only hands back the output of its nth update may say so with `returns_update = n`.
    The outputs of micro-batches then need not all be kept.

    Its `end_pass(split)`, if it has one, may give numbers for the summary of an epoch or an
    evaluation. Its `end_training()` is called before the last checkpoint and the test.

    If its factory has `keeps_modes = True`, layers that come in evaluation mode stay in it.
    """

    def __call__(self, batch: Batch, update: Update, /) -> Any: ...


class _BeforeStep(Protocol):
    def before_step(self) -> None: ...


class _AfterStep(Protocol):
    def after_step(self) -> str | None:
        """A string ends the run, and is the reason."""


class _AfterPass(Protocol):
    def summary(self, split: str, summary: Summary, /) -> str | None:
        """After each epoch and each validation. A string ends the run, and is the reason."""


class _Rate(Protocol):
    def rate(self, lr: float, /) -> float:
        """The rate for the coming step, given what it would otherwise be."""


class _EvaluationWeights(Protocol):
    def evaluation_weights(self) -> Mapping[str, Mapping[str, torch.Tensor]]:
        """`{model name: state dict}` to evaluate and export in place of the trained weights."""


if TYPE_CHECKING:
    Schedule: TypeAlias = (
        _BeforeStep
        | _AfterStep
        | _AfterPass
        | _Rate
        | _EvaluationWeights
        | torch.optim.lr_scheduler.LRScheduler
    )
else:

    class Schedule(Protocol):
        """Alters training. It has one or more of `ScheduleMethods`, or is a torch scheduler."""


class Reporter(Protocol):
    """Observes. Rows that wait are also handed over before a summary or a checkpoint.

    `ReporterMethods` lists what else it may have.
    """

    def report(self, split: str, rows: Rows, /) -> None: ...


# A protocol cannot say "if there is such a method, it must look like this". A base class can, so
# these two are there for those who want that checked. At run time they are empty.


class ScheduleMethods:
    """An optional base class, with which a type checker tests every method of a schedule."""

    if TYPE_CHECKING:

        def before_step(self) -> None: ...
        def after_step(self) -> str | None: ...
        def summary(self, split: str, summary: Summary, /) -> str | None: ...
        def rate(self, lr: float, /) -> float: ...
        def evaluation_weights(self) -> Mapping[str, Mapping[str, torch.Tensor]]: ...
        def state_dict(self) -> Mapping[str, Any]: ...
        def load_state_dict(self, state: Any, /) -> None: ...


class ReporterMethods:
    """An optional base class, with which a type checker tests a reporter's optional methods."""

    if TYPE_CHECKING:
        every: Span
        """Its interval, by default one second."""

        def start(self, step: int, /) -> None:
            """Anything written for later steps should be discarded."""

        def summary(self, split: str, summary: Summary, /) -> None: ...

        def pause(self) -> None:
            """The terminal is about to be used for a question."""

        def end(self, status: str, /) -> None: ...
        def state_dict(self) -> Mapping[str, Any]: ...
        def load_state_dict(self, state: Any, /) -> None: ...


class Snapshot(Protocol):
    """The run's whole state at this moment, which costs nothing unless it is written."""

    @property
    def reason(self) -> Literal["interval", "summary", "request", "end"]:
        """The saver's `every` came round, a pass ended, the run is stopping, or it is complete."""

    def write(self, path: Path, *, resume_point: bool = True) -> None:
        """Write it, atomically and synced. A resume starts from the latest sound resume point."""

    def write_as(
        self,
        paths: Sequence[Path],
        *,
        resume_point: Path | None,
        then: Callable[[], object] | None = None,
        score: tuple[str, float] | None = None,
    ) -> None:
        """Write it to the first path, and copy that file to the others in turn.

        `resume_point` is one of them, if any. `then` is called once all are safe on disk. What is
        written to checkpoints/best.pt is the run's best, and `score`, as in ("valid.loss", 0.3),
        says why.
        """

    def weights(self) -> Mapping[str, Mapping[str, torch.Tensor]]:
        """Each model's state dict as it is evaluated, for savers with a format of their own."""


class Saver(Protocol):
    """Decides when and where to save. `every`, a Span, is its interval (by default never).

    It gets the training rows, and the `(split, summary)` pairs, since its last call.
    If its `writes_in_background` is true, a write may end after its call, and `then` may be called
    from another thread. Its `save_weights(weights)`, if it has one, is called at the end with each
    model's state dict as it is tested: the best, where the run has one.
    """

    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]], /
    ) -> None: ...
