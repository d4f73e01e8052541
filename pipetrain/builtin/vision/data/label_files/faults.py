"""Collects the faults in labelled data, so that one error can name them all."""

from pipetrain import InputError
from pipetrain.builtin.shared import truncated
from pipetrain.builtin.shared.image_files import printable

_MAX_IN_AN_ERROR, _MAX_IN_A_NOTE = 20, 5


class Faults:
    """Faults stop the run, unless `skip` is true. Remarks only become notes."""

    def __init__(self, skip: bool) -> None:
        self._skip = skip
        self._faults: list[str] = []
        self._remarks: dict[str, list[str]] = {}

    def add(self, place: object, cause: str) -> None:
        """Records a fault at `place`: a file, with its line or row. The caller skips the item."""
        self._faults.append(printable(f"{place}: {cause}"))

    def remark(self, place: object, heading: str) -> None:
        """Records a harmless finding. All places under one `heading` make one note."""
        self._remarks.setdefault(heading, []).append(printable(str(place)))

    def notes(self) -> list[str]:
        """The lines for `Data.notes`. Raises InputError if there are faults and `skip` is off."""
        faults = self._faults
        if faults and not self._skip:
            head = (
                f"the data has {len(faults):,} fault(s); fix them, or set skip_faulty = true to "
                "leave out what is at fault"
            )
            raise InputError("\n  ".join([head, *truncated(faults, _MAX_IN_AN_ERROR)]))
        by_heading = {"Left out for their faults": faults} | self._remarks
        return [
            f"{heading} ({len(places):,}): {'; '.join(truncated(places, _MAX_IN_A_NOTE))}."
            for heading, places in by_heading.items()
            if places
        ]
