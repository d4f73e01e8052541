"""The read-only view of a run that a factory gets by annotating a parameter with it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from pipetrain.api.data import Batch, DataInfo
    from pipetrain.api.monitor import Monitor
    from pipetrain.api.span import Span
    from pipetrain.api.task import Task


class RunView(Protocol):
    """The run's current state. Keep the view, and read it whenever your component is called."""

    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path: ...

    @property
    def is_rehearsal(self) -> bool:
        """Whether it is a dry run or another short check, whose folder is thrown away."""

    @property
    def seed(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def data(self) -> DataInfo: ...

    @property
    def task(self) -> Task:
        """What targets and outputs mean. The first batch may replace it, so read it each time."""

    @property
    def pipeline(self) -> Mapping[str, Any]:
        """A copy of the pipeline's tables, in plural form and with the defaults filled in."""

    @property
    def length(self) -> Span: ...

    @property
    def step(self) -> int:
        """Training steps done."""

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, from 1."""

    @property
    def samples(self) -> int: ...

    @property
    def time(self) -> float: ...

    @property
    def models(self) -> Mapping[str, torch.nn.Module]: ...

    @property
    def losses(self) -> Mapping[str, Any]: ...

    @property
    def optimizers(self) -> Mapping[str, torch.optim.Optimizer]: ...

    @property
    def monitors(self) -> Mapping[str, Monitor]:
        """The monitors of the components built so far, by a key like "schedules.main.monitor"."""

    @property
    def minimises_one_loss(self) -> bool:
        """False once a custom step has given its optimizers separate objectives, as in a GAN."""

    @property
    def loss_weights(self) -> list[dict[str, float]]:
        """The `weights` of each update that had any, in the latest batch."""

    @property
    def batch(self) -> Batch | None:
        """The latest batch of the current split, as the model got it."""

    @property
    def output(self) -> Any:
        """What the step gave for that batch, detached.

        Of a large output that was made in micro-batches, only the first samples are kept.
        """

    def training_samples(self, count: int) -> Batch | None:
        """Up to `count` samples from all over the training split, or from a stream's start.

        They are as the model gets them, but not augmented, and the same in every process. None
        where a trained model is rebuilt without its data.
        """

    def passed(self, span: Span) -> float:
        """How many times `span` has gone by: 0.5 half-way through it, 2.0 after two of them."""

    def steps_in(self, span: Span) -> int | None:
        """The number of steps in `span`, from the start. None if unknown, as for a span of time."""

    def log(self, message: str, **fields: Any) -> None:
        """Tell the user, and write a line of `log.jsonl`."""

    def warn(self, message: str, **fields: Any) -> None:
        """Like `log`, for something that has gone wrong. It is printed in a quiet run too."""
