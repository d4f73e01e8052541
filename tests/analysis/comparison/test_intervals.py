"""Means and intervals, against scipy and against simulations in which the truth is known."""

import numpy as np
import pytest
from scipy import stats

from pipetrain.analysis.comparison.intervals import (
    RunScore,
    differ_significantly,
    difference,
    estimate,
    significance_notes,
)


def seeds(scores, first=0):
    return [RunScore(float(score), seed) for seed, score in enumerate(scores, first)]


def crossed(scores, first=0):
    """A row for each fold, and a column for each seed."""
    return [
        RunScore(float(score), first + seed, fold + 1)
        for (fold, seed), score in np.ndenumerate(np.array(scores))
    ]


def covers(interval, truth):
    return interval[0] <= truth <= interval[1]


A, B = [0.81, 0.84, 0.80, 0.86], [0.80, 0.82, 0.795, 0.83]


def test_seeds_get_students_interval():
    found = estimate(seeds(A))
    assert (found.mean, found.sd) == pytest.approx((np.mean(A), np.std(A, ddof=1)))
    assert found.interval == pytest.approx(stats.ttest_1samp(A, 0).confidence_interval())


def test_one_run_has_no_interval_however_often_it_is_repeated():
    for copies in (1, 3):
        found = estimate(seeds([0.5]) * copies)
        assert (found.mean, found.sd, found.interval) == (0.5, None, None)
    assert difference(seeds([0.5]), seeds(A)) is None


def test_folds_get_the_corrected_interval():
    corrected = np.std(A, ddof=1) * np.sqrt(1 / 4 + 1 / 3)
    found = estimate(crossed([[score] for score in A]))
    assert found.interval == pytest.approx(stats.t.interval(0.95, 3, np.mean(A), corrected))


def test_more_seeds_in_the_same_folds_are_not_more_samples():
    once = estimate(crossed([[score] for score in A]))
    thrice = estimate(crossed([[score] * 3 for score in A]))
    assert thrice.interval == pytest.approx(once.interval)


def test_a_fold_with_more_runs_weighs_no_more():
    assert estimate([RunScore(0.0, 0, 1), RunScore(0.0, 1, 1), RunScore(1.0, 0, 2)]).mean == 0.5


def test_shared_seeds_are_compared_in_pairs_and_others_by_welch():
    paired = stats.ttest_rel(A, B).confidence_interval()
    assert difference(seeds(A), seeds(B)[::-1]) == pytest.approx(paired)
    welch = stats.ttest_ind(A, B[:3], equal_var=False).confidence_interval()
    assert difference(seeds(A), seeds(B[:3], first=10)) == pytest.approx(welch)


def test_a_hard_fold_cancels_out_even_with_other_seeds():
    hard, lead = np.array([[0.6], [0.9], [0.7], [0.8], [0.5]]), [[0.02], [0.021]] * 2 + [[0.019]]
    assert differ_significantly(crossed(hard + lead), crossed(hard, first=7))


def test_a_gap_with_no_spread_tells_nothing():
    assert not differ_significantly(
        seeds(np.float32([0.92, 0.86])), seeds(np.float32([0.90, 0.84]))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fold_sd", "seed_sd", "run_sd"), [(1, 0, 0.3), (1, 1, 1), (0.5, 1, 0.5), (0, 0, 1)]
)
def test_the_interval_of_five_folds_by_three_seeds_covers_the_truth(fold_sd, seed_sd, run_sd):
    random, ours, naive = np.random.default_rng(0), [], []
    for _ in range(1000):
        # Folds share a fifth of their variance, as the correction assumes.
        folds = np.sqrt(0.2) * random.normal() + np.sqrt(0.8) * random.normal(size=(5, 1))
        scores = (
            fold_sd * folds + random.normal(0, seed_sd, (1, 3)) + random.normal(0, run_sd, (5, 3))
        )
        ours.append(covers(estimate(crossed(scores)).interval, 0))
        naive.append(covers(estimate(seeds(scores.ravel())).interval, 0))
    assert np.mean(ours) > 0.93
    assert np.mean(naive) < 0.8 or not fold_sd


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "lead", "low", "high"), [(2, 0, 0.03, 0.07), (12, 0, 0, 0.05), (3, 15, 0.9, 1)]
)
def test_the_best_of_equals_is_seldom_called_better(groups, lead, low, high):
    random, claims = np.random.default_rng(0), []
    for _ in range(600):
        scores = random.normal(size=(groups, 3))
        scores[0] += lead
        ranked = sorted(scores, key=np.mean, reverse=True)
        said = significance_notes(
            {str(place): seeds(scores_of_group) for place, scores_of_group in enumerate(ranked)}
        )
        claims.append("is better than" in said[0])
    assert low <= np.mean(claims) <= high


def test_the_notes_name_the_close_groups_and_warn_of_the_best_of_many():
    groups = {"a": seeds(A), "b": seeds(A[::-1]), "c": seeds([0.1, 0.2, 0.1, 0.2])}
    close, biased = significance_notes(groups)
    assert close.startswith("a cannot be told apart from b,")
    assert "best of 3" in biased
    assert significance_notes(groups, fresh=True) == [close]
    assert "one run" in significance_notes({"a": seeds([0.9]), "b": seeds([0.1])})[0]
