"""What the record says about where a run came from."""

import platform
import subprocess
import uuid
from dataclasses import asdict
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pipetrain.data.prepare import info_as_dict
from pipetrain.data.preprocess_settings import settings_of
from pipetrain.data.split_digests import split_digests
from pipetrain.data.stored_input import stored_input
from pipetrain.pipeline.preprocessors import is_registered, stable_name
from pipetrain.torch_utils.bf16 import suits_bf16
from pipetrain.training.state import RunState


def origin(state: RunState) -> dict[str, Any]:
    """The attributes that are fixed when the run starts."""
    data = info_as_dict(state.view.data)
    preprocess = state.view.data.preprocess
    is_custom = preprocess is not None and not is_registered(state.plan, type(preprocess))
    stored = stored_input(state.data.splits["train"])
    return {
        "preprocess": "" if preprocess is None else stable_name(state.plan, type(preprocess)),
        "preprocess_settings": settings_of(preprocess) if is_custom else {},
        "stored_input": asdict(stored) if stored else {},
        "name": state.view.name,
        "run_id": uuid.uuid4().hex,
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "git_commit": _git_commit(state.plan.folder),
        "data_fingerprint": state.data.fingerprint,
        "split_digests": split_digests(state.plan, state.data),
        "reading_version": state.data.reading_version,
        "data": {
            key: data[key] for key in ("task", "classes", "sizes", "input_shape") if key in data
        },
        **({"task": state.task.stored()} if state.task.settled else {}),
        "parameters": {name: count_parameters(model) for name, model in state.models.items()},
        "suits_bf16": suits_bf16(state.device, state.models.values()),
        "counts_tokens": state.progress.tokens is not None,
        "directions": {
            name: is_higher
            for name, is_higher in state.parts.higher_is_better.items()
            if is_higher is not None
        },
    }


def environment(state: RunState) -> dict[str, Any]:
    """The attributes that may differ after a resume, and can then change results slightly."""
    return {
        "python_version": platform.python_version(),
        "torch_version": str(torch.__version__),
        "pipetrain_version": metadata.version("pipetrain"),
        "plugins": dict(state.plan.plugins),
        "device": str(state.device),
        "processes": state.strategy.world_size,
        "threads": torch.get_num_threads(),
    }


def count_parameters(model: nn.Module, trainable: bool = False) -> int:
    counted = (
        parameter for parameter in model.parameters() if parameter.requires_grad or not trainable
    )
    return sum(parameter.numel() for parameter in counted if not is_lazy(parameter))


def _git_commit(folder: Path) -> str:
    """The commit of the pipeline's repository, ending in `-dirty` if that has edits."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return result.stdout.decode(errors="replace").strip()
