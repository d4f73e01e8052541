"""Chooses the device."""

import logging
import os
from dataclasses import replace
from itertools import chain

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from pipetrain.api.errors import InputError
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Plan
from pipetrain.records.system import nvidia_gpus
from pipetrain.torch_utils import cuda

DEVICE_VARIABLE = "PIPETRAIN_DEVICE"
"""Sets the device that "auto" stands for."""


def choose_device(plan: Plan, strategy: Strategy) -> torch.device:
    place = plan.locate("run.device")
    if plan.run.device == "auto" and (from_environment := os.environ.get(DEVICE_VARIABLE)):
        plan, place = replace(plan, run=replace(plan.run, device=from_environment)), DEVICE_VARIABLE
    if plan.run.device == "cpu":  # Even to ask about CUDA starts its driver.
        return torch.device("cpu")
    # The count comes from NVML, which also sees GPUs that CUDA cannot use.
    seen, usable = torch.cuda.device_count(), cuda.is_usable()
    available = [f"cuda:{index}" for index in range(seen if usable else 0)]
    available += ["mps"] if torch.backends.mps.is_available() else []
    available += ["cpu"]
    asked = strategy.device_name(plan, available[0])
    if seen and not usable and asked != "mps":
        return _without_gpu(plan, place, "its driver is too old for this torch, or does not work")
    if not torch.backends.cuda.is_built() and asked != "mps" and not seen and nvidia_gpus():
        return _without_gpu(plan, place, "it was built without CUDA, as PyPI's is for Windows")
    if asked not in available:
        raise InputError(f'{place}: this machine has no "{asked}"; it has {", ".join(available)}')
    device = torch.device(asked)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if not _has_kernels(device):
            return _without_gpu(plan, place, "this build of torch has no kernels for its model")
    return device


def prepare_for_mps(module: nn.Module) -> None:
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if tensor.dtype == torch.float64:
            raise InputError(f'{name} is float64, which MPS lacks; set run.device = "cpu"')
        if not is_lazy(tensor) and tensor.ndim > 3:
            # With channels last, BatchNorm's gradients are wrong (pytorch/pytorch#175189).
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)


def _has_kernels(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return False
    return True


def _without_gpu(plan: Plan, place: str, why: str) -> torch.device:
    problem = f"torch {torch.__version__} cannot use this machine's GPU: {why}"
    advice = "Install a build that suits the GPU and its driver (pytorch.org/get-started)"
    if plan.run.device != "auto":
        raise InputError(f'{place}: {problem}. {advice}, or use "cpu"')
    logging.getLogger(__name__).warning(f"The CPU is used, since {problem}. {advice}.")
    return torch.device("cpu")
