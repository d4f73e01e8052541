"""`sweep`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pipetrain.cli.output import (
    JsonFlag,
    PipelineArgument,
    SetOption,
    echo,
    emit,
    only_result_on_stdout,
    out_option,
)
from pipetrain.records.paths import BEST_PIPELINE_FILE

JobsOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=1024,
        metavar="N",
        help="Train N runs at a time [default: one for each GPU, or for each core up to 8].",
    ),
]
SlurmOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="Submit the runs to Slurm, with this option of sbatch, such as partition=gpu.",
    ),
]


def sweep(
    pipeline: PipelineArgument,
    out: Annotated[Path, out_option("DIR", "The sweep's folder. A sweep in it is continued.")],
    overrides: SetOption = None,
    jobs: JobsOption = None,
    slurm: SlurmOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train the pipeline's [sweep]: a grid or a search, over seeds and folds."""
    from pipetrain.analysis.output.show import show_json, show_text
    from pipetrain.analysis.selection import open_selection
    from pipetrain.sweeps import pool
    from pipetrain.sweeps.launch import run_sweep
    from pipetrain.sweeps.sbatch import sbatch_options
    from pipetrain.sweeps.slurm import SlurmExecutor

    make_executor = (
        partial(SlurmExecutor, folder=out, options=sbatch_options(slurm, out), count=jobs)
        if slurm
        else partial(pool.LocalExecutor, count=jobs)
    )
    with only_result_on_stdout(as_json):
        sweep_state = run_sweep(pipeline, overrides or (), out, make_executor)
    selection, best = open_selection([out]), out / BEST_PIPELINE_FILE
    has_winner = sweep_state.winner is not None
    if as_json:
        best_path = {"best": best.absolute() if has_winner else None}
        emit(show_json(selection, None) | best_path, as_json, "")
    else:
        leaderboard = show_text(selection, None, separate=False)
        echo(f"{leaderboard}\n\nThe winning pipeline is {best}" if has_winner else leaderboard)
    if not has_winner:
        raise typer.Exit(1)
