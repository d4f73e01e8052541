"""Finds the ids and dates that a split must respect, among the fields of some samples.

A run and `pipetrain init` both ask here, so that they agree.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import TYPE_CHECKING, Any

from pipetrain.api.errors import InputError
from pipetrain.toolkit.labels import is_date_name, is_group_name, is_person_name, looks_like_date

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Numbers = NDArray[np.int64]

# With fewer values, one of them is more than the fifth that is usually held out.
_FEWEST_IDS = 5
_MOST_COMPARED = 20  # A wide table may have thousands of ids.
_FLAGS = {"0", "1", "n", "y", "no", "yes", "false", "true"}
_BIRTH = re.compile(r"birth|born|(?<![a-z])dob(?![a-z])", re.IGNORECASE)
_ISO_DATE = re.compile(r"[0-9]{4}-[01][0-9](-[0-3][0-9]([ T].*)?)?")
# A spreadsheet's days since 1900, 202401, 20240131 with or without its time, and Unix time in s,
# ms, µs and ns.
_DATES_AS_NUMBERS = [
    (2e4, 6e4),
    (190001, 210012),
    *((19000101 * shift, 21001232 * shift) for shift in (1, 1e4, 1e6)),
    *((5e8 * unit, 4e9 * unit) for unit in (1, 1e3, 1e6, 1e9)),
]
_ARE_NUMBERS = "has numbers that look like dates"


@dataclass(frozen=True)
class Candidate:
    """A field that the samples could be split by."""

    name: str
    key: str
    """The key of `[split]` that would name it: "group" or "time"."""
    numbers: Numbers | None
    """As `numbered` or `time_ranks` gives them. None if the field cannot be read."""
    doubt: str | None = None
    """Why it is not used unasked."""

    @property
    def has_gaps(self) -> bool:
        return self.numbers is not None and bool((self.numbers < 0).any())

    def __str__(self) -> str:
        kind = "an id that repeats" if self.key == "group" else "a date"
        return f'"{self.name}" {self.doubt or f"is {kind}"}'


def numbered(values: Any) -> tuple[Numbers, list[str]]:
    """Each value's place among the different ones, or -1 if it is missing, and those as text."""
    numbers, different = _factorized(values)
    return numbers, [_as_text(each) for each in different.tolist()]


def time_ranks(values: Any) -> tuple[Numbers, Any]:
    """Each date's or number's place in time, or -1 if it is missing, and the moments in order."""
    import numpy as np
    import pandas as pd

    numbers, moments = _factorized(values)
    if len(moments) and moments.dtype.kind not in "Miuf":
        written = pd.Index(moments.tolist(), dtype=object)
        moments = pd.to_numeric(written, errors="coerce")
        if moments.isna().any() or isinstance(written[0], date):
            moments = pd.to_datetime(written, format="ISO8601", utc=True, errors="coerce")
        for wrong in written[moments.isna()][:1]:
            raise InputError(
                f"{wrong!r:.60} is neither a number nor a date such as 2024-02-01; for a table, "
                'state its form, as in data.date_format = "%b-%y" for Mar-24',
                option="date_format",
            )
    ranks, moments = pd.factorize(moments, sort=True)
    return np.append(ranks, -1)[numbers], moments


def find_ids(
    fields: Mapping[str, Any], labels: Any = None, parts: int = 2, copies: Any = None
) -> list[Candidate]:
    """The ids that repeat. Of a patient's and a visit's, the patient's keeps both together.

    `labels` gives each sample's class, and `copies` what only the copies of a sample share. The
    samples are to be divided into so many `parts`.
    """
    found = []
    for name in filter(is_group_name, fields):
        try:
            numbers, different = _factorized(fields[name])
        except InputError:
            continue  # Such as a column of lists.
        count, is_few = len(different), len(different) < _FEWEST_IDS
        is_measure = different.dtype.kind == "f" and (different % 1 != 0).any()
        if count in (1, (numbers >= 0).sum()) or is_measure:
            continue
        is_flag = is_few and {_as_text(each).lower() for each in different} <= _FLAGS
        if is_flag or (is_few and not is_person_name(name)):
            continue  # A category, such as "type_id".
        # To group by the class under another name would hold out whole classes.
        if labels is not None and _lies_within(_factorized(labels())[0], numbers):
            continue
        doubt = f"is an id with only {count} values" if is_few or count < parts else None
        found.append(Candidate(name, "group", numbers, doubt))
    if found and copies is not None and (same := copies()) is not None:
        found = [it for it in found if not _lies_within(it.numbers, _factorized(same)[0])]
    widest: list[Candidate] = []
    for each in sorted(found, key=lambda it: (it.doubt is not None, _count(it.numbers))):
        if not any(_lies_within(each.numbers, it.numbers) for it in widest[:_MOST_COMPARED]):
            widest.append(each)
    return widest


def unique_ids(fields: Mapping[str, Any]) -> list[Candidate]:
    """The ids that do not repeat here, and may still recur in another file."""
    found = []
    for name in filter(is_group_name, fields):
        with suppress(InputError):
            numbers, different = _factorized(fields[name])
            # Each file may number its own rows.
            counts_rows = "".join(map(_as_text, different[:3].tolist())) in ("012", "123")
            if len(different) == (numbers >= 0).sum() and (is_person_name(name) or not counts_rows):
                found.append(Candidate(name, "group", numbers))
    return found


