"""What ranks a sweep's trials, and which values would make their scores incomparable."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pipetrain.api.monitor import Monitor
from pipetrain.pipeline.merge import plural_key
from pipetrain.pipeline.sweep.values import KeyPath, Swept
from pipetrain.pipeline.tree import Node, plain

_OTHER_MONITOR = 'set a monitor in [sweep] that means the same in every trial, such as "accuracy"'
_CHOOSERS = (("savers", "checkpoint"), ("schedules", "early_stop"), ("schedules", "plateau"))
_TASK_KEYS = [("task", name) for name in ("use", "ignore_index", "positive")]


def own_monitor(tree: Node) -> Monitor | None:
    """The one by which the pipeline chooses its best weights, if it names one."""
    for section, use in _CHOOSERS:
        for table in _tables(tree, section):
            if str(table.get("use")).removeprefix("core.") != use:
                continue
            stated = table.get("monitor", "loss" if section == "schedules" else None)
            first = stated[0] if isinstance(stated, list) and stated else stated
            with suppress(ValueError):  # It is a mistake that has been reported.
                monitor = Monitor(first) if isinstance(first, str) else None
                if monitor and (section == "savers" or monitor.split == "valid"):
                    return monitor
    return None


def incomparable(swept: Swept, monitor: Monitor, tree: Node) -> str | None:
    """Why trials that differ in this key cannot be ranked, as far as the pipeline alone tells."""
    leaves = swept.leaves
    if swept.path == ("drop",):
        choices = [it if isinstance(it, list) else [it] for it in map(plain, swept.samples)]
        counts = Counter(key for each in choices for key in set(map(str, each)))
        leaves |= {tuple(plural_key(key)) for key, count in counts.items() if count < len(choices)}

    def changes(*paths: KeyPath) -> bool:
        return any(leaf[: len(path)] == path for leaf in leaves for path in paths)

    if any(leaf[0] == "savers" and leaf[-1] == "monitor" for leaf in leaves):
        return "the monitor in [sweep] chooses every trial's best weights; remove this"
    if not swept.is_range and len(swept.samples) < 2:
        return None
    if changes(*_TASK_KEYS, ("loader", "target")):
        return "changes what is scored, so no trial could win; give it one value, outside [sweep]"
    if changes(("metrics", monitor.name)):
        return f"changes {monitor.name}, by which trials are ranked; {_OTHER_MONITOR}"
    if monitor.name in ("loss", "loss_total"):
        changes_loss = changes(("losses",), ("step",))
    elif monitor.name.startswith("loss_"):
        changes_loss = changes(("losses", monitor.name.removeprefix("loss_")))
    else:
        return None
    is_sum = any(table.get("reduction") == "sum" for table in _tables(tree, "losses"))
    is_rescaled = changes(("data", "standardize")) or (is_sum and changes(("loader", "batch_size")))
    if changes_loss or is_rescaled:
        return f"changes the loss, by which trials are ranked; {_OTHER_MONITOR}"
    return None


def _tables(tree: Node, section: str) -> list[Mapping[str, Any]]:
    nodes = tree.table[section].table.values() if section in tree.table else ()
    return [plain(node) for node in nodes if node.table]
