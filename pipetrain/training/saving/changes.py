"""Options that differ on a resume: each is applied, or refused by name."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import optim

from pipetrain.api.errors import InputError
from pipetrain.build.torch_schedule import TorchSchedule
from pipetrain.pipeline.changes import Change
from pipetrain.pipeline.plan import Plan
from pipetrain.torch_utils import rng
from pipetrain.training.saving import contents
from pipetrain.training.state import RunState

_MAY_CHANGE_ON_RESUME = {
    "run": "length validate_every device compile precision clip_norm sync_batch_norm tf32 "
    "deterministic cudnn_benchmark threads sample_records",
    "loader": "workers keep_on_gpu micro_batch_size augment",
    "step": "weights",
}
_FIXED_IN_OPTIMIZER = ("use", "params", "match", "fused", "foreach", "capturable", "amsgrad")
_MOMENTA = ("momentum", "betas")
_SEED = "run.seed"
HELD_BY_STATE = "the component saves this option in its state, which would undo the change"
_FIXED = "it cannot change on a resume"
_FIXED_IN_FORK = "it cannot change part-way through a run, so a fork keeps its parent's"
_ADVICE = "For a new run from these weights, set run.weights to this run's folder."


def moves_the_end(changes: Sequence[Change]) -> bool:
    return any(change.key.startswith(("run.length", "schedules.")) for change in changes)


def refuse_fixed(plan: Plan, changes: Sequence[Change], forking: bool = False) -> None:
    """Refuses the changes that a resume cannot apply. A fork may also change the seed."""
    fixed = [
        change
        for change in changes
        if not (_may_change(plan, change) or (forking and change.key == _SEED))
    ]
    refuse(plan, {change.key: _FIXED_IN_FORK if forking else _FIXED for change in fixed})


def _may_change(plan: Plan, change: Change) -> bool:
    section, _, name = change.table.partition(".")
    is_option = change.key != change.table
    if section in ("reporters", "savers", "schedules"):
        return True
    if name in _MAY_CHANGE_ON_RESUME.get(section, "").split():
        return True
    if section == "data":
        # Data may move. Its fingerprint says whether it is the same.
        return isinstance(plan.data.options.get(change.option), Path)
    if section == "optimizers":
        return is_option and change.option not in _FIXED_IN_OPTIMIZER
    return section == "losses" and is_option


def restore_with(state: RunState, saved: Mapping[str, Any], changes: Sequence[Change]) -> None:
    """Restores a checkpoint without letting its state undo the changes."""
    optimizers = state.parts.optimizers
    built = {
        name: [dict(group) for group in optimizer.param_groups]
        for name, optimizer in optimizers.items()
    }
    refuse(
        state.plan,
        {change.key: why for change in changes if (why := _held_by_state(state, saved, change))},
    )
    replaced = {change.key for change in changes}
    # The saved modes are not restored if a schedule was removed, or will set them from its state.
    rescheduled = any(
        change.table in saved["components"] or (change.key == change.table and change.old)
        for change in changes
        if change.key.startswith("schedules.")
    )
    contents.restore(state, saved, skip=replaced, modes=not rescheduled)
    if _SEED in replaced:  # Or else dropout would go on drawing as under the old seed.
        rng.seed_globals(rng.derive(state.plan.run.seed, "fork", saved["step"]), state.device)

    released = _release_momenta(state, built, changes)
    refused = {}
    for change in changes:
        if change.key.startswith("optimizers."):
            name = change.table.partition(".")[2]
            if name in released and change.option in _MOMENTA:
                continue
            if why := _set_in_groups(state, name, built[name], change):
                refused[change.key] = why
    refuse(state.plan, refused)


def _held_by_state(state: RunState, saved: Mapping[str, Any], change: Change) -> str | None:
    """The reason why the checkpoint's state would undo the change, if it would."""
    saved_state = saved["components"].get(change.table)
    saved_state = saved_state if isinstance(saved_state, dict) else {}
    if change.key.startswith("schedules."):
        schedule = state.section("schedules").get(change.table.partition(".")[2])
        if isinstance(schedule, TorchSchedule) or saved_state.keys() == {"stepped", "scheduler"}:
            return "a torch scheduler cannot change on a resume, though a built-in schedule can"
    if change.key != change.table and change.option in saved_state:
        return HELD_BY_STATE
    return None


def _release_momenta(
    state: RunState, built: Mapping[str, Sequence[Mapping[str, Any]]], changes: Sequence[Change]
) -> list[str]:
    """Resets the momentum that a removed or changed scheduler was cycling.

    Returns the names of the optimizers that got their configured momentum back.
    """
    changed = [change for change in changes if change.key.startswith("schedules.")]
    tables = {change.table for change in changed}
    schedules = state.plan.sections["schedules"].values()
    with_optimizer = {schedule.key for schedule in schedules if schedule.gets_host_arg}
    is_removed = any(change.key == change.table and change.old for change in changed)
    if with_optimizer - tables or not (is_removed or with_optimizer):
        return []
    released = []
    for name, optimizer in state.parts.optimizers.items():
        for group, fresh in zip(optimizer.param_groups, built[name], strict=False):
            configured = {option: fresh[option] for option in _MOMENTA if option in fresh}
            if any(group[option] != value for option, value in configured.items()):
                group.update(configured)
                released.append(name)
    return released


def _set_in_groups(
    state: RunState, name: str, built: Sequence[Mapping[str, Any]], change: Change
) -> str | None:
    """Applies a changed option to an optimizer's groups. Returns the reason if it cannot."""
    groups, option = state.parts.optimizers[name].param_groups, change.option
    if len(groups) != len(built) or option not in built[0]:
        return _FIXED
    if _shaped_the_state(state.parts.optimizers[name], change):
        return "the optimizer has made its state with the old value, and cannot take another"
    if option == "lr":
        if "initial_lr" in groups[0]:
            return "a torch scheduler has taken over the rate; a built-in schedule would follow it"
        rates = [
            [state.schedules.rate(name, group["lr"]) for group in side] for side in (groups, built)
        ]
        if rates[0] == rates[1] and any(rates[0]):
            return "it would have no effect, since a schedule or a group sets the rate by now"
    elif change.key == f"{change.table}.{option}" and not isinstance(change.old, str | None):
        old = tuple(change.old) if isinstance(change.old, list) else change.old
        if all(group[option] != old for group in groups):
            return "it would have no effect, since a schedule or a group sets it"
    for group, fresh in zip(groups, built, strict=True):
        group[option] = fresh[option]
    return None


def _shaped_the_state(optimizer: optim.Optimizer, change: Change) -> bool:
    """torch reads these options only when it makes a parameter's state."""
    if not optimizer.state:
        return False
    if isinstance(optimizer, optim.RMSprop):
        return change.option in ("momentum", "centered") and not change.old
    if isinstance(optimizer, optim.Rprop):
        return change.option == "lr"
    return change.option == "initial_accumulator_value"


def refuse(plan: Plan, reasons: Mapping[str, str]) -> None:
    if reasons:
        lines = [f"{plan.locate(key)}: {why} ({key})." for key, why in reasons.items()]
        raise InputError("\n".join([*lines, _ADVICE]))
