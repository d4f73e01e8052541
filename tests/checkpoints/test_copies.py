"""The copy that is written in the background, and the memory that it may take."""

import io
import random
from types import SimpleNamespace

import psutil
import pytest
import torch
from pipeline_kit import write

from pipetrain.checkpoints.copies import Buffer, spare_memory

TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
VIEWS = [
    lambda base: base,
    lambda base: base.permute(2, 0, 1),
    lambda base: base[1:, ::2],
    lambda base: base[2, 1, 3],
    lambda base: base[:0],
    lambda base: base[1:2].expand(4, -1, -1),
    lambda base: base.conj(),
    lambda base: base.to_sparse(),
]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.filterwarnings("ignore:Validating sparse")
def test_a_copy_is_unaffected_by_later_changes_to_the_original():
    draw, buffer = random.Random(0), Buffer()
    for _ in range(60):
        bases = [
            (torch.rand(3, 4, 5) * 9).to(draw.choice(TYPES)) for _ in range(draw.randint(1, 4))
        ]
        views = [draw.choice(VIEWS)(draw.choice(bases)) for _ in range(draw.randint(1, 6))]
        state = {"views": views, "nested": {"pair": (bases[0], [1, 2])}}
        expected, copied = through_a_file(state), buffer.copy(state)
        for base in bases:
            base.zero_()
        state["nested"]["pair"][1].append(3)
        torch.testing.assert_close(
            through_a_file(copied), expected, rtol=0, atol=0, check_stride=True
        )


@pytest.mark.parametrize(
    ("listed", "folder", "limit", "use", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        (
            "4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_",
        ),
    ],
)
def test_the_limit_of_a_job_counts_and_its_cache_of_files_does_not(
    tmp_path, monkeypatch, listed, folder, limit, use, prefix
):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    assert spare_memory(tmp_path) == 10**9
    group = tmp_path / "sys/fs/cgroup" / folder
    for file, text in {
        tmp_path / "proc/self/cgroup": f"{listed}\n",
        tmp_path / "proc/self/status": "VmHWM:\t  12 kB\nVmRSS:\t  10 kB\n",
        group / limit: "90000\n",
        group / use: "50000\n",
        group / "memory.stat": f"anon 1\n{prefix}active_file 300\n{prefix}inactive_file 700\n",
        group / "step" / limit: "max\n",
    }.items():
        write(file, text)
    assert spare_memory(tmp_path) == 90_000 - 50_000 + 1000 - 2048
