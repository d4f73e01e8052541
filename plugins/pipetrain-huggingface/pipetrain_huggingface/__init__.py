"""Fine-tunes a transformer on a table's text: the data, the model and a saver.

The factories import transformers only when they are called, which keeps `pipetrain check` quick.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

import pipetrain
from pipetrain import Data, DataInfo, InputError, ModelName, Monitor, RunView, Saver, Span

if TYPE_CHECKING:
    from torch import nn


def text(
    *,
    path: Path,
    text: str | tuple[str, str],
    target: str,
    pretrained: str | None = None,
    pretrained_folder: Path | None = None,
    task: Literal["classification", "regression"] | None = None,
    standardize: bool | None = None,
    valid: Path | None = None,
    test: Path | None = None,
    max_length: Annotated[int, Field(ge=8)] = 256,
    name_column: str | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
    multiline: bool | None = None,
    decimal: Literal[".", ","] | None = None,
    date_format: str | None = None,
) -> Data:
    """A table's `text` column, or a pair of them, tokenised for a pretrained transformer.

    The other options are those of `table`.

    Args:
        path: A CSV, TSV, Parquet or xlsx file.
        text: The column of text, or a list of two for a pair such as question and answer.
        target: The column to predict.
        pretrained: The model's name on the Hugging Face hub.
        pretrained_folder: A folder of your own, in place of `pretrained`.
        max_length: A text is cut after this many tokens, or at the model's limit if that is lower.
    """
    if (pretrained is None) == (pretrained_folder is None):
        raise InputError("set either `pretrained`, a name on the hub, or `pretrained_folder`")
    if pretrained_folder is not None and not pretrained_folder.is_dir():
        raise InputError(f"{pretrained_folder} is not a folder", option="pretrained_folder")
    columns = [text] if isinstance(text, str) else list(text)
    if target in (*columns, name_column):
        raise InputError(f'"{target}" cannot be both the target and an input', option="target")

    from pipetrain_huggingface.data import choose_target_form, load
    from pipetrain_huggingface.texts import Texts

    source = str(pretrained or pretrained_folder)
    texts = Texts(source, columns, max_length, name_column, encoding, multiline)
    files = {"train": path, "valid": valid, "test": test}
    given = {split: file for split, file in files.items() if file is not None}
    form = choose_target_form(
        path,
        texts.kinds,
        target,
        task,
        standardize,
        sheet=sheet,
        encoding=encoding,
        multiline=multiline,
        decimal=decimal,
    )
    texts.standardizes = form == "standardized"
    chosen: Literal["classification", "regression"]
    chosen = "classification" if form == "classes" else "regression"
    return load(given, texts, target, chosen, sheet, decimal, date_format)


def transformer(data: DataInfo) -> nn.Module:
    """The data's pretrained transformer, with a new head for its classes or its number."""
    from pipetrain_huggingface.model import Transformer

    return Transformer(data)


def pretrained(
    run: RunView,
    *,
    folder: str = "pretrained",
    every: Span = Span("never"),
    monitor: Monitor | None = None,
    model: ModelName = "main",
) -> Saver:
    """Writes a folder for `from_pretrained`, with the weights, the tokenizer and the labels.

    Args:
        folder: Its name, inside the run's folder.
        every: How often to write the latest weights, besides at the end of the run.
        monitor: Keeps the best weights by this metric instead, such as "accuracy".
        model: Which of several models to write.
    """
    from pipetrain_huggingface.saver import PretrainedSaver

    return PretrainedSaver(run, folder, every, monitor, model)


@pipetrain.hookimpl
def pipetrain_data() -> pipetrain.Factories[pipetrain.Data]:
    return {"text": text}


@pipetrain.hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    return {"texts": "pipetrain_huggingface.texts:Texts"}


@pipetrain.hookimpl
def pipetrain_models() -> pipetrain.Factories[nn.Module]:
    return {"transformer": transformer}


@pipetrain.hookimpl
def pipetrain_savers() -> pipetrain.Factories[pipetrain.Saver]:
    return {"pretrained": pretrained}
