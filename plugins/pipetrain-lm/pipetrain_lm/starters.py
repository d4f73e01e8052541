"""What `pipetrain init` writes for text and for chats. A docstring becomes the file's header."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipetrain.toolkit import walk_data


def text(path: Path | None, target: str | None) -> dict[str, Any] | None:
    """Trains a small language model on a .txt or .md file, or on a folder of nothing else.

    Afterwards, `pipetrain generate RUN --prompt TEXT` has it write.
    """
    if path is not None and not _is_text(path):
        return None
    return {
        "run": {"length": "1e6 tokens", "validate_every": "2.5e5 tokens"},
        "data": {"use": "lm.text", "path": path or Path("text.txt"), "context": 128},
        "loader": {"batch_size": 16},
        "model": {"use": "lm.gpt"},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "muon", "lr": 0.008, "weight_decay": 0.1},
        "schedule": {"use": "linear"},
        "reporters": {"samples": {"use": "lm.samples", "every": "2.5e5 tokens"}},
    }


def chats(
    path: Path | None, target: str | None, options: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Tunes a small chat model with LoRA, on chats or prompts in JSON, Parquet or CSV files.

    It fetches the model once. Afterwards, `pipetrain generate RUN --prompt TEXT` asks it.
    """
    data: dict[str, Any] = {"use": "lm.chats", "path": Path("chats.jsonl"), **options}
    split: dict[str, Any] = {"valid": 0.1}
    if path is not None:
        from pipetrain_lm.chat_survey import survey

        if target is not None and path.suffix.lower() not in (".jsonl", ".ndjson"):
            return None
        if (found := survey(path, options)) is None:
            return None
        data, split = data | found.data, found.split
    model = {"use": "lm.pretrained", "name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": 8}
    return {
        "priority": 1,  # Over a table, which would need a --target.
        "run": {"length": "3 epochs", "clip_norm": 1.0},
        "data": data,
        **({"split": split} if split else {}),
        "loader": {"batch_size": 4},
        "model": model,
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adamw", "lr": 0.0002},
        "schedule": {"use": "one_cycle"},
        "reporters": {"samples": {"use": "lm.samples", "max_tokens": 60}},
    }


def _is_text(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".txt", ".md")
    files = walk_data(path)
    first = next(files, None)
    return first is not None and _is_text(first) and all(map(_is_text, files))
