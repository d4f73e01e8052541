"""Compare pipelines/housing.toml with LightGBM's defaults on California housing.

Usage: python benchmarks/housing.py HOUSING.CSV [SEEDS]

Each run's `predict` file is scored with scikit-learn, on the test rows of that run's own split.
LightGBM gets the same training rows, and then the validation rows too, which it has no other use
for. Times are those of training alone, with pipetrain's validations.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.metrics import root_mean_squared_error

import pipetrain

PIPELINE = Path(__file__).parents[1] / "pipelines" / "housing.toml"
TARGET, UNIT = "median_house_value", 100_000


def output_of(*arguments: object, out: Path) -> pd.DataFrame:
    line = [sys.executable, "-m", "pipetrain", *map(str, arguments), "--out", str(out)]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
    return pd.read_csv(out)


def main(path: Path, seeds: int) -> None:
    table = pd.read_csv(path, dtype={"ocean_proximity": "category"})
    inputs, targets = table.drop(columns=TARGET), table[TARGET]
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(seeds):
            overrides = {"data.path": path, "run.seed": seed, "drop": ["reporters.progress"]}
            run = pipetrain.train(PIPELINE, out=Path(scratch, str(seed)), overrides=overrides)
            splits = output_of("records", run.folder, "--table=splits", out=run.folder / "s.csv")
            rows = dict(list(splits.groupby("split")["index"]))
            answers = output_of("predict", run.folder, path, out=run.folder / "answers.csv")
            test = rows["test"]
            rmse = root_mean_squared_error(targets[test], answers["prediction"][test])
            assert np.isclose(rmse, run.summary["test"]["rmse"].item(), rtol=1e-5)
            results.append(("tabm", rmse / UNIT, run.train["time"].max()))
            for name, known in [("train", ["train"]), ("train and valid", ["train", "valid"])]:
                fitted, start = np.concatenate([rows[split] for split in known]), perf_counter()
                model = LGBMRegressor(random_state=seed, verbose=-1)
                model.fit(inputs.loc[fitted], targets[fitted])
                seconds = perf_counter() - start
                rmse = root_mean_squared_error(targets[test], model.predict(inputs.loc[test]))
                results.append((f"LightGBM, on {name}", rmse / UNIT, seconds))
    by_model = pd.DataFrame(results, columns=["model", "rmse", "seconds"]).groupby("model")
    print(f"Test RMSE in ${UNIT:,}, over {seeds} seeds")
    print(by_model.agg({"rmse": ["mean", "min", "max"], "seconds": "median"}).round(4))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if len(sys.argv) > 2 else 3)
