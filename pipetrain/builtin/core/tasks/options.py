"""Everything that can be said about a built-in task, whether stated or worked out."""

from dataclasses import dataclass, replace

USUAL_IGNORE_INDEX = -100
WHITE = 255
UNKNOWN = "unknown"
"""As `outputs`: nobody has stated what they are, and the loss does not confirm it."""


@dataclass(frozen=True)
class Options:
    """The keys of `[task]`, and what only an output or the targets tell. None is "not known"."""

    use: str | None = None
    outputs: str | None = None
    positive: bool | int | str | None = None
    threshold: float | None = None
    ignore_index: int | None = None
    class_axis: int | None = None
    shift: bool | None = None
    """Whether each position's output is about the next position's target."""
    output: int | str | None = None
    """Which part of a tuple or dict answers the target."""
    strict: bool | None = None
    width: int | None = None
    """How many scores the model gives for each sample or position."""
    signed: bool | None = None
    """Whether the two classes are labelled -1 and 1."""
    white: bool | None = None
    """Whether they are labelled 0 and 255, as in an image."""

    def over(self, other: "Options") -> "Options":
        """These, with the gaps filled from `other`."""
        return replace(other, **{key: it for key, it in vars(self).items() if it is not None})


def is_chosen(ignore_index: int | None) -> bool:
    """Whether somebody chose this label, as opposed to torch's default or none."""
    return ignore_index not in (None, USUAL_IGNORE_INDEX)
