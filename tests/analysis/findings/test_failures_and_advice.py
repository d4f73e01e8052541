"""Runs of which "Nothing looks wrong" must not be said, and advice that fits their settings."""

import numpy as np
import pytest
import torch
from dashboard_kit import saved_in
from record_kit import STEP, STEPS, as_json, command, healthy_loss, made_up, save, with_tables
from torch import nn
from training_kit import points, small

import pipetrain
from pipetrain.analysis.findings import find
from pipetrain.records.record import Record, joined, make_rows

RNG = np.random.default_rng(0)
FLAT = {"loss": RNG.normal(2.3, 0.01, STEPS), "valid_loss": 2.3}


def scored(task, metric, train, valid, classes=10, **changes):
    """A finished run of this task, with one metric in place of the accuracy."""
    record = made_up(**changes)
    record.attributes |= {
        "task": {"use": task, "description": task, "assumed": []},
        "data": {"classes": list(map(str, range(classes)))},
        "directions": {metric: True},
    }
    for split, values in (("train", train), ("valid", valid)):
        rows = record.tables[f"summary/{split}"]
        columns = {name: rows[name] for name in ("step", "epoch", "size", "loss", "time")}
        record.tables[f"summary/{split}"] = make_rows(columns | {metric: values})
    rows = record.tables["train"]
    record.tables["train"] = joined(
        [rows[[name for name in rows.dtype.names if name != "accuracy"]]]
    )
    return record


def kinds(record):
    return [finding.kind for finding in find(record)]


def event(kind, step=1, **detail):
    return {"step": step, "time": 1.0, "kind": kind, "detail": detail}


def learning_findings(capsys, run):
    (shown,) = as_json(capsys, "show", run.folder)["runs"]
    return {finding["kind"]: finding for finding in shown["findings"] if finding["kind"] != "stall"}


def test_weights_that_a_finite_loss_ruined_are_a_finding(tmp_path, capsys):
    def loss(output, target):
        return nn.functional.cross_entropy(output, target) + (output * 0).sum().sqrt()

    with pytest.raises(pipetrain.RunFailed):
        pipetrain.train(small(loss=loss, run={"length": "1 step"}), out=tmp_path / "run")
    text = command(capsys, "show", tmp_path / "run")
    assert "Nothing looks wrong" not in text
    assert "valid.loss was nan at step 1" in text
    assert "The run failed" in text


@pytest.mark.parametrize(("status", "kind"), [("failed", "failure"), ("killed", "killed")])
@pytest.mark.parametrize("steps", [0, STEPS])
def test_a_run_that_died_says_so_however_well_it_was_going(status, kind, steps):
    record = made_up().rewound({"train": steps}, steps)
    record.attributes["status"] = status
    assert "starts again" in find(record)[0].advice
    record.events.append(event("checkpoint", 300, path="checkpoints/step-00000300.pt"))
    (finding,) = find(record)
    assert (finding.kind, finding.step) == (kind, steps)
    assert "continues from step 300" in finding.advice


@pytest.mark.slow
def test_the_report_passes_the_same_verdicts(tmp_path, capsys):
    folders = save(tmp_path / "a", Record(), "failed"), save(tmp_path / "b", Record(), "paused")
    command(capsys, "report", *folders, "--out", tmp_path / "report.html")
    page = saved_in(tmp_path / "report.html")["runs"]
    assert page["a"]["findings"][0]["title"] == "The run failed"
    assert [details["verdict"] for details in page.values()] == [None, None]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize(("name", "kind"), [("loss", "non_finite"), ("auroc", "undefined")])
def test_any_score_that_is_not_finite_is_a_finding(split, name, kind, bad):
    record = made_up()
    record.attributes["directions"]["auroc"] = True
    values = {"step": [500, 1000], "size": 640, "loss": 0.3, "auroc": 0.9, name: [0.9, bad]}
    record.tables[f"summary/{split}"] = make_rows(values)
    (finding,) = find(record)
    assert (finding.kind, finding.evidence) == (kind, f"{split}.{name} was {bad} at step 1000.")


def test_a_column_that_is_published_now_and_then_is_no_undefined_score():
    record = made_up()
    columns = {
        "step": [500, 1000],
        "size": 64,
        "loss": 0.3,
        "rare": [1, np.nan],
        "grad_norm": np.inf,
    }
    record.tables["summary/train"] = make_rows(columns)
    assert find(record) == []


CHANCES = [
    ("classification", "accuracy", 0.1),
    ("classification", "auroc", 0.5),
    ("tokens", "accuracy", 0.1),
    ("segmentation", "iou", 0.06),
    ("segmentation", "dice", 0.1),
    ("multilabel", "auroc", 0.5),
    ("multilabel", "accuracy", 0.5),
    ("regression", "r2", 0.0),
    ("image_to_image", "r2", -0.2),
]


