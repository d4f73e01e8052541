"""Training a language model from scratch on a text."""

import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import pipetrain_lm
import pytest
import torch
from chat_kit import tiny_chat_model
from photo_kit import output_of
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from pipetrain_lm import text_files, windows
from torch.nn import functional

import pipetrain
from pipetrain import InputError
from pipetrain.testing import check_device, check_hooks, check_reporters, check_resume, check_state

PIPELINE = Path(__file__).parents[1] / "pipelines" / "shakespeare.toml"
TEXT = "".join(f"{number} café tables fill,\n" + "\n" * (number % 3) for number in range(60))


def read(path, split=None, **options):
    run = SimpleNamespace(pipeline={"models": {}, "split": split or {}})
    return pipetrain_lm.text(run, path=path, **{"context": 8, "cache": Path("cache")} | options)


def targets_of(data, split="valid"):
    dataset = getattr(data, split)
    targets = dataset.get_batch(torch.arange(len(dataset)))[1]
    assert (targets >= 0).sum(1).tolist() == dataset.token_counts.tolist()
    return targets[targets >= 0].tolist()


def text_of(data, split="valid"):
    return data.preprocess.vocabulary.decode(targets_of(data, split))


def pipeline(text=TEXT, **tables):
    return {
        "run": {"length": "640 tokens", "device": "cpu"},
        "data": {
            "use": "lm.text",
            "path": str(write("a.txt", text)),
            "context": 16,
            "cache": "cache",
        },
        "loader": {"batch_size": 8},
        "model": {"use": "lm.gpt", "layers": 1, "width": 32, "heads": 2},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "muon", "lr": 0.02},
    } | tables


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TEXT.encode(), {}),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
        (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
    ],
    ids=["utf-8", "windows", "utf-16", "cp1252"],
)
def test_the_last_tenth_is_held_out_whole(content, options):
    Path("a.txt").write_bytes(content)
    data = read(Path("a.txt"), **options)
    assert text_of(data) == TEXT[int(0.9 * len(TEXT)) + 1 :]
    assert data.preprocess.vocabulary.characters == "".join(sorted(set(TEXT)))


