"""How a loss is reduced over a batch, and checks of its value."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import LossMethods
from pipetrain.pipeline.signature import is_from_torch
from pipetrain.toolkit import cross_entropy_denominator


def denominator_of(loss: Any) -> Callable[[Any], Any] | None:
    """A function from a target to what the loss's mean divides by. None means the batch size."""
    if (denominator := members_of(loss, LossMethods).denominator) is not None:
        return denominator
    function = loss.func if isinstance(loss, partial) else loss
    is_function = function is functional.cross_entropy or function is functional.nll_loss
    if not (is_function or isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss)) or is_a_sum(loss):
        return None
    # Read at each call, since a schedule may change the loss's weights.
    return lambda target: cross_entropy_denominator(
        target, _option(loss, "weight", None), _option(loss, "ignore_index", -100)
    )


def is_a_sum(loss: Any) -> bool:
    """Whether the loss is torch's or torchvision's, with `reduction="sum"`."""
    return is_from_torch(loss) and _option(loss, "reduction", None) == "sum"


def _option(loss: Any, name: str, default: Any) -> Any:
    if isinstance(loss, partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


def sum_by_name(terms: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Adds up the terms of each name, since many layers may call `add_loss` with one name."""
    sums: dict[str, Tensor] = {}
    for name, value in terms:
        sums[name] = sums[name] + value if name in sums else value
    return list(sums.items())


def to_scalar(name: str, loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(())
    given = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise InputError(
        f"losses.{name}: it must give a tensor of one number, the mean over the samples, but "
        f"gave {given}. To record parts of it, call pipetrain.publish."
    )
