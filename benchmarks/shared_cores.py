"""Times the Fashion-MNIST MLP alone and two at once: python benchmarks/shared_cores.py DATA

Each run is a `pipetrain run` of its own. The peers are OpenMP's two fixed ways to wait.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import pipetrain

PIPELINE = Path(__file__).parent.parent / "pipelines" / "fashion-mlp.toml"
# 300,000 is what GNU OpenMP does when nothing is set.
WAYS_TO_WAIT = {
    "pipetrain": {},
    "always spinning": {"GOMP_SPINCOUNT": "300000"},
    "never spinning": {"OMP_WAIT_POLICY": "PASSIVE"},
}
EPOCHS, REPEATS = 3, 3


def run_at_once(count, data, variables):
    """The seconds that the slowest spent in its loop, and each one's last loss."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(count)]
        command = [sys.executable, "-m", "pipetrain", "run", PIPELINE, "--set", f"data.root={data}"]
        command += ["--set", f"run.length={EPOCHS} epochs"]
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        jobs = [
            subprocess.Popen([*command, "--out", out], env=os.environ | variables, **silent)
            for out in folders
        ]
        if any([job.wait() for job in jobs]):  # noqa: C419
            sys.exit("a run failed")
        rows = [pipetrain.open_run(folder).train for folder in folders]
        return max(train.time.iloc[-1] for train in rows), {train.loss.iloc[-1] for train in rows}


def main(data, repeats=REPEATS):
    times, losses = {}, set()
    for _ in range(int(repeats)):
        for way, variables in WAYS_TO_WAIT.items():
            for count in (1, 2):
                seconds, last = run_at_once(count, Path(data).absolute(), variables)
                times.setdefault((way, count), []).append(seconds)
                losses |= last
    alone = statistics.median(times["always spinning", 1])
    for (way, count), seconds in times.items():
        median, spread = statistics.median(seconds), f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"{way:16} {count} at once: {median:6.2f} s ({spread}), {median / alone:.2f} times")
    print("Every run has the same last loss." if len(losses) == 1 else f"LOSSES DIFFER: {losses}")


if __name__ == "__main__":
    main(*sys.argv[1:])
