import csv
import io
import json
import re
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from pipetrain_huggingface import text
from typer.testing import CliRunner

import pipetrain
import pipetrain.testing
from pipetrain.cli import app

PIPELINE = Path(__file__).parents[1] / "pipelines" / "tickets.toml"
TICKETS = pd.read_csv(PIPELINE.with_suffix(".csv"))
TEAMS = ["billing", "delivery", "fault"]
NEW = ["Why did you take my money twice?", "Where is my package?", "The heater is broken."]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A one-layer BERT with dropout, which knows the tickets' words."""
    folder = tmp_path_factory.mktemp("tiny")
    words = sorted(set(re.findall(r"\w+", " ".join(TICKETS.message).lower())))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=32,
        initializer_range=0.2,
    )
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def pipeline(tiny, length="12 steps", **data):
    """The shipped pipeline, on the tiny model at a constant learning rate."""
    tables = tomllib.loads(PIPELINE.read_text())
    del tables["schedule"], tables["data"]["pretrained"]
    tables["run"] = {"length": length, "device": "cpu"}
    tables["optimizer"]["lr"] = 1e-2
    tables["data"] |= {"path": str(PIPELINE.with_suffix(".csv")), "pretrained_folder": str(tiny)}
    tables["data"] |= data
    return tables


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def predictions(run, messages, *options):
    path = run.folder.parent / "new.csv"
    pd.DataFrame({"Message": messages}).to_csv(path, index=False)
    return list(csv.DictReader(io.StringIO(command("predict", run.folder, path, *options))))


def saved(run):
    folder = run.folder / "pretrained"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.slow
def test_the_plugin_passes_the_test_kit(tiny):
    pipetrain.testing.check_plugin("huggingface", pipeline(tiny))


@pytest.mark.slow
def test_a_gpu_run_downloads_no_kernels_and_adds_no_sync(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("it went online"))
    pipetrain.testing.check_device(pipeline(tiny), allow_syncs=True)
    with pipetrain.testing.simulated_gpu(allow_syncs=True) as syncs:
        pipetrain.train(
            pipeline(tiny, "3 steps"), out=tmp_path / "run", overrides={"run.device": "cuda"}
        )
    # transformers itself looks at each batch's attention mask.
    assert all(place.startswith(transformers.__path__[0]) for place in syncs)


