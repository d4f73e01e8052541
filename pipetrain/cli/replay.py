"""`replay`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.cli.output import (
    JsonFlag,
    RunArgument,
    SetOption,
    emit,
    only_result_on_stdout,
    out_file,
    out_option,
)
from pipetrain.records.paths import IMAGES_FOLDER
from pipetrain.toolkit import OutputGuard

if TYPE_CHECKING:
    from pipetrain.diagnostics.replay.step import Replay

_MAX_LISTED, _MAX_CELL_LENGTH = 20, 160
_HOW_SCORED = {
    "in_batch": "Samples by their loss in this batch",
    "alone": "Samples by their loss when taken alone, in evaluation mode",
    None: "Samples",
}


def replay(
    folder: RunArgument,
    step: Annotated[int, typer.Option(metavar="N", help="The training step, from 1.")],
    out: Annotated[
        Path | None,
        out_option("FILE", "A PNG of the samples [default: under RUN/images/]."),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Rebuild one step, confirm its loss, and list its samples, worst first."""
    if out is not None and out.suffix.lower() != ".png":
        raise InputError(f"--out {out}: the picture's name must end in .png")
    guard = None if out is None else OutputGuard(out, folder.expanduser())
    from pipetrain.diagnostics.replay import step as replay

    with only_result_on_stdout(as_json):
        result, picture = replay.replay(folder, step, overrides or ())
    path = None
    if picture is not None:
        path = out or folder.expanduser() / IMAGES_FOLDER / f"replay-{step:08d}.png"
        try:
            with out_file(path) if guard is None else guard.file() as file:
                file.write(picture)
        except (InputError, RunFailed) as error:
            # The list took as long as training to make, so it is printed all the same.
            result.notes.append(f"{error} For the picture, choose an --out.")
            path = None
    elif out is not None:
        result.notes.append(f"The inputs are not images, so {out} was not written.")
    lines = [*_confirmation(result), "", *_sample_table(result), *result.notes]
    text = "\n".join([*lines, *([f"The picture is {path}"] if path else [])])
    emit({"confirmed": result.confirmed, **asdict(result), "picture": path}, as_json, text)


def _confirmation(result: Replay) -> list[str]:
    source = f"{result.checkpoint} (step {result.from_step})" if result.checkpoint else "the start"
    lines = [
        f"Step {result.step} (epoch {result.epoch}, batch {result.batch}), rebuilt from {source}.",
        *(
            f"{name}: recorded {value:.8g}, replayed {result.replayed[name]:.8g}"
            for name, value in result.recorded.items()
        ),
    ]
    if result.confirmed:
        return [*lines, "Confirmed: every step on the way matches the record, bit for bit."]
    return [
        *lines,
        "Not confirmed: the replay first differs from the record at step "
        f"{result.first_difference}.",
        *(f"- {reason}" for reason in result.reasons),
    ]


def _sample_table(result: Replay) -> list[str]:
    shown = [asdict(sample) for sample in result.samples[:_MAX_LISTED]]
    columns = [
        [key.replace("_", " "), *(_cell(sample[key]) for sample in shown)]
        for key in shown[0]
        if key != "position" and any(sample[key] is not None for sample in shown)
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    rest = len(result.samples) - len(shown)
    return [
        f"{_HOW_SCORED[result.scored]}:",
        *("  ".join(row).rstrip() for row in zip(*padded, strict=True)),
        *([f"... and {rest} more, which --json lists."] if rest else []),
    ]


def _cell(value: object) -> str:
    from pipetrain.analysis.formatting import number

    if isinstance(value, float):
        return number(value)
    text = "" if value is None else str(value).replace("\n", "\\n")
    text = text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 1]}…"
    return "".join(char if char.isprintable() else "?" for char in text)
