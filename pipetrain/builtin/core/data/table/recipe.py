"""Describes how a table's row becomes the model's input, so that another program can do it."""

from collections.abc import Mapping
from typing import Any

from pipetrain.builtin.core.data.table.encoders import DateEncoder, by_kind, from_state
from pipetrain.builtin.core.data.table.warm_start import positions


def table_recipe(state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` is that of a `TablePreprocess`."""
    encoders, reading = [from_state(field) for field in state["fields"]], state["reading"]
    known = (reading.get("like") or {}).get("columns", {})
    formats = {name: known.get(name, {}) for name in state["columns"]}
    steps: list[dict[str, Any]] = [
        {
            "step": "read",
            "columns": state["columns"],
            "decimal": {
                name: reading.get("decimal") or formats[name].get("decimal")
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
        *DateEncoder.recipe(state["columns"]),
        *(step for kind, group in by_kind(encoders) for step in kind.recipe([*group.values()])),
        {"step": "concatenate", "how": "Join the inputs in the order above, as float32."},
    ]
    if times := {name: written["time"] for name, written in formats.items() if "time" in written}:
        how = (
            " The columns in times hold durations or times of day, which become seconds; h:mm or "
            "m:ss says what 1:30 means."
        )
        steps[0] |= {"times": times, "how": steps[0]["how"] + how}
    if orders := {
        name: written["order"] for name, written in formats.items() if "order" in written
    }:
        how = " date_order has the order of day, month and year in a date such as 01/02/2024."
        steps[0] |= {"date_order": orders, "how": steps[0]["how"] + how}
    if inputs := state.get("inputs"):
        how = "For each of these positions, take that one of the joined inputs, from 0. -1 gives 0."
        steps.append({"step": "reorder", "positions": positions(inputs, encoders), "how": how})
    recipe: dict[str, Any] = {"kind": "table", "steps": steps}
    if target := state["target"]:
        how = "The answer in the target's units is output * std + mean."
        recipe["output"] = {"mean": target["mean"], "std": target["std"], "how": how}
    return recipe
