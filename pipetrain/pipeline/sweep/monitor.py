"""What ranks a sweep's trials, and which values would make their scores incomparable."""

from collections import Counter

from pipetrain.api.members import members_of
from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import FactoryMethods
from pipetrain.pipeline.load import Draft
from pipetrain.pipeline.merge import plural_key
from pipetrain.pipeline.plan import Component
from pipetrain.pipeline.sweep.values import KeyPath, SweptKey
from pipetrain.pipeline.tree import Node, plain

_OTHER_MONITOR = 'set a monitor in [sweep] that means the same in every trial, such as "accuracy"'
# Options that mean the same in every task that has them.
_TASK_KEYS = [("task", name) for name in ("use", "ignore_index", "positive")]


def monitor_priority(component: Component) -> int:
    """Above 0 if the component's option `monitor` chooses the run's best weights."""
    return members_of(component.factory, FactoryMethods).monitor_priority or 0


def pipeline_monitor(draft: Draft) -> Monitor | None:
    """The monitor by which the pipeline chooses its best weights, if it has one."""
    components = [*draft.parts["savers"].value.values(), *draft.parts["schedules"].value.values()]
    choosers = [component for component in components if component and monitor_priority(component)]
    for component in sorted(choosers, key=monitor_priority, reverse=True):
        stated = component.options.get("monitor")
        monitor = stated[0] if isinstance(stated, list) and stated else stated
        is_saver = component.section == "savers"
        if isinstance(monitor, Monitor) and (is_saver or monitor.split == "valid"):
            is_written = "monitor" in draft.tree.nearest(component.key).table
            # A default of "min loss" is the sweep's own default, which is spelt "loss".
            return monitor if is_written or str(monitor) != "min loss" else None
    return None


def why_incomparable(swept: SweptKey, monitor: Monitor, tree: Node) -> str | None:
    """Why trials that differ in this key cannot be ranked, as far as the pipeline alone tells."""
    leaves = swept.leaves
    if swept.path == ("drop",):
        choices = [keys if isinstance(keys, list) else [keys] for keys in map(plain, swept.probes)]
        counts = Counter(key for keys in choices for key in set(map(str, keys)))
        leaves |= {tuple(plural_key(key)) for key, count in counts.items() if count < len(choices)}

    def changes(*paths: KeyPath) -> bool:
        return any(leaf[: len(path)] == path for leaf in leaves for path in paths)

    if any(leaf[0] == "savers" and leaf[-1] == "monitor" for leaf in leaves):
        return "the monitor in [sweep] chooses every trial's best weights; remove this"
    if not swept.is_range and len(swept.probes) < 2:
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
    losses = tree.table["losses"].table.values() if "losses" in tree.table else ()
    is_sum = any(loss.nearest("reduction").value == "sum" for loss in losses if loss.table)
    is_rescaled = changes(("data", "standardize")) or (is_sum and changes(("loader", "batch_size")))
    if changes_loss or is_rescaled:
        return f"changes the loss, by which trials are ranked; {_OTHER_MONITOR}"
    return None
