"""The main job on real data, from Debian's package dataset-fashion-mnist."""

import gzip
from pathlib import Path

import pytest

import pipetrain

ARCHIVES = sorted(Path("/usr/share/datasets/fashion-mnist").glob("*.gz"))


@pytest.mark.slow
@pytest.mark.skipif(not ARCHIVES, reason="needs Debian's dataset-fashion-mnist")
def test_the_mlp_example_beats_the_data_sets_own_figure(tmp_path):
    raw = tmp_path / "data/FashionMNIST/raw"
    raw.mkdir(parents=True)
    for archive in ARCHIVES:
        (raw / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    pipeline = Path(__file__).parents[2] / "pipelines/fashion-mlp.toml"
    run = pipetrain.train(pipeline, out=tmp_path / "run", overrides={"data.root": raw.parents[1]})
    assert run.summary["test"]["size"].item() == 10_000
    assert run.summary["test"]["accuracy"].item() >= 0.885
