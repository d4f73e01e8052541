import numpy as np
import pytest
from record_kit import STEP, command, healthy_loss, made_up, save

import pipetrain
from pipetrain.analysis.output.plot import plot


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "run", made_up())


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
