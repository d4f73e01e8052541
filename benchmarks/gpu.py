"""An MLP and a ResNet-18 on CIFAR-shaped data, beside Lightning and two hand-written loops.

python benchmarks/gpu.py [--device cuda] [--steps 100] [--rounds 3]

Every entry keeps each batch's loss and accuracy. The time is that of the third epoch.
"""

import argparse
import io
import logging
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from statistics import median
from time import perf_counter

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import pipetrain

BATCH, EPOCHS = 256, 3
Build = Callable[[], nn.Module]

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def mlp() -> nn.Module:
    hidden = [nn.Linear(3072, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def resnet() -> nn.Module:
    return resnet18(num_classes=10).to(memory_format=torch.channels_last)


def loss_and_row(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    output = model(images)
    loss = cross_entropy(output, labels)
    return loss, torch.stack([loss.detach(), (output.argmax(1) == labels).float().mean()])


def by_hand(build: Build, data: TensorDataset, device: str, tuned: bool) -> float:
    """Tuned: data on the device, bf16, fused Adam, CUDA graphs, and no wait in an epoch."""
    model, is_compiled = build().to(device), tuned and device != "cpu"
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned or None)
    inputs, targets = (tensor.to(device) if tuned else tensor for tensor in data.tensors)
    if is_compiled:
        model = torch.compile(model, mode="reduce-overhead")
    for _ in range(EPOCHS):
        start, rows = perf_counter(), []
        order = torch.randperm(len(data), device=inputs.device).split(BATCH)
        resident = ((inputs[indices], targets[indices]) for indices in order)
        for images, labels in resident if tuned else DataLoader(data, BATCH, shuffle=True):
            optimizer.zero_grad()
            if is_compiled:
                torch.compiler.cudagraph_mark_step_begin()
            with torch.autocast(device, torch.bfloat16, enabled=is_compiled):
                loss, row = loss_and_row(model, images.to(device), labels.to(device))
            loss.backward()
            optimizer.step()
            rows.append(row if tuned else row.cpu())
        torch.stack(rows).cpu()
    return perf_counter() - start


class Lit(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def on_train_epoch_start(self) -> None:
        self.start, self.rows = perf_counter(), []

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        loss, row = loss_and_row(self.model, *batch)
        self.rows.append(row)
        return loss

    def on_train_epoch_end(self) -> None:
        torch.stack(self.rows).cpu()
        self.seconds = perf_counter() - self.start

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), fused=True)


def lightning(build: Build, data: TensorDataset, device: str) -> float:
    """With four lasting workers and pinned batches, and no logger, progress bar or checkpoint."""
    module = Lit(build())
    loader = DataLoader(
        data, BATCH, shuffle=True, num_workers=4, persistent_workers=True, pin_memory=True
    )
    Trainer(max_epochs=EPOCHS, accelerator=device, devices=1, barebones=True).fit(module, loader)
    return module.seconds


def with_pipetrain(build: Build, data: TensorDataset, device: str, tuned: bool) -> float:
    fast = {"precision": "bf16", "compile": True} if tuned and device != "cpu" else {}
    pipeline = {
        "run": {"length": f"{EPOCHS} epochs", "device": device, **fast},
        "data": {"train": data},
        "loader": {"batch_size": BATCH},
        "model": build(),
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam"},
    }
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(quiet), redirect_stderr(quiet):
        return pipetrain.train(pipeline, out=folder).summary["train"]["time"].diff().iloc[-1]


ENTRIES = {
    "pipetrain": partial(with_pipetrain, tuned=False),
    "plain loop": partial(by_hand, tuned=False),
    "Lightning": lightning,
    "pipetrain, compiled": partial(with_pipetrain, tuned=True),
    "tuned loop": partial(by_hand, tuned=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    size = arguments.steps * BATCH
    data = TensorDataset(torch.randn(size, 3, 32, 32), torch.arange(size) % 10)
    for build in (mlp, resnet):
        times: dict[str, list[float]] = {name: [] for name in ENTRIES}
        for _ in range(arguments.rounds):
            for name, train in ENTRIES.items():
                times[name].append(1000 * train(build, data, arguments.device) / arguments.steps)
        for name, steps in times.items():
            spread = f"({min(steps):.2f} to {max(steps):.2f})"
            ratio = f"{median(steps) / median(times['pipetrain']):.2f} x pipetrain"
            print(f"{build.__name__:8}{name:21}{median(steps):7.2f} ms a step {spread} {ratio}")


if __name__ == "__main__":
    main()