def also_in_train(name: str, train: Mapping[str, Any], other: Mapping[str, Any]) -> Any:
    """For each sample of the `other` split, whether train has its id. Empty if it has no ids."""
    import numpy as np

    with suppress(InputError):
        if name in other:
            (numbers, different), known = numbered(other[name]), set(numbered(train[name])[1])
            return np.array([*(each in known for each in different), False])[numbers]
    return np.zeros(0, bool)


def find_dates(fields: Mapping[str, Any], parts: int = 2) -> list[Candidate]:
    """The fields that may say when each sample arose, which a date of birth does not."""
    found = []
    for name in fields:
        if _BIRTH.search(name) or is_group_name(name):
            continue
        try:
            values = as_series(fields[name])
            if not ((are_numbers := _may_be_dates(name, values)) or _are_dates(values)):
                continue
            ranks, moments = time_ranks(values)
        except InputError as error:
            if error.option == "date_format":
                doubt = f"holds dates that cannot be read ({error})"
                found.append(Candidate(name, "time", None, doubt))
            continue
        if len(moments) > 1:
            found.append(
                Candidate(name, "time", ranks, _doubt_about_dates(ranks, are_numbers, parts))
            )
    return found


def starter_split(
    fields: Mapping[str, Any], labels: Any = None, held_out: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """The keys of `[split]` that settle how samples with these `sample_fields` are divided.

    `labels` has each sample's class, if there are classes, and `held_out` the fields of the data's
    own valid and test splits. The key "#" holds a comment.
    """
    repeating, ids = find_ids(fields, None if labels is None else lambda: labels), []
    for each in repeating or (unique_ids(fields) if held_out else ()):
        shared = [also_in_train(each.name, fields, other) for other in held_out]
        if any(it.any() and it.all() for it in shared):
            ids.append(replace(each, doubt="has no new value in one of the data's own splits"))
        elif repeating or any(it.any() for it in shared):
            ids.append(each)
    dates = find_dates(fields)
    if not (found := [*ids, *dates]):
        return {}
    keys: dict[str, Any] = {each.key: False for each in found}
    # A new patient is the usual question about people, and the future about stores or machines.
    people = [each for each in ids if is_person_name(each.name)]
    usable = [it for it in (*people, *dates, *ids) if it.doubt in (None, _ARE_NUMBERS)]
    usable = [it for it in usable if it.key == "group" or not _starts_with_one_class(it, labels)]
    chosen = next(iter(usable), None)
    if chosen is None:
        comment = "The rows are split at random."
    elif chosen.key == "time":
        keys["time"], comment = chosen.name, f'The latest rows by "{chosen.name}" are held out.'
    else:
        keys["group"], comment = chosen.name, f'Rows with one "{chosen.name}" stay in one split.'
    for each in found:
        if each is not chosen:
            aim = "later rows" if each.key == "time" else "new ones"
            comment += f'\n{each}. To be scored on {aim}, set {each.key} = "{each.name}"'
            comment += f" and {chosen.key} = false." if chosen and chosen.key != each.key else "."
    return {"#": comment, **keys}


def _starts_with_one_class(dates: Candidate, labels: Any) -> bool:
    """As in data that was collected one class at a time, which cannot be split by time."""
    import numpy as np

    if labels is None or dates.numbers is None:
        return False
    early = dates.numbers < max(np.quantile(dates.numbers, 0.7), 1)
    return len(np.unique(_factorized(labels)[0][early])) < 2


def _doubt_about_dates(ranks: Numbers, are_numbers: bool, parts: int) -> str | None:
    if gaps := int((ranks < 0).sum()):
        return f"is a date that {gaps:,} of {len(ranks):,} rows lack"
    if _count(ranks) < parts:
        return f"is a date with only {_count(ranks)} values"
    return _ARE_NUMBERS if are_numbers else None


def _are_dates(values: Any) -> bool:
    if values.dtype.kind == "M":
        return True
    return all(
        _ISO_DATE.fullmatch(each) or looks_like_date(each)
        if isinstance(each, str)
        else isinstance(each, date)
        for each in values.dropna().head(20)
    )


def _may_be_dates(name: str, values: Any) -> bool:
    if values.dtype.kind not in "iuf" or not is_date_name(name):
        return False
    # A "lap_time" in milliseconds is as large as the smaller forms of a date.
    may_be_duration = re.search(r"(?i)(?<=.)(?<!date)(?<!date.)time$", name) is not None
    forms = _DATES_AS_NUMBERS[2:] if may_be_duration else _DATES_AS_NUMBERS
    return any(low <= values.min() and values.max() <= high for low, high in forms)


def _lies_within(narrow: Any, wide: Any) -> bool:
    """Whether samples that share a value of `narrow` always share one of `wide`."""
    import numpy as np

    wide = np.where(wide < 0, -1 - np.arange(len(wide)), wide)[narrow >= 0]
    narrow = narrow[narrow >= 0]
    one_of_each = np.empty(_count(narrow), np.int64)
    one_of_each[narrow] = wide
    return bool((one_of_each[narrow] == wide).all())


def _count(numbers: Any) -> int:
    return int(numbers.max(initial=-1)) + 1


def _factorized(values: Any) -> tuple[Numbers, Any]:
    import pandas as pd

    return pd.factorize(as_series(values))


def as_series(values: Any) -> Any:
    """A field as a pandas Series. A row of several values is one text."""
    import numpy as np
    import pandas as pd

    if hasattr(values, "numpy"):  # A tensor, known without importing torch.
        values = values.numpy(force=True)
    if isinstance(values, np.ndarray):
        values = values.reshape(-1) if values.size == len(values) else list(map(str, values))
    return pd.Series(values)


def _as_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
