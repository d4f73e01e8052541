"""Chooses the device."""

import torch

from pipetrain.api.errors import InputError
from pipetrain.pipeline.plan import Plan


def choose_device(plan: Plan) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] if torch.backends.mps.is_available() else []
    present += ["cpu"]
    asked = {"auto": present[0], "cuda": "cuda:0"}.get(plan.run.device, plan.run.device)
    if asked not in present:
        raise InputError(
            f'{plan.locate("run.device")}: this machine has no "{plan.run.device}"; it has '
            f"{', '.join(present)}"
        )
    device = torch.device(asked)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # cuDNN's other algorithms would give one seed several results.
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
    return device
