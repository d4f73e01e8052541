"""Every command works where there is a GPU. One that is added without a line here fails."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
import typer
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from sources_kit import write_data_files

import pipetrain
from pipetrain.cli import app
from pipetrain.testing import simulated_gpu

PIPELINE = """
[run]
length = "4 steps"
[data]
{data}
[split]
valid = 4
[loader]
batch_size = 4
[model]
{model}
[loss]
use = "{loss}"
[optimizer]
use = "adam"
"""
SOURCES = {
    "images": {
        "data": 'use = "vision.folder"\nroot = "images"\nsize = 8\ncache = "cache"',
        "model": 'use = "cnn"\nchannels = [2]\nhidden = 4',
        "loss": "cross_entropy",
    },
    "table.csv": {
        "data": 'use = "table"\npath = "table.csv"\ntarget = "x"',
        "model": 'use = "mlp"\nhidden = [4]',
        "loss": "mse",
    },
}
WITH_A_MODEL = """
run p.toml --out r --until "2 steps"
resume r
evaluate r
predict r {source} --out gpu.csv
replay r --step 3
fork r --step 3 --out f --set optimizer.lr=0.1
"""
THE_REST = """
run p.toml --dry-run
verify p.toml --steps 2
find-lr p.toml --steps 50
export r --out model.pt2
check p.toml
show r
compare r r
errors r
tag r first
note r good
plot r --out plot.png
report r --out report.html
records r
init new.toml
new-plugin acme
plugins
schema
"""
# A sweep's runs are in other processes, which tests/sweeps/test_jobs.py puts on the simulated GPU.
# The dashboard serves until it is stopped, and never imports torch.
ELSEWHERE = {"sweep", "dashboard"}


def test_no_command_is_left_out():
    listed = {line.split()[0] for line in (WITH_A_MODEL + THE_REST).split("\n") if line}
    assert listed | ELSEWHERE == set(typer.main.get_command(app).commands)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "source", "lines"),
    [("cuda", "images", WITH_A_MODEL + THE_REST), ("mps", "table.csv", WITH_A_MODEL)],
    ids=["cuda", "mps"],
)
def test_they_succeed_and_the_cpu_gives_the_same_answers(kind, source, lines, capsys):
    write_data_files(Path())
    write("p.toml", PIPELINE.format(**SOURCES[source]))
    with simulated_gpu(kind):
        for line in filter(None, lines.format(source=source).split("\n")):
            status, output, errors = command(capsys, *shlex.split(line))
            assert status == 0, f"{line}\n{output}{errors}"
    for folder in ("r", *Path("r/evaluations").iterdir()):
        assert pipetrain.open_run(folder).attributes["device"].startswith(kind)
    assert command(capsys, "predict", "r", source, "--out", "cpu.csv")[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("gpu.csv"), pd.read_csv("cpu.csv"))
