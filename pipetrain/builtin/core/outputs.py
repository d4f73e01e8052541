"""Finds the scores in a model's output and aligns them with the target, for tasks and losses."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch, InputError

CONVENTIONAL_KEYS = ("logits", "out")
# Probabilities fitted by mse stray past 0 and 1. They count as certain, yet keep their order.
_BELOW_ANY_LOG, _CERTAIN = 200, 1e9


def tensor_parts(output: Any) -> dict[Any, Tensor]:
    """The tensors of a tuple, a dict or an output object, by position or name."""
    if isinstance(output, Mapping):
        items = dict(output)
    elif isinstance(output, tuple | list):
        items = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    elif dataclasses.is_dataclass(output):
        names = (field.name for field in dataclasses.fields(output))
        items = {name: getattr(output, name, None) for name in names}
    else:
        items = getattr(output, "__dict__", None) or {"logits": getattr(output, "logits", None)}
    return {key: part for key, part in items.items() if isinstance(part, Tensor)}


def model_inputs(batch: Batch) -> list[Any]:
    """The input and its parts, less the `labels` that transformers' models take for their loss."""
    parts = tensor_parts(batch.input)
    return [batch.input, *(part for key, part in parts.items() if key != "labels")]


def likely_parts(output: Any, target: Any, width: Callable[[], int] = int) -> list[Any]:
    """The keys of the parts that may predict the target, narrowed by name, type and shape.

    `width` gives the number of scores for each target. It may cost a pass over the data.
    """
    parts = tensor_parts(output)
    tests = (
        lambda key: key in CONVENTIONAL_KEYS,
        lambda key: parts[key].ndim > 0 and parts[key].is_floating_point(),
        lambda key: isinstance(target, Tensor) and shapes_fit(parts[key], target),
        lambda key: isinstance(target, Tensor) and parts[key].numel() == target.numel() * width(),
    )
    keys = list(parts)
    for test in tests:
        if len(keys) > 1:
            keys = list(filter(test, keys)) or keys
    return keys


def main_output(
    output: Any, key: Any, target: Any = None, width: Callable[[], int] = int
) -> Tensor:
    """The part `key` of the output, or else the likeliest."""
    if isinstance(output, Tensor):
        return output
    parts = tensor_parts(output)
    if key is None:
        key = next(iter(likely_parts(output, target, width)), None)
    if key in parts:
        return parts[key]
    if isinstance(key, int) and -len(parts) <= key < len(parts):
        return list(parts.values())[key]
    if not parts:
        raise InputError(f"the model's output ({type(output).__name__}) holds no tensor")
    raise InputError(f"task.output: the model's output has no {key!r}, but {list(parts)}")


def tensor_target(target: Any) -> Tensor:
    if not isinstance(target, Tensor):
        what = f"the data's target ({type(target).__name__})"
        raise InputError(f"{what} must be a tensor for a built-in loss or metric")
    return target


def shapes_fit(output: Tensor, target: Tensor) -> bool:
    """Whether the output has one number, or one score per class, for each target value."""
    return is_elementwise(output, target) or bool(class_axes(output, target))


def is_elementwise(output: Tensor, target: Tensor) -> bool:
    """Whether the shapes differ only in dimensions of size 1."""
    return _squeezed(output.shape) == _squeezed(target.shape)


def reshape_target(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape. torch would broadcast where this refuses."""
    if output.shape != target.shape and not is_elementwise(output, target):
        advice = "one output is needed for each target value"
        if not target.is_floating_point():
            advice += (
                '; for classes, set loss.use = "cross_entropy" and a metric such as "accuracy"'
            )
        raise mismatch(output, target, advice)
    return target if output.shape == target.shape else target.reshape(output.shape)


def broadcasts(function: Callable[[Tensor, Tensor], Any], output: Tensor, target: Tensor) -> bool:
    """Whether a loss or metric broadcasts shapes such as (n, 1) and (n,) against each other.

    If so, its value ignores the order of the targets until the shapes are made equal.
    """

    def ignores_order(given: Tensor) -> bool:
        values = (function(given, order) for order in (target, target.roll(1, 0)))
        first, second = (float(value[0] if isinstance(value, tuple) else value) for value in values)
        return abs(first - second) <= 64 * torch.finfo(given.dtype).eps * abs(first)

    try:
        return ignores_order(output) and not ignores_order(output.reshape(target.shape))
    except Exception:
        return False  # The function is written for the unequal shapes.


def class_axes(output: Tensor, target: Tensor) -> list[int]:
    """The dimensions that could hold a score for each class, given a target of class numbers."""
    # A model that ends in squeeze() loses the first dimension of a batch of one.
    first = 0 if target.shape[:1] == (1,) and output.shape[:1] != (1,) else 1
    wanted = (_squeezed(target.shape), [target.numel()] if output.ndim == 2 else None)
    return [
        axis
        for axis in dict.fromkeys((first, output.ndim - 1))
        if first <= axis < output.ndim
        and output.shape[axis] > 1
        and _squeezed(output.shape[:axis] + output.shape[axis + 1 :]) in wanted
    ]


def classes_first(output: Tensor, target: Tensor, class_axis: int | None) -> tuple[Tensor, Tensor]:
    """Scores of shape (samples, classes, ...), and class numbers of shape (samples, ...).

    `class_axis` matters only where the shapes allow both the first and the last.
    """
    axes = class_axes(output, target)
    if not axes:
        raise mismatch(output, target, "a score is needed for each class of each target")
    if target.ndim > 1 and target.shape[1] == 1 and target.ndim >= output.ndim:
        target = target.squeeze(1)
    axis = axes[0] if class_axis in (None, 1) else axes[-1]
    scores = output.movedim(axis, -1).reshape(*target.shape, output.shape[axis])
    return scores.movedim(-1, 1), target


def align(
    output: Tensor, target: Tensor, class_axis: int | None, shift: bool | None
) -> tuple[Tensor, Tensor]:
    """As `classes_first`. With `shift`, each position's scores meet the next position's target."""
    if shift and not shapes_fit(output, target):  # The model has dropped its last position itself.
        return classes_first(output, target[:, 1:], class_axis)
    scores, target = classes_first(output, target, class_axis)
    return (scores[:, :, :-1], target[:, 1:]) if shift else (scores, target)


def with_batch_axis(output: Tensor, size: int) -> Tensor:
    """Puts back what squeeze() took from a batch of one."""
    return output[None] if size == 1 and output.shape[:1] != (1,) else output


def as_logits(scores: Tensor, outputs: str | None) -> Tensor:
    """Logits from scores for several classes. Log-probabilities are logits already."""
    if outputs != "probabilities":
        return scores
    return torch.where(scores < 0, scores - _BELOW_ANY_LOG, scores.log())


def as_log_odds(scores: Tensor, outputs: str | None) -> Tensor:
    """Log-odds from scores that each stand for one class against the rest."""
    if outputs == "probabilities":
        scores = to_float64(scores)
        is_inside = (scores > 0) & (scores < 1)
        return torch.where(is_inside, scores.logit(), scores + (scores - 0.5).sign() * _CERTAIN)
    return scores - (-scores.expm1()).log() if outputs == "log_probabilities" else scores


def to_float64(values: Tensor) -> Tensor:
    """Gives float32 on Apple's GPUs, which have no float64."""
    return values.to(torch.float32 if values.is_mps else torch.float64)


def mismatch(output: Tensor, target: Tensor, advice: str) -> InputError:
    shapes = f"{tuple(output.shape)} and the data's target {tuple(target.shape)}"
    return InputError(f"the model's output has shape {shapes}: {advice}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
