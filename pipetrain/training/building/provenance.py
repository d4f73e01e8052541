"""What the record says about where a run came from."""

import platform
import subprocess
import uuid
from datetime import datetime
from importlib import metadata
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pipetrain.training.building.assembly import Assembly
from pipetrain.training.data.prepare import describe


def origin(run: Assembly) -> dict[str, Any]:
    """What is fixed when the run starts."""
    data = describe(run.view.data)
    kind = type(run.view.data.preprocess)
    return {
        "preprocess": "" if kind is NoneType else f"{kind.__module__}:{kind.__qualname__}",
        "name": run.view.name,
        "run_id": uuid.uuid4().hex,
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "git_commit": _git_commit(run.plan.folder),
        "data_fingerprint": run.data.fingerprint,
        "data": {
            key: data[key] for key in ("task", "classes", "sizes", "input_shape") if key in data
        },
        "parameters": {name: count_parameters(model) for name, model in run.facts.models.items()},
        "directions": {name: up for name, up in run.builder.directions.items() if up is not None},
    }


def environment(run: Assembly) -> dict[str, Any]:
    """What may differ from one attempt to the next, and can change the last bits if it does."""
    return {
        "python_version": platform.python_version(),
        "torch_version": str(torch.__version__),
        "pipetrain_version": metadata.version("pipetrain"),
        "plugins": dict(run.plan.plugins),
        "device": str(run.facts.device),
        "processes": run.facts.world.size,
        "threads": torch.get_num_threads(),
    }


def count_parameters(model: nn.Module, trainable: bool = False) -> int:
    counted = (each for each in model.parameters() if each.requires_grad or not trainable)
    return sum(each.numel() for each in counted if not is_lazy(each))


def _git_commit(folder: Path) -> str:
    """Of the repository that holds the pipeline, ending in `-dirty` if it has edits."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.strip()
