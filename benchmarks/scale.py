"""A million steps beside 100,000, and the quick commands beside `import torch`.

python benchmarks/scale.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import pipetrain

PIPELINE = """
data = { use = "random_table", features = 16, classes = 4, train = 320000, valid = 0, test = 0 }
loader.batch_size = 32
model = { use = "torch.nn:Linear", in_features = 16, out_features = 4 }
loss.use = "cross_entropy"
optimizer = { use = "sgd", lr = 0.1 }
"""
QUICKSTART = Path(__file__).parent.parent / "pipelines/quickstart.toml"


def seconds(*arguments: object) -> float:
    start = perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        pipeline = Path(scratch, "linear.toml")
        pipeline.write_text(PIPELINE)
        print(f"{'steps':>10}{'µs a step':>11}{'peak MiB':>10}{'bytes a row':>13}")
        for steps in (100_000, 1_000_000):
            out = Path(scratch, str(steps))
            seconds(
                "-m", "pipetrain", "run", pipeline, "--out", out, f"--set=run.length={steps} steps"
            )
            run = pipetrain.open_run(out)
            step_time = run.train["time"].iloc[-1] / steps * 1e6
            memory, size = run.system["process_memory_mib"].max(), (out / "stats.h5").stat().st_size
            print(f"{steps:10,}{step_time:11.0f}{memory:10.0f}{size / steps:13.1f}", flush=True)

        commands = {
            "import torch": ["-c", "import torch"],
            "--help": ["-m", "pipetrain", "--help"],
            "check": ["-m", "pipetrain", "check", QUICKSTART],
            "show": ["-m", "pipetrain", "show", Path(scratch, "100000")],
        }
        rounds = [{name: seconds(*words) for name, words in commands.items()} for _ in range(7)]
    medians = {name: median(timings[name] for timings in rounds) for name in commands}
    for name, taken in medians.items():
        print(f"{name:14}{taken:6.2f} s{taken / medians['import torch']:6.2f} of import torch")


if __name__ == "__main__":
    main()
