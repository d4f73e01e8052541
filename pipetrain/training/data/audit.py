"""What is worth knowing about the data before step 1: sizes, class balance, and leaks."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from pipetrain.api import columns
from pipetrain.api.task import Task
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.training.data import field_leaks
from pipetrain.training.data.identity import Split
from pipetrain.training.data.own_generators import has_state
from pipetrain.training.data.prepare import PreparedData
from pipetrain.training.data.samples import IndexedSplit, spread
from pipetrain.training.torch_utils import nested

_MOST_BYTES_COMPARED = 4 * 2**30
_LOPSIDED = 3
_EXAMPLES = 3
_MOST_INPUT_VALUES_SAMPLED = 2**24


def audit(data: PreparedData, settings: SplitSettings) -> dict[str, Any]:
    """Nothing here reads a dataset sample by sample, which could take as long as an epoch."""
    info, train = data.info, data.splits["train"]
    found: dict[str, Any] = {"sizes": dict(info.sizes), "task": info.task}
    has_labels = info.task == "classification" and info.target_shape == ()
    if has_labels and data.to_device.class_targets and _labels_at_hand(data.splits):
        found["class_counts"] = dict(zip(info.classes, info.class_counts, strict=True))
    if isinstance(train, IndexedSplit):
        found["also_in_train"] = dict(data.leaks or leaks(train, data.splits))
    else:
        found["resumes_exactly"] = train.saves_state
    return found | field_leaks.field_leaks(data.assignment, settings)


def chance_accuracy(data: PreparedData, task: Task) -> float | None:
    """From samples all over the training split. None where a look at them could change training."""
    train = data.splits["train"]
    if not isinstance(train, IndexedSplit) or data.reading_version < 2:
        return None
    if any(map(has_state, (train.dataset, train.collator.collate, train.collator.adapter))):
        return None
    values = sum(tensor.numel() for tensor in nested.tensors_in(data.example.input))
    most = min(_MOST_INPUT_VALUES_SAMPLED // max(values, 1), 4096) if train.is_whole_batch else 0
    rows = train.rows[spread(len(train), max(most, 64))]
    targets = (train.peek(some).target for some in rows.split(max(most // 16, 4)))
    # A sample that cannot be read fails in its own step, where the error has its place.
    with columns.collecting(None), suppress(Exception):
        return task.chance_accuracy(targets)
    return None


def in_words(found: Mapping[str, Any]) -> Iterator[str]:
    sizes = ", ".join(
        f"{name} {'a stream' if size is None else format(size, ',')}"
        for name, size in found["sizes"].items()
    )
    yield f"Samples: {sizes}." + _balance(found.get("class_counts"))
    for split, leak in found.get("also_in_train", {}).items():
        if leak is not None and leak["count"]:
            yield (
                f"{leak['count']:,} of the {split} samples are also in train, which flatters its "
                f"scores. For example: {'; '.join(leak['examples'])}."
            )
    yield from field_leaks.in_words(found)
    if found.get("resumes_exactly") is False:
        yield (
            "The train stream has no state_dict, so a resume will not be exact: it reads the "
            "stream from the start."
        )


def _balance(counts: Mapping[str, int] | None) -> str:
    if not counts:
        return ""
    rare, common = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[rare] == counts[common]:
        return f" {len(counts)} classes, with {counts[rare]:,} training samples each."
    text = (
        f' {len(counts)} classes, with from {counts[rare]:,} ("{rare}") to {counts[common]:,} '
        f'("{common}") training samples.'
    )
    lopsided = counts[common] >= _LOPSIDED * counts[rare]
    return text + (' See loader.balance, and the loss\'s weight = "balanced".' if lopsided else "")


def _labels_at_hand(splits: Mapping[str, Split]) -> bool:
    return all(
        each.stated_targets is not None or type(each.dataset) is list for each in splits.values()
    )


def leaks(train: IndexedSplit, splits: Mapping[str, Split]) -> Iterator[tuple[str, Any]]:
    """None for a split that could not be compared."""
    others = {name: each for name, each in splits.items() if name != "train"}
    known = dict(_contents(train)) if others and _is_quick(train) else None
    for name, samples in others.items():
        yield name, _leak(train, known, samples) if isinstance(samples, IndexedSplit) else None


def _leak(train: IndexedSplit, known: Mapping[int, int] | None, samples: IndexedSplit) -> Any:
    if known is not None and _is_quick(samples):
        pairs = [(row, known[key]) for key, row in _contents(samples) if key in known]
    elif samples.dataset is train.dataset:
        pairs = [(row, row) for row in samples.rows[torch.isin(samples.rows, train.rows)].tolist()]
    else:
        return None
    examples = [f"{samples.name(a)} is train's {train.name(b)}" for a, b in pairs[:_EXAMPLES]]
    return {"count": len(pairs), "examples": examples}


def _is_quick(samples: IndexedSplit) -> bool:
    if not (samples.is_whole_batch or type(samples.dataset) is list):
        return False
    tensors = nested.tensors_in(samples.first().input)
    if any(map(nested.is_sparse, tensors)):
        return False
    sample_bytes = sum(tensor.nbytes for tensor in tensors)
    # A collation or an adapter may pad samples, or add what is not by sample.
    return (
        not (samples.collator.collate or samples.collator.adapter)
        and 0 < sample_bytes * len(samples) < _MOST_BYTES_COMPARED
    )


def _contents(samples: IndexedSplit) -> Iterator[tuple[int, int]]:
    """A hash of each sample's input, with its index in the dataset."""
    rows = iter(samples.rows.tolist())
    for batch in samples.scan():
        parts = [
            tensor.cpu().reshape(batch.size, -1).contiguous().view(torch.uint8)
            for tensor in nested.tensors_in(batch.input)
        ]
        for content in torch.cat(parts, dim=1).numpy():
            yield hash(content.tobytes()), next(rows)
