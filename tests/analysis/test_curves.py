import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_kit import STEP, healthy_loss, made_up

from pipetrain.analysis.curves import CurveQuery, downsample, moving_average, run_curves


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 5000), st.integers(4, 300), st.floats(0, 1))
def test_downsampling_keeps_the_ends_and_any_spike(count, points, place):
    x, y = np.arange(count), np.random.default_rng(count).random(count)
    spike = int(place * (count - 1))
    y[spike] = 9
    thin_x, thin_y = downsample(x, y, points)
    assert len(thin_x) <= points
    assert {0, spike, y.argmin(), count - 1} <= set(thin_x)
    assert np.array_equal(thin_y, y[thin_x])


def test_smoothing_is_a_centred_mean_that_forgets_a_huge_spike():
    y = healthy_loss()
    y[100] = 1e30
    expected = pd.Series(y[200:]).rolling(21, center=True, min_periods=1).mean()
    assert moving_average(STEP, y, 21)[1][210:] == pytest.approx(expected[10:].to_numpy())


def test_a_range_keeps_one_more_point_at_each_end():
    train, valid = run_curves(made_up(), CurveQuery("loss", low=250.5, high=450.5))
    assert (train.x[0], train.x[-1]) == (250, 451)
    assert train.y == pytest.approx(healthy_loss()[249:451])
    assert list(valid.x) == [200, 300, 400, 500]


def test_only_noisy_batches_are_smoothed():
    def is_smoothed(column, **options):
        curves = run_curves(made_up(), CurveQuery(column, **options))
        return [curve.smooth is not None for curve in curves]

    assert is_smoothed("loss") == [True, False]
    assert is_smoothed("loss", window=0) == is_smoothed("loss", high=50) == [False, False]
    assert is_smoothed("lr") == [False]


def test_the_total_of_a_pass_is_drawn_only_if_its_split_is_asked_for():
    def sources(*wanted):
        return [curve.source for curve in run_curves(made_up(), CurveQuery("size", wanted))]

    assert sources("train", "valid") == ["train"]
    assert sources("valid") == ["valid"]
