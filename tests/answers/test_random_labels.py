"""With random labels no held-out score beats chance, however the samples are related."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from answers_kit import SOURCES, Samples, evaluate, levels, split_rows, train

pytestmark = pytest.mark.slow

ORIGINALS, COPIES = 120, 3
RNG = np.random.default_rng(3)
RANDOM_LABELS = RNG.permutation(ORIGINALS) % 2
ORIGIN = RNG.permutation(ORIGINALS * COPIES) % ORIGINALS
EXACT = levels(ORIGINALS)[ORIGIN]
NEAR = (EXACT + RNG.integers(-4, 5, EXACT.shape)).clip(0, 255)
CROSS_ENTROPY = {"use": "cross_entropy"}

RELATED = {
    "copies": (Samples(EXACT, RANDOM_LABELS[ORIGIN]), list(SOURCES)),
    "patient_id": (
        Samples(NEAR, RANDOM_LABELS[ORIGIN], {"patient_id": [f"P{origin}" for origin in ORIGIN]}),
        ["table", "labelled", "texts"],
    ),
    "subject": (
        Samples(NEAR, RANDOM_LABELS[ORIGIN], {"subject": ORIGIN}),
        ["table", "arrays", "labelled", "texts"],
    ),
    "roboflow": (
        Samples(
            NEAR,
            RANDOM_LABELS[ORIGIN],
            stems=[f"{origin}_png.rf.{index:032x}" for index, origin in enumerate(ORIGIN)],
        ),
        ["folder", "labelled"],
    ),
}


def assert_at_chance(capsys, run, independent):
    """Training is memorised, yet held-out accuracy is within three standard errors of 0.5."""
    limit = 0.5 + 3 * 0.5 / np.sqrt(independent)
    epoch = run.summary["train"]["accuracy"].argmax()
    assert run.summary["train"]["accuracy"][epoch] > 0.9 > limit
    assert run.summary["valid"]["accuracy"][epoch] < limit
    assert run.summary["test"]["accuracy"].item() < limit
    assert evaluate(capsys, run)["accuracy"] < limit


@pytest.mark.parametrize(
    ("relation", "source"),
    [(name, source) for name, (_, sources) in RELATED.items() for source in sources],
)
def test_related_samples_stay_in_one_split(relation, source, capsys):
    samples, source = RELATED[relation][0], SOURCES[source]
    run = train(source, samples, CROSS_ENTROPY, epochs=40)
    origins = [set(ORIGIN[rows]) for rows in split_rows(capsys, run, source, samples).values()]
    assert sum(map(len, origins)) == ORIGINALS
    assert_at_chance(capsys, run, min(map(len, origins)))


@pytest.mark.parametrize("source", ["table", "texts"])
def test_training_samples_in_the_datas_own_test_file_are_not_scored(source, capsys):
    source, samples = SOURCES[source], Samples(levels(180), np.arange(180) % 2)
    _, test = source.save(samples, Path("test").absolute())
    run = train(source, samples[:150], CROSS_ENTROPY, epochs=40, data={"test": test})
    assert run.summary["test"]["size"].item() <= 30 + 30  # The new rows, and copies of valid's.
    assert_at_chance(capsys, run, 30)


def test_a_row_counter_does_not_give_away_a_table_sorted_by_class(capsys):
    samples = Samples(levels(160), np.arange(160) // 80, {"Unnamed: 0": np.arange(160)})
    assert_at_chance(capsys, train(SOURCES["table"], samples, CROSS_ENTROPY, epochs=80), 32)


def test_a_date_does_not_leak_a_random_walks_held_out_values(capsys):
    days = RNG.permutation(400)
    walk = np.random.default_rng(0).normal(size=400).cumsum()
    dates = pd.date_range("2024-01-01", periods=400)[days]
    samples = Samples(levels(400), walk[days], {"day": dates})
    run = train(SOURCES["table"], samples, {"use": "mse"}, ["r2"], epochs=20)
    rows = split_rows(capsys, run, SOURCES["table"], samples)
    assert days[rows["train"]].max() < days[rows["valid"]].min()
    assert days[rows["valid"]].max() < days[rows["test"]].min()
    assert run.summary["train"]["r2"].iloc[-1] > 0.8
    assert run.summary["test"]["r2"].item() < 0
