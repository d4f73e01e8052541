"""Compare `read_table` with `pandas.read_csv` on clean CSV files of ten columns.

Usage: python benchmarks/tables.py [ROWS]

Each is timed in turn, and its best of three is kept. pandas has its default options, so it leaves
dates and categories as text, where `read_table` parses them.
"""

import csv
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter, process_time

import numpy as np
import pandas as pd

import pipetrain

ROUNDS = 3


def tables(rows: int) -> Iterator[tuple[str, pd.DataFrame, int]]:
    """The name, content and quoting of each file."""
    random = np.random.default_rng(0)
    floats = pd.DataFrame(random.normal(size=(rows, 10)).round(4)).add_prefix("x")
    yield "decimals", floats, csv.QUOTE_MINIMAL
    whole = pd.DataFrame(random.integers(100, size=(rows, 10))).add_prefix("x")
    yield "whole numbers", whole, csv.QUOTE_MINIMAL
    mixed = floats.assign(
        x1=floats.x1.mask(random.random(rows) < 0.1),
        x2=random.integers(100_000, size=rows),
        x3=random.integers(10, size=rows),
        x4=random.choice(["north", "south", "east", "west"], rows),
        x5=random.choice([f"shop {number}" for number in range(500)], rows),
        x6=(np.datetime64("2020-01-01") + random.integers(2000, size=rows)).astype(str),
    )
    yield "numbers, gaps, categories, dates", mixed, csv.QUOTE_MINIMAL
    yield "the same, with text in quotes", mixed, csv.QUOTE_NONNUMERIC


def timed(read: Callable[[Path], object], path: Path) -> tuple[float, float]:
    wall, cpu = perf_counter(), process_time()
    read(path)
    return perf_counter() - wall, process_time() - cpu


def read_table(path: Path) -> pd.DataFrame:
    return pipetrain.read_table(path, {"x0": "auto"}, others="auto")


def main(rows: int) -> None:
    print(f"{rows:,} rows: seconds, and seconds of CPU in brackets")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name, table, quoting in tables(rows):
            table.to_csv(path, index=False, quoting=quoting)
            rounds = [(timed(read_table, path), timed(pd.read_csv, path)) for _ in range(ROUNDS)]
            own_times, pandas_times = np.min(rounds, axis=0)
            figures = {
                "read_table": own_times,
                "pandas": pandas_times,
                "ratio": own_times / pandas_times,
            }
            cells = (f"{key} {wall:.2f} ({cpu:.2f})" for key, (wall, cpu) in figures.items())
            print(f"{name:34}", *cells, sep="  ")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
