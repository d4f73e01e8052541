import pytest
from pipeline_kit import mistake, mistakes, model_of, overlay, with_model, write

from pipetrain import DataInfo, RunView, Span
from pipetrain.pipeline.load import load_plan
from pipetrain.pipeline.plan import Ref


def test_host_types_are_injected_and_the_rest_are_options():
    model = model_of(with_model("info: DataInfo, view: RunView | None, data: int = 3, *rest"))
    assert model.injected == {"info": DataInfo, "view": RunView}
    assert model.options == {"data": 3}


def test_names_that_only_type_checkers_see_do_not_spoil_their_neighbours():
    path = with_model("a: torch.Tensor | None, b: nn.Missing[int], c: int", "a = 1\nb = 2\nc = 'x'")
    assert mistake(path).startswith("p.toml:6: model.c: must be a whole number")


def test_kwargs_take_anything_but_nan():
    assert model_of(with_model("**more", "a = [1, { b = 'c' }]")).options == {"a": [1, {"b": "c"}]}
    assert "not nan" in mistake(with_model("**more", "a = [nan]"))


def test_defaults_keep_their_types_and_each_monitor_is_fresh():
    path = with_model(
        "span=Span('2 steps'), watch: Monitor = Monitor('loss'), shape=((1, 2), 3), "
        "colour=Colour.RED, wrong: int = 0.5, act=len, nothing=None"
    )
    first, second = model_of(path).options, model_of(path).options
    assert list(first) == ["span", "watch", "shape", "colour"]
    assert (first["span"], first["shape"]) == (Span("2 steps"), ((1, 2), 3))
    assert first["colour"].name == "RED"
    assert first["watch"].name == "loss"
    assert first["watch"] is not second["watch"]


def test_a_default_that_names_no_table_is_a_mistake():
    assert "model.of: there is no [models.gen]" in mistake(with_model("of: ModelName = 'gen'"))


def test_paths_are_made_absolute_inside_dataclasses_and_sets(tmp_path):
    options = model_of(with_model("a: Source, b: set[Path]", "a.file = 'x'\nb = ['y']")).options
    assert (options["a"].file, options["b"]) == (tmp_path / "x", {tmp_path / "y"})


@pytest.mark.parametrize(
    ("annotation", "value", "pick"),
    [
        ("nn.Module", "{ use = 'cnn' }", lambda value: value),
        ("torch.nn.Module | None", "{ use = 'cnn' }", lambda value: value),
        ("Sequence[nn.Module]", "[{ use = 'cnn' }]", lambda value: value[0]),
        ("dict[str, list[nn.Module]]", "{ a = [{ use = 'cnn' }] }", lambda value: value["a"][0]),
        ("Any", "{ use = 'cnn' }", lambda value: value),
    ],
)
def test_a_component_may_stand_at_any_depth(annotation, value, pick):
    inner = pick(model_of(with_model(f"x: {annotation}", f"x = {value}")).options["x"])
    assert (inner.use, inner.options["hidden"]) == ("cnn", 128)
    assert inner.key.startswith("models.main.x")


def test_the_annotation_gives_a_nested_components_stage():
    loss = model_of(with_model("x: Loss", "x.use = 'mse'")).options["x"]
    metric = model_of(with_model("x: Metric", "x.use = 'mse'")).options["x"]
    assert loss.factory is not metric.factory
    assert "both the losses and the metrics" in mistake(with_model("x", "x.use = 'mse'"))
    assert "not of the transforms" in mistake(with_model("x: Transform", "x.use = 'mse'"))
    assert "not a component" in mistake(with_model("x: int", "x.use = 'mse'"))
    assert "not a component" in mistake(with_model("x: dict[str, int]", "x.use = 'mse'"))


def test_a_faulty_item_does_not_hide_its_neighbours_mistakes():
    assert len(mistakes(overlay("loader.augment = [1, { use = 'vision.flop' }]"))) == 2


def test_refs_must_exist_and_form_no_cycle():
    path = with_model("x: nn.Module", "x.ref = 'losses.main'")
    assert model_of(path).options["x"] == Ref("losses", "main")
    assert model_of(path, ["model.x.ref=loss"]).options["x"] == Ref("losses", "main")
    assert 'did you mean "losses.main"?' in mistake(path, ["model.x.ref=losses.mian"])
    assert "takes no options" in mistake(path, ["model.x.width=1"])
    found = mistake(path, ["loss.use=./net.py:net", "loss.x={ ref = 'model' }"])
    assert "cycle" in found
    assert "models.main -> losses.main" in found or "losses.main -> models.main" in found


def optimizer_of(text):
    return load_plan(overlay(f"[optimizer]\n{text}")).sections["optimizers"]["main"]


def test_an_optimizers_params_and_groups_are_for_the_host():
    optimizer = optimizer_of("params = 'head.*'\ngroups = [{ match = '*.bias', lr = 1 }]")
    assert optimizer.gets_host_arg
    assert "params" not in optimizer.options
    assert optimizer.settings == {
        "params": ["head.*"],
        "groups": [{"match": ["*.bias"], "lr": 1.0}],
    }
    assert optimizer_of("params = [{ ref = 'model' }, 'a']").settings == {
        "params": [Ref("models", "main"), "a"]
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optimizer.params.ref = 'loss'", "must be one of the models"),
        ("optimizer.params = 1", "must be a pattern"),
        ("optimizer.groups = [{ lr = 1 }]", 'needs "match"'),
        ("optimizer.groups = [{ match = 'a', lr = 'x' }]", "groups.0.lr: must be a number"),
        ("optimizer.groups = [{ match = 'a', weigth_decay = 0 }]", '"weight_decay"?'),
        ("schedule = { use = 'cosine', optimizer = 'gen' }", "there is no [optimizers.gen]"),
        ("schedule = { use = 'cosine', every = '1 step' }", "no such option"),
    ],
)
def test_the_hosts_keys_are_checked(text, expected):
    assert expected in mistake(overlay(text))


