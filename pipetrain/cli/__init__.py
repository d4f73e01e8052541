"""The `pipetrain` command: arguments and printing. Each command imports what it needs itself."""

import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, NoReturn

import typer

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.cli import analysis, check, init, new_plugin, plugins, replay, training, using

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
app.command()(training.verify)
app.command()(using.evaluate)
app.command()(using.predict)
app.command()(using.export)
app.command()(plugins.plugins)
app.command()(plugins.schema)
app.command()(new_plugin.new_plugin)
app.command()(analysis.show)
app.command()(analysis.compare)
app.command()(analysis.plot)
app.command()(analysis.report)
app.command()(analysis.records)
app.command()(replay.replay)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"pipetrain {metadata.version('pipetrain')}")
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
    """Run one command and exit. An error that is not ours to explain keeps its traceback."""
    command = typer.main.get_command(app)
    try:
        command.main(argv, prog_name="pipetrain")
    except InputError as error:
        typer.echo("\n".join([str(error), *getattr(error, "__notes__", ())]), err=True)
        sys.exit(2)
    except RunFailed as error:
        typer.echo(str(error), err=True)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as end:
        # typer takes any EOFError, such as a cut-off file's, for Ctrl-D and says only "Aborted!".
        if isinstance(end.__context__, typer.Abort) and end.__context__.__cause__:
            raise end.__context__.__cause__ from None
        raise
    sys.exit(0)
