"""Lets code anywhere in a model, loss or dataset add a column to the current batch's row.

Outside a run these calls do nothing, so the same module works in any program.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

Kind = Literal["mean", "sum", "time", "loss"]
Sink = Callable[[str, "Tensor | float", Kind], None]
"""Receives what components publish."""


_sink: Sink | None = None


@contextmanager
def collecting(sink: Sink | None) -> Iterator[None]:
    """Send what is published inside this block to `sink`."""
    global _sink
    outer, _sink = _sink, sink
    try:
        yield
    finally:
        _sink = outer


def forward(name: str, value: Tensor | float, kind: Kind) -> None:
    if _sink is not None:
        _sink(name, value, kind)


def publish(name: str, value: Tensor | float, *, reduce: Literal["mean", "sum"] = "mean") -> None:
    """Record one number in the column `name`. A tensor stays on its device until the next flush.

    A pass's summary holds the mean over samples, or with `reduce="sum"` the total.
    """
    if reduce not in ("mean", "sum"):
        raise ValueError(f'reduce must be "mean" or "sum", not {reduce!r}')
    forward(name, value, reduce)


def add_loss(name: str, value: Tensor) -> None:
    """Add a term, a mean over samples, to the loss being minimised. Its column is `loss_NAME`."""
    forward(name, value, "loss")


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Record the seconds that the host spends inside this block in the column `t_NAME`."""
    start = perf_counter()
    yield
    forward(f"t_{name}", perf_counter() - start, "time")


def is_reserved(column: str) -> bool:
    """Whether the host may write a column of this name, so that no component may use it."""
    fixed = ("step", "epoch", "batch", "size", "loss", "lr", "samples", "time", "grad_norm")
    return column in fixed or column.startswith(("t_", "loss_", "lr_"))
