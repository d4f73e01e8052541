from pathlib import Path

import pipetrain
from pipetrain.testing import check_device, check_plugin

PIPELINE = Path(__file__).parents[1] / "pipeline.toml"


def test_the_plugin_passes_pipetrains_checks() -> None:
    """Its options are typed, it resumes exactly, and its reporters do not change training."""
    check_plugin("acme", PIPELINE)


def test_it_works_on_a_gpu() -> None:
    """On a simulated GPU, no tensor is on the wrong device and no step waits for the GPU."""
    check_device(PIPELINE)


def test_the_pipeline_learns(tmp_path: Path) -> None:
    run = pipetrain.train(PIPELINE, out=tmp_path / "run")
    assert run.summary["valid"]["accuracy"].iloc[-1] > 0.9
    assert (tmp_path / "run" / "best-weights.pt").exists()
