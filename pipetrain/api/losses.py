"""What a pipeline's losses take a target for. The data and the task are built before them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pipetrain.api.data import TaskKind

LossKind = Literal["classes", "binary", "overlap", "error", "raw", "unknown"]
"""What a loss takes for a target.

- "classes": a class number or class probabilities, as cross-entropy does.
- "binary": values from 0 to 1, with one score for each.
- "overlap": either of those, as Dice does.
- "error": numbers, of which only the distance from the output counts. They may be standardised.
- "raw": numbers that must keep their scale, such as Poisson counts.
"""

_Marked = TypeVar("_Marked", bound=Callable[..., Any])


@dataclass(frozen=True)
class LossInfo:
    """What the pipeline trains for. The default knows nothing, as in `pipetrain init`."""

    kinds: Mapping[str, LossKind] = field(default_factory=dict)
    """Of each loss, by its table's name."""
    applied: bool = False
    """Whether the step gives every loss the output and the target. Another may do anything."""
    task: str | None = None
    """The `use` of [task]. None where there is no pipeline."""
    ignore_index: int | None = None
    """The label to leave out, as [task] or else a loss's table has it."""
    scored: frozenset[TaskKind] = frozenset()
    """The tasks that the stated metrics are for, where a metric's factory has a `task`."""


_info: ContextVar[LossInfo | None] = ContextVar("loss_info", default=None)


def loss_info() -> LossInfo:
    """In a data factory or a task's, what is known of the pipeline's losses."""
    return _info.get() or LossInfo()


def loss_kind(kind: LossKind) -> Callable[[_Marked], _Marked]:
    """A decorator that states the kind of a loss's function, class or factory."""

    def mark(loss: Any) -> Any:
        loss.loss_kind = kind
        return loss

    return mark


@contextmanager
def training_for(info: LossInfo) -> Iterator[None]:
    token = _info.set(info)
    try:
        yield
    finally:
        _info.reset(token)
