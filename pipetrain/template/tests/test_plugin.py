from pathlib import Path

import pipetrain
from pipetrain.testing import check_device, check_plugin

PIPELINE = Path(__file__).parents[1] / "pipeline.toml"


def test_the_plugin_is_sound() -> None:
    """Its options are typed, it resumes exactly, and its observers leave training alone."""
    check_plugin("acme", PIPELINE)


def test_it_works_on_a_gpu() -> None:
    """A simulated one: no tensor is on the wrong device, and no step waits."""
    check_device(PIPELINE)


def test_the_pipeline_learns(tmp_path: Path) -> None:
    run = pipetrain.train(PIPELINE, out=tmp_path / "run")
    assert run.summary["valid"]["accuracy"].iloc[-1] > 0.9
    assert (tmp_path / "run" / "best-weights.pt").exists()
