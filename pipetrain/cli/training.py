"""`run`, `resume`, `fork` and `verify`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pipetrain.api.errors import InputError
from pipetrain.api.span import Span
from pipetrain.cli.output import (
    JsonFlag,
    PipelineArgument,
    RunArgument,
    SetOption,
    echo,
    emit,
    only_result_on_stdout,
    out_option,
)
from pipetrain.cli.processes import NprocOption, launch

if TYPE_CHECKING:
    from pipetrain.diagnostics.profile.result import Profile
    from pipetrain.records.run import Run


def _parse_span(text: str) -> Span:
    try:
        return Span(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


UntilOption = Annotated[
    Span | None,
    typer.Option(
        parser=_parse_span, metavar="SPAN", help='Pause after this much training, as in "2 epochs".'
    ),
]
ProfileFlag = Annotated[
    bool, typer.Option("--profile", help="Trace a few steps, and say where their time went.")
]


def run(
    pipeline: PipelineArgument,
    out: Annotated[
        Path | None, out_option("DIR", "The run's folder [default: under runs/].")
    ] = None,
    overrides: SetOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the run in --out, if there is one.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Try every stage on a few samples, and keep nothing.")
    ] = False,
    until: UntilOption = None,
    profile: ProfileFlag = False,
    nproc: NprocOption = 1,
    as_json: JsonFlag = False,
) -> None:
    """Check a pipeline, then train it."""
    from pipetrain.pipeline.load import load_plan

    # Before torch is imported, so that a mistake is reported at once.
    plan = load_plan(pipeline, overrides or ())
    if dry_run and profile:
        raise InputError(
            "--profile needs real steps, and --dry-run keeps nothing; for a short run, write "
            '--profile --until "25 steps"'
        )
    if dry_run:
        from pipetrain.diagnostics.dry_run import try_stages

        with only_result_on_stdout(as_json):
            outcome = try_stages(plan)
        emit(outcome.as_dict(), as_json, str(outcome))
        if outcome.error is not None:
            raise outcome.error
        return

    if nproc > 1:  # `launch` runs this command again in each process, and does not return.
        arguments = [pipeline, *(["--out", out] if out else []), *(["--resume"] if resume else [])]
        launch(nproc, ["run", *arguments, *_forwarded_flags(overrides, until, profile, as_json)])

    from pipetrain.training.launch import train_plan

    with only_result_on_stdout(as_json), _profiled(profile, until) as profile_result:
        folder, _ = train_plan(plan, out, resume, until)
    _emit_run(folder, profile_result, as_json)


def resume(
    folder: RunArgument,
    overrides: SetOption = None,
    until: UntilOption = None,
    profile: ProfileFlag = False,
    nproc: NprocOption = 1,
    as_json: JsonFlag = False,
) -> None:
    """Continue a run from its latest valid checkpoint."""
    if nproc > 1:
        launch(nproc, ["resume", folder, *_forwarded_flags(overrides, until, profile, as_json)])

    from pipetrain.training.launch import resume_folder

    with only_result_on_stdout(as_json), _profiled(profile, until) as profile_result:
        folder, _ = resume_folder(folder, overrides, until)
    _emit_run(folder, profile_result, as_json)


def fork(
    folder: RunArgument,
    step: Annotated[int, typer.Option(metavar="N", help="The last step to share, from 0.")],
    out: Annotated[Path, out_option("DIR", "The new run's folder.")],
    overrides: SetOption = None,
    until: UntilOption = None,
    nproc: NprocOption = 1,
    as_json: JsonFlag = False,
) -> None:
    """Start a new run from any step of another, and train it."""
    from pipetrain.diagnostics.fork.launch import make_fork

    with only_result_on_stdout(as_json):
        forked = make_fork(folder, step, out, overrides, until)
    resume(out, until=until, nproc=nproc, as_json=as_json)
    with only_result_on_stdout(as_json):
        forked.warn_if_no_effect()


def verify(
    pipeline: PipelineArgument,
    overrides: SetOption = None,
    steps: Annotated[int, typer.Option(min=2, help="How many steps to train each time.")] = 12,
    as_json: JsonFlag = False,
) -> None:
    """Prove that a pipeline resumes exactly, or find what keeps unsaved state."""
    from pipetrain.pipeline.load import load_plan

    load_plan(pipeline, overrides or ())
    from pipetrain.diagnostics.verify import verify_resume

    with only_result_on_stdout(as_json):
        verdict = verify_resume(lambda: load_plan(pipeline, overrides or ()), steps)
    emit(verdict.as_dict(), as_json, str(verdict))
    if not verdict.identical:
        raise typer.Exit(1)


def last_summary(run: "Run", split: str) -> dict[str, Any]:
    from pipetrain.records.record import columns_of
    from pipetrain.records.run import record_of

    rows = record_of(run).tables[f"summary/{split}"]
    return {name: rows[name][-1] for name in columns_of(rows) if len(rows)}


def _forwarded_flags(
    overrides: list[str] | None, until: Span | None, profile: bool, as_json: bool
) -> list[str]:
    flags = [f"--set={override}" for override in overrides or ()] + (
        [f"--until={until}"] if until else []
    )
    return flags + (["--profile"] if profile else []) + (["--json"] if as_json else [])


@contextmanager
def _profiled(wanted: bool, until: Span | None) -> Iterator[dict[str, Any]]:
    """Prints the profile when it is ready, and yields the keys that it adds to the result."""
    if not wanted:
        yield {}
        return
    from pipetrain.diagnostics.profile.profiler import profiling

    result: dict[str, Any] = {"profile": None}

    def report(profile: "Profile") -> None:
        result["profile"] = asdict(profile)
        echo(f"\n{profile}\n")

    with profiling(until, report):
        yield result


def _emit_run(folder: Path, profile_result: dict[str, Any], as_json: bool) -> None:
    from pipetrain.distributed.ddp import choose_strategy
    from pipetrain.records.run import open_run, record_of

    if not choose_strategy().is_rank0:
        return
    run = open_run(folder)
    summaries = {split: last_summary(run, split) for split in ("train", "valid", "test")}
    steps = len(record_of(run).tables["train"])
    result = {"folder": run.folder, "status": run.status, "steps": steps}
    here = Path.cwd()
    shown = run.folder.relative_to(here) if run.folder.is_relative_to(here) else run.folder
    if profile_result == {"profile": None}:
        echo("Nothing was profiled, since no step came after the warm-up.", err=True)
    emit(result | summaries | profile_result, as_json, f"The run is in {shown}")
