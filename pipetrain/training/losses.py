"""What the host needs to know about a loss's value."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pipetrain.api.errors import InputError


def denominator_of(loss: Any) -> Callable[[Any], Any] | None:
    """What a loss's mean divides by, if that may not be the number of samples."""
    if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) or hasattr(loss, "denominator"):
        return getattr(loss, "denominator", None)

    def denominator(target: Tensor) -> Tensor | int:
        if target.is_floating_point():
            return len(target)
        counted = target != loss.ignore_index
        return (counted if loss.weight is None else loss.weight[target * counted] * counted).sum()

    return denominator


def summed(terms: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Many layers may add to one term."""
    sums: dict[str, Tensor] = {}
    for name, value in terms:
        sums[name] = sums[name] + value if name in sums else value
    return list(sums.items())


def one_number(name: str, loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(())
    given = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
    raise InputError(
        f"losses.{name}: it must give a tensor of one number, the mean over the samples, but "
        f"gave {given}. To record parts of it, call pipetrain.publish."
    )
