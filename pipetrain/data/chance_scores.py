"""What a constant answer scores, which `show` holds a run's scores against."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pipetrain.api import columns
from pipetrain.api.members import has_state
from pipetrain.api.reading import Rule
from pipetrain.api.task import Task
from pipetrain.data.prepare import PreparedData
from pipetrain.data.samples import IndexedSplit, evenly_spaced
from pipetrain.torch_utils import nested

_MOST_INPUT_VALUES_SAMPLED = 2**24


def chance_scores(data: PreparedData, task: Task) -> dict[str, float | None]:
    """From samples all over the training split. None where a look at them could change training."""
    scorers = {"chance_accuracy": task.chance_accuracy, "chance_perplexity": task.chance_perplexity}
    found: dict[str, float | None] = dict.fromkeys(scorers)
    train = data.splits["train"]
    if not isinstance(train, IndexedSplit) or not Rule.CHANCE_SCORES.applies(data.reading_version):
        return found
    if any(map(has_state, (train.dataset, train.collator.collate, train.collator.adapter))):
        return found
    for name, scorer in scorers.items():
        # A sample that cannot be read fails in its own step, where the error has its place.
        with columns.collecting(None), suppress(Exception):
            found[name] = scorer(_targets(data, train))
    return found


def _targets(data: PreparedData, train: IndexedSplit) -> Iterator[Any]:
    values = sum(tensor.numel() for tensor in nested.tensors_in(data.example.input))
    most = (
        min(_MOST_INPUT_VALUES_SAMPLED // max(values, 1), 4096) if train.reads_whole_batches else 0
    )
    rows = train.rows[evenly_spaced(len(train), max(most, 64))]
    yield from (train.peek(some).target for some in rows.split(max(most // 16, 4)))
