"""The options of a built-in task, whether stated in `[task]` or guessed. No torch is imported."""

from dataclasses import dataclass, replace

DEFAULT_IGNORE_INDEX = -100
WHITE = 255
UNKNOWN = "unknown"
"""The value of `outputs` when the user has not stated it and the loss does not confirm it."""


@dataclass(frozen=True)
class Options:
    """The keys of `[task]`, plus three that are only guessed. Checkpoints store these names."""

    use: str | None = None
    outputs: str | None = None
    positive: bool | int | str | None = None
    threshold: float | None = None
    ignore_index: int | None = None
    class_axis: int | None = None
    shift: bool | None = None
    output: int | str | None = None
    strict: bool | None = None
    width: int | None = None
    """How many scores the model gives for each sample or position."""
    signed: bool | None = None
    """Whether the two classes are labelled -1 and 1."""
    white: bool | None = None
    """Whether the two classes are labelled 0 and 255, as in a black and white image."""

    def with_defaults(self, defaults: "Options") -> "Options":
        """Fills each option that is None from `defaults`."""
        known = {key: value for key, value in vars(self).items() if value is not None}
        return replace(defaults, **known)


def is_explicit(ignore_index: int | None) -> bool:
    """Whether an `ignore_index` names a label of the data, and is not just torch's default."""
    return ignore_index not in (None, DEFAULT_IGNORE_INDEX)
