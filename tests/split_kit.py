"""Tables of visits, and the splits that a run would make of some data, without the run."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

from pipetrain.builtin.core.data.table import table
from pipetrain.data.prepare import as_data, prepare
from pipetrain.data.samples import Collator
from pipetrain.pipeline.settings import SplitSettings


def rows(count=120, **columns):
    """All different, with labels that are coin flips."""
    random = np.random.default_rng(0)
    inputs = pd.DataFrame(random.normal(size=(count, 3)).round(5)).add_prefix("x")
    return inputs.assign(y=random.choice(["no", "yes"], count)).assign(**columns)


def days(numbers):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(np.asarray(numbers), "D")


def saved(frame, path="d.csv", **options):
    """The pipeline's [data]."""
    frame.to_parquet(path) if path.endswith(".parquet") else frame.to_csv(path, index=False)
    return {"use": "table", "path": path, "target": "y", **options}


def prepared(data, **split):
    if isinstance(data, pd.DataFrame):
        data = saved(data)
    if isinstance(data, dict) and "use" in data:
        options = {key: value for key, value in data.items() if key != "use"}
        data = table(**options | {"path": Path(data["path"])})
    return prepare(as_data(data), Collator(), SplitSettings(**split), torch.device("cpu"))


def split_of(data, **split):
    """The name of each sample's split, or "" for none. By default a quarter is for valid."""
    split = split if "folds" in split else {"valid": 0.25} | split
    return np.array(["train", "valid", "test", ""])[prepared(data, **split).assignment.split]


def most_splits(values, split):
    """The most splits that the samples with any one value are in."""
    used = pd.DataFrame({"value": np.asarray(values), "split": split})[split != ""]
    return used.groupby("value")["split"].nunique().max()