@pytest.mark.parametrize(("task", "metric", "chance"), CHANCES)
def test_each_task_has_its_own_chance(task, metric, chance):
    rising = np.linspace(chance, 0.9, 10)
    assert kinds(scored(task, metric, rising, rising)) == []
    assert kinds(scored(task, metric, chance, chance)) in (["chance"], ["mismatch"])
    falling = np.where(np.arange(10) < 6, 0.85, chance)
    assert kinds(scored(task, metric, falling, falling)) == ["collapse"]


def test_a_plugins_task_has_no_known_chance():
    assert kinds(scored("detection.boxes", "iou", 0.1, 0.1)) == []


def test_a_modest_overlap_with_one_rare_class_is_learning():
    assert kinds(scored("segmentation", "iou", 0.35, 0.35, classes=2)) == []


def test_a_small_gain_among_many_classes_is_learning():
    assert kinds(scored("tokens", "accuracy", 0.04, 0.04, classes=1000)) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_few_validation_samples_do_not_make_a_collapse(seed):
    valid = np.random.default_rng(seed).binomial(12, 0.8, 10) / 12
    record = scored("classification", "accuracy", 0.8, valid, classes=2)
    record.tables["summary/valid"]["size"] = 12
    assert "collapse" not in kinds(record)


def test_a_short_closing_pass_is_not_taken_for_the_models_score():
    record = scored("classification", "accuracy", [0.8] * 9 + [0.5], 0, classes=2)
    record.tables["summary/train"]["size"][-1] = 4
    record.tables["summary/valid"] = record.tables["summary/valid"][:0]
    assert kinds(record) == []


def test_chance_with_uneven_classes_is_the_most_common_ones_share():
    record = scored("classification", "accuracy", 0.95, 0.95, classes=2)
    assert kinds(record) == []
    record.events.append(event("audit", class_counts={"0": 950, "1": 50}))
    (finding,) = find(record)
    assert "most common class scores about 0.95" in finding.evidence
    assert kinds(with_tables(record, "[loader]\nbalance = true")) == []


def test_a_model_that_only_memorises_is_told_from_one_that_learns_nothing():
    (finding,) = find(scored("classification", "accuracy", 1.0, 0.1, valid_loss=2.3))
    assert "does not generalise" in finding.advice


def test_a_loss_too_low_for_its_mistakes_is_a_mismatch():
    record = scored("segmentation", "accuracy", 0.75, 0.75, valid_loss=0.01)
    assert kinds(record) == []
    assert kinds(with_tables(record, "[losses.main]\nuse = 'cross_entropy'")) == ["mismatch"]


def test_a_falling_loss_beside_a_still_accuracy_is_a_mismatch_whatever_the_classes():
    record = made_up(accuracy=0.02)
    record.tables["summary/valid"]["accuracy"] = 0.02
    assert kinds(record) == ["mismatch"]


def test_a_real_loss_that_reads_the_outputs_otherwise_is_a_mismatch(tmp_path, capsys):
    def shifted(output, target):
        return nn.functional.cross_entropy(output.roll(1, 1), target)

    data = {"train": points(400), "valid": points(200, seed=1)}
    pipeline = small(
        data=data, loss=shifted, run={"length": "4 epochs"}, task={"outputs": "logits"}
    )
    run = pipetrain.train(pipeline, out=tmp_path / "run", overrides={"optimizer.lr": 0.3})
    assert "mismatch" in learning_findings(capsys, run)


def test_a_peak_inside_one_epoch_is_a_collapse_and_no_higher_rate_is_offered():
    has_learned = (STEP > 20) & (STEP < 60)
    record = made_up(
        lr=1.0,
        loss=np.where(has_learned, 1.3, FLAT["loss"]),
        accuracy=np.where(has_learned, 0.65, 0.1),
        valid_loss=2.3,
    )
    record.attributes["data"] = {"task": "classification", "classes": list("0123456789")}
    record.tables["summary/valid"]["accuracy"] = 0.1
    record.tables["summary/train"] = record.tables["summary/valid"]
    (finding,) = find(record)
    assert finding.title == "The model learned, and then collapsed"
    assert "train.accuracy reached 0.65" in finding.evidence
    assert finding.advice.startswith("Lower optimizer.lr (now 1.0)")


def test_a_collapse_shows_in_the_loss_where_there_is_no_score():
    loss = np.interp(STEP, [1, 300, 500, 520], [1, 0.55, 0.55, 1]) + RNG.normal(0, 0.02, STEPS)
    assert kinds(made_up(loss=loss, valid_loss=1)) == ["collapse"]


