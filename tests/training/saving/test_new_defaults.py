"""A key that a later release adds does not stop an older run from resuming."""

from dataclasses import dataclass

import pytest
from torch import nn
from training_kit import assert_same_run, events, small

import pipetrain
from pipetrain.pipeline import load
from pipetrain.pipeline.settings import SplitSettings


def earlier_model():
    return nn.Linear(4, 3)


def later_model(bias: bool = True, sizes: tuple[int, int] = (4, 3)):
    return nn.Linear(*sizes, bias=bias)


@dataclass(frozen=True, kw_only=True)
class LaterSplitSettings(SplitSettings):
    rounds: int = 3


@pytest.fixture
def unbroken(monkeypatch):
    """Also leaves a paused run in `run`, and then gives its model and [split] new options."""
    pipeline = small(model={"use": earlier_model}, savers={"checkpoint": {"every": "1 step"}})
    whole = pipetrain.train(pipeline)
    pipetrain.train(pipeline, out="run", until="2 steps")
    for name in ("__code__", "__defaults__", "__annotations__"):
        monkeypatch.setattr(earlier_model, name, getattr(later_model, name))
    monkeypatch.setitem(load.SETTINGS, "split", LaterSplitSettings)
    monkeypatch.setattr(load, "SplitSettings", LaterSplitSettings)
    return whole


@pytest.mark.parametrize("overrides", [{}, {"split.rounds": 3, "model.sizes": [4, 3]}])
def test_a_new_key_with_its_default_is_no_change(unbroken, overrides):
    run = pipetrain.resume("run", overrides=overrides)
    assert "rounds = 3" in (run.folder / "pipeline.toml").read_text()
    assert events(run, "change") == []
    assert_same_run(run, unbroken)


@pytest.mark.parametrize("overrides", [{"split.rounds": 4}, {"model.bias": False}])
def test_a_new_key_with_another_value_is_refused(unbroken, overrides):
    with pytest.raises(pipetrain.InputError, match="cannot change on a resume"):
        pipetrain.resume("run", overrides=overrides)
