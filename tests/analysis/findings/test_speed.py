import numpy as np
import pytest
import torch
from record_kit import made_up
from torch import nn

from pipetrain.analysis.findings import find
from pipetrain.records.cpu_contention import ContentionWatch
from pipetrain.records.record import make_rows
from pipetrain.torch_utils.bf16 import suits_bf16


def samples(percent, workers=0):
    """One a second."""
    time = np.arange(len(percent), dtype=float)
    return make_rows(
        {"step": time, "time": time, "cpu_wait_percent": percent, "workers_heap_mib": workers}
    )


def findings(percent=(0, 0), threads=4, precision="fp32", suits=False, **columns):
    record = made_up(**columns)
    record.tables["system"] = samples(percent)
    record.attributes |= {"threads": threads, "suits_bf16": suits}
    record.attributes["pipeline"] += f'[run]\nprecision = "{precision}"\n'
    return find(record)


def test_contention_is_named_with_its_remedy():
    (finding,) = findings([0] * 6 + [50] * 5)
    assert finding.evidence == (
        "For 5 of 10 seconds, the run's 4 threads spent 50% of the time waiting for a free core."
    )
    assert "run.threads=2" in finding.advice


@pytest.mark.parametrize(
    ("percent", "threads"), [([10] * 40, 4), ([0] * 35 + [90] * 5, 4), ([50] * 20, 1)]
)
def test_light_or_brief_contention_is_not(percent, threads):
    assert findings(percent, threads) == []


def test_a_run_is_told_of_contention_once():
    watch, rows = ContentionWatch(), samples([60] * 8, workers=100)
    told = [watch.update(rows[index : index + 1], threads=2) for index in range(8)]
    assert [index for index, news in enumerate(told) if news] == [3]
    assert "loader.workers" in told[3]


def test_bf16_is_suggested_only_where_it_would_pay():
    heavy = {"suits": True, "t_batch": 0.1}
    assert [finding.kind for finding in findings(**heavy)] == ["full_precision"]
    for change in ({"suits": False}, {"precision": "bf16"}, {"t_batch": 0.01}):
        assert findings(**heavy | change) == []
    assert [finding.kind for finding in findings([50] * 9, **heavy)] == ["contention"]


def test_bf16_suits_only_layers_and_processors_that_gain(monkeypatch):
    has, cpu = {"avx512_bf16": True}, torch.device("cpu")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: has, raising=False)
    models = [nn.Conv2d(3, 8, 3), nn.Linear(4, 4).double(), nn.Embedding(9, 4), nn.GRU(4, 4)]
    assert [suits_bf16(cpu, [model]) for model in models] == [True, False, False, False]
    has["avx512_bf16"] = False
    assert not suits_bf16(cpu, models[:1])
