"""A text's folder may hold the runs and the cache too."""

from pathlib import Path

import pytest
from pipeline_kit import in_empty_folder, write  # noqa: F401
from pipetrain_lm.token_cache import tokenize_files
from pipetrain_lm.vocabularies import Characters
from record_kit import command

import pipetrain

TEXT = "the quick brown fox jumps over the lazy dog\n" * 80


@pytest.mark.slow
def test_generated_samples_are_not_read_as_training_text(capsys):
    write("book.txt", TEXT)
    command(capsys, "init", "--data", ".")
    small = {"model.layers": 1, "model.width": 32, "run.length": "2 steps", "data.context": 8}
    small |= {"reporters.samples.every": "1 step", "reporters.samples.max_tokens": 4}
    small |= {"data.cache": "cache", "data.pattern": "*"}
    pipetrain.train("pipeline.toml", out="runs/a", overrides=small, until="1 step")
    assert any(Path("runs/a").rglob("*.txt"))
    assert pipetrain.resume("runs/a").status == "finished"
    assert "for lm.text" in command(capsys, "init", "other", "--data", ".")


@pytest.mark.slow
def test_inits_pipeline_passes_a_dry_run(capsys):
    write("book.txt", TEXT)
    command(capsys, "init", "--data", "book.txt")
    small = ["model.layers=1", "model.width=32", "data.context=8", "data.cache=cache"]
    flags = [flag for override in small for flag in ("--set", override)]
    assert "fail" not in command(capsys, "run", "pipeline.toml", "--dry-run", *flags)


@pytest.mark.parametrize("pattern", ["*.tokens", "*.json"])
def test_a_damaged_token_cache_is_rebuilt(pattern):
    def read():
        corpus = tokenize_files([Path("book.txt")], Characters(), "utf-8", Path("cache"))
        return "".join(corpus.characters[token] for token in corpus.tokens)

    write("book.txt", TEXT)
    assert read() == TEXT
    (file,) = Path("cache").rglob(pattern)
    content = bytearray(file.read_bytes())
    content[-6] ^= 1
    file.write_bytes(content)
    assert read() == TEXT
