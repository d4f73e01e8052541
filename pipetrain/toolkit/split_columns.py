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
from pipetrain.toolkit.column_names import (
    is_date_name,
    is_group_name,
    is_person_name,
    looks_like_date,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Codes = NDArray[np.int64]

# With fewer ids, a single group is more than the fifth that is usually held out.
_MIN_IDS = 5
_MAX_COMPARED = 20  # A wide table may have thousands of ids.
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
class SplitCandidate:
    """A field that the samples could be split by."""

    name: str
    key: str
    """The key of `[split]` that would name it: "group" or "time"."""
    codes: Codes | None
    """As `integer_codes` or `time_ranks` gives them. None if the field cannot be read."""
    caveat: str | None = None
    """Why the field is used only if the pipeline names it."""

    @property
    def has_gaps(self) -> bool:
        return self.codes is not None and bool((self.codes < 0).any())

    def __str__(self) -> str:
        kind = "an id that repeats" if self.key == "group" else "a date"
        return f'"{self.name}" {self.caveat or f"is {kind}"}'


def integer_codes(values: Any) -> tuple[Codes, list[str]]:
    """Each value's integer code, or -1 if it is missing, and the distinct values as text."""
    codes, distinct = _factorize(values)
    return codes, [_as_text(value) for value in distinct.tolist()]


def time_ranks(values: Any) -> tuple[Codes, Any]:
    """Each date's or number's rank in time, or -1 if it is missing, and the sorted moments."""
    import numpy as np
    import pandas as pd

    codes, moments = _factorize(values)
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
    return np.append(ranks, -1)[codes], moments


def find_ids(
    fields: Mapping[str, Any], labels: Any = None, parts: int = 2, copies: Any = None
) -> list[SplitCandidate]:
    """The id fields that repeat. Of nested ids, such as patient and visit, only the widest.

    `labels()` gives each sample's class, and `copies()` a value that only duplicates share. The
    samples are to be divided into `parts` splits.
    """
    candidates = []
    for name in filter(is_group_name, fields):
        try:
            codes, distinct = _factorize(fields[name])
        except InputError:
            continue  # Such as a column of lists.
        count, is_few = len(distinct), len(distinct) < _MIN_IDS
        is_measure = distinct.dtype.kind == "f" and (distinct % 1 != 0).any()
        if count in (1, (codes >= 0).sum()) or is_measure:
            continue
        is_flag = is_few and {_as_text(value).lower() for value in distinct} <= _FLAGS
        if is_flag or (is_few and not is_person_name(name)):
            continue  # A category, such as "type_id".
        # To group by the class under another name would hold out whole classes.
        if labels is not None and _is_nested_in(_factorize(labels())[0], codes):
            continue
        caveat = f"is an id with only {count} values" if is_few or count < parts else None
        candidates.append(SplitCandidate(name, "group", codes, caveat))
    if candidates and copies is not None and (same := copies()) is not None:
        copy_codes = _factorize(same)[0]
        candidates = [field for field in candidates if not _is_nested_in(field.codes, copy_codes)]
    candidates.sort(key=lambda field: (field.caveat is not None, _count_codes(field.codes)))
    widest: list[SplitCandidate] = []
    for field in candidates:
        if not any(_is_nested_in(field.codes, wider.codes) for wider in widest[:_MAX_COMPARED]):
            widest.append(field)
    return widest


def unique_ids(fields: Mapping[str, Any]) -> list[SplitCandidate]:
    """The ids that do not repeat here, and may still recur in another file."""
    candidates = []
    for name in filter(is_group_name, fields):
        with suppress(InputError):
            codes, distinct = _factorize(fields[name])
            # Each file may number its own rows.
            counts_rows = "".join(map(_as_text, distinct[:3].tolist())) in ("012", "123")
            if len(distinct) == (codes >= 0).sum() and (is_person_name(name) or not counts_rows):
                candidates.append(SplitCandidate(name, "group", codes))
    return candidates


def also_in_train(name: str, train: Mapping[str, Any], other: Mapping[str, Any]) -> Any:
    """For each sample of the `other` split, whether train has its id. Empty without that field."""
    import numpy as np

    with suppress(InputError):
        if name in other:
            codes, distinct = integer_codes(other[name])
            known = set(integer_codes(train[name])[1])
            return np.array([*(value in known for value in distinct), False])[codes]
    return np.zeros(0, bool)


def find_dates(fields: Mapping[str, Any], parts: int = 2) -> list[SplitCandidate]:
    """The fields that may date each sample. A date of birth does not."""
    candidates = []
    for name in fields:
        if _BIRTH.search(name) or is_group_name(name):
            continue
        try:
            values = as_series(fields[name])
            if not ((are_numbers := _are_numeric_dates(name, values)) or _are_dates(values)):
                continue
            ranks, moments = time_ranks(values)
        except InputError as error:
            if error.option == "date_format":
                cause = f"holds dates that cannot be read ({error})"
                candidates.append(SplitCandidate(name, "time", None, cause))
            continue
        if len(moments) > 1:
            caveat = _caveat_about_dates(ranks, are_numbers, parts)
            candidates.append(SplitCandidate(name, "time", ranks, caveat))
    return candidates


def starter_split(
    fields: Mapping[str, Any], labels: Any = None, held_out: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """The keys of `[split]` that settle how samples with these `sample_fields` are divided.

    `labels` has each sample's class, if there are classes, and `held_out` the fields of the data's
    own valid and test splits. The key "#" holds a comment.
    """
    repeating, ids = find_ids(fields, None if labels is None else lambda: labels), []
    for field in unique_ids(fields) if held_out and not repeating else repeating:
        shared = [also_in_train(field.name, fields, other) for other in held_out]
        if any(in_train.any() and in_train.all() for in_train in shared):
            ids.append(replace(field, caveat="has no new value in one of the data's own splits"))
        elif repeating or any(in_train.any() for in_train in shared):
            ids.append(field)
    dates = find_dates(fields)
    if not (candidates := [*ids, *dates]):
        return {}
    keys: dict[str, Any] = {field.key: False for field in candidates}
    # Models of people are usually tested on new people, and those of stores on the future.
    people = [field for field in ids if is_person_name(field.name)]
    usable = (
        field
        for field in (*people, *dates, *ids)
        if field.caveat in (None, _ARE_NUMBERS)
        and (field.key == "group" or not _starts_with_one_class(field, labels))
    )
    chosen = next(usable, None)
    if chosen is None:
        comment = "The rows are split at random."
    elif chosen.key == "time":
        keys["time"], comment = chosen.name, f'The latest rows by "{chosen.name}" are held out.'
    else:
        keys["group"], comment = chosen.name, f'Rows with one "{chosen.name}" stay in one split.'
    for field in candidates:
        if field is not chosen:
            aim = "later rows" if field.key == "time" else "new ones"
            comment += f'\n{field}. To be scored on {aim}, set {field.key} = "{field.name}"'
            comment += f" and {chosen.key} = false." if chosen and chosen.key != field.key else "."
    return {"#": comment, **keys}


def _starts_with_one_class(dates: SplitCandidate, labels: Any) -> bool:
    """Whether the early samples have a single class, so that a split by time is useless."""
    import numpy as np

    if labels is None or dates.codes is None:
        return False
    early = dates.codes < max(np.quantile(dates.codes, 0.7), 1)
    return len(np.unique(_factorize(labels)[0][early])) < 2


def _caveat_about_dates(ranks: Codes, are_numbers: bool, parts: int) -> str | None:
    if gaps := int((ranks < 0).sum()):
        return f"is a date that {gaps:,} of {len(ranks):,} rows lack"
    if _count_codes(ranks) < parts:
        return f"is a date with only {_count_codes(ranks)} values"
    return _ARE_NUMBERS if are_numbers else None


def _are_dates(values: Any) -> bool:
    if values.dtype.kind == "M":
        return True
    return all(
        _ISO_DATE.fullmatch(value) or looks_like_date(value)
        if isinstance(value, str)
        else isinstance(value, date)
        for value in values.dropna().head(20)
    )


def _are_numeric_dates(name: str, values: Any) -> bool:
    if values.dtype.kind not in "iuf" or not is_date_name(name):
        return False
    # A "lap_time" in milliseconds is as large as the smaller forms of a date.
    may_be_duration = re.search(r"(?i)(?<=.)(?<!date)(?<!date.)time$", name) is not None
    forms = _DATES_AS_NUMBERS[2:] if may_be_duration else _DATES_AS_NUMBERS
    return any(low <= values.min() and values.max() <= high for low, high in forms)


def _is_nested_in(narrow: Any, wide: Any) -> bool:
    """Whether samples that share a value of `narrow` always share one of `wide`."""
    import numpy as np

    wide = np.where(wide < 0, -1 - np.arange(len(wide)), wide)[narrow >= 0]
    narrow = narrow[narrow >= 0]
    wide_by_narrow = np.empty(_count_codes(narrow), np.int64)
    wide_by_narrow[narrow] = wide
    return bool((wide_by_narrow[narrow] == wide).all())


def _count_codes(codes: Any) -> int:
    return int(codes.max(initial=-1)) + 1


def _factorize(values: Any) -> tuple[Codes, Any]:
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
