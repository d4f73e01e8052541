"""The flags and printing that commands share."""

import json
import math
from collections.abc import Mapping
from typing import Annotated, Any

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change one key of the pipeline, as in optimizer.lr=3e-4. May be repeated.",
    ),
]


def emit(result: Any, as_json: bool, text: str) -> None:
    """Print `text` for a person, or `result` as strict JSON."""
    if as_json:
        typer.echo(json.dumps(_strict(result), indent=2, allow_nan=False, default=str))
    elif text:
        typer.echo(text)


def _strict(value: Any) -> Any:
    """NumPy's and torch's values as Python's, with null for the numbers that JSON lacks."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
