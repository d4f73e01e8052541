"""`pipetrain init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipetrain.api.errors import InputError
from pipetrain.cli.plugins import SCHEMA_FILE, schema_text

STARTER = """\
#:schema ./pipeline.schema.json

# Train it:              pipetrain run pipeline.toml
# Change a value once:   pipetrain run pipeline.toml --set optimizer.lr=1e-3
# See what `use` takes:  pipetrain plugins

[run]
length = "5 epochs"     # or "200 steps", "1e6 samples", "10 minutes"
seed = 0

[data]
use = "random_images"   # generated, so there is nothing to download

[loader]
batch_size = 64

[model]
use = "cnn"             # or your own code: "./net.py:Net"

[loss]
use = "cross_entropy"

[optimizer]
use = "adam"
lr = 3e-3

[schedule]
use = "one_cycle"       # peaks at the optimizer's lr
"""


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
) -> None:
    """Write a pipeline.toml that trains offline as it is, and its schema for editors."""
    path = folder / "pipeline.toml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(STARTER)
        if not (folder / SCHEMA_FILE).exists():
            (folder / SCHEMA_FILE).write_text(schema_text(), encoding="utf-8")
    except FileExistsError as error:
        raise InputError(f"{error.filename}: already exists; name another folder") from None
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}") from None
    typer.echo(f"Wrote {path}. Train it with: pipetrain run {shlex.quote(str(path))}")
