"""The global generators of torch, NumPy and Python: seeding, saving and forking them."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

CPU = torch.device("cpu")


def derive(*purpose: int | str) -> int:
    """A seed that depends on nothing but its arguments."""
    digest = hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*purpose: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*purpose))


def seed_globals(seed: int, device: torch.device = CPU, python_seed: int | None = None) -> None:
    # torch.manual_seed also visits every backend, which takes 200 times as long.
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed if python_seed is None else python_seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def get_state(device: torch.device = CPU) -> dict[str, Any]:
    state = {
        "cpu": torch.get_rng_state(),
        "numpy": np.random.get_state(),
        "python": random.getstate(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    torch.set_rng_state(state["cpu"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        module = torch.get_device_module(device)
        # Even setting the state that it has would reseed cuDNN's dropout, as explained below.
        if not torch.equal(module.get_rng_state(device), state[device.type]):
            module.set_rng_state(state[device.type], device)


@contextmanager
def fork_rng(device: torch.device = CPU, seed: int | None = None) -> Iterator[None]:
    """Draws inside this block leave the generators as they were."""
    state = get_state(device)
    try:
        if seed is not None:
            seed_globals(seed, device)
        yield
    finally:
        set_state(state, device)


@contextmanager
def repeatable_rnn_dropout(models: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """cuDNN's dropout between an RNN's layers has a generator that cannot be saved.

    torch reseeds it whenever CUDA's generator has been set. Setting CUDA's state before
    every call therefore makes dropout repeatable, at the price of a wait for the device.
    """

    def reseed(layer: nn.Module, inputs: Any) -> None:
        if layer.training:
            torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)

    with ExitStack() as hooks:
        for layer in (module for model in models for module in model.modules()):
            if isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1:
                hooks.enter_context(layer.register_forward_pre_hook(reseed))
        yield
