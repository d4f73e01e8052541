"""Every built-in runs on a simulated GPU. One that is added without a place in CASES fails."""

import pandas as pd
import pytest
from built_ins_kit import BASE, CASES
from pipeline_kit import in_empty_folder  # noqa: F401
from sources_kit import write_data_files
from training_kit import untimed

import pipetrain
from pipetrain import testing
from pipetrain.host import Host
from pipetrain.pipeline.load import load_plan

# The other cases add nothing that a checkpoint holds.
WITH_STATE = ("classes", "optimizers", "optimizers that wait", "binary table", "numbers")


def test_no_built_in_is_left_out(tmp_path):
    write_data_files(tmp_path)
    host, used = Host(), set()
    for tables in CASES.values():
        resolved = load_plan(BASE | tables).resolved
        single_tables = {"data": "data", "tasks": "task", "steps": "step"}
        for stage in host.plugin("core").factories:
            if stage == "transforms":
                found = resolved["loader"].get("augment", ())
            else:
                found = (
                    [resolved[single_tables[stage]]]
                    if stage in single_tables
                    else resolved.get(stage, {}).values()
                )
            used |= {(stage, table["use"]) for table in found}
    built_in = {
        (stage, use)
        for namespace in host.builtin_namespaces
        for stage, factories in host.plugin(namespace).factories.items()
        for use in factories
    }
    assert built_in - used == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_built_ins_train_and_resume_on_a_gpu_with_the_cpus_numbers(name, tmp_path):
    write_data_files(tmp_path)
    pipeline, waits = BASE | CASES[name], name == "optimizers that wait"
    if name in WITH_STATE:
        testing.check_device(pipeline, allow_syncs=waits)
    expected = pipetrain.train(pipeline)
    for kind in ("cuda", "mps"):
        with testing.simulated_gpu(kind, allow_syncs=waits):
            run = pipetrain.train(pipeline, overrides={"run.deterministic": kind == "cuda"})
        assert run.attributes["device"].startswith(kind)
        assert "reporter_failed" not in set(run.events["kind"])
        for split in ("train", "valid"):
            found, wanted = (untimed(trained.summary[split]) for trained in (run, expected))
            pd.testing.assert_frame_equal(found, wanted, rtol=1e-3, atol=1e-4)
