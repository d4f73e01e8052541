"""A halving sweep of the Fashion-MNIST MLP, beside all its trials in full and beside Optuna.

python benchmarks/sweeps.py DATA [fixed] [halving] [full] [optuna]

Each contestant is a whole command, with two processes of one thread, and gets the same 27 trials.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

TRIALS, EPOCHS, JOBS = 27, 10, 2
PIPELINE = """
extends = {base}
run.length = "{epochs} epochs"
data.root = {root}

[sweep]
monitor = "accuracy"
trials = {trials}
sampler = "random"

[sweep.values]
"optimizer.lr" = {{ low = 1e-4, high = 1e-1, log = true }}
"optimizer.weight_decay" = {{ low = 1e-6, high = 1e-2, log = true }}
"""


def sweep(pipeline: Path, name: str, jobs: int, *settings: str) -> Path:
    out = pipeline.with_name(name)
    command = [sys.executable, "-m", "pipetrain", "sweep", pipeline, "--out", out]
    flags = [f"--jobs={jobs}", *(f"--set={setting}" for setting in settings)]
    subprocess.run([*command, *flags], check=True, capture_output=True)
    return out


def outcome(folder: Path) -> tuple[float, int, float]:
    """The epochs trained, the winner's number and its accuracy."""
    import pipetrain
    from pipetrain.records.sweep import read_sweep

    winner = read_sweep(folder).leaderboard()[0]
    epochs = sum(len(pipetrain.open_run(run).summary["valid"]) for run in folder.glob("trials/*"))
    return epochs, winner.number, winner.mean


def fixed_cost(pipeline: Path) -> None:
    """From one trial's start to the next's, where each trains one step."""
    import numpy as np

    import pipetrain

    folder = sweep(pipeline, "fixed", 1, "run.length=1 step")
    runs = sorted(folder.glob("trials/*"))[1:]
    gaps = np.diff([(run / "pipeline.toml").stat().st_mtime for run in runs])
    passes = [pipetrain.open_run(run).test["t_batch"].sum() for run in runs]
    passes += [pipetrain.open_run(run).valid["t_batch"].sum() for run in runs]
    print(
        f"a trial of one step: {np.median(gaps):.2f} s ({gaps.min():.2f} to {gaps.max():.2f}), "
        f"of which {sum(passes) / len(runs):.2f} s is validation and test"
    )


def study_in(journal: Path) -> Any:
    import optuna
    from optuna.storages.journal import JournalFileBackend

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        study_name="mlp",
        storage=optuna.storages.JournalStorage(JournalFileBackend(str(journal))),
        direction="maximize",
        pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=3),
        load_if_exists=True,
    )


def by_hand(journal: Path, root: Path) -> None:
    """One of Optuna's workers, at its fastest: ready tensors, a fused Adam, and nothing saved."""
    import optuna
    import torch
    from torch import nn
    from torchvision.datasets import FashionMNIST
    from works import MEAN, STD

    data = FashionMNIST(root)
    inputs, targets = data.data.flatten(1).div(255).sub_(MEAN).div_(STD), data.targets
    valid, train = torch.randperm(60_000, generator=torch.manual_seed(0)).split([6000, 54_000])

    def objective(trial: optuna.Trial) -> float:
        lr = trial.suggest_float("optimizer.lr", 1e-4, 1e-1, log=True)
        decay = trial.suggest_float("optimizer.weight_decay", 1e-6, 1e-2, log=True)
        torch.manual_seed(0)
        hidden = [nn.Linear(784, 256), nn.Linear(256, 128), nn.Linear(128, 100)]
        layers = [layer for linear in hidden for layer in (linear, nn.ReLU())]
        model = nn.Sequential(*layers, nn.Linear(100, 10))
        optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=decay, fused=True)
        steps = EPOCHS * len(train.split(128))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, cycle_momentum=False)
        for epoch in range(1, EPOCHS + 1):
            for batch in train[torch.randperm(len(train))].split(128):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs[batch]), targets[batch]).backward()
                optimizer.step()
                schedule.step()
            with torch.no_grad():
                accuracy = (model(inputs[valid]).argmax(1) == targets[valid]).float().mean().item()
            trial.report(accuracy, epoch)
            if epoch < EPOCHS and trial.should_prune():
                raise optuna.TrialPruned
        return accuracy

    study = study_in(journal)
    while study.get_trials(states=[optuna.trial.TrialState.WAITING]):
        study.optimize(objective, n_trials=1)


def with_optuna(pipeline: Path, root: Path) -> Any:
    from pipetrain.pipeline.sweep.load import load_sweep
    from pipetrain.sweeps.sampling import Sampler

    study = study_in(journal := pipeline.with_name("optuna.log"))
    for options in Sampler(load_sweep(pipeline)).draw(range(1, TRIALS + 1), [], {}):
        study.enqueue_trial(options)
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=by_hand, args=(journal, root)) for _ in range(JOBS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return study


def main(root: Path, names: list[str], folder: Path) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    base = Path(__file__).resolve().parents[1] / "pipelines/fashion-mlp.toml"
    paths = {"base": json.dumps(str(base)), "root": json.dumps(str(root))}
    pipeline = folder / "sweep.toml"
    pipeline.write_text(PIPELINE.format(**paths, epochs=EPOCHS, trials=TRIALS))
    first = None
    for place, name in enumerate(names):
        if name == "fixed":
            fixed_cost(pipeline)
            continue
        start = perf_counter()
        if name == "optuna":
            study = with_optuna(pipeline, root)
            seconds = perf_counter() - start
            epochs = sum(len(trial.intermediate_values) for trial in study.trials)
            winner, accuracy = study.best_trial.number + 1, study.best_value
        else:
            halving = ["sweep.halving.first=1 epoch"] if name == "halving" else []
            out = sweep(pipeline, f"{name}-{place}", JOBS, *halving)
            seconds = perf_counter() - start
            epochs, winner, accuracy = outcome(out)
        first = first or seconds
        print(
            f"{name:<8}{seconds:6.1f} s, {seconds / first:.2f} of the first, {epochs} epochs; "
            f"trial {winner} wins with {accuracy:.2%}",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        wanted = sys.argv[2:] or ["fixed", "halving", "full", "optuna", "halving"]
        main(Path(sys.argv[1]).resolve(), wanted, Path(scratch))
