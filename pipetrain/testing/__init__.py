"""Checks for a plugin's own tests. Each raises AssertionError, saying what is wrong and where.

A `pipeline` is a file or a dict, and `overrides` are as for `pipetrain.train`. Whatever its
length, it is trained for a dozen steps on a few batches, in a temporary folder.
"""

from pipetrain.build.stored_plan import Overrides
from pipetrain.testing.devices import check_device, simulated_gpu
from pipetrain.testing.hooks import check_hooks, offered_by
from pipetrain.testing.observers import check_reporters
from pipetrain.testing.resuming import check_resume, check_state
from pipetrain.testing.short_runs import Pipeline, fresh_plan
from pipetrain.toolkit import component_tables

__all__ = [
    "check_device",
    "check_hooks",
    "check_plugin",
    "check_reporters",
    "check_resume",
    "check_state",
    "simulated_gpu",
]


def check_plugin(namespace: str, *pipelines: Pipeline, overrides: Overrides = ()) -> None:
    """Every check but `check_device`, on pipelines that together use all its components."""
    __tracebackhide__ = True
    check_hooks(namespace)
    resolved = [fresh_plan(pipeline, overrides).resolved for pipeline in pipelines]
    used = {table["use"] for table in component_tables(resolved)}
    if unused := sorted({use for _, use, _ in offered_by(namespace)} - used):
        raise AssertionError(
            f"No pipeline uses {', '.join(unused)}; give check_plugin one that does."
        )
    for pipeline in pipelines:
        check_state(pipeline, overrides=overrides)
        check_resume(pipeline, overrides=overrides)
        check_reporters(pipeline, overrides=overrides)
