"""What `pipetrain init` writes for text and for chats. A docstring becomes the file's header."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.toolkit import starter_split, walk_data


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


def chats(path: Path | None, target: str | None) -> dict[str, Any] | None:
    """Tunes a small chat model with LoRA, on a .jsonl file that has a chat on each line.

    It fetches the model once. Afterwards, `pipetrain generate RUN --prompt TEXT` asks it.
    """
    if path is not None and path.suffix.lower() not in (".jsonl", ".ndjson"):
        return None
    model = {"use": "lm.pretrained", "name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora": 8}
    return {
        "run": {"length": "3 epochs", "clip_norm": 1.0},
        "data": {"use": "lm.chats", "path": path or Path("chats.jsonl")},
        "split": {"valid": 0.1} | ({} if path is None else starter_split(_fields(path))),
        "loader": {"batch_size": 4},
        "model": model,
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adamw", "lr": 0.0002},
        "schedule": {"use": "one_cycle"},
        "reporters": {"samples": {"use": "lm.samples", "max_tokens": 60}},
    }


def _fields(path: Path) -> dict[str, list[Any]]:
    """The run names the lines that cannot be read."""
    from pipetrain_lm import chat_lines, text_files

    found = []
    for line in text_files.read(path, "utf-8", by_line=True):
        with suppress(chat_lines.BadChat):
            stated = chat_lines.parse(line).fields.items()
            found.append({key: it for key, it in stated if isinstance(it, str | int | float)})
    names = dict.fromkeys(name for each in found for name in each)
    return {name: [each.get(name) for each in found] for name in names}


def _is_text(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in (".txt", ".md")
    files = walk_data(path)
    first = next(files, None)
    return first is not None and _is_text(first) and all(map(_is_text, files))
