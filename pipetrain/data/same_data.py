"""Checks that the ranks of a job have built the same data, of which each takes its own part."""

from typing import NamedTuple

from pipetrain.api.errors import InputError
from pipetrain.api.reading import Rule
from pipetrain.data.loading.stream_parts import digest_of
from pipetrain.data.prepare import PreparedData, describe
from pipetrain.data.samples import StreamSplit
from pipetrain.distributed.strategy import Strategy
from pipetrain.pipeline.plan import Plan

_ADVICE = (
    "Let the data's factory give every process the whole data: pipetrain divides each batch among "
    "them, and a stream is divided by its set_shard."
)


class _Built(NamedTuple):
    """What one rank knows of its data."""

    sizes: dict[str, int | None]
    classes: list[str] | None
    contents: tuple[str, int]


def compare_data(strategy: Strategy, plan: Plan, data: PreparedData) -> None:
    """Other sizes would hang the job, other classes mislabel it, and other splits leak."""
    if strategy.world_size == 1:
        return
    with strategy.fail_together():
        own = _built(data)
    first, *others = strategy.all_gather(own)
    with strategy.fail_together():
        for rank, other in enumerate(others, 1):
            for split in sorted(first.sizes.keys() | other.sizes.keys()):
                sizes = [each.sizes.get(split, 0) for each in (first, other)]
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


def _built(data: PreparedData) -> _Built:
    streams = [each for each in data.splits.values() if isinstance(each, StreamSplit)]
    if any(each.can_shard for each in streams):
        len(data.info.classes)  # They are counted now, while every rank still sees all samples.
    # A stream has no fingerprint, but its first sample shows what preprocessing was fitted on.
    is_fitted = data.splits["train"].size is None and data.info.preprocess_methods.fit
    contents = data.fingerprint, digest_of(data.example) if is_fitted else 0
    return _Built(dict(data.info.sizes), describe(data.info).get("classes"), contents)
