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
