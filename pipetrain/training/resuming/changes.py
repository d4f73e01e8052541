"""Options that differ on a resume: each is applied, or refused by name."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli

from pipetrain.api.errors import InputError
from pipetrain.pipeline.plan import Plan
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.resuming import state
from pipetrain.training.schedules import TorchSchedule

_FREE = {
    "run": "length validate_every device compile precision clip_norm sync_batch_norm",
    "loader": "workers micro_batch_size augment",
    "step": "weights",
}
_FIXED_IN_OPTIMIZER = ("use", "params", "match", "fused", "foreach", "capturable", "amsgrad")
_ADVICE = "For a new run from these weights, set run.weights to this run's folder."


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    @property
    def table(self) -> str:
        """`optimizers.main` for `optimizers.main.lr`."""
        return ".".join(self.key.split(".")[:2])

    @property
    def option(self) -> str:
        return self.key.rpartition(".")[2]

    def __str__(self) -> str:
        old, new = ("unset" if value is None else repr(value) for value in (self.old, self.new))
        return f"{self.key} from {old} to {new}"


def changes_between(old: str, new: str) -> list[Change]:
    """Between two resolved pipelines."""
    tables = [tomli.loads(text) for text in (old, new)]
    return [change for change in _differences("", *tables) if change.key != "drop"]


def _differences(key: str, old: Any, new: Any) -> Iterator[Change]:
    if all(
        isinstance(side, list) and all(isinstance(x, dict) for x in side) for side in (old, new)
    ):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if "." not in key:
        old, new = old or {}, new or {}
    if isinstance(old, dict) and isinstance(new, dict) and old.get("use") == new.get("use"):
        for name in old | new:
            yield from _differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif old != new:
        yield Change(key, old, new)


def moves_the_end(changes: Sequence[Change]) -> bool:
    return any(change.key.startswith(("run.length", "schedules.")) for change in changes)


def refuse_fixed(plan: Plan, changes: Sequence[Change]) -> None:
    _refuse(
        plan, {c.key: "it cannot change on a resume" for c in changes if not _may_change(plan, c)}
    )


def _may_change(plan: Plan, change: Change) -> bool:
    section, _, name = change.table.partition(".")
    is_option = change.key != change.table
    if section in ("reporters", "savers", "schedules") or name in _FREE.get(section, "").split():
        return True
    if section == "data":
        # Data may move. Its fingerprint says whether it is the same.
        return isinstance(plan.data.options.get(change.option), Path)
    if section == "optimizers":
        return is_option and change.option not in _FIXED_IN_OPTIMIZER
    return section == "losses" and is_option


def restore_with(run: Assembly, saved: Mapping[str, Any], changes: Sequence[Change]) -> None:
    """Restore a checkpoint without letting its state undo the changes."""
    optimizers = run.facts.optimizers
    built = {
        name: [dict(group) for group in each.param_groups] for name, each in optimizers.items()
    }
    _refuse(run.plan, {c.key: why for c in changes if (why := _held_by_state(run, saved, c))})
    replaced = {change.key for change in changes}
    # What a schedule froze is thawed if it has gone, or keeps state from which to freeze again.
    rescheduled = any(
        change.table in saved["components"] or (change.key == change.table and change.old)
        for change in changes
        if change.key.startswith("schedules.")
    )
    state.restore(run, saved, skip=replaced, modes=not rescheduled)

    refused = {}
    for change in changes:
        if change.key.startswith("optimizers."):
            name = change.table.partition(".")[2]
            if why := _set_in_groups(run, name, built[name], change):
                refused[change.key] = why
    _refuse(run.plan, refused)


def _held_by_state(run: Assembly, saved: Mapping[str, Any], change: Change) -> str | None:
    kept = saved["components"].get(change.table)
    kept = kept if isinstance(kept, dict) else {}
    if change.key.startswith("schedules."):
        now = run.section("schedules").get(change.table.partition(".")[2])
        if isinstance(now, TorchSchedule) or kept.keys() == {"stepped", "scheduler"}:
            return "a torch scheduler cannot change on a resume, though a built-in schedule can"
    if change.key != change.table and change.option in kept:
        return "the component saves this option in its state, which would undo the change"
    return None


def _set_in_groups(
    run: Assembly, name: str, built: Sequence[Mapping[str, Any]], change: Change
) -> str | None:
    groups, option = run.facts.optimizers[name].param_groups, change.option
    if len(groups) != len(built) or option not in built[0]:
        return "it cannot change on a resume"
    if option == "lr":
        if "initial_lr" in groups[0]:
            return "a torch scheduler has taken over the rate; a built-in schedule would follow it"
        rates = [
            [run.schedules.rate(name, each["lr"]) for each in side] for side in (groups, built)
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


def _refuse(plan: Plan, reasons: Mapping[str, str]) -> None:
    if reasons:
        lines = [f"{plan.locate(key)}: {why} ({key})." for key, why in reasons.items()]
        raise InputError("\n".join([*lines, _ADVICE]))
