"""Casts the batches to a dtype that the models accept, where either is not in float32.

The parameters' dtype does not decide that, since a model may convert its input itself. So a copy
of the model is tried on a sample.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse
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
from pipetrain.torch_utils.float32_losses import autocast_for, in_float32
from pipetrain.torch_utils.nested import HALF_TYPES, dtype_name

# These refuse an output of another type than their target's or their weights'.
_STRICT_LOSSES = (nn.BCELoss, nn.HuberLoss, nn.CrossEntropyLoss, nn.NLLLoss)


def cast_to_model_dtype(
    builder: Builder, data: PreparedData, loaders: Mapping[str, Loader]
) -> tuple[PreparedData, dict[str, Loader]]:
    """Returns the data and loaders with the casts. Wraps 16-bit runs' losses in float32."""
    converted = _convert_inputs(builder, data, loaders)
    has_halves = builder.plan.run.precision != "fp32" or _weight_types(builder) & set(HALF_TYPES)
    if has_halves and Rule.FLOAT32_LOSSES.applies(data.reading_version):
        for name, loss in builder.losses.items():
            builder.float32_losses[name] = in_float32(loss, builder.device)
    return converted


def _convert_inputs(
    builder: Builder, data: PreparedData, loaders: Mapping[str, Loader]
) -> tuple[PreparedData, dict[str, Loader]]:
    default = torch.get_default_dtype()
    weights = _weight_types(builder)
    if data.kept is not None or weights | _float_types(data.example.input) <= {default}:
        return data, dict(loaders)
    chosen, output = _choose_dtypes(builder, data, weights)
    wide = torch.float64 if output is torch.float64 else default
    if builder.plan.run.precision == "fp32" and output is not default:
        for loss in builder.losses.values():
            if isinstance(loss, _STRICT_LOSSES):
                _widen(loss, data.example.target, output, wide)
    if chosen is None:
        return data, dict(loaders)

    to_device = replace(data.to_device, input_floats=chosen, target_floats=wide)
    splits = _in_float64(data.splits) if chosen is torch.float64 else data.splits
    example = data.example._replace(input=nested.as_floats(data.example.input, chosen))
    if isinstance(example.input, Tensor):
        builder.data_info = replace(builder.view.data, input_dtype=dtype_name(example.input.dtype))
    data = replace(
        data, splits=splits, to_device=to_device, example=example, info=builder.view.data
    )
    return data, {
        name: loader.replace(samples=splits[name], to_device=to_device)
        for name, loader in loaders.items()
    }


def input_floats(builder: Builder) -> torch.dtype | None:
    """The type in which a trained run's models take their input, if it is one tensor of floats."""
    dtype: torch.dtype = getattr(torch, builder.view.data.input_dtype or "int64")
    if not (dtype.is_floating_point or dtype.is_complex):
        return None
    # Autocast bridged any difference in training. Widening does the same without it. Rounding may
    # not, since the model may use the input's digits before its first layer.
    weights = _autocast_weight_type(builder)
    real = dtype.to_real()
    return weights if weights and torch.promote_types(weights, real) == weights else real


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
        f"An export has no autocast, so this one takes its input rounded to {dtype_name(weights)}, "
        f"though the run was scored on {dtype_name(example.dtype)}. To avoid that, build the model "
        "in float32 and leave the 16 bits to run.precision.",
        "warning",
    )
    return example.to(weights)


def _autocast_weight_type(builder: Builder) -> torch.dtype | None:
    weights = _weight_types(builder)
    return weights.pop() if builder.plan.run.precision != "fp32" and len(weights) == 1 else None


def _choose_dtypes(
    builder: Builder, data: PreparedData, weights: set[torch.dtype]
) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The type for the input, where None leaves it as it is, and that of the models' output."""
    others = sorted(weights, key=lambda weight_type: (-weight_type.itemsize, str(weight_type)))
    # float64 loses nothing, so it comes first, unless the run began before it could be had.
    is_double = weights == {torch.float64} and Rule.FLOAT64_INPUTS.applies(data.reading_version)
    candidates = [torch.float64, None] if is_double else [None, *others]
    inputs = data.example.input
    names = builder.plan.step.options.get("models") or builder.models
    if builder.plan.step.use == DEFAULT_STEP and _float_types(inputs):
        for dtype in candidates:
            with suppress(Exception):  # A real fault in the model shows in the first step.
                converted = inputs if dtype is None else nested.as_floats(inputs, dtype)
                output = _trial_forward(
                    builder, [builder.models[name] for name in names], converted
                )
                return dtype, min(_float_types(output), key=str, default=None)
    # How a custom step calls its models is unknown, but more precision does no harm.
    return candidates[0], others[0] if len(others) == 1 else None


def _trial_forward(builder: Builder, models: Sequence[nn.Module], inputs: Any) -> Any:
    autocast = autocast_for(builder.plan.run.precision, builder.device)
    inputs = nested.map_tensors(Tensor.clone, inputs)
    with rng.fork_rng(builder.device), torch.no_grad(), autocast, columns.collecting(None):
        for model in models:
            inputs = caller(_copy_sharing_weights(model).eval())(inputs)
    return inputs


def _copy_sharing_weights(model: nn.Module) -> nn.Module:
    """A copy, so that whatever a model remembers of its calls stays as it is."""
    # An overridden `train` method may write to the weights.
    may_write = any(type(layer).train is not nn.Module.train for layer in model.modules())
    return modes.copy_model(model, () if may_write else filterfalse(is_lazy, model.parameters()))


def _weight_types(builder: Builder) -> set[torch.dtype]:
    return _float_types([[*model.parameters()] for model in builder.models.values()])


def _float_types(value: Any) -> set[torch.dtype]:
    types = (tensor.dtype for tensor in nested.tensors_in(value))
    return {dtype.to_real() for dtype in types if dtype.is_floating_point or dtype.is_complex}


def _widen(loss: nn.Module, target: Any, output: torch.dtype | None, wide: torch.dtype) -> None:
    if _float_types([target, *loss.buffers()]) - {output}:
        loss.to(wide)
        loss.register_forward_pre_hook(partial(_cast_arguments, wide))


def _cast_arguments(dtype: torch.dtype, loss: nn.Module, arguments: Any) -> Any:
    return nested.as_floats(arguments, dtype)


def _in_float64(splits: Mapping[str, Split]) -> dict[str, Split]:
    """A dataset that rounds its file's numbers to float32 may offer `in_float64()`."""
    found, exact = dict(splits), dict[int, Any]()
    for name, split in splits.items():
        if isinstance(split, IndexedSplit) and (in_float64 := split.methods.in_float64):
            if id(split.dataset) not in exact:  # Splits may share a dataset.
                exact[id(split.dataset)] = in_float64()
            found[name] = replace(split, dataset=exact[id(split.dataset)])
    return found
