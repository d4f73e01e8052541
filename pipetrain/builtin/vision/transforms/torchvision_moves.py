"""Has torchvision's geometric transforms move a sample's target along with its input."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain import Batch, InputError, Task, TransformMethods

Pair = tuple[Any, Tensor]

_GEOMETRIC = {
    *("RandomHorizontalFlip", "RandomVerticalFlip", "Resize", "CenterCrop", "RandomResizedCrop"),
    *("Pad", "RandomZoomOut", "RandomRotation", "RandomAffine", "RandomCrop", "RandomPerspective"),
    *("ElasticTransform", "ScaleJitter", "RandomShortestSize", "RandomResize"),
}
_CONTAINERS = {"Compose", "RandomApply", "RandomChoice", "RandomOrder"}
_CANNOT_MOVE_TARGETS = {"AutoAugment", "RandAugment", "TrivialAugmentWide", "AugMix"}
_FUNCTIONS = "horizontal_flip vertical_flip resize center_crop resized_crop pad rotate affine crop"
_FUNCTIONS += " perspective elastic"


@dataclass(frozen=True)
class MovingTargets(TransformMethods):
    """A transform of one sample at a time, which is given the target too."""

    transform: Callable[[Pair], Pair]
    task: Task

    def transform_samples(self, batch: Batch) -> Batch:
        if batch.target is None:  # The target is the input, and is taken from it afterwards.
            batch = batch._replace(target=batch.input)
            return self.transform_samples(batch)._replace(target=None)
        move = _Move(self.transform, batch.input, torch.get_rng_state())
        target = self.task.move_target(batch.target, move)
        if move.moved_inputs is None:
            move.images(batch.input)
        return Batch(move.moved_inputs, target, batch.size)


@dataclass
class _Move:
    """Moves the inputs as well, since torchvision draws and applies in one call."""

    transform: Callable[[Pair], Pair]
    inputs: Tensor
    rng_state: Tensor
    moved_inputs: Tensor | None = None

    def images(self, images: Tensor) -> Tensor:
        return self._moved([_as_target(image, None) for image in images])

    def masks(self, masks: Tensor, fill: int) -> Tensor:
        return self._moved([_as_target(mask, fill) for mask in masks])

    def boxes(self, boxes: Tensor) -> Tensor:
        from torchvision.tv_tensors import BoundingBoxes

        def sides(images: Tensor) -> Tensor:
            return boxes.new_tensor([images.shape[-1], images.shape[-2]] * 2)

        form = {"format": "XYXY", "canvas_size": self.inputs.shape[-2:], "clamping_mode": None}
        moved = self._moved([BoundingBoxes(rows, **form) for rows in boxes * sides(self.inputs)])
        assert self.moved_inputs is not None
        return moved / sides(self.moved_inputs)

    def _moved(self, targets: list[Tensor]) -> Tensor:
        torch.set_rng_state(self.rng_state)
        pairs = zip(self.inputs, targets, strict=True)
        inputs, moved = zip(*map(self.transform, pairs), strict=True)
        self.moved_inputs = torch.stack(inputs)
        return torch.stack([target.as_subclass(Tensor) for target in moved])


def with_moving_target(
    transform: Any, task: Task, check_input_only: Callable[[Any], None]
) -> MovingTargets | None:
    """None if no part of the transform is known to move pixels.

    `check_input_only` is called with each part that is the user's own code.
    """
    moves: list[str] = []

    def paired(part: Any) -> Callable[[Pair], Pair]:
        name, is_torchvision = type(part).__name__, type(part).__module__.startswith("torchvision.")
        if type(part) is nn.Sequential:
            return partial(_compose, [paired(child) for child in part])
        if is_torchvision and name in _CONTAINERS:
            container: Callable[[Pair], Pair] = copy.copy(part)
            vars(container)["transforms"] = [paired(child) for child in part.transforms]
            return container
        if is_torchvision and name in _GEOMETRIC:
            moves.append(name)
            return partial(_input_and_target, _as_v2(part))
        if is_torchvision and name in _CANNOT_MOVE_TARGETS:
            raise InputError(
                f"{name} rotates and shifts the input, but cannot move the target with it; use "
                "RandomAffine and ColorJitter"
            )
        if not is_torchvision or name == "Lambda":
            check_input_only(part)
        return partial(_input_only, part)

    combined = paired(transform)
    return MovingTargets(combined, task) if moves else None


def _compose(parts: list[Callable[[Pair], Pair]], pair: Pair) -> Pair:
    for part in parts:
        pair = part(pair)
    return pair


def _input_only(transform: Any, pair: Pair) -> Pair:
    return transform(pair[0]), pair[1]


def _input_and_target(transform: Any, pair: Pair) -> Pair:
    from torchvision.transforms.v2.functional import get_size

    name, sizes = type(transform).__name__, [get_size(item) for item in pair]
    if sizes[0] != sizes[1] and not name.endswith("Flip"):
        raise InputError(
            f"loader.augment: {name} needs a target of the input's size, but they are {sizes[1]} "
            f"and {sizes[0]}; vision.random_crop and vision.resized_crop take any size"
        )
    return transform(pair)  # type: ignore[no-any-return]


def _as_v2(transform: Any) -> Any:
    """A v1 transform takes one image. The v2 transform of the same name takes a pair."""
    from torchvision.transforms import v2

    if isinstance(transform, v2.Transform):
        return transform
    kind = getattr(v2, type(transform).__name__)
    names = inspect.signature(kind).parameters
    return kind(**{name: getattr(transform, name) for name in names if hasattr(transform, name)})


def _as_target(values: Tensor, fill: int | None) -> Tensor:
    target: Tensor = values.as_subclass(_target_type())
    vars(target)["label"] = fill
    return target


@cache
def _target_type() -> Any:
    """A tv_tensor for targets: a mask that is padded with its `label`, or an image if None."""
    from torchvision import tv_tensors
    from torchvision.transforms.v2 import functional

    class Target(tv_tensors.Mask):  # type: ignore[misc]
        pass

    def kernel(function: Any, target: Any, *arguments: Any, **options: Any) -> Tensor:
        label = vars(target)["label"]
        is_number = isinstance(options.get("fill"), int | float)
        if "fill" in options and (label is not None or not is_number):
            options["fill"] = label or 0
        kind = tv_tensors.Image if label is None else tv_tensors.Mask
        return _as_target(function(target.as_subclass(kind), *arguments, **options), label)

    for function in (getattr(functional, name) for name in _FUNCTIONS.split()):
        functional.register_kernel(function, Target)(partial(kernel, function))
    return Target
