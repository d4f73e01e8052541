"""`dashboard`."""

import os
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from pipetrain.api.errors import InputError
from pipetrain.cli.output import echo

_NICENESS = 10


def dashboard(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="Where the runs are [default: runs, or else here]."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="By default, a free one.")
    ] = None,
    host: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="Where to listen. Off loopback, it needs a token."),
    ] = "127.0.0.1",
    no_open: Annotated[bool, typer.Option("--no-open", help="Do not start a browser.")] = False,
) -> None:
    """Serve a live web page of every run under a folder, until Ctrl-C."""
    from pipetrain.dashboard.server import Dashboard

    if not host.strip():
        raise InputError("--host is empty; give an address, such as 0.0.0.0 for all")
    folder = folder or Path("runs" if Path("runs").is_dir() else ".")
    server = Dashboard(folder.expanduser(), host, port)
    echo(f"The runs under {folder} are at {server.url}")
    if not no_open:
        # Some browsers return only when they are closed.
        threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(_NICENESS)  # If cores are scarce, training comes first.
    with suppress(KeyboardInterrupt):
        server.serve()
