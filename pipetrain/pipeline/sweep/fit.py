"""Whether a trial will have a score when its sweep needs one."""

from collections.abc import Iterator, Mapping

from pipetrain.api.monitor import Monitor
from pipetrain.api.span import Span
from pipetrain.pipeline.options import Checked
from pipetrain.pipeline.plan import Component
from pipetrain.pipeline.sweep.settings import Halving
from pipetrain.pipeline.sweep.values import is_multiple

VISION_SETS_WITH_VALID = {
    "Country211", "DTD", "FGVCAircraft", "Flowers102", "ImageNet", "Imagenette", "Places365",
    "RenderedSST2",
}  # fmt: skip


def misfits(
    parts: Mapping[str, Checked], monitor: Monitor | None, halving: Halving | None
) -> Iterator[tuple[str, str]]:
    """Each problem with its key in [sweep]. A value that is itself at fault is None."""
    run, split = parts["run"].value, parts["split"].value
    on_valid = monitor is not None and monitor.split == "valid"
    if on_valid and not {"valid", "folds"} & split.keys() and _lacks_valid(parts["data"].value):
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


def _lacks_valid(data: Component | None) -> bool:
    """Where the options tell. Other data is known only once it is read, as the sweep starts."""
    if data is None:
        return False
    if data.use == "vision.dataset":
        return data.options.get("name") not in {None, *VISION_SETS_WITH_VALID}
    return data.use in ("table", "random_table", "random_images") and not data.options.get("valid")
