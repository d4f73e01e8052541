"""An MLP and a ResNet-18 on CIFAR-shaped data, beside an eager and a hand-tuned loop.

python benchmarks/gpu.py [--device cuda] [--steps 300]
"""

import argparse
import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from statistics import median
from time import perf_counter

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18

import pipetrain

BATCH = 256


def mlp() -> nn.Module:
    hidden = [nn.Linear(3072, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))


def resnet() -> nn.Module:
    return resnet18(num_classes=10).to(memory_format=torch.channels_last)


def by_hand(build: Callable[[], nn.Module], data: TensorDataset, device: str, tuned: bool) -> float:
    """Seconds for the second of two epochs. Tuned: resident data, bf16, fused and compiled."""
    model = build().to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=tuned or None)
    inputs, targets = (each.to(device) if tuned else each for each in data.tensors)
    if tuned and device != "cpu":
        model.compile(mode="reduce-overhead")
    for _ in range(2):
        start, rows = perf_counter(), []
        order = torch.randperm(len(data), device=inputs.device).split(BATCH)
        resident = ((inputs[each], targets[each]) for each in order)
        for images, labels in resident if tuned else DataLoader(data, BATCH, shuffle=True):
            labels = labels.to(device)
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=tuned and device != "cpu"):
                output = model(images.to(device))
                loss = cross_entropy(output, labels)
            loss.backward()
            optimizer.step()
            row = torch.stack([loss.detach(), (output.argmax(1) == labels).float().mean()])
            rows.append(row if tuned else row.cpu())
        torch.stack(rows).cpu()
    return perf_counter() - start


def with_pipetrain(build: Callable[[], nn.Module], data: TensorDataset, device: str) -> float:
    fast = {} if device == "cpu" else {"precision": "bf16", "compile": True}
    pipeline = {
        "run": {"length": "2 epochs", "device": device, **fast},
        "data": {"train": data},
        "loader": {"batch_size": BATCH},
        "model": build(),
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam"},
    }
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(quiet), redirect_stderr(quiet):
        return pipetrain.train(pipeline, out=folder).summary["train"]["time"].diff().iloc[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    size = arguments.steps * BATCH
    data = TensorDataset(torch.randn(size, 3, 32, 32), torch.arange(size) % 10)
    entries = {
        "pipetrain": with_pipetrain,
        "eager": partial(by_hand, tuned=False),
        "hand-tuned": partial(by_hand, tuned=True),
    }
    for build in (mlp, resnet):
        rounds = [
            {name: train(build, data, arguments.device) for name, train in entries.items()}
            for _ in range(3)
        ]
        own = median(each["pipetrain"] for each in rounds)
        for name in entries:
            times = [each[name] for each in rounds]
            spread = f"({min(times):.3f} to {max(times):.3f})"
            ratio = f"{median(times) / own:.2f} x pipetrain"
            print(f"{build.__name__:8}{name:12}{median(times):8.3f} s {spread} {ratio}")


if __name__ == "__main__":
    main()
