"""How a plan differs from the pipeline that a run stored."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tomli

from pipetrain.api.reading import Rule
from pipetrain.pipeline.load import dump
from pipetrain.pipeline.plan import Plan


class Change(NamedTuple):
    """One key of the resolved pipeline that differs. None stands for a key that is not set."""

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


def changes_since(stored: str, plan: Plan) -> list[Change]:
    """How the plan differs from a run's stored pipeline.

    A key that was added after the run began is no change while it has its default.
    """
    tables = [tomli.loads(text) for text in (stored, dump(plan.resolved))]
    return [
        change
        for change in differences("", *tables)
        if change.key != "drop"
        and not _is_former_default(change)
        and not (change.old is None and change.new == plan.defaults.get(change.key))
    ]


def _is_former_default(change: Change) -> bool:
    """Whether a stored run wrote out a default that is now expressed by leaving the key unset."""
    if change.option == "warmup" and (change.old, change.new) == (False, None):
        return not Rule.EMA_WARMUP.applies()
    if change == ("data.task", "classification", None):
        return not Rule.LOSS_DECIDES_TASK.applies()
    return change.key.startswith("metrics.") and (change.old, change.new) == ("macro", None)


def differences(key: str, old: Any, new: Any) -> Iterator[Change]:
    """The changes under a key. A table whose `use` has changed is one change."""
    if all(
        isinstance(side, list) and all(isinstance(item, dict) for item in side)
        for side in (old, new)
    ):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if "." not in key:
        old, new = old or {}, new or {}
    if isinstance(old, dict) and isinstance(new, dict) and old.get("use") == new.get("use"):
        for name in old | new:
            yield from differences(f"{key}.{name}".lstrip("."), old.get(name), new.get(name))
    elif old != new:
        yield Change(key, old, new)
