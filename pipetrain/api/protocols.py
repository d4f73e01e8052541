# mypy: disable-error-code="empty-body"
"""What each stage's component looks like. No base class is needed: the shape is enough.

A `Protocol` has a stage's required members. The `...Methods` class after it declares the optional
ones, as `members.py` explains.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from pipetrain.api.data import Batch, TaskKind
from pipetrain.api.losses import LossKind
from pipetrain.api.members import StateMethods, optional_attribute, optional_method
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
Weights: TypeAlias = Mapping[str, Mapping[str, "torch.Tensor"]]
"""`{model name: state dict}`."""

_Built = TypeVar("_Built")
# Not a Mapping: mypy would then take a mix of classes for plain `type`, which builds anything.
Factories: TypeAlias = dict[str, Callable[..., _Built] | _Built]
"""What a hook returns. With `Factories[Loss]`, a type checker tests what each factory builds.

A plain function may be the component itself.
"""


class FactoryMethods:
    """The optional members of a factory, which are read before anything is built."""

    @optional_attribute
    def loss_kind(self) -> LossKind:
        """Of a loss's factory: what the loss takes for a target."""

    @optional_attribute
    def scores_each_class(self) -> bool:
        """Of a loss's factory: whether the model must give exactly one output for each class."""

    @optional_attribute
    def task(self) -> TaskKind:
        """Of a metric's factory: the only kind of task that the metric is for."""

    @optional_attribute
    def applies_losses(self) -> bool:
        """Of a step's factory: whether the step gives every loss the output and the target."""

    @optional_attribute
    def keeps_modes(self) -> bool:
        """Of a step's factory: whether layers that come in evaluation mode stay in it."""

    @optional_method
    def has_valid_split(self, options: Mapping[str, Any], /) -> bool | None:
        """Of a data factory: whether these options give a `valid` split, if they alone tell.

        An option that is at fault is None. `check` can then refuse a sweep before any data is read.
        """

    @optional_attribute
    def monitor_priority(self) -> int:
        """Of a saver's or schedule's factory whose option `monitor` chooses the best weights.

        A sweep's default monitor is that of the highest priority. A sweep passes its monitor on
        to the first such saver.
        """

    @optional_attribute
    def freezes_parameters(self) -> bool:
        """Of a schedule's factory: whether it chooses what is trained, so `find-lr` keeps it."""

    @optional_attribute
    def shows_progress(self) -> bool:
        """Of a reporter's factory: whether it only shows progress, so a quiet run leaves it out."""

    @optional_attribute
    def class_form(self) -> Literal["columns", "amounts"]:
        """Of a task's factory, if its targets are not class numbers: what a warm start renumbers.

        "columns" is a value for each class, and "amounts" is numbers that the data may have listed
        as classes. The task's `state_dict` then has the classes' names under "names". The
        factory is found by the task's `name`, which must equal its `use`.
        """


class ModelMethods:
    """The optional members of a model."""

    @optional_method
    def example_input(self, size: int, /) -> Any:
        """Makes a batch of inputs, for a model that the data does not feed."""

    @optional_attribute
    def saves_frozen_weights(self) -> bool:
        """False lets checkpoints leave out frozen weights. The factory must load them again."""

    @optional_attribute
    def is_ensemble(self) -> bool:
        """Whether `model(input, with_members=True)` gives the output and its members' outputs."""


class Loss(Protocol):
    """Gives a mean over samples."""

    def __call__(self, output: Any, target: Any, /) -> torch.Tensor: ...


class LossMethods(StateMethods):
    """The optional members of a loss."""

    @optional_method
    def denominator(self, target: Any, /) -> torch.Tensor | float:
        """Gives what the mean divides by, if not the number of samples."""

    @optional_method
    def per_sample(self, output: Any, target: Any, /) -> torch.Tensor:
        """Gives what the loss would be for each sample alone."""

    @optional_attribute
    def ignore_index(self) -> int:
        """The label of the targets that the loss leaves out."""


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


class MetricMethods(StateMethods):
    """The optional members of a metric."""

    @optional_method
    def tally(self, output: Any, target: Any, /) -> tuple[torch.Tensor, torch.Tensor]:
        """Gives a sum and a count for each sample, of many batches at once."""

    @optional_method
    def from_mean(self, mean: Any, /) -> Any:
        """Turns the mean of a `tally` into the metric's value, as RMSE's root does."""

    @optional_method
    def compute(self) -> Any:
        """Gives the value of a whole pass. Such a metric also has `update` and `reset`."""

    @optional_method
    def condense(self, output: Any, target: Any, /) -> tuple[Any, Any]:
        """Gives the smaller pair that `update` needs."""

    @optional_method
    def denominator(self, target: Any, /) -> torch.Tensor | float:
        """Gives what a batch's mean divides by, if not the number of samples."""

    @optional_attribute
    def higher_is_better(self) -> bool:
        """The direction in which the metric improves."""

    @optional_attribute
    def takes(self) -> str:
        """The form of input that it asks the task for, such as "logits", "scores" or "values"."""

    @optional_attribute
    def ignore_index(self) -> int:
        """A label that this metric leaves out, whatever the task does."""


class Transform(Protocol):
    """Augments a whole batch, drawing from `generator` (which is on the CPU) alone.

    A plain callable, such as a torchvision transform, is applied to each sample's input instead.
    """

    def transform_batch(self, batch: Batch, generator: torch.Generator, /) -> Batch: ...


