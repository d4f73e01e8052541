"""Checks a fork's `--set`: each change takes effect, or is refused before the fork is made."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.api.reading import reading_as
from pipetrain.build.builder import Builder
from pipetrain.build.data import build_data
from pipetrain.checkpoints.encoding import encode
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.changes import Change
from pipetrain.pipeline.plan import Plan
from pipetrain.records.log import Log
from pipetrain.records.record import Record
from pipetrain.torch_utils import nested, rng
from pipetrain.training.building.build_run import build_run
from pipetrain.training.saving import warm_start
from pipetrain.training.saving.changes import HELD_BY_STATE, refuse
from pipetrain.training.session import Session
from pipetrain.training.state import RunState

_OUTSIDE_TRAINING = ("data.", "reporters.", "savers.")
_NEED_NOT_CHANGE_THE_LOSS = (
    *("run.length", "run.validate_every", "run.device", "run.threads", "run.compile"),
    *("run.deterministic", "run.sample_records", "loader.workers", "loader.micro_batch_size"),
    *("run.cudnn_benchmark", "loader.keep_on_gpu"),
)


def changes_training(change: Change) -> bool:
    return change.key != "drop" and not change.key.startswith(_OUTSIDE_TRAINING)


def refuse_paths_into(plan: Plan, parent: Path) -> None:
    """A reporter or saver that points at the parent's folder would write there."""
    for section in ("reporters", "savers"):
        for component in plan.sections[section].values():
            for name, value in component.options.items():
                if isinstance(value, Path) and value.resolve().is_relative_to(parent.resolve()):
                    key = f"{component.key}.{name}"
                    raise InputError(
                        f"{plan.locate(key)}: {value} is in the parent's folder, which a fork "
                        f"leaves alone; add --set {key}=PATH"
                    )


def check_effective(
    plan: Plan, unchanged: Plan, changes: Sequence[Change], folder: Path, record: Record
) -> None:
    """Opens the fork as its resume will, and refuses any change that would have no effect."""
    keys = [change.key for change in changes if changes_training(change)]
    with rng.fork_rng():
        state = _opened(plan, keys, folder, record)
        _refuse_past_the_end(state, keys)
        refuse(
            plan,
            dict.fromkeys(_overwritten_by_state(state, unchanged, keys, record), HELD_BY_STATE),
        )


def _opened(plan: Plan, keys: Sequence[str], folder: Path, record: Record) -> RunState:
    try:
        return Session.open(plan.with_sections(reporters={}), folder, Log(True), record).state
    except InputError as error:
        if "run.seed" in keys and "the data has changed" in str(error):
            problem = "the data itself is drawn from the seed, so a fork cannot take another"
            raise InputError(f"{plan.locate('run.seed')}: {problem} (run.seed).") from None
        raise


def _refuse_past_the_end(state: RunState, keys: Sequence[str]) -> None:
    plan, progress, length = state.plan, state.progress, state.plan.run.length
    if "run.length" in keys and (state.view.steps_in(length) or progress.step) < progress.step:
        raise InputError(
            f"{plan.locate('run.length')}: the parent is past {length} at step {progress.step}. "
            "A length counts from the run's start (run.length)."
        )
    unused = [key for key in keys if key not in ("run.length", "run.device", "run.threads")]
    if unused and (progress.stop_reason or progress.passed(length) >= 1):
        raise InputError(
            f"The run ends at step {progress.step}, so {', '.join(unused)} would have no effect; "
            "set a longer run.length, or fork at an earlier step"
        )


def _overwritten_by_state(
    state: RunState, unchanged: Plan, keys: Sequence[str], record: Record
) -> list[str]:
    """The changed options whose old values a component's restored state would bring back.

    Such a component has different initial states when built with the old and the new option.
    """
    restored = _states(state)
    owners = {key: [owner for owner in restored if key.startswith(f"{owner}.")] for key in keys}
    if not any(restored[owner] for key in keys for owner in owners[key]):
        return []
    old, new = (
        _states(_as_built(replace(plan, run=unchanged.run), state.folder, record))
        for plan in (unchanged, state.plan)
    )
    return [
        key
        for key in keys
        for owner in owners[key]
        for path, value in new[owner].items()
        if not _is_same(value, old.get(owner, {}).get(path, value))
        and not _is_same(value, restored[owner].get(path, value))
    ]


def _as_built(plan: Plan, folder: Path, record: Record) -> RunState:
    builder = Builder(plan.with_sections(reporters={}, savers={}), folder, Log(True), Strategy())
    builder.restored_models = plan.sections["models"].keys()  # No weights need be fetched.
    with reading_as(record.attributes), builder.switches.applied():
        inherited = warm_start.inherited_on_resume(plan, folder, record)
        return build_run(builder, build_data(builder, record.classes or None, inherited=inherited))


def _states(state: RunState) -> dict[str, dict[tuple[Any, ...], Any]]:
    return {
        key: dict(_leaves((), encode(component.state_dict(), key)))
        for key, component in state.stateful().items()
    }


def _leaves(path: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves((*path, key), item)
    else:
        yield path, value


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or nested.equal(first, second)
    return repr(first) == repr(second)  # So that a NaN equals itself.


def no_effect_warning(parent: Record, fork: Record, changes: Sequence[Change]) -> str | None:
    """A warning if the changes were applied, and yet the fork's losses equal its parent's.

    A limit that is never reached does that, and so does a warm-up that is over.
    """
    keys = [
        change.key
        for change in changes
        if changes_training(change) and change.key not in _NEED_NOT_CHANGE_THE_LOSS
    ]
    step, last = fork.attributes["forked_from"]["step"], len(fork.tables["train"])
    # A change to an update first shows in the loss of the step after it.
    if not keys or last < step + 2 or last != len(parent.tables["train"]):
        return None
    for table in ("train", "summary/valid"):
        if not np.array_equal(fork.tables[table]["loss"], parent.tables[table]["loss"]):
            return None
    return (
        f"Every loss of the fork equals its parent's, so {', '.join(keys)} made no difference "
        f"after step {step}."
    )