def test_a_validation_loss_that_ends_above_the_start_is_a_finding():
    assert kinds(made_up(valid_loss=[1, 0.7, 0.5, 0.4, 0.4, 0.4, 0.4, 0.3, 0.3, 9])) == [
        "worsening"
    ]


def test_an_average_with_no_warmup_lags_on_a_short_run_and_its_advice_fixes_that(tmp_path, capsys):
    pipeline = small(run={"length": "15 epochs"}, schedule={"use": "ema", "warmup": False})
    run = pipetrain.train(pipeline, out=tmp_path / "default")
    finding = learning_findings(capsys, run)["lagging_average"]
    assert f"{torch.tensor(0.999).pow(104):.0%} of the average" in finding["evidence"]
    assert finding["advice"].endswith("schedule.decay (now 0.999) to 0.905.")
    for key, value in {"schedule.warmup": True, "schedule.decay": 0.905}.items():
        fixed = pipetrain.train(pipeline, out=tmp_path / key, overrides={key: value})
        assert learning_findings(capsys, fixed) == {}
        assert fixed.summary["valid"].loss.iloc[-1] < run.summary["valid"].loss.iloc[-1] * 0.7


RISES = {"loss": np.where(STEP > 300, 9, healthy_loss())}
OVERFITS = {"valid_loss": [1, 0.7, 0.5, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9]}
ADVICE = [
    (RISES, "", "add a warmup schedule or set run.clip_norm", "best"),
    (RISES, "[run]\nclip_norm = 5.0", "lower run.clip_norm (now 5.0)", "set run.clip_norm"),
    (RISES, "[schedules.main]\nuse = 'one_cycle'", "Lower optimizer.lr (now 0.001)", "warmup"),
    (RISES, "[run]\nprecision = 'fp16'", "bf16", "best"),
    (FLAT | {"lr": 1.0}, "", "ten times lower", "higher"),
    (FLAT | {"lr": 1e-7}, "", "ten times higher", "lower"),
    (OVERFITS, "", "early_stop", "best"),
    (OVERFITS, "[schedules.main]\nuse = 'early_stop'", "more data", "early_stop"),
    ({"t_data": 0.008}, "[loader]\nworkers = 2", "loader.workers (now 2)", "augment"),
    ({"t_batch": np.where(STEP == 450, 2, 0.01)}, "", "other jobs", "compile"),
]


@pytest.mark.parametrize(("changes", "settings", "said", "unsaid"), ADVICE)
def test_advice_fits_the_runs_settings(changes, settings, said, unsaid):
    (finding,) = find(with_tables(made_up(**changes), settings))
    assert said in finding.advice
    assert unsaid not in finding.advice


def test_a_rate_that_a_schedule_raised_is_blamed_and_not_the_optimizers():
    record = made_up(**RISES)
    record.tables["train"]["lr"][300:] = 10
    assert "raised from 0.001 to 10 by step 301" in find(record)[0].advice


@pytest.mark.parametrize(
    ("every", "reason", "said", "unsaid"),
    [
        ("never", "summary", "run.validate_every (now 1 step)", "checkpoint.every"),
        ("2 steps", "interval", "savers.checkpoint.every (now 2 steps)", "validate_every"),
    ],
)
def test_advice_on_saving_names_what_caused_the_saves(every, reason, said, unsaid):
    saver = f"[savers.checkpoint]\nuse = 'checkpoint'\nevery = '{every}'"
    record = with_tables(made_up(), f"[run]\nvalidate_every = '1 step'\n{saver}")
    record.events += [event("checkpoint", reason=reason, seconds=5)] * 3
    (finding,) = find(record)
    assert said in finding.advice
    assert unsaid not in finding.advice


@pytest.mark.parametrize("background", ["true", "false"])
def test_a_link_is_no_save_and_only_a_saver_that_waits_is_told_not_to(background):
    saver = f"[savers.checkpoint]\nuse = 'checkpoint'\nbackground = {background}"
    record = with_tables(made_up(), saver)
    link = event("checkpoint", reason="summary", seconds=0, link_to="checkpoints/best.pt")
    record.events += [event("checkpoint", reason="summary", seconds=5), link] * 3
    (finding,) = find(record)
    assert finding.evidence.startswith("3 checkpoints took")
    assert ("savers.checkpoint.background = true" in finding.advice) == (background == "false")


def test_keeping_no_best_ends_the_saves_that_new_bests_cause(tmp_path):
    savers = {"checkpoint": {"every": "never", "monitor": []}}
    run = pipetrain.train(
        small(run={"validate_every": "1 step"}, savers=savers), out=tmp_path / "a"
    )
    saves = run.events.detail[run.events.kind == "checkpoint"]
    assert [save["reason"] for save in saves if "copy_of" not in save] == ["end"]
