"""Whether steps that were trained again are those on record, and why they may not be."""

from collections.abc import Iterator

import numpy as np

from pipetrain.api.protocols import Rows
from pipetrain.diagnostics.replay.scratch import Scratch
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
    """Of the steps that both have. All count: a NaN, or a loss that is stuck, matches by itself."""
    steps, ours, theirs = np.intersect1d(recorded["step"], replayed["step"], return_indices=True)
    same = np.ones(len(steps), bool)
    for name in shared_losses(recorded, replayed):
        if name != "loss_total":  # It follows from the others, and may have been rounded otherwise.
            pair = recorded[name][ours], replayed[name][theirs]
            same &= np.isclose(*pair, rtol=0, atol=0, equal_nan=True)
    return None if same.all() else int(steps[same.argmin()])


def known_causes(scratch: Scratch, state: RunState) -> list[str]:
    found = list(dict.fromkeys(_differences(scratch, state)))
    if scratch.checkpoint is None and (weights := state.plan.run.weights):
        found.append(f"the first weights come from {weights}, which may have changed")
    return found


def _differences(scratch: Scratch, state: RunState) -> Iterator[str]:
    with state.parts.switches.applied():
        environment = provenance.environment(state)
    for stretch in scratch.stretches:
        for key, now in environment.items():
            then = stretch.attributes.get(key)
            if key == "plugins":  # Those of reporters and savers may not be loaded here.
                then = {name: (then or {}).get(name) for name in now}
            if then != now:
                advice = f"; try OMP_NUM_THREADS={then}" if key == "threads" else ""
                yield f"{key} was {then} and is {now} here{advice}"
        for name, digest in stretch.attributes.get("code", {}).items():
            if name in state.plan.code.files and code_digest(scratch.source / name) != digest:
                yield f"{name} has been edited since"
