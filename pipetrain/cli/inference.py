"""`evaluate`, `predict` and `export`."""

import io
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipetrain.api.errors import InputError
from pipetrain.api.step_hooks import Predicts
from pipetrain.cli.output import (
    JsonFlag,
    RunArgument,
    SetOption,
    echo,
    emit,
    only_result_on_stdout,
    out_option,
)
from pipetrain.cli.streams import use_utf8
from pipetrain.cli.training import last_summary
from pipetrain.records.paths import EXPORT_FILE
from pipetrain.toolkit.disk_errors import CHOOSE_OTHER_OUT, writing

if TYPE_CHECKING:
    from pipetrain.inference.trained_run import TrainedRun

CheckpointOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="last, or a name or path [default: best, if there is one]."),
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
    checkpoint: CheckpointOption = None,
    out: Annotated[
        Path | None,
        out_option("DIR", "Where its rows go [default: under RUN/evaluations/]."),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a checkpoint on a split, batch by batch."""
    from pipetrain.records.record import is_timing
    from pipetrain.training import evaluate

    with only_result_on_stdout(as_json):
        split, run = evaluate.evaluate(_open(folder, checkpoint, overrides), split, out)
    summary = last_summary(run, split)
    scores = "  ".join(
        f"{name} {value:.4f}"
        for name, value in summary.items()
        if name not in ("step", "epoch", "size", "time") and not is_timing(name)
    )
    held_out, notes = run.attributes["held_out"], run.attributes["notes"]
    name = split if held_out or split == "train" else f"{split} (not held out)"
    text = f"{name}  step {summary['step']}  {summary['size']:,} samples  {scores}"
    result = {"split": split, "folder": run.folder, "held_out": held_out, "notes": notes}
    lines = [*notes, text, f"The rows are in {run.folder}"]
    emit(result | summary | run.arrays, as_json, "\n".join(lines))


def predict(
    folder: RunArgument,
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="[INPUT]",
            help="An image, a folder of them, a table or a .npy [default: the data's own new "
            "samples, if it has any].",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        out_option("PATH", "The CSV file, or a folder for masks and images [default: print]."),
    ] = None,
    checkpoint: CheckpointOption = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Predict new samples with a trained model, and write the results as CSV."""
    from pipetrain.cli.predictions_csv import warn_of_failures, write_csv
    from pipetrain.inference import predict, predict_files, step_predictions

    if out and source and out.exists() and source.exists() and out.samefile(source):
        raise InputError(f"--out {out} would overwrite the input")
    wants_csv = out is None or out.suffix.lower() == ".csv"
    if out is not None and not wants_csv and (out.is_file() or (out.suffix and not out.is_dir())):
        raise InputError(f"--out {out}: the name must end in .csv, or be that of a folder")
    trained = _open(folder, checkpoint, overrides)
    predictions: predict.Predictions | step_predictions.StepPredictions
    if isinstance(trained.builder.plan.step.factory, Predicts):  # As Lightning's step does.
        size = trained.builder.plan.loader.batch_size
        batches = None if source is None else step_predictions.read_batches(source, size)
        predictions = step_predictions.StepPredictions(trained, batches)
        write_files = partial(predict_files.write_arrays, trained, source, predictions.by_sample())
    elif source is None:
        raise InputError("give INPUT, the file or folder of new samples")
    else:
        predictions = predict.Predictions(trained, source, model)
        write_files = partial(predict_files.write_files, trained, source, model)
    if out is not None and not wants_csv:
        files = write_files(out)
        with writing(out):
            count = sum(row["path"] is not None for row in warn_of_failures(files))
        emit({"path": out, "rows": count}, as_json, f"Wrote {count:,} files to {out}")
        return
    rows = warn_of_failures(predictions)
    if out is not None:
        with predict_files.output_guard(trained, source, out).file() as file:
            text = io.TextIOWrapper(file, encoding="utf-8", newline="")
            count = write_csv(rows, text, lambda: predictions.columns)
            text.detach()
        emit({"path": out, "rows": count}, as_json, f"Wrote {count:,} predictions to {out}")
    elif as_json:
        with only_result_on_stdout(as_json):
            result = list(rows)
        emit(result, as_json, "")
    elif sys.stdout.isatty():
        write_csv(rows, shown := io.StringIO(), lambda: predictions.columns)
        echo(shown.getvalue(), nl=False)
    else:
        use_utf8(stdout := sys.stdout)
        with only_result_on_stdout(True):  # The run's own code may print.
            write_csv(rows, stdout, lambda: predictions.columns)


def export(
    folder: RunArgument,
    out: Annotated[
        Path | None,
        out_option("FILE", "Ends in .safetensors, .onnx or .pt2 [default: RUN/model.safetensors]."),
    ] = None,
    checkpoint: CheckpointOption = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a trained model for use elsewhere, and check the file against it."""
    from pipetrain.inference import export

    out = out or folder / EXPORT_FILE
    with only_result_on_stdout(as_json):
        trained = _open(folder, checkpoint, overrides, on_cpu=True)
        with writing(out, CHOOSE_OTHER_OUT):
            result = export.export(trained, out, model)
    closeness = f"to within {result['difference']:.1g}" if result["difference"] else "exactly"
    text = f"Wrote {out}, which matches the model {closeness}."
    emit(result, as_json, f"{text} {result['output']}" if result["output"] else text)


def _open(
    folder: Path, checkpoint: str | None, overrides: list[str] | None, on_cpu: bool = False
) -> "TrainedRun":
    from pipetrain.inference.trained_run import TrainedRun

    return TrainedRun.open(folder, checkpoint, overrides, on_cpu)
