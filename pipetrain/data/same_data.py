"""Checks that all ranks have built the same data, since each rank takes a part of every batch."""

from typing import NamedTuple

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.data.loading.stream_sync import digest_of
from pipetrain.data.prepare import PreparedData, info_as_dict
from pipetrain.data.samples import StreamSplit
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Plan

_ADVICE = (
    "Let the data's factory give every process the whole data: pipetrain divides each batch among "
    "them, and a stream is divided by its set_shard."
)


class _DataSummary(NamedTuple):
    """What one rank knows of its data."""

    sizes: dict[str, int | None]
    classes: list[str] | None
    contents: tuple[str, int]


def compare_data(strategy: Strategy, plan: Plan, data: PreparedData) -> None:
    """Different sizes would hang the job, classes would mislabel it, and splits would leak."""
    if strategy.world_size == 1:
        return
    with strategy.fail_together():
        local = _summarise(data)
    first, *others = strategy.all_gather(local)
    with strategy.fail_together():
        for rank, other in enumerate(others, 1):
            for split in sorted(first.sizes.keys() | other.sizes.keys()):
                sizes = [summary.sizes.get(split, 0) for summary in (first, other)]
                if sizes[0] != sizes[1]:
                    raise InputError(
                        f"{plan.locate('data')}: the {split} split has {sizes[0]} samples in "
                        f"process 0, and {sizes[1]} in process {rank}. {_ADVICE}"
                    )
            if first.classes and other.classes and first.classes != other.classes:
                raise InputError(
                    f"{plan.locate('data')}: processes 0 and {rank} have different classes, or "
                    f"another order of them. {_ADVICE}"
                )
            is_checked = Rule.SAME_DATA_CHECK.applies(data.reading_version)
            if is_checked and other.contents != first.contents:
                raise InputError(
                    f"{plan.locate('data')}: processes 0 and {rank} have different samples, so one "
                    "may train on what another holds out. Seed any generator that makes or splits "
                    f"the data. {_ADVICE}"
                )


def _summarise(data: PreparedData) -> _DataSummary:
    streams = [split for split in data.splits.values() if isinstance(split, StreamSplit)]
    if any(split.can_shard for split in streams):
        # Count the classes before sharding, while every rank sees all samples.
        len(data.info.classes)
    # A stream has no fingerprint, but its first sample shows what preprocessing was fitted on.
    is_fitted = data.splits["train"].size is None and data.info.preprocess_methods.fit
    contents = data.fingerprint, digest_of(data.example) if is_fitted else 0
    return _DataSummary(dict(data.info.sizes), info_as_dict(data.info).get("classes"), contents)
