import mmap
import sys
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from pipetrain.records.system import SystemSampler


def sampled(gpu_index):
    sampler = SystemSampler(gpu_index)
    assert sampler.take(0, 0.0) is None
    sampler.start()
    sampler.stop()
    rows = sampler.take(7, 100.0)
    assert sampler.take(8, 101.0) is None
    return rows[-1]


def test_a_sample_has_the_step_the_time_and_this_process_memory():
    row = sampled(None)
    assert row["step"] == 7
    assert 50 < row["time"] <= 100
    memory = psutil.Process().memory_info().rss / 2**20
    assert row["process_memory_mib"] == pytest.approx(memory, rel=0.1)
    assert "gpu_percent" not in row.dtype.names


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mapped files")
def test_reading_a_mapped_file_does_not_look_like_a_leak(tmp_path):
    (path := tmp_path / "data").write_bytes(bytes(40 * 2**20))
    before = sampled(None)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        assert mapped.find(b"x") == -1
        after = sampled(None)
    assert after["process_memory_mib"] - before["process_memory_mib"] > 30
    assert after["process_heap_mib"] - before["process_heap_mib"] < 10


@pytest.mark.parametrize(("visible", "expected"), [("2,5", 5), ("GPU-a, GPU-b", 11), ("", 1)])
def test_the_gpu_sampled_is_the_one_that_torch_means(monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    for name, fake in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": {"GPU-a": 10, "GPU-b": 11}.get,
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(used=device * 2**20),
        "nvmlDeviceGetUtilizationRates": lambda device: SimpleNamespace(gpu=80),
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    row = sampled(1)
    assert (row["gpu_memory_mib"], row["gpu_percent"]) == (expected, 80)


def test_the_rest_is_sampled_when_nvml_is_missing(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert sampled(0)["machine_memory_mib"] > 0
