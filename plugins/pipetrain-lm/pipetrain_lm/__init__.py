"""Language models: text and chats, a small GPT, pretrained models with LoRA, and their samples.

The factories import torch only when they are called, which keeps `pipetrain check` quick.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

import pipetrain
from pipetrain import Data, DataInfo, InputError, ModelName, Reporter, RunView, Span, Task
from pipetrain.toolkit import BelowOne, Count, NonNegative, Positive, check_widths
from pipetrain_lm import starters
from pipetrain_lm.commands import generate, save_pretrained
from pipetrain_lm.rules import LanguageModelRule

if TYPE_CHECKING:
    from torch import nn

_Files = Path | Annotated[list[Path], Field(min_length=1)]
_Role = Literal["system", "user", "assistant", "tool_call", "tool", "ignore"]
_Length = Annotated[int, Field(ge=2, le=2**20)]


@with_config(ConfigDict(extra="forbid"))
class Lora(TypedDict, total=False):
    """By default: rank 8, an `alpha` of twice the rank, no dropout, and every linear layer."""

    rank: Count
    alpha: Positive
    dropout: BelowOne
    targets: Annotated[list[str], Field(min_length=1)]


@with_config(ConfigDict(extra="forbid"))
class Keys(TypedDict, total=False):
    """What a file of chats calls each part of a record or a message."""

    messages: str
    prompt: str | Annotated[list[str], Field(min_length=1)]
    input: str
    completion: str
    reasoning: str
    history: str
    system: str
    tools: str
    role: str
    content: str
    weight: str
    tool_calls: str


def text(
    run: RunView,
    *,
    path: _Files,
    tokenizer: str | None = None,
    tokenizer_folder: Path | None = None,
    context: _Length = 256,
    valid: _Files | None = None,
    test: _Files | None = None,
    pattern: str | None = None,
    encoding: str = "utf-8",
    cache: Path | None = None,
) -> Data:
    """Windows of `context` tokens from text files, or from a folder's .txt and .md files.

    Args:
        path: A file, a list of files or a folder.
        tokenizer: "characters", "bytes" or a name on the Hugging Face hub. The default is the
            pretrained model's, or else "characters".
        tokenizer_folder: A folder of your own, in place of `tokenizer`.
        context: The tokens in one window.
        valid: The text to validate on. Without it, the end of the text is held out: a tenth, or the
            share that [split] gives.
        test: The text to test on.
        pattern: Picks other files from a folder, as "*.py" does.
        cache: Where the tokens are kept. The default is the user's cache folder.
    """
    split = run.pipeline.get("split", {})
    if split.get("folds"):
        raise InputError("windows overlap, so a text has no folds", option="split.folds")
    given = {"train": path, "valid": valid, "test": test}
    shares = {"valid": split.get("valid") or 0.1, "test": split.get("test")}

    from pipetrain_lm import text_files, windows
    from pipetrain_lm.vocabularies import vocabulary_named

    source = _tokenizer_source(run, tokenizer, tokenizer_folder) or "characters"
    files, notes = text_files.find(given, pattern)
    held_out = {name: share for name, share in shares.items() if share and name not in files}
    return windows.load(files, held_out, vocabulary_named(source), context, encoding, cache, notes)


def chats(
    run: RunView,
    *,
    path: _Files,
    valid: _Files | None = None,
    test: _Files | None = None,
    keys: Keys | None = None,
    roles: dict[str, _Role] | None = None,
    ignore: list[str] | None = None,
    skip_faulty: bool = False,
    tokenizer: str | None = None,
    tokenizer_folder: Path | None = None,
    template: Path | None = None,
    trust_template: bool = False,
    max_length: _Length = 2048,
    truncate: bool = False,
    encoding: str = "utf-8",
    multiline: bool | None = None,
) -> Data:
    """Chats, or prompts and completions, in JSON, Parquet or CSV. Only the assistant is trained.

    Args:
        path: A file or a list of files.
        valid: The chats to validate on.
        test: The chats to test on.
        keys: What the file calls a record's `messages`, `prompt`, `input`, `completion`,
            `reasoning`, `history`, `system` and `tools`, and a message's `role`, `content`,
            `weight` and `tool_calls`. `prompt` may be a list of keys. The usual names need none.
        roles: Says of other roles whether each is "system", "user", "assistant", "tool_call" or
            "tool". With "ignore", a role's messages are left out.
        ignore: The keys, and the types of content parts, whose text is to be left out.
        skip_faulty: Whether to leave out faulty records with a note, instead of stopping.
        tokenizer: A name on the Hugging Face hub. The default is the pretrained model's.
        tokenizer_folder: A folder of your own, in place of `tokenizer`.
        template: A Jinja file to use in place of the tokenizer's chat template.
        trust_template: Whether to train on just what the template renders, even if it drops text.
        max_length: The most tokens in a chat.
        truncate: Whether to cut a longer chat, instead of stopping.
        multiline: Whether a quoted cell of a CSV file may have several lines, as for `table`.
    """
    source = _tokenizer_source(run, tokenizer, tokenizer_folder)
    if source in (None, "characters", "bytes"):
        raise InputError("chats need a Hugging Face tokenizer; name one", option="tokenizer")

    from pipetrain_lm import chat_data, chat_records, chat_template, stored_chats

    is_stored_run = not LanguageModelRule.CHAT_FORMATS.applies()
    split_by = list(chat_records.strings_in(dict(run.pipeline.get("split", {}))))
    format_class = stored_chats.StoredFormat if is_stored_run else chat_records.ChatFormat
    is_pretrained = all(
        table["use"] == "lm.pretrained" for table in run.pipeline["models"].values()
    )
    options = chat_data.Options(
        form=format_class(keys or {}, roles or {}, ignore or (), split_by, multiline),
        tokenizer=str(source),
        model=_tokenizer_source(run, None, None) if is_pretrained else None,
        template=template,
        date=stored_chats.first_day(run) if is_stored_run else chat_template.DATE,
        max_length=max_length,
        truncate=truncate,
        trust_template=trust_template,
        skip_faulty=skip_faulty,
        encoding=encoding,
    )
    given = {"train": path, "valid": valid, "test": test}
    files = {
        split: [paths] if isinstance(paths, Path) else paths
        for split, paths in given.items()
        if paths
    }
    return chat_data.load(files, options)


def _tokenizer_source(run: RunView, name: str | None, folder: Path | None) -> str | None:
    if name is not None and folder is not None:
        raise InputError("set it or `tokenizer_folder`, but not both", option="tokenizer")
    models = (table for table in run.pipeline["models"].values() if table["use"] == "lm.pretrained")
    source = (
        name or folder or next((table.get("name") or table.get("folder") for table in models), None)
    )
    return None if source is None else str(source)


def gpt(
    data: DataInfo,
    *,
    layers: Annotated[int, Field(gt=0, le=256)] = 4,
    width: Annotated[int, Field(gt=0, le=16_384)] = 128,
    heads: Count = 4,
    dropout: BelowOne = 0.0,
) -> nn.Module:
    """A small transformer, with rotary positions, normalised queries and keys, and squared ReLU."""
    if width % (2 * heads):
        raise InputError(
            f"`width` is {width}, and must be a multiple of twice the number of heads",
            option="heads",
        )
    check_widths([width, width], times=12 * layers, option="width")

    from pipetrain_lm.preprocess import tokens_of
    from pipetrain_lm.transformer import GPT

    return GPT(tokens_of(data), layers, width, heads, dropout)


def pretrained(
    run: RunView,
    *,
    name: str | None = None,
    folder: Path | None = None,
    lora: bool | Count | Lora = False,
    pack: bool = True,
    activation_checkpointing: bool = False,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> nn.Module:
    """A causal language model from the Hugging Face hub, by `name`, or from a `folder`.

    Args:
        lora: Trains only small adapters. It is true, their rank, or a table of `rank` (8), `alpha`
            (twice the rank), `dropout` (none) and `targets` (every linear layer).
        pack: Whether a batch's chats are put end to end, instead of being padded.
        activation_checkpointing: Saves memory, and takes about a third longer.
        dtype: The type of the frozen weights. "bfloat16" needs `lora`.
    """
    if (name is None) == (folder is None):
        raise InputError("set either `name`, for a model on the hub, or `folder`")
    if folder is not None and not folder.is_dir():
        raise InputError(f"{folder} is not a folder", option="folder")
    if dtype != "float32" and lora is False:
        raise InputError(
            "small updates would be rounded away, so this type needs `lora`", option="dtype"
        )
    adapters: Lora = lora if isinstance(lora, dict) else {} if lora is True else {"rank": lora}

    from pipetrain_lm.causal_model import build

    source, chosen = str(name or folder), None if lora is False else adapters
    return build(run, source, chosen, pack, activation_checkpointing, dtype)


def samples(
    run: RunView,
    *,
    prompts: Annotated[list[str], Field(min_length=1)] | None = None,
    max_tokens: Count = 200,
    temperature: NonNegative = 0.8,
    every: Span = Span("1 epoch"),
    model: ModelName = "main",
) -> Reporter:
    """Writes what the model makes of each prompt to the run's texts/, which the dashboard shows.

    Args:
        prompts: By default a text starts from a line break, and a chat from the first one's
            question.
        temperature: With 0, the likeliest token is always taken.
    """
    from pipetrain_lm.sample_texts import SampleTexts

    return SampleTexts(run, run.models[model], prompts, max_tokens, temperature, every)


def task(data: DataInfo) -> Task:
    """Next-token prediction at each trained position. The plugin's data brings this task."""
    from pipetrain_lm.next_token import NextToken
    from pipetrain_lm.preprocess import tokens_of

    return NextToken(tokens_of(data).vocabulary)


@pipetrain.hookimpl
def pipetrain_data() -> pipetrain.Factories[Data]:
    return {"text": text, "chats": chats}


@pipetrain.hookimpl
def pipetrain_preprocessors() -> dict[str, str]:
    return {"lm_tokens": "pipetrain_lm.preprocess:Tokens"}


@pipetrain.hookimpl
def pipetrain_tasks() -> pipetrain.Factories[Task]:
    return {"next_token": task}


@pipetrain.hookimpl
def pipetrain_models() -> pipetrain.Factories[nn.Module]:
    return {"gpt": gpt, "pretrained": pretrained}


@pipetrain.hookimpl
def pipetrain_reporters() -> pipetrain.Factories[Reporter]:
    return {"samples": samples}


@pipetrain.hookimpl
def pipetrain_commands() -> dict[str, Callable[..., Any]]:
    return {"generate": generate, "save-pretrained": save_pretrained}


@pipetrain.hookimpl
def pipetrain_starters() -> pipetrain.Factories[dict[str, Any] | None]:
    return {"text": starters.text, "chats": starters.chats}
