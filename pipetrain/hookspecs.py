"""One hook for each stage. Each returns `{name: factory}`.

A factory's signature is its schema. The host fills parameters annotated `DataInfo` or `RunView`;
all others are the options of its TOML table. The first line of its docstring is its summary.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    import torch

    from pipetrain.api.data import Data
    from pipetrain.api.domain import Domain
    from pipetrain.api.protocols import (
        Factories,
        Loss,
        Metric,
        Reporter,
        Saver,
        Schedule,
        Step,
        Transform,
    )
    from pipetrain.api.task import Task

hookspec = pluggy.HookspecMarker("pipetrain")
hookimpl = pluggy.HookimplMarker("pipetrain")

STAGES = (
    "data",
    "tasks",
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
PLURALS = {"model": "models", "loss": "losses", "optimizer": "optimizers", "schedule": "schedules"}


@hookspec
def pipetrain_data() -> Factories[Data | Mapping[str, Any]]:
    """Factories of `{"train": dataset, "valid": ..., "test": ...}`, or of a `Data`.

    A dataset's items are `(input, target)`, and the host batches them. These factories come first,
    so they cannot take `DataInfo`.
    """
    raise NotImplementedError


@hookspec
def pipetrain_preprocessors() -> dict[str, str]:
    """`{name: "module:Class"}` for the classes that data factories give as `preprocess`.

    Runs then store the name, so they still predict after the class has moved.
    """
    raise NotImplementedError


@hookspec
def pipetrain_domains() -> dict[str, Domain]:
    """`{name: Domain}`. The host asks these whatever depends on the kind of data."""
    raise NotImplementedError


@hookspec
def pipetrain_tasks() -> Factories[Task]:
    """Factories of `Task`s, which say what targets and outputs mean. They come after the data."""
    raise NotImplementedError


@hookspec
def pipetrain_transforms() -> Factories[Transform | Callable[[Any], Any]]:
    """Factories of what `[loader]` takes for `augment`, `collate` and `adapter`.

    An augmentation has `transform_batch(batch, generator)`, which gives a `Batch`, or else is a
    callable for one sample's input.
    """
    raise NotImplementedError


@hookspec
def pipetrain_models() -> Factories[torch.nn.Module]:
    """Factories of modules, built on the CPU. `DataInfo` gives the shapes and classes."""
    raise NotImplementedError


@hookspec
def pipetrain_losses() -> Factories[Loss]:
    """Factories of callables `(output, target)` that give a mean. See also `LossMethods`."""
    raise NotImplementedError


@hookspec
def pipetrain_optimizers() -> Factories[torch.optim.Optimizer]:
    """Factories of optimizers. The first parameter gets the parameters, or their groups."""
    raise NotImplementedError


@hookspec
def pipetrain_schedules() -> Factories[Schedule]:
    """Factories of schedules or torch schedulers. A first parameter `optimizer` gets that.

    A schedule alters rates, weights or the run's end through any of `ScheduleMethods`.
    """
    raise NotImplementedError


@hookspec
def pipetrain_steps() -> Factories[Step]:
    """Factories of callables `(batch, update)` that say what one batch does.

    A step hands `update` an objective, once or more, and returns the output for the metrics.
    """
    raise NotImplementedError


@hookspec
def pipetrain_metrics() -> Factories[Metric]:
    """Factories of callables `(output, target)`, or of torchmetrics' metrics."""
    raise NotImplementedError


@hookspec
def pipetrain_reporters() -> Factories[Reporter]:
    """Factories of objects with `report(split, rows)`, which get every row once.

    A reporter only observes, through `RunView`. If it fails, it is switched off.
    """
    raise NotImplementedError


@hookspec
def pipetrain_savers() -> Factories[Saver]:
    """Factories of objects with `save(snapshot, rows, summaries)`.

    A saver is called at its interval, after each pass and at the end, and may write the snapshot.
    """
    raise NotImplementedError


@hookspec
def pipetrain_commands() -> Mapping[str, Callable[..., Any]]:
    """`{name: function}` for `pipetrain NAME`. typer reads the function's signature."""
    raise NotImplementedError


@hookspec
def pipetrain_starters() -> Mapping[str, Callable[..., Any]]:
    """`{kind: function(path, target)}` for `pipetrain init`. The function gives a pipeline.

    It gives None if `path` holds another kind of data. With no `path`, it makes one up.
    With a third parameter, `options`, it also gets what `--set` says under [data].
    Each `init` calls the hook anew, so the functions that it returns may share what they read.
    """
    raise NotImplementedError
