"""How a table's row becomes the model's input, told so that another program can do the same."""

from collections.abc import Mapping
from typing import Any

from pipetrain.builtin.core.data.table_inputs import positions


def table_recipe(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` is that of a `TablePreprocess`."""
    numbers = [field for field in state["fields"] if "mean" in field]
    reading = state["reading"]
    forms = (reading.get("like") or {}).get("columns", {})
    steps: list[dict[str, Any]] = [
        {
            "step": "read",
            "columns": state["columns"],
            "decimal": {
                name: reading.get("decimal") or forms.get(name, {}).get("decimal")
                for name, kind in state["columns"].items()
                if kind == "number"
            },
            "date_format": reading.get("date_format"),
            "missing": list(reading.get("missing", ())),
            "how": "Take these columns by name, each as a number, a date or a category, with no "
            "spaces around a cell. The training file had these decimal marks and this date format, "
            "where they are not null. 12% is 0.12. A cell that is empty or in missing has no "
            "value, which for a category is the label ''. In a label, compose accents (NFC), make "
            "each run of spaces one, and spell 1.0 as 1, TRUE as true and FALSE as false.",
        },
        {
            "step": "split_dates",
            "columns": [name for name, kind in state["columns"].items() if kind == "date"],
            "how": "Take each date in UTC; one with no zone is in UTC already. The column NAME "
            "becomes its seconds since 1970. Add the categories 'NAME (month)' from '1', "
            "'NAME (weekday)' from '0' for Monday, and 'NAME (hour)' from '0'.",
        },
        {
            "step": "standardize",
            "columns": [{key: each[key] for key in ("name", "mean", "std")} for each in numbers],
            "how": "One input for each: (value - mean) / std, computed in float64. It is 0 where "
            "the value is missing, or std is 0.",
        },
        {
            "step": "flag_missing",
            "columns": [field["name"] for field in numbers if field["flag_missing"]],
            "how": "One input for each: 1 where the value is missing, and otherwise 0.",
        },
        {
            "step": "one_hot",
            "columns": [
                {"name": field["name"], "labels": field["labels"]}
                for field in state["fields"]
                if field.get("labels")
            ],
            "how": "One input for each label of each column: 1 where the cell is that label, and "
            "otherwise 0.",
        },
        {"step": "concatenate", "how": "Join the inputs in the order above, as float32."},
    ]
    if times := {name: forms[name]["time"] for name in _having("time", forms, state)}:
        how = (
            " The columns in times hold durations or times of day, which become seconds; h:mm or "
            "m:ss says what 1:30 means."
        )
        steps[0] |= {"times": times, "how": steps[0]["how"] + how}
    if orders := {name: forms[name]["order"] for name in _having("order", forms, state)}:
        how = " date_order has the order of day, month and year in a date such as 01/02/2024."
        steps[0] |= {"date_order": orders, "how": steps[0]["how"] + how}
    if inputs := state.get("inputs"):
        how = "For each of these positions, take that one of the joined inputs, from 0. -1 gives 0."
        steps.append(
            {"step": "reorder", "positions": positions(inputs, state["fields"]), "how": how}
        )
    recipe: dict[str, Any] = {"kind": "table", "steps": steps}
    if target := state["target"]:
        how = "The answer in the target's units is output * std + mean."
        recipe["output"] = {"mean": target["mean"], "std": target["std"], "how": how}
    return recipe


def _having(key: str, forms: Mapping[str, Any], state: Mapping[str, Any]) -> list[str]:
    return [name for name in state["columns"] if key in forms.get(name, {})]
