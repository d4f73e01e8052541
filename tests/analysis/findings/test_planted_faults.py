import numpy as np
import pytest
from record_kit import STEP, STEPS, healthy_loss, made_up

from pipetrain.analysis.findings import find
from pipetrain.records.reader import read_record
from pipetrain.records.record import make_rows
from pipetrain.records.writer import Writer

RNG = np.random.default_rng(0)


@pytest.fixture
def findings(tmp_path):
    def of(record, status="finished"):
        Writer(tmp_path, record).close(status)
        return find(read_record(tmp_path))

    return of


def planted(step, value, usual):
    return np.where(np.isin(STEP, step), value, usual)


def classifier_loss(size, seed):
    """Cross-entropy of a model that grows confident, so that rare mistakes cost a lot."""
    progress = 1 - np.exp(-STEP[:, None] / 150)
    margins = progress * np.random.default_rng(seed).normal(6, 4, (STEPS, size))
    return np.logaddexp(0, np.log(9) - margins).mean(axis=1)


HEALTHY = {
    "plain": {},
    "converged early": {"loss": 0.2 + 2 * np.exp(-STEP / 10) + RNG.normal(0, 0.02, STEPS)},
    "loss reaches zero": {"loss": np.maximum(1 - STEP / 100, 0)},
    "negative loss": {"loss": healthy_loss() - 2},
    "slow and steady": {"loss": 2 - STEP / 5000 + RNG.normal(0, 0.05, STEPS)},
    "warm restarts": {"loss": healthy_loss() * (1.5 - STEP % 330 / 660)},
    "batches without a loss": {"loss": planted([5, 500, STEPS], np.nan, healthy_loss())},
    "short last batches": {
        "size": planted(STEP[99::100], 1, 64),
        "loss": planted(700, 9, healthy_loss()),
        "t_batch": planted(100, 3, 0.01),
    },
    "compiling at first": {"t_batch": planted([1, 2], 30, 0.01)},
    "slow first batch": {"t_batch": planted(1, 30, 0.01), "t_data": planted(1, 29.9, 0.001)},
    "workers start each epoch": {"t_batch": planted(STEP[::100], 0.6, 0.02)},
    "slow steps": {"t_batch": RNG.uniform(1, 3, STEPS)},
    "noisy validation": {
        "valid_loss": [1, 0.6, 0.5, 0.4, 0.3, 0.4, 0.31, 0.4, 0.32, 0.5],
        "valid_accuracy": [0.5, 0.7, 0.8, 0.84, 0.88, 0.85, 0.87, 0.84, 0.87, 0.84],
    },
    "memory settles": {"memory": np.minimum(np.arange(40) * 100, 900)},
    "memory steps up once": {"memory": np.repeat([500, 900], 20)},
    "a GAN": {
        "loss": 0.3 + STEP / 400,
        **dict.fromkeys(["loss_d", "loss_g", "lr_d", "lr_g"], 1),
    },
    **{
        f"batches of {size}, seed {seed}": {"size": size, "loss": classifier_loss(size, seed)}
        for size in (1, 2, 8, 32, 256)
        for seed in range(3)
    },
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_raises_no_alarm(findings, name):
    assert findings(made_up(**HEALTHY[name])) == []


@pytest.mark.parametrize("steps", [0, 1, 2, 9, 10, 30, 101])
def test_the_start_of_a_healthy_run_raises_no_alarm(findings, steps):
    assert findings(made_up().rewound({"train": steps}, steps)) == []


FAULTS = [
    ("spike", 640, "6 at step 640", {"loss": planted(640, 6, healthy_loss())}),
    ("spike", 90, "1e+30", {"loss": planted(90, 1e30, healthy_loss())}),
    ("spike", STEPS, "9 at step", {"loss": planted(STEPS, 9, healthy_loss())}),
    ("spike", 730, "steps 330, 730", {"loss": planted([330, 730, 731], 7, healthy_loss())}),
    ("divergence", 701, "nan at step 701", {"loss": planted(STEP[700:], np.nan, healthy_loss())}),
    ("divergence", 1, "inf at step 1", {"loss": np.inf}),
    ("divergence", 600, "was 2.4", {"loss": planted(STEP[600:], 2.4, healthy_loss())}),
    ("divergence", 1, "was 1e+20", {"loss": planted(1, 2.3, 1e20)}),
    (
        "overfitting",
        400,
        "from 0.4 at step 400 to 0.9",
        {"valid_loss": [1, 0.7, 0.5, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9]},
    ),
    ("plateau", 251, "2.3", {"loss": RNG.normal(2.3, 0.01, STEPS), "valid_loss": 2.3}),
    ("plateau", 251, "1.5", {"loss": 1.5 + np.exp(-STEP / 30), "valid_loss": 1.5}),
    ("slow_data", None, "(80%)", {"t_data": 0.008}),
    ("stall", 450, "2.0 s, mostly computing", {"t_batch": planted(450, 2, 0.01)}),
    (
        "stall",
        301,
        "waiting",
        {"t_batch": planted(301, 60, 0.01), "t_data": planted(301, 59, 0.001)},
    ),
    ("growing_memory", 275, "890 MiB", {"memory": 500 + 10 * np.arange(40)}),
]


@pytest.mark.parametrize(("kind", "step", "evidence", "changes"), FAULTS)
def test_a_planted_fault_is_the_one_finding(findings, kind, step, evidence, changes):
    (finding,) = findings(made_up(**changes))
    assert (finding.kind, finding.step) == (kind, step)
    assert evidence in finding.evidence


def test_a_model_wrecked_by_a_high_rate_is_not_learning(findings):
    record = made_up(loss=planted(STEP[200::70], 1e9, RNG.normal(2.3, 0.01, STEPS)), valid_loss=2.3)
    titles = [finding.title for finding in findings(record)]
    assert titles == ["The loss had 12 spikes", "The model is not learning"]


def test_a_loss_that_only_falls_back_to_a_blind_guess_is_not_learning(findings):
    hump = np.interp(STEP, [1, 300, 900], [2.31, 2.6, 2.303])
    record = made_up(loss=hump + RNG.normal(0, 0.005, STEPS), valid_loss=2.303)
    record.attributes["data"] = {"classes": list("0123456789")}
    assert [finding.title for finding in findings(record)] == ["The model is not learning"]


def test_a_leak_in_workers_is_found_though_they_have_ended(findings):
    record = made_up()
    heap = np.append(500 + 20 * STEP[:19], 0)
    record.tables["system"] = make_rows({"step": STEP[::50], "workers_heap_mib": heap})
    assert [finding.title for finding in findings(record)] == [
        "The loader workers' memory keeps growing"
    ]


def test_slow_validation_and_saving_are_found(findings):
    record = made_up()
    record.tables["valid"] = make_rows({"step": STEP[99::100], "t_batch": 2.0})
    save = {"step": 1, "time": 1.0, "kind": "checkpoint", "detail": {"seconds": 5}}
    record.events += [save] * 3
    assert [finding.evidence for finding in findings(record)] == [
        "10 evaluations took 20.0 s of the run's 45.0 s (44%).",
        "3 checkpoints took 15.0 s of the run's 45.0 s (33%).",
    ]


def test_a_resumed_process_may_warm_up_again(findings):
    record = made_up(
        t_batch=planted(501, 5, 0.01), memory=np.tile(np.minimum(STEP[:20], 5) * 200, 2)
    )
    record.events.append({"step": 500, "time": 5.0, "kind": "resume", "detail": {}})
    assert findings(record) == []


def test_a_failed_runs_last_nan_counts_even_among_gaps(findings):
    record = made_up(loss=planted([5, STEPS], np.nan, healthy_loss()))
    assert [finding.step for finding in findings(record, "failed")] == [STEPS]
