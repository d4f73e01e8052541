"""`pipetrain init`."""

from pathlib import Path
from typing import Annotated

import typer

from pipetrain.api.errors import InputError
from pipetrain.cli.output import echo, out_file
from pipetrain.cli.plugins import SCHEMA_FILE, schema_text
from pipetrain.toolkit.disk_errors import local_path, quoted, writing

HEADER = """\
#:schema ./pipeline.schema.json

# Train it:              pipetrain run pipeline.toml
# Change a value once:   pipetrain run pipeline.toml --set optimizer.lr=1e-3
# See what `use` takes:  pipetrain plugins

"""
GENERATED = """\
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

[savers.checkpoint]
monitor = "accuracy"    # picks the best weights, which are tested and predicted with
"""


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
    data: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A file or folder to look at, and to train on."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column or array to predict.")
    ] = None,
    kind: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The kind of data, such as table or vision.folder."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="data.KEY=VALUE",
            help="An option of the data, as in data.encoding=cp1252. May be repeated.",
        ),
    ] = None,
) -> None:
    """Write a pipeline.toml for your data, or for generated images, and its schema for editors."""
    folder = local_path(folder, "the folder")
    path = folder / "pipeline.toml"
    with writing(path):
        if folder.is_file():
            raise InputError(f"{folder}: already exists; name another folder, or give it as --data")
        if path.exists() or path.is_symlink():
            raise InputError(f"{path}: already exists; name another folder")
    text, advice = GENERATED, "Train it with"
    others: list[str] = []
    if data is not None or kind is not None:
        from pipetrain.pipeline.starters import starter_text

        kind, text, *others = starter_text(folder, data, kind, target, settings or ())
        if data is None:
            advice = "Name your data under [data], and then train it with"
    elif target is not None or settings:
        raise InputError(f"{'--set' if settings else '--target'} needs --data or --kind")
    # The pipeline comes last, so that after a full disk the same command works.
    if not (folder / SCHEMA_FILE).exists():
        with out_file(folder / SCHEMA_FILE) as file:
            file.write(schema_text().encode())
    with out_file(path) as file:
        file.write((HEADER + text).encode())
    wrote = f"Wrote {path}, for {kind}" if kind else f"Wrote {path}"
    echo(f"{wrote}. {advice}: pipetrain run {quoted(path)}")
    for other in others:
        echo(f"The data also fits {other}. For that, run init with --kind {other}")
