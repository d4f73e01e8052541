"""Every built-in passes the plugin kit's checks, in the pipelines of `built_ins_kit`."""

import pytest
from built_ins_kit import BASE, CASES, tables_for
from pipeline_kit import in_empty_folder  # noqa: F401
from sources_kit import write_data_files

from pipetrain import testing
from pipetrain.host import Host

# Side by side, one schedule could hide another's fault. On a GPU, no case may stop early.
SCHEDULES = CASES["classes"]["schedules"] | tables_for(
    early_stop={"patience": 1, "min_delta": 10.0}, converged={"window": 2, "tolerance": 10.0}
)
ALL_CASES = {
    **CASES,
    **{name: {"schedules": {name: table}} for name, table in SCHEDULES.items()},
    # The kit leaves out a default reporter that the pipeline does not name.
    "progress": {"reporters": tables_for("progress")},
}


@pytest.mark.parametrize("namespace", Host().builtin_namespaces)
def test_the_hooks_and_options_pass(namespace):
    testing.check_hooks(namespace)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_CASES)
def test_state_resume_and_observers(name, tmp_path):
    write_data_files(tmp_path)
    pipeline = BASE | ALL_CASES[name]
    # The cases have no dropout, since a GPU's draws differ from the CPU's.
    takes_dropout = pipeline["models"]["main"]["use"] in ("mlp", "tabm", "cnn")
    names_layers = name.startswith("optimizers")  # Dropout would change the layers' numbers.
    overrides = {"models.main.dropout": 0.1} if takes_dropout and not names_layers else {}
    testing.check_state(pipeline, overrides=overrides)
    testing.check_resume(pipeline, overrides=overrides)
    testing.check_reporters(pipeline, overrides=overrides)
