"""Times the Fashion-MNIST pipelines as whole commands, in turns, and gives their test accuracy.

python benchmarks/good_model.py DATA [SEEDS]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import pandas as pd

import pipetrain

PIPELINES = Path(__file__).parents[1] / "pipelines"
NAMES = ("fashion-cnn", "fashion-fast", "fashion-mlp")


def main(data: str, seeds: str = "3") -> None:
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(int(seeds)):
            for name in NAMES:
                out = Path(scratch, f"{name}-{seed}")
                command = [sys.executable, "-m", "pipetrain", "run", PIPELINES / f"{name}.toml"]
                command += ["--out", out, f"--set=data.root={data}", f"--set=run.seed={seed}"]
                start = perf_counter()
                subprocess.run(command, check=True, capture_output=True)
                seconds = perf_counter() - start
                accuracy = pipetrain.open_run(out).summary["test"]["accuracy"].item()
                results.append((name, 100 * accuracy, seconds))
    table = pd.DataFrame(results, columns=["pipeline", "accuracy", "seconds"]).groupby("pipeline")
    table = table.agg(["mean", "min", "max"])
    table["ratio"] = table["seconds", "mean"] / table["seconds", "mean"][NAMES[0]]
    print(table.round(2))


if __name__ == "__main__":
    main(*sys.argv[1:])
