"""What `init` writes for a column that mixes numbers or dates with other text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import pipetrain
from pipetrain.builtin.shared.table_targets import mostly_distinct
from pipetrain.toolkit import first_few, loose_name

_READ_OPTIONS = (
    *("sheet", "encoding", "multiline", "decimal", "date_format", "time_format", "missing"),
)
_FEW_VALUES = 20
_MAX_PLACEHOLDERS = 5
_RARE = 0.05
_MAX_DESCRIBED = 12
_OUTCOMES = {
    "categories": "so it is read as categories",
    "missing": "which count as missing values",
    "exclude": "so it is left out",
}


def mixed_column_options(
    path: Path, target: str, options: Mapping[str, Any]
) -> tuple[dict[str, list[str]], list[str]]:
    """The options with which such columns can be read, and a remark on each column."""
    reading = {key: options[key] for key in _READ_OPTIONS if key in options}
    kinds: dict[str, Any] = dict.fromkeys([target, *(options.get("columns") or ())], "auto")
    stated = [*options.get("categories", ()), *options.get("exclude", ())]
    kinds |= dict.fromkeys(filter(None, [*stated, options.get("name_column")]), "text")
    if options.get("task") == "classification":
        kinds[target] = "category"
    others: Any = "skip" if options.get("columns") else "auto"
    table = pipetrain.read_table(path, kinds, others=others, strict=False, **reading)
    # A text in `missing` is missing in every column, and must not cost the target a class.
    is_labelled = table[target].dtype == "category" and target not in table.attrs["odd"]
    classes = set(table[target].dropna().unique()) if is_labelled else set()
    added: dict[str, list[str]] = {}
    remarks = []
    for name, odd in table.attrs["odd"].items():
        key = _option_for(table[name].dropna(), odd, may_be_missing=classes.isdisjoint(odd))
        if key == "exclude" and loose_name(name) == loose_name(target):
            continue
        added.setdefault(key, [*options.get(key, ())]).extend(odd if key == "missing" else [name])
        found = f"has cells such as {first_few([f'{cell!r:.40}' for cell in odd], 3)}"
        found = f"{found} among its numbers or dates" if odd else "holds lists or records"
        remarks.append(f'"{name}" {found}, {_OUTCOMES[key]}.')
    if (more := len(remarks) - _MAX_DESCRIBED) > 0:
        remarks[_MAX_DESCRIBED:] = [f"{more:,} more columns are treated likewise."]
    return {key: list(dict.fromkeys(names)) for key, names in added.items()}, remarks


def _option_for(labels: "pd.Series[Any]", odd: Sequence[str], may_be_missing: bool) -> str:
    """The option of `table` that suits a column. `odd` has the cells that could not be parsed."""
    if not odd:
        return "exclude"
    are_errors = all(cell[0] == "#" and cell[-1] in "!?" for cell in odd)  # Such as #DIV/0!.
    if labels.nunique() <= min(_FEW_VALUES, len(labels) // 2) and not are_errors:
        return "categories"
    # Such as "unknown" or 0000-00-00, or a slip here and there.
    are_placeholders = are_errors or len(odd) == 1 or not any(map(str.isdigit, "".join(odd)))
    are_gaps = len(odd) <= _MAX_PLACEHOLDERS and (
        are_placeholders or labels.isin(odd).mean() < _RARE
    )
    if may_be_missing and are_gaps:
        return "missing"
    return "exclude" if mostly_distinct(labels) else "categories"
