"""`fork`."""

from pathlib import Path
from typing import Annotated

import typer

from pipetrain.cli import training
from pipetrain.cli.output import JsonFlag, SetOption, out_option
from pipetrain.cli.processes import NprocOption


def fork(
    folder: training.RunArgument,
    step: Annotated[int, typer.Option(metavar="N", help="The last step to share, from 0.")],
    out: Annotated[Path, out_option("DIR", "The new run's folder.")],
    overrides: SetOption = None,
    until: training.UntilOption = None,
    nproc: NprocOption = 1,
    as_json: JsonFlag = False,
) -> None:
    """Branch a new run off any step of another, and train it on."""
    from pipetrain.diagnostics.fork.launch import branch

    with training.only_result_on_stdout(as_json):
        made = branch(folder, step, out, overrides, until)
    training.resume(out, until=until, nproc=nproc, as_json=as_json)
    with training.only_result_on_stdout(as_json):
        made.warn_if_in_vain()
