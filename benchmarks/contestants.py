"""One epoch in each trainer. Each gives its seconds, and every batch's accuracy."""

import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from time import perf_counter
from typing import Any

from ignite.engine import Engine, Events
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.nn.functional import cross_entropy
from works import Work

import pipetrain

Batches = Iterable[Sequence[Tensor]]
Result = tuple[float, Sequence[float]]

# Importing Lightning sets this, and without a driver it slows every optimizer's step by 0.3 ms.
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


def floor(work: Work, batches: Batches) -> Result:
    model = work.model()
    optimizer = work.optimizer(model.parameters())
    start = perf_counter()
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return perf_counter() - start, []


def _trainer(work: Work) -> Any:
    model = work.model()
    optimizer = work.optimizer(model.parameters())

    def step(inputs: Tensor, targets: Tensor) -> tuple[float, float]:
        optimizer.zero_grad()
        output = model(inputs)
        loss = cross_entropy(output, targets)
        loss.backward()
        optimizer.step()
        return loss.item(), (output.argmax(1) == targets).float().mean().item()

    return step


def by_hand(work: Work, batches: Batches) -> Result:
    step, start = _trainer(work), perf_counter()
    rows = [step(*batch) for batch in batches]
    return perf_counter() - start, [accuracy for _, accuracy in rows]


def ignite(work: Work, batches: Batches) -> Result:
    step, rows = _trainer(work), []
    engine = Engine(lambda _, batch: step(*batch))
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: rows.append(engine.state.output))
    start = perf_counter()
    engine.run(batches)
    return perf_counter() - start, [accuracy for _, accuracy in rows]


class _Lit(LightningModule):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work, self.model = work, work.model()
        self.rows: list[tuple[float, float]] = []

    def on_train_start(self) -> None:
        self.start = perf_counter()

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        output = self.model(batch[0])
        loss = cross_entropy(output, batch[1])
        self.rows.append((loss.item(), (output.argmax(1) == batch[1]).float().mean().item()))
        return loss

    def configure_optimizers(self) -> Any:
        return self.work.optimizer(self.parameters())


def lightning(work: Work, batches: Batches) -> Result:
    """At its fastest: no logger, progress bar or checkpoint."""
    module = _Lit(work)
    # A list would be taken for several loaders.
    Trainer(max_epochs=1, accelerator="cpu", barebones=True).fit(
        module, iter(batches) if isinstance(batches, list) else batches
    )
    return perf_counter() - module.start, [accuracy for _, accuracy in module.rows]


def with_pipetrain(work: Work) -> Result:
    """With its defaults: a progress reporter, accuracy and every row on record."""
    pipeline = {"run": {"device": "cpu"}, "loss": {"use": "cross_entropy"}, **work.pipeline}
    quiet = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(quiet), redirect_stderr(quiet):
        run = pipetrain.train(
            pipeline, out=folder, overrides={"loader.batch_size": work.batch_size}
        )
    return run.train["time"].iloc[-1], list(run.train["accuracy"])
