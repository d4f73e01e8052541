"""Samples of memory, CPU and GPU use, taken by a thread so that no step waits for them."""

from __future__ import annotations

import os
import threading
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

import psutil

from pipetrain.api.protocols import Rows
from pipetrain.records import cpu_contention
from pipetrain.records.record import joined, make_rows

# The pause between samples starts short, so that short runs get some, and then grows.
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS, _PAUSE_GROWTH = 0.5, 5.0, 1.05
_MIB = 2**20


class SystemSampler:
    """Watches this process and the CUDA device with torch's index `gpu_index`, if there is one."""

    def __init__(self, gpu_index: int | None) -> None:
        self._gpu_index = gpu_index
        self._process = psutil.Process()
        self._samples: deque[tuple[float, dict[str, float]]] = deque()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="pipetrain-system", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """End with one more sample, so that even the shortest run has one to take."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def take(self, step: int, time: float) -> Rows | None:
        """Rows for the samples since the last call. `time` is the run's clock now."""
        now, blocks = monotonic(), []
        while self._samples:
            taken, values = self._samples.popleft()
            blocks.append(make_rows({"step": step, "time": max(time - now + taken, 0), **values}))
        return joined(blocks) if blocks else None

    def _watch(self) -> None:
        gpu = None if self._gpu_index is None else _Gpu(self._gpu_index)
        # CPU use is measured from one call to the next.
        self._process.cpu_percent()
        psutil.cpu_percent()
        waits = cpu_contention.CpuWaitMeter()
        pause, stopped = _FIRST_PAUSE_SECONDS, False
        while not stopped:
            stopped = self._stopping.wait(pause)
            values = self._sample() | (gpu.sample() if gpu else {})
            if (percent := waits.percent()) is not None:
                values[cpu_contention.COLUMN] = percent
            self._samples.append((monotonic(), values))
            pause = min(pause * _PAUSE_GROWTH, _MAX_PAUSE_SECONDS)

    def _sample(self) -> dict[str, float]:
        machine, process = psutil.virtual_memory(), self._process.memory_info()
        workers = 0
        for child in self._process.children():
            with suppress(psutil.Error):  # Workers come and go.
                workers += _heap(child.memory_info())
        return {
            "process_memory_mib": process.rss / _MIB,
            "process_heap_mib": _heap(process) / _MIB,
            "workers_heap_mib": workers / _MIB,
            "machine_memory_mib": (machine.total - machine.available) / _MIB,
            "process_cpu_percent": self._process.cpu_percent(),
            "machine_cpu_percent": psutil.cpu_percent(),
        }


def _heap(memory: Any) -> int:
    """Resident memory without mapped files, which would look like a leak. Only Linux has those."""
    return int(memory.rss - getattr(memory, "shared", 0))


def nvidia_gpus() -> list[str]:
    """The visible GPUs, named as in CUDA_VISIBLE_DEVICES. This needs neither CUDA nor torch."""
    import pynvml

    try:
        pynvml.nvmlInit()
        names = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    if names and (stated := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in stated.split(",") if name.strip() not in ("", "-1")]
    return names


class _Gpu:
    """NVML's view of a device. What it does not offer, as on a MIG slice, is left out."""

    def __init__(self, index: int) -> None:
        import pynvml

        self._nvml = pynvml
        self._handle: Any = None
        # NVML counts every device in the machine, and torch only the visible ones.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = visible.split(",")[index].strip() if visible else str(index)
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            if name.isdecimal():
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(int(name))
            else:
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(name)

    def sample(self) -> dict[str, float]:
        values: dict[str, float] = {}
        if self._handle is not None:
            with suppress(self._nvml.NVMLError):
                memory = self._nvml.nvmlDeviceGetMemoryInfo(self._handle)
                values["gpu_memory_mib"] = memory.used / _MIB
                values["gpu_percent"] = self._nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu
        return values
