"""Collects what is wrong with labelled photos, so that one run names all of it."""

from pipetrain import InputError
from pipetrain.builtin.shared.image_files import printable

_MOST_IN_AN_ERROR, _MOST_IN_A_NOTE = 20, 5


class Faults:
    """Faults that stop a run unless it is to `skip` them, and remarks that are only noted."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self._faults: list[str] = []
        self._remarks: dict[str, list[str]] = {}

    def add(self, place: object, cause: str) -> None:
        """`place` is a file, with its line or row. The caller leaves out what is at fault."""
        self._faults.append(printable(f"{place}: {cause}"))

    def remark(self, place: object, heading: str) -> None:
        """The places under one `heading` make one note."""
        self._remarks.setdefault(heading, []).append(printable(str(place)))

    def notes(self) -> list[str]:
        """Lines for `Data.notes`. It raises InputError if there are faults that are not skipped."""
        faults = self._faults
        if faults and not self._skip:
            head = (
                f"the data has {len(faults):,} fault(s); mend them, or set skip_faulty = true to "
                "leave out what is at fault"
            )
            raise InputError("\n  ".join([head, *_some(faults, _MOST_IN_AN_ERROR)]))
        every = {"Left out for their faults": faults} | self._remarks
        return [
            f"{heading} ({len(places):,}): {'; '.join(_some(places, _MOST_IN_A_NOTE))}."
            for heading, places in every.items()
            if places
        ]


def _some(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more"]
