"""Sizes that multiply are refused before the work that they would cause."""

import pytest
from pipeline_kit import command, mistake, overlay, with_model, write

from pipetrain.api.reading import reading_as
from pipetrain.pipeline import merge
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.sweep import load as sweep_load
from pipetrain.pipeline.sweep.load import load_sweep
from pipetrain.sweeps.sampling import Sampler


def choices(count):
    return list(range(1, count + 1))


def keys(count, values):
    return "".join(f'"model.k{number}" = {values}\n' for number in range(count))


def swept(settings, values):
    return with_model("**options", f"[sweep]\n{settings}\n[sweep.values]\n{values}")


USES = [f"./net.py:net{number}" for number in range(101)]
TOO_LARGE = {
    "grid": ("", keys(2, choices(1000)), "1,000,000 combinations"),
    "runs": ("seeds = 101", keys(1, choices(1000)), "make 101,000 runs"),
    "folds": (
        "seeds = 30\ntrials = 400\n[split]\nfolds = 10",
        keys(1, "{ low = 0, high = 1 }"),
        "400 trial(s), 30 seed(s) and 10 fold(s) make 120,000 runs",
    ),
    "choices": ("trials = 5", keys(11, choices(1000)), "10,000 choices in all"),
    "components": (
        "trials = 5",
        f'"model.use" = {USES}\n{keys(1, choices(100))}',
        'makes 10,201 choices, and a sweep may have 10,000; shorten "model.use" and "model.k0"',
    ),
    "pipeline": (
        "",
        f'{keys(1, choices(1000))}"model.long" = [{choices(5000)}]',
        "1,001 choices times the pipeline's",
    ),
}


@pytest.mark.parametrize(("settings", "values", "problem"), TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_large_sweep_is_refused_before_a_trial_is_checked(
    settings, values, problem, capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr(sweep_load, "_trials_to_check", None)
    path = swept(settings, values)
    for words in (["check", path], ["sweep", path, "--out=out"]):
        status, _, errors = command(capsys, *words)
        assert status == 2
        assert problem in errors
    assert not (tmp_path / "out").exists()


def test_only_the_runs_that_would_be_trained_count():
    a_range = keys(1, "{ low = 0, high = 1 }")
    halving = 'halving = { first = "1 epoch", factor = 10 }\n[run]\nlength = "100 epochs"'
    assert load_sweep(swept(f"trials = 10000\nseeds = 900\n{halving}", a_range))
    assert load_sweep(swept("trials = 10000\nseeds = 1000", keys(1, [1, 2])))


def test_a_sweep_of_an_earlier_release_has_no_limit_on_its_runs():
    with reading_as({"reading_version": 2}):
        assert load_sweep(swept("trials = 10000\nseeds = 1000", keys(1, "{ low = 0, high = 1 }")))


def test_the_file_is_read_once_for_all_its_choices(monkeypatch):
    read, read_file = [], merge.read_file
    monkeypatch.setattr(
        merge, "read_file", lambda path, *rest: read.append(path.name) or read_file(path, *rest)
    )
    load_sweep(swept("", keys(1, choices(5))))
    assert read == ["p.toml", "base.toml"]


def test_ranges_with_more_values_than_a_float_can_count():
    fine = keys(3, "{ low = 0, high = 1e200, step = 1 }") + '"model.a" = { low = 0.1, high = 0.2 }'
    assert Sampler(load_sweep(swept("trials = 7", fine))).count == 7


@pytest.mark.parametrize(
    ("levels", "refs", "problem"),
    [(12, 2, None), (13, 2, "over 10,000 refs"), (32, 1, None), (33, 1, "at most 32 tables")],
)
def test_refs_that_lead_to_refs(levels, refs, problem):
    write("net.py", "def net(parts): pass")
    names = ["main", *(f"m{level}" for level in range(levels))]
    tables = {
        f"models.{name}": {"use": "./net.py:net", "parts": [{"ref": f"models.{below}"}] * refs}
        for below, name in zip(names, names[1:], strict=False)  # noqa: RUF007
    }
    if problem:
        assert problem in mistake(overlay(), tables)
    else:
        assert len(load_plan(overlay(), tables).sections["models"]) == levels + 1


def test_python_values_that_share_their_parts():
    doubled = [1]
    for _ in range(30):
        doubled = [doubled, doubled]
    assert "over 1,000,000 values" in mistake(overlay(), {"model.hidden": doubled})


@pytest.mark.parametrize(
    ("use", "option", "value"),
    [
        ("mlp", "hidden", [10**6] * 2),
        ("tabm", "hidden", [10**6] * 2),
        ("cnn", "channels", [10**6] * 2),
        ("vision.fast_cnn", "blocks", [[10**6] * 2]),
    ],
)
def test_layers_too_wide_to_build(use, option, value, capsys):
    data = 'data = { use = "random_images", train = 8, valid = 4, test = 4, size = 8 }'
    path = overlay(f'model = {{ use = "{use}", {option} = {value} }}\n{data}')
    status, _, errors = command(capsys, "run", path)
    assert (status, f"model.{option}: these sizes come to" in errors) == (2, True)
