"""The built-ins with bare names."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pipetrain
from pipetrain.builtin.arrays import arrays
from pipetrain.builtin.core import data, losses, metrics, models, monitoring, optimizers, rates
from pipetrain.builtin.core.checkpoint import Checkpoint
from pipetrain.builtin.core.ema import Ema
from pipetrain.builtin.core.freeze import Freeze
from pipetrain.builtin.core.reporters import csv, jsonl, progress
from pipetrain.builtin.core.supervised import Supervised
from pipetrain.builtin.core.table import table

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


@pipetrain.hookimpl
def pipetrain_data() -> pipetrain.Factories[pipetrain.Data]:
    return {
        "arrays": arrays,
        "random_images": data.random_images,
        "random_table": data.random_table,
        "table": table,
    }


@pipetrain.hookimpl
def pipetrain_models() -> pipetrain.Factories[nn.Module]:
    return {"mlp": models.mlp, "cnn": models.cnn}


@pipetrain.hookimpl
def pipetrain_losses() -> pipetrain.Factories[pipetrain.Loss]:
    return {
        "cross_entropy": losses.cross_entropy,
        "nll": losses.nll,
        "bce": losses.bce,
        "mse": losses.mse,
        "l1": losses.l1,
        "huber": losses.huber,
    }


@pipetrain.hookimpl
def pipetrain_optimizers() -> pipetrain.Factories[Optimizer]:
    return {
        "sgd": optimizers.sgd,
        "adam": optimizers.adam,
        "adamw": optimizers.adamw,
        "adagrad": optimizers.adagrad,
        "rmsprop": optimizers.rmsprop,
        "nadam": optimizers.nadam,
        "radam": optimizers.radam,
        "adadelta": optimizers.adadelta,
        "adamax": optimizers.adamax,
        "adafactor": optimizers.adafactor,
    }


@pipetrain.hookimpl
def pipetrain_schedules() -> pipetrain.Factories[pipetrain.Schedule]:
    return {
        "one_cycle": rates.OneCycle,
        "warmup": rates.Warmup,
        "cosine": rates.Cosine,
        "linear": rates.Linear,
        "decay": rates.Decay,
        "set_rate": rates.SetRate,
        "plateau": monitoring.Plateau,
        "early_stop": monitoring.EarlyStop,
        "converged": monitoring.Converged,
        "freeze": Freeze,
        "ema": Ema,
    }


@pipetrain.hookimpl
def pipetrain_steps() -> pipetrain.Factories[pipetrain.Step]:
    return {"supervised": Supervised}


@pipetrain.hookimpl
def pipetrain_metrics() -> pipetrain.Factories[pipetrain.Metric]:
    return {
        "accuracy": metrics.accuracy,
        "top_k": metrics.top_k,
        "mae": metrics.mae,
        "mse": metrics.mse,
        "f1": metrics.f1,
        "precision": metrics.precision,
        "recall": metrics.recall,
        "auroc": metrics.auroc,
        "confusion_matrix": metrics.confusion_matrix,
    }


@pipetrain.hookimpl
def pipetrain_reporters() -> pipetrain.Factories[pipetrain.Reporter]:
    return {"progress": progress, "csv": csv, "jsonl": jsonl}


@pipetrain.hookimpl
def pipetrain_savers() -> pipetrain.Factories[pipetrain.Saver]:
    return {"checkpoint": Checkpoint}