def test_a_batch_is_padded_to_its_longest_text_and_truncated_at_the_models_limit(tiny, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text(f"Title\n\nq;a;y\nthe fan;hot;NA\nfan;;EU\n;;EU\n{'fan ' * 99};hot;EU\nfan;;\n")
    data = text(path=path, text="q", target="y", pretrained_folder=tiny)
    batch = data.train.get_batch(torch.tensor([0, 1]))
    assert batch.input["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0]]
    assert [data.classes[number] for number in batch.target] == ["NA", "EU"]
    assert data.train.get_batch(torch.tensor([2])).input["input_ids"].shape == (1, 32)
    assert 't.csv: rows with no text or no "y" are left out: 2 of 5, from row 6.' in data.notes
    pairs = text(path=path, text=("q", "a"), target="y", pretrained_folder=tiny).train
    assert pairs.get_batch(torch.tensor([0])).input["token_type_ids"].tolist() == [
        [0, 0, 0, 0, 1, 1]
    ]


def test_multiline_settles_a_cell_whose_lines_look_like_rows_also_in_new_rows(tiny, tmp_path):
    path = tmp_path / "t.csv"
    path.write_text('q,y\n"fan,EU\nhot",NA\nthe fan,EU\n')
    options = {"path": path, "text": "q", "target": "y", "pretrained_folder": tiny}
    with pytest.raises(pipetrain.InputError, match="multiline = true"):
        text(**options)
    data = text(**options, multiline=True)
    assert len(data.train) == 2
    assert next(data.preprocess.read(path)).names == ["1", "2"]
    assert next(data.preprocess.read(path, multiline=False)).names == ["1", "2", "3"]


def test_training_equals_a_plain_transformers_loop(tiny, tmp_path):
    tables = pipeline(tiny, "3 steps") | {
        "split": {},
        "savers": {},
        "loader": {"batch_size": 8, "shuffle": False},
    }
    losses = pipetrain.train(tables, out=tmp_path / "run").train.loss.tolist()

    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    optimizer, expected = torch.optim.AdamW(model.train().parameters(), lr=1e-2), []
    for start in (0, 8, 16):
        rows = TICKETS[start : start + 8]
        tokens = tokenizer(rows.message.tolist(), padding=True, return_tensors="pt")
        loss = model(**tokens, labels=torch.tensor(list(map(TEAMS.index, rows.team)))).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_resume_writes_the_same_model(tiny, tmp_path):
    whole = pipetrain.train(pipeline(tiny), out=tmp_path / "whole")
    pipetrain.train(pipeline(tiny, "5 steps"), out=tmp_path / "cut")
    cut = pipetrain.resume(tmp_path / "cut", overrides={"run.length": "12 steps"})
    assert cut.train.loss.tolist() == whole.train.loss.tolist()
    first, second = (run.folder / "pretrained/model.safetensors" for run in (whole, cut))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.slow
def test_the_saved_folder_gives_the_same_predictions(tiny, tmp_path):
    run = pipetrain.train(pipeline(tiny), out=tmp_path / "run")
    classify = transformers.pipeline("text-classification", str(run.folder / "pretrained"))
    for ours, theirs in zip(predictions(run, NEW), classify(NEW), strict=True):
        assert ours["prediction"] == theirs["label"]
        assert float(ours["confidence"]) == pytest.approx(theirs["score"], rel=1e-4)


@pytest.mark.slow
def test_the_readme_leads_to_a_transformers_pipeline(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plugins").mkdir()
    Path("plugins/pipetrain-huggingface").symlink_to(PIPELINE.parents[1])
    readme = (PIPELINE.parents[1] / "README.md").read_text(encoding="utf-8")
    shell, python = re.findall(r"```\w+\n(.*?)```", readme, re.DOTALL)
    train, predict = (line.split()[1:] for line in re.findall(r"(?m)^pipetrain .*", shell))
    local = ["drop=data.pretrained", f"data.pretrained_folder={tiny}", "run.length=2 steps"]
    command(*train, *(f"--set={override}" for override in local))
    assert len(command(*predict).splitlines()) == len(TICKETS) + 1
    exec(python, names := {"transformers": transformers})
    assert names["classify"](NEW[1])[0]["label"] in TEAMS


@pytest.mark.slow
@pytest.mark.parametrize("has_own_monitor", [True, False])
def test_the_best_weights_are_kept_over_a_resume(tiny, tmp_path, has_own_monitor):
    tables = pipeline(tiny, "3 epochs")
    if has_own_monitor:
        tables["savers"]["pretrained"]["monitor"] = "max loss"
    tables["savers"]["checkpoint"] = {"monitor": "max loss"}  # The first epoch is then the best.
    pipetrain.train(tables, out=tmp_path / "run")
    run = pipetrain.resume(tmp_path / "run", overrides={"run.length": "4 epochs"})
    best = torch.load(run.folder / "checkpoints/best.pt", weights_only=True)
    assert best["step"] <= 16
    for key, weights in saved(run)[0].state_dict().items():
        assert weights.equal(best["models"]["main"][f"model.{key}"])


@pytest.mark.slow
def test_a_regression_predicts_in_the_targets_units(tiny, tmp_path):
    hours = TICKETS.team.map({"billing": 1000.5, "delivery": 2000, "fault": 3000})
    TICKETS.assign(team=hours).to_csv(tmp_path / "t.csv", index=False)
    tables = pipeline(tiny, "10 epochs", path=str(tmp_path / "t.csv"), task="regression")
    tables["savers"]["checkpoint"] = {"monitor": "loss"}
    run = pipetrain.train(tables | {"loss": {"use": "mse"}}, out=tmp_path / "run")
    ours = [float(row["prediction"]) for row in predictions(run, TICKETS.message)]
    assert (hours - ours).abs().mean() < 200
    model, tokenizer = saved(run)
    score = model(**tokenizer(TICKETS.message[0], return_tensors="pt")).logits.item()
    assert score == pytest.approx(ours[0], rel=1e-4)


@pytest.mark.slow
def test_an_exported_program_takes_any_length(tiny, tmp_path):
    run = pipetrain.train(pipeline(tiny, "2 steps"), out=tmp_path / "run")
    result = json.loads(command("export", run.folder, "--out", tmp_path / "model.pt2", "--json"))
    assert result["classes"] == TEAMS
    model, tokenizer = saved(run)
    tokens = tokenizer(NEW, padding=True, return_tensors="pt")
    exported = torch.export.load(tmp_path / "model.pt2").module()(*tokens.values())
    torch.testing.assert_close(exported, model(**tokens).logits)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"text": "mesage"}, 'no column "mesage"; did you mean "message"'),
        ({"text": "team"}, "both the target and an input"),
        ({"pretrained": "a/b"}, "set either"),
        ({"pretrained_folder": "nowhere"}, "nowhere is not a folder"),
        ({"pretrained_folder": str(PIPELINE.parent)}, "cannot be loaded"),
        ({"task": "regression"}, 'row 2, column "team": .* is not a number'),
    ],
)
def test_a_mistake_is_named(tiny, tmp_path, data, message):
    with pytest.raises(pipetrain.InputError, match=message):
        pipetrain.train(pipeline(tiny, **data), out=tmp_path / "run")


