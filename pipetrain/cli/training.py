"""`run`, `resume` and `verify`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipetrain.cli.output import JsonFlag, SetOption, emit
from pipetrain.cli.processes import NprocOption, launch

if TYPE_CHECKING:
    from pipetrain.stats.run import Run

PipelineArgument = Annotated[Path, typer.Argument(help="A pipeline file.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]


def run(
    pipeline: PipelineArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder [default: under runs/].")
    ] = None,
    overrides: SetOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Try every stage on a few samples, and keep nothing.")
    ] = False,
    nproc: NprocOption = 1,
    as_json: JsonFlag = False,
) -> None:
    """Check a pipeline, then train it."""
    from pipetrain.pipeline.load import load_plan

    # Before torch is imported, so that a mistake is reported at once.
    plan = load_plan(pipeline, overrides or ())
    if dry_run:
        from pipetrain.trials.dry_run import rehearse

        with only_result_on_stdout(as_json):
            rehearsal = rehearse(plan)
        emit(rehearsal.as_dict(), as_json, str(rehearsal))
        if rehearsal.error is not None:
            raise rehearsal.error
        return

    if nproc > 1:
        arguments = [pipeline, *(["--out", out] if out else []), *(["--resume"] if resume else [])]
        launch(nproc, ["run", *arguments, *_flags(overrides, as_json)])

    from pipetrain.training.launch import train_plan

    with only_result_on_stdout(as_json):
        result = train_plan(plan, out, resume)
    _emit_run(result, as_json)


def resume(
    folder: RunArgument,
    overrides: SetOption = None,
    nproc: NprocOption = 1,
    as_json: JsonFlag = False,
) -> None:
    """Go on with a run, from its latest sound checkpoint."""
    if nproc > 1:
        launch(nproc, ["resume", folder, *_flags(overrides, as_json)])

    from pipetrain.training.launch import resume_folder

    with only_result_on_stdout(as_json):
        result = resume_folder(folder, overrides)
    _emit_run(result, as_json)


def verify(
    pipeline: PipelineArgument,
    overrides: SetOption = None,
    steps: Annotated[int, typer.Option(min=2, help="How many steps to train each time.")] = 12,
    as_json: JsonFlag = False,
) -> None:
    """Prove that a pipeline resumes exactly, or find what keeps unsaved state."""
    from pipetrain.pipeline.load import load_plan

    load_plan(pipeline, overrides or ())
    from pipetrain.trials.verify import verify_resume

    with only_result_on_stdout(as_json):
        verdict = verify_resume(lambda: load_plan(pipeline, overrides or ()), steps)
    emit(verdict.as_dict(), as_json, str(verdict))
    if not verdict.identical:
        raise typer.Exit(1)


@contextmanager
def only_result_on_stdout(as_json: bool) -> Iterator[None]:
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        yield


def last_summary(run: "Run", split: str) -> dict[str, Any]:
    from pipetrain.stats.record import columns_of
    from pipetrain.stats.run import record_of

    rows = record_of(run).tables[f"summary/{split}"]
    return {name: rows[name][-1] for name in columns_of(rows) if len(rows)}


def _flags(overrides: list[str] | None, as_json: bool) -> list[str]:
    return [f"--set={each}" for each in overrides or ()] + (["--json"] if as_json else [])


def _emit_run(folder: Path, as_json: bool) -> None:
    from pipetrain.stats.run import open_run
    from pipetrain.training.processes.world import World

    if not World.join().leads:
        return
    run = open_run(folder)
    summaries = {split: last_summary(run, split) for split in ("train", "valid", "test")}
    result = {"folder": run.folder, "status": run.status, "steps": summaries["train"].get("step")}
    here = Path.cwd()
    shown = run.folder.relative_to(here) if run.folder.is_relative_to(here) else run.folder
    emit(result | summaries, as_json, f"The run is in {shown}")
