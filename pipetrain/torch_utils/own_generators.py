"""Random generators that a dataset or a transform keeps for itself.

Each worker gets a copy of them, so left alone they would give every worker the same draws, and no
checkpoint would hold their state. They are therefore seeded just as the global generators are.
"""

import itertools
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from pipetrain.api.data import StreamMethods
from pipetrain.api.errors import InputError
from pipetrain.api.members import has_state, members_of
from pipetrain.api.reading import Rule
from pipetrain.torch_utils import rng

_MAX_DEPTH = 6
_MAX_ITEMS = 1000
_MAX_VISITED = 20_000


class OwnGenerators:
    """The generators that can be reached from `owners`. An owner with saved state is skipped."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self.found = _find([owner for owner in owners if not has_state(owner)])

    def seed(self, seed: int) -> None:
        for position, generator in enumerate(self.found):
            derived = rng.derive(seed, "own", position)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(derived).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(derived)
            else:
                generator.seed(derived % 2**32)

    def seed_with_globals(self, seed: int) -> None:
        rng.seed_globals(seed)
        self.seed(seed)

    @contextmanager
    def forked(self, seed: int | None = None) -> Iterator[None]:
        """Restore the generators after the block, since the model may draw from them too."""
        before = self.get_state()
        try:
            if seed is not None:
                self.seed(seed)
            yield
        finally:
            self.set_state(before)

    def get_state(self) -> list[Any]:
        return [_state_of(generator) for generator in self.found]

    def set_state(self, states: Iterable[Any]) -> None:
        for generator, state in zip(self.found, states, strict=False):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def generator_notes(dataset: Any, is_stream: bool) -> list[str]:
    """Notes for the start of a run."""
    if not _is_reseeded(dataset, is_stream) or not OwnGenerators([dataset]).found:
        return []
    if not is_stream:
        return ["The dataset's own random generator is seeded from run.seed for every sample."]
    return [
        "The stream's own random generator gives the same draws in every worker. For draws that "
        "differ, use the global generators of torch, NumPy or Python."
    ]


def refuse_lockstep_generators(
    dataset: Any, is_stream: bool, others: Iterable[Any], read: Callable[[], object]
) -> None:
    """Refuses two generators that `read` takes from one state to the same new state.

    `others` are the functions that take part in reading, such as `collate`.
    """
    if not Rule.REFUSE_LOCKSTEP_GENERATORS.applies():
        return
    generators = OwnGenerators([dataset, *others] if _is_reseeded(dataset, is_stream) else others)
    before = list(map(_comparable_state, generators.found))
    if len(set(before)) == len(before):
        return
    with generators.forked(), rng.fork_rng():
        read()
        after = list(map(_comparable_state, generators.found))
    moves = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    if len(set(moves)) < len(moves):
        raise InputError(
            "the data has two random generators that give the same draws, as if to transform an "
            "input and its target alike. pipetrain seeds each generator itself, so their draws "
            "would differ. Draw once from one generator, and use that draw for both. If the two "
            "need not agree, give them different seeds"
        )


def _is_reseeded(dataset: Any, is_stream: bool) -> bool:
    if is_stream:
        return bool(members_of(dataset, StreamMethods).shards_by_worker)
    return Rule.SEED_DATASET_GENERATORS.applies()


def _comparable_state(generator: Any) -> bytes:
    state = _state_of(generator)
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _is_generator(value: Any) -> bool:
    if type(value) is np.random.RandomState:
        # Only the usual kind can be seeded again.
        return bool(value.get_state(legacy=False)["bit_generator"] == "MT19937")
    return type(value) in (np.random.Generator, random.Random, torch.Generator)


def _find(owners: Iterable[Any]) -> list[Any]:
    """The generators, nearest first, in an order that is the same in every process."""
    found, seen = [], set[int]()
    waiting = deque((owner, 0) for owner in owners)
    while waiting and len(seen) < _MAX_VISITED:
        value, depth = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if _is_generator(value):
                found.append(value)
            elif depth < _MAX_DEPTH:
                waiting.extend((held, depth + 1) for held in _held_by(value) if _may_hold(held))
    return found


def _may_hold(value: Any) -> bool:
    plain = (str, bytes, int, float, np.generic, np.ndarray, torch.Tensor, type, ModuleType)
    return not issubclass(type(value), plain)


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        # Other globals are not followed, except helpers beside it: they lead into whole libraries.
        for held in named:
            is_helper = type(held) is FunctionType and held.__globals__ is value.__globals__
            if is_helper or _is_generator(held):
                yield held
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    else:
        with suppress(TypeError):
            yield from vars(value).values()
        for kind in type(value).__mro__:
            yield from (
                held
                for name, held in vars(kind).items()
                if (type(held) is FunctionType and name != "__init__") or _is_generator(held)
            )
        if isinstance(value, dict):
            yield from itertools.islice(dict.values(value), _MAX_ITEMS)
        elif type(value) in (list, tuple):
            yield from itertools.islice(value, _MAX_ITEMS)
