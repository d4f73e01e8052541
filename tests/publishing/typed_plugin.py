"""Input for mypy, which must complain of the lines that are marked wrong, and of no others."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import pipetrain
from pipetrain import Batch, Factories, Rows, Summary


def splits() -> dict[str, torch.utils.data.TensorDataset]:
    raise NotImplementedError


def a_list() -> list[Tensor]:
    raise NotImplementedError


def pipetrain_data() -> Factories[pipetrain.Data | Mapping[str, Any]]:
    return {
        "mapping": splits,
        "rich": lambda: pipetrain.Data(splits()["train"]),
        "list": a_list,  # wrong
    }


class Jitter:
    def transform_batch(self, batch: Batch, generator: torch.Generator) -> Batch:
        return batch


class JitterWithoutGenerator:
    def transform_batch(self, batch: Batch) -> Batch:
        return batch


def pipetrain_transforms() -> Factories[pipetrain.Transform]:
    return {
        "right": Jitter,
        "arguments": JitterWithoutGenerator,  # wrong
    }


def pipetrain_models() -> Factories[nn.Module]:
    return {
        "right": nn.Linear,
        "list": a_list,  # wrong
    }


class FloatLoss:
    def __call__(self, output: Tensor, target: Tensor) -> float:
        return 0.0


def pipetrain_losses() -> Factories[pipetrain.Loss]:
    return {
        "module": nn.MSELoss,
        "no gradient": FloatLoss,  # wrong
        "plain function": nn.functional.mse_loss,
        "no target": torch.neg,  # wrong
    }


def pipetrain_optimizers() -> Factories[torch.optim.Optimizer]:
    return {
        "right": torch.optim.SGD,
        "scheduler": torch.optim.lr_scheduler.StepLR,  # wrong
    }


class Halve:
    def rate(self, lr: float) -> float:
        return lr / 2


class Misspelt:
    def after_steps(self) -> None:
        pass


class StopsWithTrue:
    def after_step(self) -> bool:
        return True


class OneRightOneWrong(pipetrain.ScheduleMethods):
    def before_step(self) -> None:
        pass

    def rate(self) -> float:  # wrong
        return 0.1


def pipetrain_schedules() -> Factories[pipetrain.Schedule]:
    return {
        "one method": Halve,
        "torch": torch.optim.lr_scheduler.StepLR,
        "no method": Misspelt,  # wrong
        "result": StopsWithTrue,  # wrong
    }


class Step:
    def __call__(self, batch: Batch, update: pipetrain.Update) -> Any:
        update(lambda part: pipetrain.Outcome({"main": part.input.sum()}), optimizers=["main"])
        return update(lambda part: {"main": part.input.sum()})  # wrong


def pipetrain_steps() -> Factories[pipetrain.Step]:
    return {
        "right": Step,
        "arguments": FloatLoss,  # wrong
    }


class Tally:
    def tally(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return output, target


class TallyWithoutCounts:
    def tally(self, output: Tensor, target: Tensor) -> Tensor:
        return output


class WholePass:
    def update(self, preds: Tensor, target: Tensor) -> None:
        pass

    def compute(self) -> Tensor:
        return torch.zeros(())

    def reset(self) -> None:
        pass


def pipetrain_metrics() -> Factories[pipetrain.Metric]:
    return {
        "callable": FloatLoss,
        "tally": Tally,
        "as in torchmetrics": WholePass,
        "result": TallyWithoutCounts,  # wrong
    }


class Quiet:
    def report(self, which: str, rows: Rows) -> None:
        pass


class Swapped:
    def report(self, rows: Rows, split: str) -> None:
        pass


class Careless(Quiet, pipetrain.ReporterMethods):
    def __init__(self, run: pipetrain.RunView) -> None:
        self.every = "1 step"  # wrong
        run.step = 0  # wrong

    def start(self, resumed_at: int) -> None:
        pass

    def end(self) -> None:  # wrong
        pass


def pipetrain_reporters() -> Factories[pipetrain.Reporter]:
    return {
        "right": Quiet,
        "arguments": Swapped,  # wrong
    }


class Windows(pipetrain.DatasetMethods):
    takes_seeds = "yes"  # wrong

    @property
    def token_counts(self) -> list[int]:
        return [1]

    def in_float64(self, copy: bool) -> "Windows":  # wrong
        return self


def weight(loss: pipetrain.Loss, target: torch.Tensor) -> object:
    methods = pipetrain.members_of(loss, pipetrain.LossMethods)
    methods.denominator(target)  # wrong
    return methods.denominator(target) if methods.denominator else len(target)


class Saver:
    def save(
        self, snapshot: pipetrain.Snapshot, rows: Rows, summaries: Sequence[tuple[str, Summary]]
    ) -> None:
        if snapshot.reason == "finished":  # wrong
            pass


def pipetrain_savers() -> Factories[pipetrain.Saver]:
    return {
        "right": Saver,
        "reporter": Quiet,  # wrong
    }
