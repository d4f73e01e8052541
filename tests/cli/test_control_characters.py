"""A name in a user's file never steers the terminal, and a pipe gets data as it is."""

import csv
import io
import sys
import unicodedata

import pytest
from pipeline_kit import in_empty_folder, write  # noqa: F401

from pipetrain.cli import main
from pipetrain.toolkit import escape_controls

RETITLE = "\x1b]0;x\x07\x9b2J"
PIPELINE = """
    run.length = "2 steps"
    data = { use = "table", path = "t.csv", target = "y" }
    split = { valid = 0.25, test = 0.25 }
    model.use = "mlp"
    loss.use = "cross_entropy"
    optimizer.use = "adamw"
    """


def test_every_control_is_spelt_out_and_all_other_text_stays():
    controls = {chr(code) for code in range(0x3000) if unicodedata.category(chr(code)) == "Cc"}
    assert not set(escape_controls("".join(controls))) & (controls - {"\t", "\n"})
    assert escape_controls("a\x1b[2J\rb\u202ec") == r"a\x1b[2J\rb\u202ec"
    ordinary = "C:\\data\tnaïve\u00a0猫 \U0001f469\u200d\U0001f52c\n"
    assert escape_controls(ordinary) == ordinary


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name for a folder")
def test_no_command_prints_a_control_character_of_the_data(capsys, monkeypatch):
    def printed(*words):
        with pytest.raises(SystemExit):
            main(words)
        return "".join(capsys.readouterr())

    rows = [f"{row},{RETITLE}{row % 3},same,{RETITLE * (row % 2)}k\n" for row in range(40)]
    write("t.csv", f"x,a{RETITLE},b{RETITLE},y\n" + "".join(rows))
    write("p.toml", PIPELINE)
    run = f"run{RETITLE}"
    said = printed("run", "p.toml", "--out", run)
    assert r"\x1b]0;x\x07" in said
    assert RETITLE not in said
    piped = csv.DictReader(io.StringIO(printed("predict", run, "t.csv")))
    assert f"{RETITLE}k" in "".join(piped.fieldnames)

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for words in [
        ("run", "p.toml", "--out", run),
        ("run", "p.toml", "--dry-run"),
        ("check", f"p{RETITLE}.toml"),
        ("init", f"new{RETITLE}", "--data", "t.csv", "--target", "y"),
        ("init", "other", "--data", "t.csv", "--target", "z"),
        ("resume", run),
        ("evaluate", run),
        ("predict", run, "t.csv"),
        ("predict", run, "t.csv", "--out", f"{RETITLE}.csv"),
        ("export", run, "--out", f"{RETITLE}.safetensors"),
        ("records", run, "--table", "samples/valid"),
        ("replay", run, "--step", "1"),
        ("errors", run),
        ("show", run),
        ("tag", run, "--remove", "absent"),
    ]:
        shown = printed(*words)
        assert shown, words
        assert "Usage:" not in shown, words
        assert not set(shown) & {"\x07", "\x9b"}, words