def test_a_torch_scheduler_is_bound_and_takes_an_interval():
    plan = load_plan(
        overlay(
            """
            [schedule]
            use = "torch.optim.lr_scheduler:StepLR"
            step_size = 2
            every = "1 epoch"
            optimizer = { ref = "optimizer" }
            """
        )
    )
    schedule = plan.sections["schedules"]["main"]
    assert schedule.gets_host_arg
    assert schedule.settings == {"optimizer": "main", "every": Span("1 epoch")}
    assert plan.plugins["torch"].startswith("torch 2.")


@pytest.mark.parametrize(
    ("table", "signature", "options", "direct"),
    [
        ("losses.x", "output, target, scale=2", "", True),
        ("losses.x", "low, high", "low = 1\nhigh = 2", False),
        ("losses.x", "scale=1, shift=0", "", False),
        ("losses.x", "data: DataInfo, run: RunView", "", False),
        ("reporters.x", "split: str, rows, run: RunView", "every = '2 steps'", True),
        ("savers.x", "snapshot, rows, summaries", "", True),
        ("schedules.x", "run: RunView", "", False),
    ],
)
def test_a_plain_function_is_the_component_if_it_takes_the_stages_arguments(
    table, signature, options, direct
):
    write("f.py", f"from pipetrain import DataInfo, RunView\ndef f({signature}): ...")
    plan = load_plan(overlay(f"[{table}]\nuse = './f.py:f'\n{options}"))
    assert plan.sections[table.partition(".")[0]]["x"].is_plain_function is direct


def test_a_factorys_missing_options_are_not_taken_for_the_stages_arguments():
    write("f.py", "def f(low: float, high: float): ...")
    assert len(mistakes(overlay("loss.use = './f.py:f'"))) == 2


@pytest.mark.parametrize(
    ("table", "use", "direct"),
    [
        ("losses", "torch.nn.functional:l1_loss", True),
        ("losses", "torch.nn:CrossEntropyLoss", False),
        ("optimizers", "torch.optim:Adafactor", False),
        ("optimizers", "torch.optim:AdamW", False),
        ("models", "torch.nn:Flatten", False),
    ],
)
def test_torchs_own_callables_are_components(table, use, direct):
    plan = load_plan(overlay(f"{table}.main.use = '{use}'"))
    assert plan.sections[table]["main"].is_plain_function is direct
    assert load_plan(plan.resolved).resolved == plan.resolved


def with_own_class(definition, annotation, value):
    """A pipeline whose model has the option `x`, annotated with a class of the user's own."""
    imports = "import dataclasses, enum, typing, pipetrain, pydantic, torch"
    write("net.py", f"{imports}\n{definition}\ndef net(x: {annotation}): ...")
    return overlay(f"[model]\nuse = './net.py:net'\nx = {value}")


@pytest.mark.parametrize("name", ["Data", "Step", "Loss", "Module"])
@pytest.mark.parametrize(
    "definition",
    [
        "@dataclasses.dataclass\nclass {}:\n    rows: int",
        "class {}(pydantic.BaseModel):\n    rows: int",
        "class {}(typing.NamedTuple):\n    rows: int",
    ],
)
def test_a_value_class_named_like_a_component_takes_a_table(name, definition):
    path = with_own_class(definition.format(name), name, "{ rows = 3 }")
    value = model_of(path).options["x"]
    assert (type(value).__name__, value.rows) == (name, 3)
    assert "x.rows: must be a whole number" in mistake(path, ["model.x.rows=many"])


def test_an_enum_named_like_a_component_takes_its_choices():
    path = with_own_class("class Step(enum.Enum):\n    UP = 'up'", "Step", "'up'")
    assert model_of(path).options["x"].name == "UP"
    assert mistake(path, ["model.x=down"]).endswith('must be "up", not "down"')


def test_the_name_of_a_dataclass_does_not_restrict_the_components_inside_it():
    definition = "@dataclasses.dataclass\nclass Step:\n    inner: typing.Any"
    path = with_own_class(definition, "Step", "{ inner = { use = 'cnn' } }")
    assert model_of(path).options["x"].inner.use == "cnn"


def test_a_dataclass_named_like_a_component_may_still_be_built_by_use():
    definition = "@dataclasses.dataclass\nclass Data:\n    rows: int"
    path = with_own_class(definition, "list[Data]", "[{ use = './net.py:Data', rows = 3 }]")
    assert model_of(path).options["x"][0].options == {"rows": 3}


def test_pipetrains_own_dataclass_stands_for_a_component():
    assert "not of the data" in mistake(with_own_class("", "pipetrain.Data", "{ use = 'cnn' }"))


@pytest.mark.parametrize(
    "definition",
    [
        "class Loss(typing.Protocol):\n    def __call__(self, output, target): ...",
        "class Loss(torch.nn.Module): ...",
        "@dataclasses.dataclass\nclass Loss:\n    def __call__(self, output, target): ...",
    ],
)
def test_a_users_own_kind_of_loss_takes_a_loss(definition):
    """`mse` is also a metric, so only the annotation can say which is meant."""
    path = with_own_class(definition, "Loss", "{ use = 'mse' }")
    as_loss = load_plan(path, ["loss.use=mse"]).sections["losses"]["main"]
    assert model_of(path).options["x"].factory is as_loss.factory
