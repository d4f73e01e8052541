"""How long a new best stops training, beside a bare `torch.save` and `fsync` of the same state.

python benchmarks/checkpoints.py [MILLIONS OF PARAMETERS]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

LAYERS, SAVES, STEPS_BETWEEN = 8, 4, 24


def train(millions: float, background: bool, folder: Path) -> dict:
    import psutil
    import torch
    from torch import nn

    import pipetrain

    width = round((millions * 1e6 / LAYERS) ** 0.5)
    pauses, bare, steps = [], [], {"during a write": [], "otherwise": []}

    class Timer:
        """A schedule. It times the gap between two steps, whatever pipetrain does in it."""

        def __init__(self, run: pipetrain.RunView) -> None:
            self.run = run

        def before_step(self) -> None:
            if self.run.step and self.run.step % STEPS_BETWEEN == 0:
                pauses.append(perf_counter() - self.ended)
            self.is_writing = any(folder.glob("run/checkpoints/.*.tmp"))
            self.started = perf_counter()

        def after_step(self) -> None:
            kind = "during a write" if self.is_writing else "otherwise"
            steps[kind].append(perf_counter() - self.started)
            if self.run.step % STEPS_BETWEEN == STEPS_BETWEEN - 2:
                self.save_bare()
            self.ended = perf_counter()

        def save_bare(self) -> None:
            parts = (self.run.models["main"], self.run.optimizers["main"])
            started = perf_counter()
            with (folder / "bare.pt").open("wb") as file:
                torch.save([part.state_dict() for part in parts], file)
                file.flush()
                os.fsync(file.fileno())
            bare.append(perf_counter() - started)
            (folder / "bare.pt").unlink()

    class Rising:
        """A metric that makes every summary a new best."""

        higher_is_better = True

        def __init__(self, run: pipetrain.RunView) -> None:
            self.run = run

        def __call__(self, output: torch.Tensor, target: torch.Tensor) -> float:
            return self.run.step

    inputs = torch.randn(4 * STEPS_BETWEEN, width)
    pipeline = {
        "run": {"length": f"{(SAVES + 1) * STEPS_BETWEEN - 4} steps"},
        "data": {"train": torch.utils.data.TensorDataset(inputs, inputs.tanh())},
        "loader": {"batch_size": 4},
        "model": {"use": lambda: nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))},
        "loss": {"use": "mse"},
        "optimizer": {"use": "adam", "lr": 1e-5},
        "metrics": {"rising": {"use": Rising}},
        "schedule": {"use": Timer},
        "savers": {"checkpoint": {"monitor": "train.rising", "background": background}},
    }
    run = pipetrain.train(pipeline, out=folder / "run", quiet=True)
    details = run.events[run.events["kind"] == "checkpoint"]["detail"]
    written = [detail.get("background_seconds") for detail in details if "copy_of" not in detail]
    usual = median(steps["otherwise"])
    return {
        "pauses": pauses,
        "bare": bare,
        "written": list(filter(None, written)),
        "slowed": sum(seconds - usual for seconds in steps["during a write"]) / SAVES,
        "file_mib": (folder / "run/checkpoints/best.pt").stat().st_size / 2**20,
        "written_mib": psutil.Process().io_counters().write_chars / 2**20,
    }


def measure(millions: str, mode: str) -> dict:
    """Trains in a new process, so that its peak memory can be measured."""
    command = [sys.executable, __file__, millions, mode]
    child = subprocess.Popen(command, stdout=subprocess.PIPE)
    printed = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"this failed: {' '.join(command)}")
    return json.loads(printed) | {"peak_mib": usage.ru_maxrss / 2**10}


def spread(seconds: list[float]) -> str:
    return f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main(millions: str = "100") -> None:
    for mode in ("background", "foreground"):
        found = measure(millions, mode)
        (first, *later), bare = found["pauses"], median(found["bare"])
        # The run also saves at its end.
        times = (found["written_mib"] / found["file_mib"] - len(found["bare"])) / (SAVES + 1)
        print(f"In the {mode}: {found['file_mib']:,.0f} MiB, written {times:.2f} times")
        print(f"  bare save    {spread(found['bare'])}")
        print(f"  first pause  {first:.2f} s, {first / bare:.2f} of the bare save")
        print(f"  later pauses {spread(later)}, {median(later) / bare:.2f} of the bare save")
        if found["written"]:
            print(f"  the write    {spread(found['written'])}")
            slowed = found["slowed"]
            print(f"  slower steps {slowed:.2f} s a save, {slowed / bare:.2f} of the bare save")
        print(f"  peak memory  {found['peak_mib']:,.0f} MiB")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            in_background = sys.argv[2] == "background"
            print(json.dumps(train(float(sys.argv[1]), in_background, Path(scratch))))
    else:
        main(*sys.argv[1:])