@pytest.mark.slow
def test_the_real_model_routes_messages_in_words_it_was_not_trained_on(tmp_path):
    """Downloads sentence-transformers/all-MiniLM-L6-v2."""
    run = pipetrain.train(PIPELINE, out=tmp_path / "run", overrides={"run.length": "3 epochs"})
    assert [row["prediction"] for row in predictions(run, NEW)] == TEAMS


@pytest.mark.parametrize("column", ["customer", "opened"])
def test_a_column_that_is_no_input_decides_the_split(tiny, tmp_path, column):
    numbers = pd.Series(range(len(TICKETS))) * 7 % 20
    dates = (pd.Timestamp("2024-01-01") + pd.to_timedelta(numbers, "D")).dt.strftime("%d/%m/%Y")
    values = numbers if column == "customer" else dates
    TICKETS.assign(**{column: values}).to_csv(tmp_path / "d.csv", index=False)
    tables = pipeline(tiny, "1 step", path=str(tmp_path / "d.csv"), date_format="%d/%m/%Y")
    listed = pipetrain.read_runs(pipetrain.train(tables, out=tmp_path / "run"), table="splits")
    train, valid = (
        numbers[listed["index"][listed["split"] == split]] for split in ("train", "valid")
    )
    assert len(valid)
    assert not set(train) & set(valid)
    assert (train.max() < valid.min()) == (column == "opened")


@pytest.mark.slow
@pytest.mark.parametrize(("values", "loss"), [([3, 5, 9], "mse"), ([0.1, 0.5, 0.9], "bce")])
def test_the_loss_decides_that_a_target_holds_numbers(tiny, tmp_path, values, loss):
    rows = TICKETS.assign(team=TICKETS.team.map(dict(zip(TEAMS, values, strict=True))))
    rows[::2].to_csv(tmp_path / "t.csv", index=False)
    rows[1::2].to_csv(tmp_path / "v.csv", index=False)
    tables = pipeline(tiny, "2 steps", path=str(tmp_path / "t.csv"), valid=str(tmp_path / "v.csv"))
    tables |= {"split": {}, "savers": {}, "loss": {"use": loss}, "metrics": {"mae": {"use": "mae"}}}
    if loss == "bce":
        saver = {"savers": {"pretrained": {"use": "huggingface.pretrained"}}}
        with pytest.raises(pipetrain.InputError, match="the model gives logits"):
            pipetrain.train(tables | saver, out=tmp_path / "refused")
    run = pipetrain.train(tables, out=tmp_path / "run")
    ours = [float(row["prediction"]) for row in predictions(run, rows.message[1::2])]
    error = (rows.team[1::2] - ours).abs().mean()
    assert run.summary["valid"]["mae"].iloc[-1] == pytest.approx(error, rel=1e-4)
