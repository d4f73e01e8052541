"""Which weights a run has kept, as far as its record tells."""

import math
import re

from pipetrain.analysis.options import using
from pipetrain.analysis.rivals import loss_changes
from pipetrain.analysis.scores import history, is_loss
from pipetrain.analysis.wording import number
from pipetrain.api.monitor import Monitor
from pipetrain.stats.record import Record

_FILE = re.compile(r"checkpoints/(.+)\.pt")


def kept_checkpoints(record: Record) -> dict[str, int]:
    """The step of each, under the name that `--checkpoint` takes."""
    kept = {}
    for event in record.events:
        if event["kind"] == "checkpoint" and (path := event["detail"].get("path")):
            name = match[1] if (match := _FILE.fullmatch(path)) else path
            # The default saver links its newest numbered file to last.pt, and prunes the others.
            kept["last" if re.fullmatch(r"step-\d+", name) else name] = event["step"]
    return kept


def best_monitor(record: Record) -> str | None:
    """The metric that chooses best.pt, such as "valid.loss"."""
    for saver in using(record, "savers", "checkpoint").values():
        stated = saver.get("monitor", "loss")
        for monitor in map(Monitor, [stated] if isinstance(stated, str) else stated):
            return f"{monitor.split}.{monitor.name}"
    return None


def better_than_last(record: Record) -> str | None:
    """A sentence, if best.pt has scored better than the last weights."""
    kept, metric = kept_checkpoints(record), best_monitor(record)
    if metric is None or not kept.get("best", math.inf) < kept.get("last", 0):
        return None
    values = history(record, metric)
    is_redefined = is_loss(metric.partition(".")[2]) and loss_changes(record, since=kept["best"])
    if kept["best"] not in values or is_redefined:
        return None
    # A run that was stopped between two passes has no score for its very last step.
    best, last = kept["best"], max(step for step in values if step <= kept["last"])
    if number(values[best]) == number(values[last]):
        return None
    return (
        f"The best weights are better than the last: {metric} was {number(values[best])} at step "
        f"{best}, and {number(values[last])} at step {last}. To use them, add --checkpoint best."
    )
