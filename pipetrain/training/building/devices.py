"""Chooses the device."""

import torch

from pipetrain.api.errors import InputError
from pipetrain.pipeline.plan import Plan
from pipetrain.training.processes.world import World


def choose_device(plan: Plan, world: World) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] if torch.backends.mps.is_available() else []
    present += ["cpu"]
    gpu = f"cuda:{world.local_rank}"
    best = gpu if torch.cuda.is_available() else present[0] if world.size == 1 else "cpu"
    asked = {"auto": best, "cuda": gpu}.get(plan.run.device, plan.run.device)
    if world.size > 1 and plan.run.device not in ("auto", "cpu", "cuda"):
        raise InputError(
            f'{plan.locate("run.device")}: several processes cannot share "{asked}"; write "cuda" '
            "and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if asked not in present:
        raise InputError(
            f'{plan.locate("run.device")}: this machine has no "{asked}"; it has '
            f"{', '.join(present)}"
        )
    device = torch.device(asked)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's other algorithms would give one seed several results.
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
    return device
