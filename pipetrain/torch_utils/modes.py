"""Which modules are in training mode, and which parameters take gradients."""

import copy
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.api.reading import Rule
from pipetrain.torch_utils import nested

Flags = dict[str, dict[str, bool]]
"""Under "training" by module name, and under "trainable" by parameter name."""


def flags_of(model: nn.Module) -> Flags:
    return {
        "training": {name: module.training for name, module in model.named_modules()},
        "trainable": {
            name: parameter.requires_grad for name, parameter in model.named_parameters()
        },
    }


def flags_changed(model: nn.Module, since: Flags) -> Flags:
    return {
        kind: {name: flag for name, flag in flags.items() if since[kind].get(name) != flag}
        for kind, flags in flags_of(model).items()
    }


def set_flags(model: nn.Module, flags: Flags) -> None:
    for name, module in model.named_modules():
        module.training = flags["training"].get(name, module.training)
    for name, parameter in model.named_parameters():
        # By assignment, which a lazy parameter allows too.
        parameter.requires_grad = flags["trainable"].get(name, parameter.requires_grad)


def keep_frozen_layers(
    module: nn.Module,
    in_eval: Container[nn.Module],
    trained: Container[Tensor],
    parent_trains: bool = True,
    parent_was_switched: bool = False,
) -> None:
    """After `train()`, put frozen modules that were built `in_eval` back into evaluation mode.

    A module is frozen if none of its parameters is `trained`. A layer with no parameters follows
    its parent. Inside a module that was built in evaluation mode but does train, only layers with
    running statistics stay in that mode. So dropout stays active around LoRA's adapters.
    """
    parameters = list(module.parameters())
    trains = any(parameter in trained for parameter in parameters) if parameters else parent_trains
    has_statistics = "running_mean" in dict(module.named_buffers(recurse=False))
    built_in_eval = module in in_eval
    if built_in_eval and not trains and (has_statistics or not parent_was_switched):
        module.training = False
    was_switched = built_in_eval and (trains or parent_was_switched)
    for child in module.children():
        keep_frozen_layers(child, in_eval, trained, trains, was_switched)


def sparse_tables(modules: Iterable[nn.Module]) -> set[Tensor]:
    """The weights whose gradients are sparse."""
    return {
        layer.weight
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
    }


def copy_model(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """`deepcopy`, also for a model that holds a non-leaf tensor, as `weight_norm` makes it do."""
    held = nested.tensors_in([list(vars(module).values()) for module in model.modules()])
    memo = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    return copy.deepcopy(model, memo | {id(tensor): tensor for tensor in shared})


def fit_buffers(
    model: nn.Module, state: Mapping[str, Any], device: torch.device | None = None
) -> None:
    """Resize the buffers that grow in training, or begin as None, so that `state` can be loaded."""
    layers = dict(model.named_modules(remove_duplicate=False))
    for key, saved in state.items():
        path, _, name = key.rpartition(".")
        current: Any = getattr(layers.get(path), name, False)
        if type(saved) is Tensor and (
            current is None or (type(current) is Tensor and current.shape != saved.shape)
        ):
            with suppress(KeyError):  # It is no buffer, and loading says what is wrong.
                layers[path].register_buffer(name, saved.to(device, copy=True))


@contextmanager
def not_training(modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Clear the `training` flags under `no_grad`, without calling any module's `train` method."""
    modes = [(layer, layer.training) for module in modules.values() for layer in module.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def evaluating(
    modules: Mapping[str, nn.Module], weights: Mapping[str, Mapping[str, Tensor]] | None = None
) -> Iterator[None]:
    """Evaluation mode, with other weights if given. Afterwards every bit is as it was."""
    # A custom `train` may merge adapters into the weights, and unmerging them would round.
    with_custom_train = [
        name for name, module in modules.items() if any(map(_overrides_train, module.modules()))
    ]
    modes = {name: modules[name].training for name in with_custom_train}
    with (
        not_training(modules),
        swapped_weights(modules, weights or {}, also_restored=with_custom_train),
    ):
        try:
            for name in with_custom_train:
                modules[name].eval()
            yield
        finally:
            for name, training in modes.items():
                # A frozen model was built with `train()` too, and has only its flags switched.
                modules[name].train(training or Rule.TRAIN_MODE_AFTER_EVAL.applies())


@contextmanager
def swapped_weights(
    modules: Mapping[str, nn.Module],
    weights: Mapping[str, Mapping[str, Tensor]],
    also_restored: Iterable[str] = (),
) -> Iterator[None]:
    """Load other weights, such as averages, for the block. The modes do not change."""
    names = {*weights, *also_restored}
    trained = {name: copy.deepcopy(modules[name].state_dict()) for name in names}
    try:
        for name, state in weights.items():
            modules[name].load_state_dict(state)
        yield
    finally:
        for name, state in trained.items():
            fit_buffers(modules[name], state)
            modules[name].load_state_dict(state)


def _overrides_train(module: nn.Module) -> bool:
    """The override in transformers is ignored: it only swaps kernels, and its models are large."""
    train = type(module).train
    return train is not nn.Module.train and train.__module__ != "transformers.modeling_utils"
