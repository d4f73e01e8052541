"""Finds changed labels of Fashion-MNIST with `errors`, beside cleanlab, and times the records.

pip install cleanlab
python benchmarks/wrong_labels.py DATA

cleanlab needs probabilities from models that did not train on the samples, so it gets five folds of
the same pipeline.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np
from cleanlab.rank import get_label_quality_scores
from torchvision.datasets import FashionMNIST

import pipetrain
from pipetrain.analysis.errors import read_errors
from pipetrain.training.recording import samples
from pipetrain.training.reporting import sample_writer

CHANGED, FOLDS, CLASSES = 3000, 5, 10


def timed(*methods: tuple[type, str]) -> list[float]:
    """Collects the time of each call. Two whole runs would differ by more than this costs."""
    seconds: list[float] = []

    def wrapped(method):
        def call(*arguments, **keywords):
            start, before = perf_counter(), len(seconds)
            result = method(*arguments, **keywords)
            seconds[before:] = [perf_counter() - start]  # In place of the calls within it.
            return result

        return call

    for owner, name in methods:
        setattr(owner, name, wrapped(getattr(owner, name)))
    return seconds


def main(root: str, folder: Path) -> None:
    data, random = FashionMNIST(root), np.random.default_rng(0)
    true = data.targets.numpy()
    given, changed = true.copy(), random.choice(len(true), CHANGED, replace=False)
    given[changed] = (true[changed] + random.integers(1, CLASSES, CHANGED)) % CLASSES
    np.savez(folder / "data.npz", x=data.data.numpy()[:, None], y=given)

    def train(name: str, **split: int) -> pipetrain.Run:
        pipeline = {
            "extends": str(Path(__file__).parents[1] / "pipelines/fashion-mlp.toml"),
            "drop": ["split.valid"],
            "run": {"length": "5 epochs"},
            "data": {"use": "arrays", "path": str(folder / "data.npz")},
            "split": split,
        }
        return pipetrain.train(pipeline, out=folder / name, quiet=True)

    def report(name: str, ranked: list[int], suggested: list[int], seconds: float) -> None:
        found = np.isin(ranked, changed)
        right = (true[ranked] == suggested)[found].mean()
        print(
            f"{name:10}{found.mean():.1%} of the first {CHANGED:,} were changed, and for "
            f"{right:.1%} of those the suggestion is the true label; {seconds:.0f} s of training"
        )

    recorder = [(samples.SampleRecorder, name) for name in ("_describe", "local_part", "add")]
    spent = timed(*recorder, (sample_writer.SampleWriter, "end_of_pass"))
    run = train("whole")
    seconds, own = run.train["time"].iloc[-1], sum(spent)
    print(f"The records took {own / 5 * 1000:.0f} ms an epoch, {own / seconds:.1%} of training.")
    suspects = read_errors(run.folder, None, "last", CHANGED).suspects
    suggested = [int(suspect["prediction"]) for suspect in suspects]
    report("pipetrain", [suspect["index"] for suspect in suspects], suggested, seconds)

    probabilities, times = np.zeros((len(true), CLASSES)), []
    for fold in range(1, FOLDS + 1):
        run = train(f"fold{fold}", folds=FOLDS, fold=fold)
        rows = run.samples["valid"]
        probabilities[rows["index"]] = rows.filter(like="probabilities_")
        times.append(run.train["time"].iloc[-1])
    ranked = get_label_quality_scores(given, probabilities).argsort()[:CHANGED].tolist()
    report("cleanlab", ranked, probabilities[ranked].argmax(1).tolist(), FOLDS * median(times))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
