"""What storing its splits adds to the start of a run on a table of a million rows.

python benchmarks/splits.py [ROWS]
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from pipetrain.builtin.core.data.table import table
from pipetrain.data.samples import Collator, IndexedSplit
from pipetrain.data.splits.assignment import Assignment, assign
from pipetrain.data.splits.fingerprint import fingerprint
from pipetrain.data.splits.history import History
from pipetrain.data.splits.inherited import InheritedData
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.split_choice import choose_fields
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.paths import SPLITS_FILE
from pipetrain.records.splits import write_splits


@contextmanager
def timed(what: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{what:<46}{time.perf_counter() - wall:5.2f} s, CPU {time.process_time() - cpu:5.2f} s")


def sample_hashes_of(rows: pd.DataFrame, path: Path) -> SampleHashes:
    rows.to_parquet(path)
    data = table(path=path, target="y", exclude=["patient"])
    samples = IndexedSplit.of(data.train, Collator(), data.sample_names["train"])
    return SampleHashes({"train": samples}, True, data.classes)


def split(sample_hashes: SampleHashes, settings: SplitSettings) -> Assignment:
    sample_hashes.split_by = choose_fields(sample_hashes, settings, None, None)
    return assign(sample_hashes, settings, InheritedData())


def main(count: int, folder: Path) -> None:
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(count, 10))).add_prefix("x")
    rows = rows.assign(y=random.integers(3, size=count), patient=np.arange(count) // 10)
    path, settings = folder / "rows.parquet", SplitSettings(valid=0.1, test=0.1, group=False)

    sample_hashes = sample_hashes_of(rows, path)
    with timed(f"hash, split and store {count:,} samples"):
        assignment = split(sample_hashes, settings)
        write_splits(folder, assignment.to_store("run"))
    print(f"{SPLITS_FILE} has {(folder / SPLITS_FILE).stat().st_size / 1e6:.1f} MB")

    attributes = {
        "run_id": "run",
        "data_fingerprint": fingerprint(sample_hashes.apply(assignment.split)),
    }
    changed = sample_hashes_of(rows.sample(frac=0.9, random_state=0), path)
    with timed("find them again, fewer and shuffled"):
        History.read(folder, attributes).match_samples(changed)

    grouped = sample_hashes_of(rows, path)
    with timed(f"hash, find the id, split {count // 10:,} groups"):
        split(grouped, SplitSettings(valid=0.1, test=0.1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000, Path(scratch))
