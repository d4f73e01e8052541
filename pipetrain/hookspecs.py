"""One hook for each stage. Each returns `{name: factory}`.

A factory's signature is its schema. The host fills parameters annotated `DataInfo` or `RunView`;
all others are the options of its TOML table. The first line of its docstring describes it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import torch

    from pipetrain.api.data import Data
    from pipetrain.api.protocols import Loss, Metric, Reporter, Saver, Schedule, Step, Transform

hookspec = pluggy.HookspecMarker("pipetrain")
hookimpl = pluggy.HookimplMarker("pipetrain")

STAGES = (
    "data",
    "transforms",
    "models",
    "losses",
    "optimizers",
    "schedules",
    "steps",
    "metrics",
    "reporters",
    "savers",
)


@hookspec
def pipetrain_data() -> Mapping[str, Callable[..., Data | Mapping[str, Any]]]:
    """Factories of `{"train": dataset, "valid": ..., "test": ...}`, or of a `Data`."""
    raise NotImplementedError


@hookspec
def pipetrain_transforms() -> Mapping[str, Callable[..., Transform | Callable[[Any], Any]]]:
    """Factories of what `[loader]` takes for `augment`, `collate` and `adapter`."""
    raise NotImplementedError


@hookspec
def pipetrain_models() -> Mapping[str, Callable[..., torch.nn.Module]]:
    """Factories of modules, built on the CPU. `DataInfo` gives the shapes and classes."""
    raise NotImplementedError


@hookspec
def pipetrain_losses() -> Mapping[str, Callable[..., Loss]]:
    """Factories of callables `(output, target)` that give a mean over samples."""
    raise NotImplementedError


@hookspec
def pipetrain_optimizers() -> Mapping[str, Callable[..., torch.optim.Optimizer]]:
    """Factories of optimizers. The first parameter gets the parameters, or their groups."""
    raise NotImplementedError


@hookspec
def pipetrain_schedules() -> Mapping[str, Callable[..., Schedule]]:
    """Factories of schedules or torch schedulers. A first parameter `optimizer` gets one."""
    raise NotImplementedError


@hookspec
def pipetrain_steps() -> Mapping[str, Callable[..., Step]]:
    """Factories of callables `(batch, update)` that say what one batch does."""
    raise NotImplementedError


@hookspec
def pipetrain_metrics() -> Mapping[str, Callable[..., Metric]]:
    """Factories of callables `(output, target)`, or of torchmetrics' metrics."""
    raise NotImplementedError


@hookspec
def pipetrain_reporters() -> Mapping[str, Callable[..., Reporter]]:
    """Factories of objects with `report(split, rows)`, which get every row once."""
    raise NotImplementedError


@hookspec
def pipetrain_savers() -> Mapping[str, Callable[..., Saver]]:
    """Factories of objects with `save(snapshot, rows, summaries)`."""
    raise NotImplementedError
