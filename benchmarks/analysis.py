"""Time the record's writer, and the commands that read it, on long made-up runs.

Usage: python benchmarks/analysis.py [ROWS...]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from pipetrain.records.record import Record, make_rows
from pipetrain.records.writer import Writer

ROWS_A_FLUSH = 500
EPOCHS = 100
REPEATS = 3


def write_run(folder: Path, rows: int) -> tuple[float, float]:
    """The seconds that a usual flush takes, and those of publishing the whole record."""
    random = np.random.default_rng(0)
    writer, flushes, epoch_steps = Writer(folder, Record({"name": "long"})), [], rows // EPOCHS
    for first in range(1, rows + 1, ROWS_A_FLUSH):
        step = np.arange(first, min(first + ROWS_A_FLUSH, rows + 1))
        loss = (0.2 + 2 * np.exp(-5 * step / rows)) * random.lognormal(0, 0.2, len(step))
        epoch, batch = np.divmod(step - 1, epoch_steps)
        seconds = random.uniform(0.001, 0.003, len(step))
        block = make_rows(
            {
                **{"step": step, "epoch": epoch + 1, "batch": batch + 1, "size": 128},
                **{"loss": loss, "accuracy": np.exp(-loss), "lr": 0.001, "samples": step * 128},
                **{"t_data": seconds / 10, "t_batch": seconds, "time": step * 0.002},
            }
        )
        if len(ends := block[block["batch"] == epoch_steps]):
            writer.append("summary/valid", ends[["step", "epoch", "loss", "accuracy", "time"]])
        memory = {"step": step[-1], "time": block["time"][-1], "process_memory_mib": 900}
        writer.append("system", make_rows(memory))
        started = perf_counter()
        writer.append("train", block)
        writer.flush()
        flushes.append(perf_counter() - started)
    started = perf_counter()
    writer.close("finished")
    return float(np.median(flushes)), perf_counter() - started


def best_seconds(*arguments: object) -> float:
    """The shortest time of a new Python process, from start to exit."""
    times = []
    for _ in range(REPEATS):
        started = perf_counter()
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
        times.append(perf_counter() - started)
    return min(times)


def main() -> None:
    print(f"import torch: {best_seconds('-c', 'import torch'):.2f} s\n")
    print("| Rows | `stats.h5` | Flush | Publish | `show` | `plot` | `report` | Page |")
    print("|---|---|---|---|---|---|---|---|")
    for rows in [int(float(text)) for text in sys.argv[1:]] or [10**4, 10**6, 10**7]:
        with tempfile.TemporaryDirectory() as name:
            run = Path(name)
            flush, publish = write_run(run, rows)
            show = best_seconds("-m", "pipetrain", "show", run)
            plot = best_seconds("-m", "pipetrain", "plot", run, "--out", run / "plot.png")
            report = best_seconds("-m", "pipetrain", "report", run, "--out", run / "page.html")
            stats, page = ((run / file).stat().st_size / 1e6 for file in ("stats.h5", "page.html"))
        print(
            f"| {rows:,} | {stats:.0f} MB | {flush * 1000:.2f} ms | {publish:.2f} s "
            f"| {show:.2f} s | {plot:.2f} s | {report:.2f} s | {page:.1f} MB |"
        )


if __name__ == "__main__":
    main()
