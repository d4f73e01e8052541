"""Checks that a trial will have been validated by the time its sweep needs a score."""

from collections.abc import Iterator, Mapping

from pipetrain.api.members import members_of
from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import FactoryMethods
from pipetrain.api.span import Span
from pipetrain.pipeline.options import Checked
from pipetrain.pipeline.plan import Component
from pipetrain.pipeline.sweep.settings import Halving
from pipetrain.pipeline.sweep.values import is_multiple


def validation_problems(
    parts: Mapping[str, Checked], monitor: Monitor | None, halving: Halving | None
) -> Iterator[tuple[str, str]]:
    """Each problem, with its key in [sweep]. An invalid value arrives here as None."""
    run, split = parts["run"].value, parts["split"].value
    on_valid = monitor is not None and monitor.split == "valid"
    if (
        on_valid
        and not {"valid", "folds"} & split.keys()
        and _lacks_valid_split(parts["data"].value)
    ):
        yield (
            "monitor",
            "the data has no validation split on which to compare trials; add valid = 0.1 or "
            "folds = 5 to [split]",
        )
    if halving is None:
        return
    first, length, every = halving.first, run["length"], run["validate_every"]
    if first.never or first.unit == "seconds":
        yield "halving.first", "must be in epochs, steps or samples, so that a sweep can repeat"
        return
    if length and (length.never or length.unit != first.unit):
        yield "halving.first", f'must be in the same unit as run.length, which is "{length}"'
    elif length and first.count >= length.count:
        yield "halving.first", f'must be less than run.length, which is "{length}"'
    if on_valid and every and not _falls_on(first, every):
        yield (
            "halving.first",
            f'no validation falls there, as run.validate_every is "{every}"; make this a multiple '
            f'of that, or write validate_every = "{first}" in [run]',
        )
    elif monitor and not on_valid and not _falls_on(first, Span("1 epoch")):
        yield "halving.first", "must be whole epochs, since the monitor is on the training split"


def _falls_on(span: Span, every: Span) -> bool:
    return span.unit == every.unit and is_multiple(span.count, every.count)


def _lacks_valid_split(data: Component | None) -> bool:
    """True only if the factory can tell from its options. Otherwise the first run finds out."""
    if data is None:
        return False
    has_valid_split = members_of(data.factory, FactoryMethods).has_valid_split
    return has_valid_split is not None and has_valid_split(data.options) is False
