"""`generate` and `save-pretrained`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import pipetrain
from pipetrain import InputError
from pipetrain.toolkit import OutputGuard, atomic_files, escape_controls

_Run = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
_Checkpoint = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="last, or a name or path [default: best, if there is one]."),
]
_Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the pipeline."),
]
_Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def generate(
    folder: _Run,
    prompt: Annotated[
        str, typer.Option(metavar="TEXT", help="A text to continue, or a question.")
    ] = "",
    max_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most to write.")] = 256,
    temperature: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1000,
            metavar="T",
            help="0 takes the likeliest token [default: 0 for chats, else 0.8].",
        ),
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Draw from the K likeliest tokens.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Of the random draws.")
    ] = 0,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A chat's system message.")
    ] = None,
    checkpoint: _Checkpoint = None,
    overrides: _Set = None,
    as_json: _Json = False,
) -> None:
    """Have a trained language model continue a text, or answer a question."""
    import torch

    from pipetrain_lm.sampling import Generation

    model = _load_model(folder, checkpoint, overrides)
    if torch.cuda.is_available() and pipetrain.open_run(folder).attributes["device"].startswith(
        "cuda"
    ):
        model.cuda()
    if model.tokens.is_chat and not prompt:
        raise InputError("the model was trained on chats; ask it something, with --prompt")
    if temperature is None:
        temperature = 0.0 if model.tokens.is_chat else 0.8
    generation = Generation(
        model, model.tokens, prompt, max_tokens, temperature, seed, top_k, system
    )
    if as_json:
        text = "".join(generation)
        typer.echo(json.dumps({"prompt": prompt, "text": text, "stopped": generation.stopped}))
        return
    pending = "" if model.tokens.is_chat else prompt
    for piece in generation:
        # A model may write anything, and a terminal would obey its control characters.
        shown = escape_controls(pending + piece) if sys.stdout.isatty() else pending + piece
        print(shown, end="", flush=True)
        pending = ""
    print()
    if model.tokens.is_chat and not generation.stopped:
        typer.echo(f"It was cut off after {max_tokens:,} tokens; see --max-tokens.", err=True)


def save_pretrained(
    folder: _Run,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="[default: RUN/adapter or RUN/pretrained]")
    ] = None,
    merged: Annotated[
        bool, typer.Option("--merged", help="Fold LoRA's adapters into the model.")
    ] = False,
    checkpoint: _Checkpoint = None,
    overrides: _Set = None,
    as_json: _Json = False,
) -> None:
    """Write a tuned model and its tokenizer as a folder that transformers or peft loads."""
    from pipetrain_lm import saving
    from pipetrain_lm.causal_model import CausalModel

    trained = _load_model(folder, checkpoint, overrides)
    if not isinstance(trained, CausalModel):
        raise InputError(
            'only the model "lm.pretrained" can be saved in that format; use pipetrain export'
        )
    model = trained.model
    has_adapters = hasattr(model, "merge_and_unload")
    is_adapter = has_adapters and not merged
    # Outside the default folder, only files that this command wrote are replaced.
    guard = None if out is None else OutputGuard(out, folder.expanduser())
    out = guard.out if guard else folder / ("adapter" if is_adapter else "pretrained")
    # transformers loads an adapter in preference to a whole model beside it.
    if (out / ("config.json" if is_adapter else "adapter_config.json")).exists():
        raise InputError(
            f"--out {out} holds {'a whole model' if is_adapter else 'an adapter'}; choose another"
        )
    if out.resolve() == Path(model.config.name_or_path).resolve():
        raise InputError(
            f"--out {out} would overwrite the model that the run needs; choose another"
        )
    try:
        if guard is None:
            out.mkdir(parents=True, exist_ok=True)
        with guard.folder() if guard else atomic_files(out) as scratch:
            difference = saving.save(trained, scratch, merged)
    except OSError as error:
        raise InputError(f"{out} cannot be written: {error.strerror}") from error
    loader = "peft.AutoPeftModelForCausalLM" if is_adapter else "transformers.AutoModelForCausalLM"
    result = {"path": str(out), "adapter": is_adapter, "difference": difference}
    message = (
        f"Wrote {out}, which {loader} loads. Its logits differ from the run's by {difference:.2g} "
        "of the largest."
    )
    if is_adapter and trained.rows is not None:
        learnt = " ".join(
            trained.tokens.vocabulary.decode([token]) for token in trained.rows.tokens
        )
        message += f" It has embeddings for {learnt}; for a server that takes none, use --merged."
    typer.echo(json.dumps(result) if as_json else escape_controls(message))


def _load_model(folder: Path, checkpoint: str | None, overrides: list[str] | None) -> Any:
    from pipetrain_lm.preprocess import Tokens

    model = pipetrain.load_model(folder, checkpoint=checkpoint, overrides=overrides)
    if not isinstance(getattr(model, "tokens", None), Tokens):
        raise InputError(
            f'{folder} is not a run of "lm.gpt" or "lm.pretrained". A model of your own needs the '
            "attribute tokens = data.preprocess"
        )
    return model