def test_splits_come_from_fractions_files_or_folders():
    write("texts/b/2.md", TEXT[600:].replace("\n", "|"))
    write("texts/a.TXT", TEXT[:600].replace("\n", "|"))
    write("texts/picture.png", "x")
    whole = TEXT.replace("\n", "|")
    data = read(Path("texts"), {"valid": 0.25, "test": 2})
    assert text_of(data, "test") == whole[-16:]
    assert text_of(data) == whole[-17 - math.ceil(len(whole) / 4) + 1 : -17]
    assert "picture.png" in data.notes[1]
    assert text_of(read(Path("texts"), valid=write("own.txt", "new Z"))) == "ew Z"
    with pytest.raises(InputError, match="in the train split too"):
        read(Path("texts"), valid=Path("texts/a.TXT"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\nfine\ncaf\xe9", "line 3, is not utf-8"),
        (b"a\0b\0", "is not utf-8"),
        (b"", "has 0 tokens"),
    ],
)
def test_bad_text_is_named(content, message):
    Path("a.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(Path("a.txt"))


def test_tokenising_in_blocks_equals_tokenising_the_whole_text(monkeypatch):
    from transformers import AutoTokenizer

    monkeypatch.setattr(text_files, "_CHARACTERS_PER_BLOCK", 70)
    tokenizer, held_out = (
        AutoTokenizer.from_pretrained(tiny_chat_model(Path("base"))),
        write("b.txt", TEXT),
    )
    data = read(write("a.txt", TEXT), tokenizer_folder=Path("base"), valid=held_out)
    assert targets_of(data) == [*tokenizer(TEXT).input_ids[1:], tokenizer.eos_token_id]
    assert (
        bytes(targets_of(read(Path("a.txt"), tokenizer="bytes", valid=held_out)))
        == TEXT.encode()[1:]
    )


def test_the_text_is_tokenised_once_and_never_copied(monkeypatch):
    first = read(write("a.txt", TEXT * 40))
    with monkeypatch.context() as patch:
        patch.setattr(text_files, "read", None)
        assert read(Path("a.txt")).train.fingerprint == first.train.fingerprint
    copy = pickle.dumps(first)
    assert len(copy) < 2000
    assert text_of(pickle.loads(copy)) == text_of(first)
    assert text_of(read(write("a.txt", TEXT * 40 + "end"))).endswith("end")


@pytest.mark.parametrize("max_windows", [2**20, 5])
def test_training_windows_start_anywhere_and_never_reach_the_held_out_text(
    max_windows, monkeypatch
):
    monkeypatch.setattr(windows, "_MAX_WINDOWS", max_windows)
    train = read(write("a.txt", "".join(map(chr, range(0x100, 0x100 + 100))))).train
    indices = torch.arange(len(train)).repeat(200)
    inputs, targets = train.get_batch(indices, range(len(indices)))
    assert len(train) == min(11, max_windows)
    assert torch.equal(targets, inputs + 1)
    assert set(inputs[:, 0].tolist()) == set(range(90 - 8))


def test_a_model_learns_the_text_and_its_scores_are_exact(capsys):
    samples = {
        "use": "lm.samples",
        "prompts": ["7 ca"],
        "max_tokens": 9,
        "temperature": 0,
        "every": "5000 tokens",
    }
    tables = pipeline(reporters={"samples": samples}, schedule={"use": "linear"})
    tables["run"] |= {"length": "8000 tokens", "validate_every": "3000 tokens"}
    run = pipetrain.train(tables, out="run")
    totals = run.train["tokens"].cumsum()
    assert totals.iloc[-2] < 8000 <= totals.iloc[-1]
    assert list(run.summary["valid"]["step"]) == [
        (totals < count).sum() + 1 for count in (3000, 6000, 8000)
    ]
    assert run.train["lr"].iloc[-1] == pytest.approx(0.02 / len(run.train))

    model, last = pipetrain.load_model("run"), run.summary["valid"].iloc[-1]
    tokens = torch.tensor(model.tokens.vocabulary.encode(TEXT[int(0.9 * len(TEXT)) :]))
    pairs = zip(tokens[:-1].split(16), tokens[1:].split(16), strict=True)
    total = sum(
        functional.cross_entropy(model(inputs[None])[0], targets, reduction="sum").item()
        for inputs, targets in pairs
    )
    assert last["tokens"] == len(tokens) - 1
    assert last["loss"] == pytest.approx(total / last["tokens"], rel=1e-5)
    assert last["perplexity"] == pytest.approx(math.exp(total / last["tokens"]), rel=1e-5)

    shown = output_of(capsys, "show", "run", "--json")["runs"][0]
    assert shown["tokens_per_second"] == pytest.approx(totals.iloc[-1] / run.train["t_batch"].sum())
    assert set(shown["metrics"]) == {
        f"{split}.{metric}" for split in ("train", "valid") for metric in ("loss", "perplexity")
    }
    for sample in output_of(capsys, "replay", "run", "--step", "2", "--json")["samples"]:
        assert len(sample["target"]) == 16
        assert sample["target"] in TEXT
    texts = sorted(Path("run/texts").iterdir())
    assert [int(file.stem[-8:]) for file in texts] == [(totals < 5000).sum() + 1, len(totals)]
    assert texts[-1].read_text(encoding="utf-8") == "7 café tables\n"
    Path("a.txt").unlink()
    arguments = ("generate", "run", "--prompt", "7 ca")
    assert (
        output_of(capsys, *arguments, "--temperature", "0", "--max-tokens", "9")
        == "7 café tables\n"
    )
    drawn = [
        output_of(capsys, *arguments, "--temperature", "2", "--max-tokens", "40", "--seed", seed)
        for seed in (1, 1, 2)
    ]
    assert drawn[0] == drawn[1] != drawn[2]
    status, _, errors = command(capsys, "generate", "run", "--prompt", "Z")
    assert (status, "'Z'" in errors) == (2, True)


def test_a_context_as_long_as_the_vocabulary_keeps_the_classes_last():
    tables = pipeline(split={"valid": 0.5})
    tables["data"] |= {"context": 256, "tokenizer": "bytes"}
    last = pipetrain.train(tables).summary["valid"].iloc[-1]
    assert last["loss"] == pytest.approx(math.log(last["perplexity"]), rel=1e-5)


def test_attention_is_causal():
    pipetrain.train(pipeline(), out="run")
    scores = pipetrain.load_model("run")(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4], [2, 1, 3, 4]]))
    assert torch.equal(scores[0, :2], scores[1, :2])
    assert not torch.allclose(scores[0, 3], scores[1, 3])
    assert not torch.allclose(scores[0, 3], scores[2, 3])


def test_a_warm_start_keeps_each_characters_token_id():
    before = pipetrain.train(pipeline(), out="run").summary["valid"]["loss"].iloc[-1]
    no_learning = {
        "run": {"length": "1 step", "weights": "run"},
        "optimizer": {"use": "sgd", "lr": 0.0},
    }
    tables = pipeline("fill tables " * 9, **no_learning)
    tables["data"]["valid"] = str(write("b.txt", TEXT[int(0.9 * len(TEXT)) :]))
    assert pipetrain.train(tables).summary["valid"]["loss"].iloc[-1] == before
    with pytest.raises(InputError, match="no token for the character"):
        pipetrain.train(pipeline("Q" + TEXT, **no_learning))


@pytest.mark.slow
def test_the_plugin_passes_the_test_kit(tmp_path):
    tables = pipeline("ROMEO:" + TEXT)
    tables["data"] |= {"path": str(tmp_path / "a.txt"), "cache": str(tmp_path / "cache")}
    smaller = {key: tables[key] for key in ("data", "model")} | {"reporters.samples.max_tokens": 3}
    check_hooks("lm")
    for check in (check_state, check_resume, check_reporters, check_device):
        check(PIPELINE, overrides=smaller | {"model.dropout": 0.1})
