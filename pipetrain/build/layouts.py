"""Finds the axis along which a batch has its samples, for whatever has to split batches."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from pipetrain.api import columns
from pipetrain.api.data import Batch
from pipetrain.api.members import has_state, is_stateful
from pipetrain.api.task import Task
from pipetrain.build.builder import Builder
from pipetrain.data.prepare import PreparedData
from pipetrain.data.samples import IndexedSplit, Split, evenly_spaced, readers
from pipetrain.torch_utils import nested, rng
from pipetrain.torch_utils.layout import Layout

_SAMPLES_TRIED = 16


def set_layouts(builder: Builder, data: PreparedData) -> None:
    """Gives the strategy the layouts, for a run with micro-batches or several processes."""
    strategy = builder.strategy
    strategy.stored_layout, strategy.layout = measure_layouts(data, builder.view.task)
    if builder.plan.loader.micro_batch_size and not strategy.layout.can_cut:
        builder.task.notes.append(
            "loader.micro_batch_size has no effect, since the batches run their samples together. "
            "Let the collate function give a list of samples."
        )


def measure_layouts(data: PreparedData, task: Task) -> tuple[Layout, Layout]:
    """The layout of batches as they are stored, and as the model gets them."""
    train, to_device = data.splits["train"], data.to_device
    with _restoring_state(train), rng.fork_rng(to_device.device):
        try:
            stored = [_repeated(train, count) for count in (2, 3)]
            layouts = [Layout.of(*stored), Layout.of(*map(to_device, stored))]
        except Exception:
            # A collate function may insist on pairs, say. Samples are then taken to come first.
            layouts = [Layout(), Layout()]
    task_cut = None if type(task).cut is Task.cut else task.cut
    return replace(layouts[0], task_cut=task_cut), replace(layouts[1], task_cut=task_cut)


def keeps_order(split: IndexedSplit) -> bool:
    """Whether a batch has its samples along its first axis, in the order that they were read.

    A collate function may sort them by length, say. Reversing some samples shows that.
    """
    if split.collator.collate is None and split.collator.adapter is None:
        return True
    rows = split.rows[evenly_spaced(len(split), _SAMPLES_TRIED)]
    with _restoring_state(split), columns.collecting(None):
        try:
            layout = Layout.of(_repeated(split, 2), _repeated(split, 3))
            back = layout.take(split.peek(rows.flip(0)), list(range(len(rows)))[::-1])
            pairs = zip(*map(nested.tensors_in, (split.peek(rows), back)), strict=True)
            return layout.axis == 0 and all(nested.equal(*pair) for pair in pairs)
        except Exception:
            return False


def _repeated(split: Split, count: int) -> Batch:
    if isinstance(split, IndexedSplit):
        return split.peek(split.rows[:1].repeat(count))
    with rng.fork_rng(seed=0):
        return split.collator.stack(split.head(1) * count)


@contextmanager
def _restoring_state(split: Split) -> Iterator[None]:
    """A look at the data must not advance whatever counts its own calls."""
    stateful = [part for part in readers(split) if has_state(part) and is_stateful(part)]
    states = [copy.deepcopy(part.state_dict()) for part in stateful]
    yield
    for part, state in zip(stateful, states, strict=True):
        part.load_state_dict(state)
