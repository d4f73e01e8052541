from pathlib import Path

import pytest
from pipeline_kit import BASE, mistake, model_of, overlay, with_model, write

from pipetrain import Span
from pipetrain.pipeline.load import load_plan


def test_the_defaults_are_the_outermost_parent():
    plan = load_plan(overlay("[savers.checkpoint]\nkeep = 7"))
    assert plan.step.use == "supervised"
    assert plan.sections["reporters"]["progress"].implicit
    assert plan.sections["metrics"]["accuracy"].implicit
    checkpoint = plan.sections["savers"]["checkpoint"]
    assert (checkpoint.options["keep"], checkpoint.implicit) == (7, False)


def test_an_overlay_keeps_its_parents_reporters():
    overlay('[reporters.first]\nuse = "progress"', "parent.toml")
    path = write("p.toml", 'extends = "parent.toml"\n[reporters.second]\nuse = "progress"')
    assert list(load_plan(path).sections["reporters"]) == ["progress", "first", "second"]


def test_tables_merge_and_arrays_replace_across_singular_and_plural():
    overlay("[model]\nhidden = [1, 2, 3]\ndropout = 0.5", "parent.toml")
    path = write("p.toml", 'extends = "parent.toml"\n[models.main]\nhidden = [9]')
    options = model_of(path).options
    assert (list(options["hidden"]), options["dropout"]) == ([9], 0.5)


@pytest.mark.parametrize(("use", "lr"), [("adam", 0.5), ("core.adam", 0.5), ("sgd", 0.001)])
def test_only_a_changed_use_discards_the_inherited_options(use, lr):
    overlay("optimizer.lr = 0.5", "parent.toml")
    path = write("p.toml", f'extends = "parent.toml"\noptimizer.use = "{use}"')
    assert load_plan(path).sections["optimizers"]["main"].options["lr"] == lr


def test_one_file_may_not_use_both_forms():
    assert "both [model] and [models]" in mistake(
        overlay('model.use = "cnn"\nmodels.b.use = "mlp"')
    )


def test_drop_removes_inherited_tables_and_options():
    overlay('optimizer.lr = 0.5\nschedule.use = "cosine"', "parent.toml")
    drop = 'drop = ["reporters.progress", "schedule", "optimizer.lr"]'
    sections = load_plan(write("p.toml", f'extends = "parent.toml"\n{drop}')).sections
    assert sections["reporters"] == sections["schedules"] == {}
    assert sections["optimizers"]["main"].options["lr"] == 0.001
    assert sections["metrics"]["accuracy"].implicit


def test_dropping_what_is_not_inherited_is_a_mistake():
    assert 'did you mean "progress"?' in mistake(overlay('drop = ["reporters.progres"]'))


def test_cycles_and_endless_ancestry_are_refused():
    write("a.toml", 'extends = "./b.toml"')
    write("b.toml", 'extends = "a.toml"')
    assert mistake("a.toml").endswith("cycle: a.toml -> b.toml -> a.toml")
    for number in range(40):
        write(f"{number}.toml", f'extends = "{number + 1}.toml"')
    assert "at most 32 ancestors" in mistake("0.toml")


def test_a_path_starts_from_whoever_wrote_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write(
        "lib/net.py", "from pathlib import Path\ndef net(files: dict[str, Path], d=Path('d')): ..."
    )
    write("lib/base.toml", BASE.replace('"mlp"', '"./net.py:net"\nfiles.a = "a"'))
    path = write("mine/p.toml", 'extends = "../lib/base.toml"\nmodel.files = {b = "b", h = "~/h"}')
    options = model_of(path, ["model.files.c=c"]).options
    assert options["d"] == tmp_path / "lib/d"
    assert options["files"] == {
        "a": tmp_path / "lib/a",
        "b": tmp_path / "mine/b",
        "c": tmp_path / "c",
        "h": tmp_path / "home/h",
    }


@pytest.mark.parametrize(
    ("parameter", "text", "value"),
    [
        ("x: str", "123", "123"),
        ("x: str", "true", "true"),
        ("x: str", "[a]", "[a]"),
        ("x: str", '"quoted"', "quoted"),
        ("x: str", "a=b,c", "a=b,c"),
        ("x: str", "2024-01-01T10:00:00Z", "2024-01-01T10:00:00Z"),
        ("x: float", "3e-4", 3e-4),
        ("x: float", ".001", 0.001),
        ("x: float", "1", 1.0),
        ("x: bool", "True", True),
        ("x: Span", "3 epochs", Span("3 epochs")),
        ("x: int | str", "7", 7),
        ("x: list[int]", "[1,2]", [1, 2]),
        ("x: list[int]", "1,2", [1, 2]),
        ("x: list[int]", "1", [1]),
        ("x: list[int]", "[]", []),
        ("x: list[str]", "[a, b]", ["a", "b"]),
        ("x: list[str]", "1,2", ["1", "2"]),
        ("x: str | list[str]", '["a"]', ["a"]),
        ("x: dict[str, float]", "{a = 1}", {"a": 1.0}),
        ("x", "5", 5),
        ("x=(1,)", "1,2", (1, 2)),
        ("x='v1'", "1.10", "1.10"),
        ("x='v1'", "2", "2"),
    ],
)
def test_set_is_read_as_the_options_type(parameter, text, value):
    found = model_of(with_model(parameter), [f"model.x={text}"]).options["x"]
    assert (found, type(found)) == (value, type(value))


def test_set_reaches_into_arrays_and_drops():
    path = overlay('loader.augment = [{ use = "vision.random_crop" }, { use = "vision.flip" }]')
    plan = load_plan(path, ["loader.augment.0.padding=9", "drop=reporters.progress"])
    crop, flip = plan.loader.augment
    assert (crop.key, crop.options["padding"], flip.use) == ("loader.augment.0", 9, "vision.flip")
    assert plan.sections["reporters"] == {}
    assert "has 2 items" in mistake(path, ["loader.augment.2.p=1"])


def test_a_set_of_use_discards_the_files_options_but_not_other_sets():
    options = model_of(
        overlay("model.hidden = [1]"), ["model.dropout=0.4", "model.use=cnn"]
    ).options
    assert (options["hidden"], options["dropout"]) == (128, 0.4)


def test_a_malformed_set_is_a_mistake():
    assert "KEY=VALUE" in mistake(overlay(), ["optimizer.lr"])
    assert "with a point" in mistake(overlay(), ["optimizer.lr=0,1"])
    assert 'model.hidden.1: must be a whole number, not "x"' in mistake(
        overlay(), ["model.hidden=1,x"]
    )


def test_python_overrides_take_dotted_keys_nested_dicts_and_python_types(tmp_path):
    plan = load_plan(
        overlay("run.clip_norm = 1.0"),
        {
            "run": {"length": Span("3 steps"), "weights": Path("w.pt")},
            "run.clip_norm": None,
            "optimizer.betas": (0.5, 0.75),
        },
    )
    assert plan.run.length == Span("3 steps")
    assert (plan.run.weights, plan.run.clip_norm) == (tmp_path / "w.pt", None)
    assert plan.sections["optimizers"]["main"].options["betas"] == (0.5, 0.75)
    assert "must be a number" in mistake(overlay(), {"optimizer.lr": "0.1"})
