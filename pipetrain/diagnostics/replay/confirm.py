"""Compares steps that were trained again with the record, and lists why they may differ."""

from collections.abc import Iterator

import numpy as np

from pipetrain.api.protocols import Rows
from pipetrain.diagnostics.replay.run_copy import RunCopy
from pipetrain.records.record import columns_of
from pipetrain.records.run_folder import code_digest
from pipetrain.training.reporting import provenance
from pipetrain.training.state import RunState

NOT_REPEATABLE = (
    "nothing on record differs, so some component is not repeatable: it may read the clock, "
    "keep unsaved state, use an operation that is not deterministic, or read data that has "
    "changed; `pipetrain verify` looks for it"
)


def shared_losses(recorded: Rows, replayed: Rows) -> list[str]:
    return [
        name
        for name in columns_of(replayed)
        if name.partition("_")[0] == "loss" and name in columns_of(recorded)
    ]


def first_difference(recorded: Rows, replayed: Rows) -> int | None:
    """The first step whose losses differ. The last alone would not do: a NaN matches any NaN."""
    steps, in_recorded, in_replayed = np.intersect1d(
        recorded["step"], replayed["step"], return_indices=True
    )
    same = np.ones(len(steps), bool)
    for name in shared_losses(recorded, replayed):
        if name != "loss_total":  # A sum of the others, which may be rounded differently.
            pair = recorded[name][in_recorded], replayed[name][in_replayed]
            same &= np.isclose(*pair, rtol=0, atol=0, equal_nan=True)
    return None if same.all() else int(steps[same.argmin()])


def known_causes(run_copy: RunCopy, state: RunState) -> list[str]:
    causes = list(dict.fromkeys(_environment_changes(run_copy, state)))
    if run_copy.checkpoint is None and (weights := state.plan.run.weights):
        causes.append(f"the first weights come from {weights}, which may have changed")
    return causes


def _environment_changes(run_copy: RunCopy, state: RunState) -> Iterator[str]:
    with state.parts.switches.applied():
        environment = provenance.environment(state)
    for segment in run_copy.retrained:
        for key, current in environment.items():
            recorded = segment.attributes.get(key)
            if key == "plugins":  # A replay loads none for reporters and savers.
                recorded = {name: (recorded or {}).get(name) for name in current}
            if recorded != current:
                advice = f"; try OMP_NUM_THREADS={recorded}" if key == "threads" else ""
                yield f"{key} was {recorded} and is {current} here{advice}"
        for name, digest in segment.attributes.get("code", {}).items():
            if name in state.plan.code.files and code_digest(run_copy.source / name) != digest:
                yield f"{name} has been edited since"
