"""Gives a model that is not in float32, or whose data is not, batches in a type that it takes.

Its parameters alone cannot tell, since it may convert its input itself. So a copy is tried.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipetrain.api import columns
from pipetrain.api.reading import Rule
from pipetrain.build.builder import Builder
from pipetrain.data.loading.loader import Loader
from pipetrain.data.prepare import PreparedData
from pipetrain.data.samples import IndexedSplit, Split
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.toolkit import caller
from pipetrain.torch_utils import modes, nested, rng
from pipetrain.torch_utils.float32_losses import AUTOCAST_TYPES, HALF_TYPES, in_float32

# These refuse an output of another type than their target's or their weights'.
_STRICT_LOSSES = (nn.BCELoss, nn.HuberLoss, nn.CrossEntropyLoss, nn.NLLLoss)


def cast_to_model_dtype(
    builder: Builder, data: PreparedData, loaders: Mapping[str, Loader]
) -> tuple[PreparedData, dict[str, Loader]]:
    """The same data, if the models take it as it is. The step gets its losses in float32."""
    converted = _converted(builder, data, loaders)
    has_halves = builder.plan.run.precision != "fp32" or _weight_types(builder) & set(HALF_TYPES)
    if has_halves and Rule.FLOAT32_LOSSES.applies(data.reading_version):
        losses = builder.losses.items()
        builder.float32_losses.update({name: in_float32(it, builder.device) for name, it in losses})
    return converted


def _converted(
    builder: Builder, data: PreparedData, loaders: Mapping[str, Loader]
) -> tuple[PreparedData, dict[str, Loader]]:
    usual = torch.get_default_dtype()
    weights = _weight_types(builder)
    if data.kept is not None or weights | _float_types(data.example.input) <= {usual}:
        return data, dict(loaders)
    chosen, output = _choose(builder, data, weights)
    wide = torch.float64 if output is torch.float64 else usual
    for loss in builder.losses.values() if builder.plan.run.precision == "fp32" else ():
        if isinstance(loss, _STRICT_LOSSES) and output is not usual:
            _widen(loss, data.example.target, output, wide)
    if chosen is None:
        return data, dict(loaders)

    to_device = replace(data.to_device, input_floats=chosen, target_floats=wide)
    splits = _unrounded(data.splits) if chosen is torch.float64 else data.splits
    example = data.example._replace(input=nested.as_floats(data.example.input, chosen))
    if isinstance(example.input, Tensor):
        builder.data_info = replace(builder.view.data, input_dtype=_name(example.input.dtype))
    data = replace(
        data, splits=splits, to_device=to_device, example=example, info=builder.view.data
    )
    return data, {
        name: each.replace(samples=splits[name], to_device=to_device)
        for name, each in loaders.items()
    }


def input_floats(builder: Builder) -> torch.dtype | None:
    """The type in which a trained run's models take their input, if it is one tensor of floats."""
    dtype: torch.dtype = getattr(torch, builder.view.data.input_dtype or "int64")
    if not (dtype.is_floating_point or dtype.is_complex):
        return None
    # Autocast bridged any difference in training. Widening does the same without it. Rounding may
    # not, since the model may use the input's digits before its first layer.
    weights = _autocast_weight_type(builder)
    return weights if weights and _holds(weights, dtype.to_real()) else dtype.to_real()


def needs_autocast(builder: Builder) -> bool:
    """Whether a trained run's input has more digits than its weights, and autocast bridged that."""
    weights, inputs = _autocast_weight_type(builder), input_floats(builder)
    return weights is not None and inputs is not None and weights != inputs


def fit_without_autocast(builder: Builder, module: nn.Module, example: Tensor) -> Tensor:
    """An export's example input. It is rounded to the weights' type only if `module` insists."""
    if example.is_complex() or not needs_autocast(builder):
        return example
    with suppress(RuntimeError), rng.fork_rng(), torch.no_grad():
        module(example.clone())
        return example
    weights = _weight_types(builder).pop()
    builder.log.say(
        f"An export has no autocast, so this one takes its input rounded to {_name(weights)}, "
        f"though the run was scored on {_name(example.dtype)}. To avoid that, build the model in "
        "float32 and leave the 16 bits to run.precision.",
        "warning",
    )
    return example.to(weights)


