"""What kind of target a pipeline's losses take. The data and the task, built first, ask this."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pipetrain.api.data import TaskKind

LossKind = Literal["classes", "binary", "overlap", "error", "raw", "unknown"]
"""The kind of target that a loss takes.

- "classes": a class number or class probabilities, as cross-entropy does.
- "binary": values from 0 to 1, with one score for each.
- "overlap": either of the above, as Dice does.
- "error": numbers, of which only the distance from the output counts. They may be standardised.
- "raw": numbers that must keep their scale, such as Poisson counts.
"""

_Marked = TypeVar("_Marked", bound=Callable[..., Any])


@dataclass(frozen=True)
class LossInfo:
    """What the pipeline's losses and metrics say about the target. The default says nothing."""

    kinds: Mapping[str, LossKind] = field(default_factory=dict)
    """Each loss's kind, by the name of its table."""
    applied: bool = False
    """Whether the step is known to call every loss with the output and the target."""
    task: str | None = None
    """The `use` of [task]. None where there is no pipeline."""
    ignore_index: int | None = None
    """The label to leave out, from [task] or else from a loss's table."""
    scored: frozenset[TaskKind] = frozenset()
    """The kinds of task that the pipeline's metrics are for, if their factories declare one."""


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
def with_loss_info(info: LossInfo) -> Iterator[None]:
    token = _info.set(info)
    try:
        yield
    finally:
        _info.reset(token)
