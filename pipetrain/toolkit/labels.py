"""A table's labels and the names of its columns."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipetrain.api.errors import InputError, choices

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

_PERSON = re.compile(
    "(id)?(patient|subject|subj|participant|respondent|person|individual|customer|client|user"
    "|member|account|household|speaker|author|writer|student|employee|player|donor)"
    "(id|uuid|no|nr|nbr|num|number|idx|index|code|key|name|hash)?|mrn"
)
_OTHER_ID = re.compile(r"(?i)^id[\W_]|(?:^|[\W_])[ug]?uid$")
_DATE = re.compile(
    r"(?i:(?<!candi)(?<!man)(?<!vali)date|stamp|unix|time$|(?<!per)(?:^|[\W_])(?:day|on|at|ts|dt)$)"
    r"|[a-z](?:At|On)$"
)
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?)"
)
_YEAR, _OF_YEAR = "(19|20)[0-9]{2}", "(0?[1-9]|1[0-2])"
_DATE_TEXT = re.compile(
    rf"(?ix) {_YEAR} [-./_年] {_OF_YEAR} (月 | [-./_月] [0-3]?[0-9] 日? ([ T_].*)?)"
    rf"| {_YEAR} [-/] (0[1-9]|1[0-2]) | {_OF_YEAR} [-/] {_YEAR}"
    rf"| {_YEAR} [01][0-9][0-3][0-9] [ T] [0-9:]+Z?"
    rf"| {_YEAR} [- ]? (W[0-9]{{1,2}}|Q[1-4]) | Q[1-4] [- ]? {_YEAR}"
    rf"| ((mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )? (([0-9]{{1,4}})(st|nd|rd|th)?[-./ ]*)? {_MONTH}"
    r"  [-./ ,']* [0-9] ([-0-9./ ,:+TZ] | st|nd|rd|th|am|pm|utc|gmt)+"
)


def list_classes(labels: Iterable[str], *, by_number: bool = True) -> list[str]:
    """The different labels in order: numbers first, as 1, 2, 10, or else all as text."""
    return sorted(set(labels), key=_numbers_first if by_number else None)


def _numbers_first(label: str) -> tuple[float, str]:
    return float(label) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", label) else float("inf"), label


def encode_labels(labels: pd.Series[str], classes: Sequence[str], path: Path) -> Tensor:
    """The class numbers of a column that `read_table` read from `path`."""
    import pandas as pd
    import torch

    numbers = pd.Index(classes).get_indexer(pd.Index(labels, dtype="str"))
    for row, label in labels[numbers < 0].head(1).items():
        raise InputError(
            f'{path}: row {row}, column "{labels.name}": {label!r:.60} is not a class of the '
            f"training file; {choices(name[:60] for name in classes)}"
        )
    return torch.tensor(numbers, dtype=torch.long)


def loose_name(name: str) -> str:
    """A column's name without its case, spaces, _ and -, which differ from one file to the next."""
    return re.sub(r"[\s_-]", "", name.casefold())


def is_id_name(name: str) -> bool:
    """Whether a column is named like an identifier: "id", "patient_id", "userId"."""
    return re.search(r"(?i:(?:^|[\W_])id)$|[a-z](?:Id|ID)$", name) is not None


def is_person_name(name: str) -> bool:
    """Whether a column is named for whose a row is: "patient", "Customer No", "userid"."""
    return _PERSON.fullmatch(re.sub(r"[\W_]", "", name.casefold())) is not None


def is_group_name(name: str) -> bool:
    """Whether `[split]` keeps together the rows that share a value of a column of this name."""
    return is_id_name(name) or is_person_name(name) or _OTHER_ID.search(name) is not None


def looks_like_date(text: str) -> bool:
    """Whether it is a day, week, month or quarter, such as "Jan-24", be it readable or not."""
    return len(text) < 60 and _DATE_TEXT.fullmatch(text) is not None


def is_date_name(name: str) -> bool:
    """Whether numbers under this name may be dates: "order_date", "timestamp", "createdAt"."""
    return _DATE.search(name) is not None