class TransformMethods(StateMethods):
    """The optional members of a transform."""

    @optional_method
    def transform_batch(self, batch: Batch, generator: torch.Generator, /) -> Batch:
        """As in `Transform`. A plain callable lacks it."""

    @optional_method
    def transform_samples(self, batch: Batch, /) -> Batch:
        """Transforms the inputs and targets, one sample at a time and on the CPU.

        Unlike `transform_batch`, it draws from the global generators, which the host seeds.
        """

    @optional_method
    def for_samples(self, indices: torch.Tensor, epoch: int, /) -> Transform:
        """Gives the transform for one batch.

        `indices` are positions in the data's split, and `epoch` counts from 1. It is not called for
        a stream.
        """

    @optional_attribute
    def mixes_samples(self) -> bool:
        """Whether it blends or reorders samples, so that no loss belongs to a single sample."""


class Outcome(NamedTuple):
    """Named losses, each a mean over samples, and the output that metrics and reporters see."""

    losses: Mapping[str, torch.Tensor]
    output: Any = None


class Update(Protocol):
    """The host's way to minimise an objective, handed to a step."""

    @property
    def split(self) -> str:
        """The split of the current batch."""

    @property
    def index(self) -> int:
        """The batch's position in its pass, from 0."""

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

        The host handles micro-batches, precision, clipping and other processes.
        """


class Step(Protocol):
    """What one batch does: calls `update` once or more, and returns the output."""

    def __call__(self, batch: Batch, update: Update, /) -> Any: ...


class StepMethods(StateMethods):
    """The optional members of a step. `LoopHooks` has more, which come all together."""

    @optional_attribute
    def returns_update(self) -> int:
        """n, if the step only returns the output of its nth update.

        The outputs of micro-batches then need not all be kept.
        """

    @optional_method
    def end_pass(self, split: str, /) -> Mapping[str, float] | None:
        """May give numbers for the summary of an epoch or an evaluation."""

    @optional_method
    def end_training(self) -> object:
        """Is called before the last checkpoint and the test."""


class _BeforeStep(Protocol):
    def before_step(self) -> None: ...


class _AfterStep(Protocol):
    def after_step(self) -> str | None: ...


class _AfterPass(Protocol):
    def summary(self, split: str, summary: Summary, /) -> str | None: ...


class _Rate(Protocol):
    def rate(self, lr: float, /) -> float: ...


class _EvaluationWeights(Protocol):
    def evaluation_weights(self) -> Weights: ...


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


class ScheduleMethods(StateMethods):
    """The members of a schedule, which needs only one of them."""

    @optional_method
    def before_step(self) -> None:
        """Is called before each training step."""

    @optional_method
    def after_step(self) -> str | None:
        """Is called after each training step. A string ends the run, and is the reason."""

    @optional_method
    def summary(self, split: str, summary: Summary, /) -> str | None:
        """Follows each epoch and each validation. A string ends the run."""

    @optional_attribute
    def reads_checkpoints(self) -> bool:
        """False says that `summary` opens no checkpoint, so it need not wait for one's write."""

    @optional_method
    def rate(self, lr: float, /) -> float:
        """Gives the coming step's learning rate, from what it would otherwise be."""

    @optional_method
    def evaluation_weights(self) -> Weights:
        """Gives the weights to evaluate and export in place of the trained ones."""


class Reporter(Protocol):
    """Observes the run. It gets every row once, and all rows before a summary or a checkpoint."""

    def report(self, split: str, rows: Rows, /) -> None: ...


class ReporterMethods(StateMethods):
    """The optional members of a reporter."""

    @optional_method
    def report(self, split: str, rows: Rows, /) -> None:
        """As in `Reporter`. A plain function lacks it, and is called itself."""

    @optional_attribute
    def every(self) -> Span:
        """The interval between calls of `report`, by default one second."""

    @optional_method
    def start(self, step: int, /) -> None:
        """Gets the step that training goes on from. Discard what later steps wrote."""

    @optional_method
    def summary(self, split: str, summary: Summary, /) -> None:
        """Gets the exact values over an epoch or an evaluation."""

    @optional_attribute
    def reads_checkpoints(self) -> bool:
        """False says that `summary` opens no checkpoint, so it need not wait for one's write."""

    @optional_method
    def pause(self) -> None:
        """Is called before the terminal is used for a question."""

    @optional_method
    def end(self, status: str, /) -> None:
        """Gets "finished", "paused", "interrupted" or "failed"."""


class Snapshot(Protocol):
    """The run's whole state at this moment, which costs nothing unless it is written."""

    @property
    def reason(self) -> Literal["interval", "summary", "request", "end"]:
        """The saver's `every` has passed, a pass ended, the run is stopping, or it is complete."""

    def write(self, path: Path, *, resume_point: bool = True) -> None:
        """Write it, atomically and synced. A resume starts from the latest valid resume point."""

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

    def weights(self) -> Weights:
        """Each model's state dict as it is evaluated, for savers with a format of their own.

        As with `state_dict()`, the tensors are not copies.
        """


class Saver(Protocol):
    """Decides when and where to save.

    It gets the training rows, and the `(split, summary)` pairs, since its last call.
    """

    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]], /
    ) -> None: ...


class SaverMethods(StateMethods):
    """The optional members of a saver."""

    @optional_method
    def save(
        self, snapshot: Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]], /
    ) -> None:
        """As in `Saver`. A plain function lacks it, and is called itself."""

    @optional_attribute
    def every(self) -> Span:
        """The interval between calls of `save`, by default never."""

    @optional_attribute
    def writes_in_background(self) -> bool:
        """Whether a write may end after `save` returns, and call `then` from another thread."""

    @optional_method
    def save_weights(self, weights: Weights, /) -> None:
        """Is called at the end with the weights that are tested."""