def _autocast_weight_type(builder: Builder) -> torch.dtype | None:
    weights = _weight_types(builder)
    return weights.pop() if builder.plan.run.precision != "fp32" and len(weights) == 1 else None


def _holds(wide: torch.dtype, other: torch.dtype) -> bool:
    return torch.promote_types(wide, other) == wide


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose(
    builder: Builder, data: PreparedData, weights: set[torch.dtype]
) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The type for the input, where None leaves it as it is, and that of the models' output."""
    others = sorted(weights, key=lambda each: (-each.itemsize, str(each)))
    # float64 loses nothing, so it comes first, unless the run began before it could be had.
    is_double = weights == {torch.float64} and Rule.FLOAT64_INPUTS.applies(data.reading_version)
    candidates = [torch.float64, None] if is_double else [None, *others]
    inputs = data.example.input
    names = builder.plan.step.options.get("models") or builder.models
    if builder.plan.step.use == DEFAULT_STEP and _float_types(inputs):
        for dtype in candidates:
            with suppress(Exception):  # What is wrong with it will show in the first step.
                converted = inputs if dtype is None else nested.as_floats(inputs, dtype)
                output = _try(builder, [builder.models[name] for name in names], converted)
                return dtype, min(_float_types(output), key=str, default=None)
    # Nothing is known of how an own step calls its models, but it cannot mind more digits.
    return candidates[0], others[0] if len(others) == 1 else None


def _try(builder: Builder, models: Sequence[nn.Module], inputs: Any) -> Any:
    dtype = AUTOCAST_TYPES.get(builder.plan.run.precision)
    autocast = torch.autocast(builder.device.type, dtype) if dtype else nullcontext()
    inputs = nested.map_tensors(Tensor.clone, inputs)
    with rng.fork_rng(builder.device), torch.no_grad(), autocast, columns.collecting(None):
        for model in models:
            inputs = caller(_sharing_weights(model).eval())(inputs)
    return inputs


def _sharing_weights(model: nn.Module) -> nn.Module:
    """A copy, so that whatever a model remembers of its calls stays as it is."""
    # A `train` method of its own may write to the weights.
    may_write = any(type(each).train is not nn.Module.train for each in model.modules())
    shared = [] if may_write else [each for each in model.parameters() if not is_lazy(each)]
    return modes.copy_of(model, shared)


def _weight_types(builder: Builder) -> set[torch.dtype]:
    return _float_types([[*model.parameters()] for model in builder.models.values()])


def _float_types(value: Any) -> set[torch.dtype]:
    types = (each.dtype for each in nested.tensors_in(value))
    return {each.to_real() for each in types if each.is_floating_point or each.is_complex}


def _widen(loss: nn.Module, target: Any, output: torch.dtype | None, wide: torch.dtype) -> None:
    if _float_types([target, *loss.buffers()]) - {output}:
        loss.to(wide)
        loss.register_forward_pre_hook(partial(_in_type, wide))


def _in_type(dtype: torch.dtype, loss: nn.Module, arguments: Any) -> Any:
    return nested.as_floats(arguments, dtype)


def _unrounded(splits: Mapping[str, Split]) -> dict[str, Split]:
    """A dataset that rounds its file's numbers to float32 may offer `in_float64()`."""
    found, exact = dict(splits), dict[int, Any]()
    for name, split in splits.items():
        if isinstance(split, IndexedSplit) and (in_float64 := split.methods.in_float64):
            if id(split.dataset) not in exact:  # Splits may share a dataset.
                exact[id(split.dataset)] = in_float64()
            found[name] = replace(split, dataset=exact[id(split.dataset)])
    return found
