"""Time a small LightningModule's step under pipetrain and under Lightning's own Trainer.

Usage: python benchmarks/lightning_module.py

Both train the plugin's example for five epochs, in turns, without validation. The Trainer has no
logger, progress bar or checkpoints, and pipetrain has all its defaults. The floor is a bare loop
over ready batches, which does only the module's own work.
"""

import os
import runpy
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import lightning
import pipetrain_lightning
import torch
from torch.utils.data import DataLoader

# Importing Lightning sets this. Without a driver it slows each of the Trainer's steps by 0.3 ms,
# which users with a driver do not pay.
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)

EXAMPLE = runpy.run_path(
    str(Path(__file__).parents[1] / "plugins/pipetrain-lightning/pipelines/spirals.py")
)
EPOCHS, ROUNDS = 5, 21


class Timed(EXAMPLE["Classifier"]):
    def on_train_epoch_start(self) -> None:
        self.start = getattr(self, "start", perf_counter())

    def on_train_epoch_end(self) -> None:
        self.step_seconds = (perf_counter() - self.start) / self.global_step


def floor_step_seconds(loader: DataLoader[Any]) -> float:
    module, batches = EXAMPLE["Classifier"](), list(loader) * EPOCHS
    optimizer = torch.optim.Adam(module.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, module.hparams.lr, len(batches))
    start = perf_counter()
    for index, batch in enumerate(batches):
        optimizer.zero_grad()
        module.training_step(batch, index).backward()
        optimizer.step()
        scheduler.step()
    return (perf_counter() - start) / len(batches)


def main() -> None:
    pairs, floors, loader = [], [], EXAMPLE["Spirals"]().train_dataloader()
    for _ in range(ROUNDS):
        with_pipetrain, with_trainer = Timed(), Timed()
        with tempfile.TemporaryDirectory() as out:
            overrides = {"run.length": f"{EPOCHS} epochs", "run.device": "cpu"}
            pipetrain_lightning.fit(with_pipetrain, loader, out=out, overrides=overrides)
        bare = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(max_epochs=EPOCHS, accelerator="cpu", **bare).fit(with_trainer, loader)
        pairs.append((with_pipetrain.step_seconds, with_trainer.step_seconds))
        floors.append(floor_step_seconds(loader))
    ratios = [peer / own for own, peer in pairs]
    own, peer = (median(seconds) * 1e6 for seconds in zip(*pairs, strict=True))
    print(f"pipetrain {own:.0f} µs a step, Lightning {peer:.0f} µs")
    print(f"the floor {median(floors) * 1e6:.0f} µs")
    print(f"{median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")
    own, peer = (min(seconds) * 1e6 for seconds in zip(*pairs, strict=True))
    print(f"in the quickest turn of each, {own:.0f} µs and {peer:.0f} µs: {peer / own:.2f} times")


if __name__ == "__main__":
    main()
