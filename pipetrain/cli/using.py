"""`evaluate`, `predict` and `export`."""

import csv
import io
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from pipetrain.api.errors import InputError
from pipetrain.cli.output import JsonFlag, SetOption, emit
from pipetrain.cli.training import RunArgument, last_summary, only_result_on_stdout

CheckpointOption = Annotated[
    str, typer.Option(metavar="NAME", help="last, best, or another checkpoint's name or path.")
]
ModelOption = Annotated[str | None, typer.Option(metavar="NAME", help="One of several models.")]


def evaluate(
    folder: RunArgument,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="test, valid or train [default: the first that the data has]."
        ),
    ] = None,
    checkpoint: CheckpointOption = "last",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where its rows go [default: under RUN/evaluations/]."),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a checkpoint on a split, batch by batch."""
    from pipetrain.trained import evaluate
    from pipetrain.trained.models import Trained

    with only_result_on_stdout(as_json):
        split, run = evaluate.evaluate(Trained.open(folder, checkpoint, overrides), split, out)
    summary = last_summary(run, split)
    scores = "  ".join(
        f"{name} {value:.4f}"
        for name, value in summary.items()
        if name not in ("step", "epoch", "size", "time") and not name.startswith("t_")
    )
    text = f"{split}  step {summary['step']}  {summary['size']:,} samples  {scores}"
    result = {"split": split, "folder": run.folder, **summary, **run.arrays}
    emit(result, as_json, f"{text}\nThe rows are in {run.folder}")


def predict(
    folder: RunArgument,
    source: Annotated[
        Path, typer.Argument(metavar="INPUT", help="An image, a folder of them, a table or a .npy.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The CSV file [default: print it].")
    ] = None,
    checkpoint: CheckpointOption = "last",
    model: ModelOption = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Give a trained model's answers for new samples, as CSV."""
    from pipetrain.stats.files import atomic
    from pipetrain.trained import predict
    from pipetrain.trained.models import Trained

    if out is not None and out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out {out} would overwrite the input")
    if out is not None and out.suffix.lower() != ".csv":
        raise InputError(f"--out {out}: the name must end in .csv")
    rows = predict.predict(Trained.open(folder, checkpoint, overrides), source, model)
    if out is not None:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic(out) as file:
            text = io.TextIOWrapper(file, encoding="utf-8", newline="")
            count = _write_csv(rows, text)
            text.detach()
        emit({"path": out, "rows": count}, as_json, f"Wrote {count:,} predictions to {out}")
    elif as_json:
        with only_result_on_stdout(as_json):
            result = list(rows)
        emit(result, as_json, "")
    else:
        _write_csv(rows, sys.stdout)


def export(
    folder: RunArgument,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Ends in .safetensors, .onnx or .pt2 [default: RUN/model.safetensors].",
        ),
    ] = None,
    checkpoint: CheckpointOption = "last",
    model: ModelOption = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a trained model for use elsewhere, and check the file against it."""
    from pipetrain.trained import export
    from pipetrain.trained.models import Trained

    out = out or folder / "model.safetensors"
    with only_result_on_stdout(as_json):
        result = export.export(Trained.open(folder, checkpoint, overrides), out, model)
    closeness = f"to within {result['difference']:.1g}" if result["difference"] else "exactly"
    emit(result, as_json, f"Wrote {out}, which matches the model {closeness}.")


def _write_csv(rows: Iterable[Mapping[str, Any]], file: TextIO) -> int:
    writer, count = csv.writer(file, lineterminator="\n"), 0
    for count, row in enumerate(rows, 1):
        if count == 1:
            writer.writerow(row)
        writer.writerow(map(_inert, row.values()))
    return count


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name that begins like a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not cell[1:].replace(".", "", 1).isdecimal() else cell
