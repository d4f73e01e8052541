"""Every metric of every task, over forms of output, types, absent classes and batch sizes."""

import os
import sys
from pathlib import Path

import pytest
import task_kit
from pipeline_kit import in_empty_folder, write  # noqa: F401
from task_kit import KINDS, NUMBER_KINDS, case
from training_kit import start

import pipetrain

pytestmark = pytest.mark.slow
SEEDS = range(int(os.environ.get("PIPETRAIN_TEST_SEEDS", 12)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS + NUMBER_KINDS)
def test_scores_are_those_of_scikit_learn(kind, seed):
    made = case(kind, seed)
    made.check(pipetrain.train(made.pipeline))


@pytest.mark.parametrize("kind", KINDS + NUMBER_KINDS)
def test_a_pause_inside_the_pass_changes_no_score(kind):
    def pipeline():
        return case(kind, 1).pipeline | {"loader": {"batch_size": 8}}

    pipetrain.train(pipeline(), out="run", until="3 steps")
    case(kind, 1).check(pipetrain.train(pipeline(), out="run", resume=True))


JOB = """
import pipetrain
from task_kit import KINDS, NUMBER_KINDS, case
for kind in KINDS + NUMBER_KINDS:
    # The last batch has one sample, which is fewer than the processes.
    pipetrain.train(case(kind, 2).pipeline | {"loader": {"batch_size": 11}}, out=kind)
"""


def test_two_processes_give_the_same_scores():
    path = os.pathsep.join([str(Path(task_kit.__file__).parent), *sys.path])
    arguments = [
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        write("job.py", JOB),
    ]
    job = start(*arguments, module="torch.distributed.run", env=os.environ | {"PYTHONPATH": path})
    try:
        output, _ = job.communicate(timeout=600)
    finally:
        job.terminate()
    assert job.returncode == 0, output
    for kind in KINDS + NUMBER_KINDS:
        case(kind, 2).check(pipetrain.open_run(kind))
