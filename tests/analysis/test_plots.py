import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from record_kit import STEP, command, healthy_loss, made_up, save

import pipetrain
from pipetrain.analysis.curves import downsample, moving_average
from pipetrain.analysis.output.plot import plot


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "run", made_up())


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 5000), st.integers(4, 300), st.floats(0, 1))
def test_thinning_keeps_the_ends_and_any_spike(count, points, place):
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


def test_the_default_plot_has_raw_smoothed_and_validation_curves(folder):
    loss, accuracy = plot([pipetrain.open_run(folder)], axis="samples").axes
    assert (loss.get_yscale(), accuracy.get_yscale()) == ("log", "linear")
    raw, smooth, valid = loss.lines
    assert raw.get_ydata() == pytest.approx(healthy_loss())
    assert np.diff(smooth.get_ydata()).std() < np.diff(raw.get_ydata()).std() / 3
    assert list(valid.get_xdata()) == list(range(6400, 64_001, 6400))


def test_a_loss_below_zero_gets_a_linear_scale_and_nan_a_mark(tmp_path):
    record = made_up(loss=np.where(STEP < 900, healthy_loss() - 1, np.nan))
    run = pipetrain.open_run(save(tmp_path / "run", record))
    (panel,) = plot([run], ["train.loss"], window=0).axes
    raw, mark = panel.lines
    assert (panel.get_yscale(), len(raw.get_xdata()), mark.get_xdata()[0]) == ("linear", 899, 900)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suffix", "start"), [("PNG", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_each_format_is_written_whatever_the_runs_name(folder, tmp_path, capsys, suffix, start):
    odd = save(tmp_path / "odd", made_up(r"_$\broken{$ <b>"))
    out = tmp_path / f"plot.{suffix}"
    columns = "--y", "lr", "--y", "process_memory_mib"
    command(capsys, "plot", folder, odd, *columns, "--x", "time", "--out", out)
    assert out.read_bytes().startswith(start)


def test_mistakes_are_named(folder, tmp_path, capsys):
    out = tmp_path / "plot.png"
    assert 'mean "loss"' in command(capsys, "plot", folder, "--y", "los", "--out", out, status=2)
    assert ".png or" in command(capsys, "plot", folder, "--out", "plot.doc", status=2)
    assert not out.exists()
