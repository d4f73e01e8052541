"""Peak memory with micro-batches of one sample and 50,000 classes, beside a plain loop.

python benchmarks/micro_batches.py
"""

import os
import subprocess
import sys
import tempfile

CLASSES, POSITIONS, STEPS = 50_000, 32, 2
BATCH_SIZES = (4, 120, 480)


def train(contestant: str, batch_size: int) -> None:
    import torch
    from torch import nn

    tokens = torch.randint(CLASSES, (batch_size * STEPS, POSITIONS))
    model = nn.Sequential(nn.Embedding(CLASSES, 4), nn.Linear(4, CLASSES))
    if contestant == "plain":
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for batch in tokens.split(batch_size):
            optimizer.zero_grad()
            for sample in batch:
                (nn.functional.cross_entropy(model(sample), sample) / batch_size).backward()
            optimizer.step()
        return

    import pipetrain

    pipeline = {
        "drop": ["reporters.progress"],
        "data": {"train": torch.utils.data.TensorDataset(tokens, tokens)},
        "loader": {"batch_size": batch_size, "micro_batch_size": 1},
        "model": model,
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd"},
    }
    with tempfile.TemporaryDirectory() as folder:
        pipetrain.train(pipeline, out=f"{folder}/run")


def peak_mib(contestant: str, batch_size: int) -> float:
    command = [sys.executable, __file__, contestant, str(batch_size)]
    child = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(command)}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    print("| Batch | pipetrain | Plain loop | Ratio |\n|---|---|---|---|")
    for batch_size in BATCH_SIZES:
        peak, plain = (peak_mib(contestant, batch_size) for contestant in ("pipetrain", "plain"))
        print(f"| {batch_size} | {peak:,.0f} MiB | {plain:,.0f} MiB | {peak / plain:.2f} |")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
