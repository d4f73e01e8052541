"""The `pipetrain` command: arguments and printing.

Each command imports what it needs when it is called, so that start-up is quick and loads no torch.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Annotated, NoReturn, cast

import typer
from typer.core import TyperGroup

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.cli import (
    analysis,
    check,
    dashboard,
    find_lr,
    inference,
    init,
    new_plugin,
    plugins,
    replay,
    sweep,
    tags,
    training,
)
from pipetrain.cli.output import echo
from pipetrain.cli.plugin_commands import add_plugin_commands
from pipetrain.cli.streams import guarded_streams
from pipetrain.toolkit import escape_controls
from pipetrain.toolkit.disk_errors import explain_disk_error, find_disk_error

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(init.init)
app.command()(check.check)
app.command()(training.run)
app.command()(training.resume)
app.command()(training.fork)
app.command()(find_lr.find_lr)
app.command()(training.verify)
app.command()(sweep.sweep)
app.command()(inference.evaluate)
app.command()(inference.predict)
app.command()(inference.export)
app.command()(plugins.plugins)
app.command()(plugins.schema)
app.command()(new_plugin.new_plugin)
app.command()(analysis.show)
app.command()(analysis.errors)
app.command()(analysis.compare)
app.command()(analysis.plot)
app.command()(analysis.report)
app.command()(dashboard.dashboard)
app.command()(analysis.records)
app.command()(tags.tag)
app.command()(tags.note)
app.command()(replay.replay)


def _print_version(wanted: bool) -> None:
    if wanted:
        echo(f"pipetrain {metadata.version('pipetrain')}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train a PyTorch model from a TOML file, with every batch on record."""


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit. An unexpected error keeps its traceback."""
    with guarded_streams() as check_output_written:
        try:
            _run(argv, check_output_written)
        except InputError as error:
            echo("\n".join([str(error), *getattr(error, "__notes__", ())]), err=True)
            sys.exit(2)
        except RunFailed as error:
            echo(str(error), err=True)
            sys.exit(1)
        except KeyboardInterrupt:
            sys.exit(130)
        except Exception as error:
            shown = "".join(traceback.format_exception(error))
            if escape_controls(shown) != shown:  # Its message may quote a name from a user's file.
                echo(shown, err=True, nl=False)
                sys.exit(1)
            raise
    sys.exit(0)


def _run(argv: Sequence[str] | None, check_output_written: Callable[[], None]) -> None:
    program = cast(TyperGroup, typer.main.get_command(app))
    try:
        add_plugin_commands(program, sys.argv[1:] if argv is None else argv)
        program.main(argv, prog_name="pipetrain")
    except SystemExit as end:
        # typer takes any EOFError, such as a cut-off file's, for Ctrl-D and says only "Aborted!".
        if isinstance(end.__context__, typer.Abort) and end.__context__.__cause__:
            raise end.__context__.__cause__ from None
        if end.code:
            raise
    except (InputError, RunFailed):
        raise
    except Exception as error:
        if (fault := find_disk_error(error)) is None:
            raise
        raise explain_disk_error(fault) from error
    check_output_written()
