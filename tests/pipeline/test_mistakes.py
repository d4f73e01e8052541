import pytest
from pipeline_kit import BASE, mistake, mistakes, overlay, write

from pipetrain.pipeline.load import load_plan


def test_all_mistakes_come_at_once_with_file_line_key_and_suggestion():
    path = write(
        "p.toml",
        """
        [run]
        lenght = "5 epochs"
        [data]
        use = "random_image"
        [loader]
        augment = [
          { use = "vision.flip" },
          { use = "vision.random_crop", pading = 2 },
        ]
        [model]
        use = "mlp"
        hidden = [
          8,
          "wide",
        ]
        [loss]
        use = "cross_entropy"
        [optimizer]
        use = "adam"
        lr = true
        """,
    )
    assert mistakes(path) == [
        'p.toml:2: run.lenght: [run] has no such key; did you mean "length"?',
        'p.toml:4: data.use: "random_image" is not among the data; did you mean "random_images"?',
        'p.toml:8: loader.augment.1.pading: "vision.random_crop" has no such option; '
        'did you mean "padding"?',
        'p.toml:14: model.hidden.1: must be a whole number, not "wide"',
        "p.toml:20: optimizer.lr: must be a number, not true",
    ]


def test_a_misspelt_monitor_is_refused_with_the_names_that_exist():
    path = overlay('[metrics.top]\nuse = "top_k"\n[savers.checkpoint]\nmonitor = "acuracy"')
    assert mistake(path) == (
        'p.toml:5: savers.checkpoint.monitor: no metric is named "acuracy"; '
        "choose from accuracy, loss, loss_total, top"
    )


def test_each_of_several_losses_can_be_monitored():
    watch = {"savers.checkpoint.monitor": "loss_main"}
    assert "loss_main" in mistake(overlay(), watch)
    plan = load_plan(overlay('[losses.extra]\nuse = "mse"'), watch)
    assert plan.sections["savers"]["checkpoint"].options["monitor"].name == "loss_main"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("optimizer.lr = nan", "optimizer.lr: must be"),
        ('optimizer.lr = "1e-3"', "remove the quotes"),
        ('optimizer.lr = "0,001"', "with a point"),
        ("optimizer.LR = 0.1", 'did you mean "lr"?'),
        ("optimizer.learning_rate = 0.1", 'did you mean "lr"?'),
        ("optimizer.betas = [0.9]", "too few items"),
        ('optimizer.use = "Adam"', 'did you mean "adam"?'),
        ('optimizer.use = "mlp"', "is one of the models, not of the optimizers"),
        ('optimizer.use = "torch.optim.Adam"', 'write "torch.optim:Adam"'),
        ('model.use = "net.py"', "add the class or function"),
        ('model.use = "net:Net"', 'name a file as in "./net.py:NAME"'),
        ('model.use = "~nobody-at-all/net.py:Net"', "cannot read"),
        pytest.param(f'model.use = "{"n" * 300}.py:Net"', "too long", id="long name"),
        ('model.use = "cnn."', 'did you mean "cnn"?'),
        ("model.use = 3", "must name a component"),
        ("model.hidden = 64", "square brackets"),
        ("model.data = 1", "pipetrain fills this in"),
        ('model.activation = "ReLU"', 'did you mean "relu"?'),
        ('model = "cnn"', 'must be a table, as in { use = "cnn" }'),
        ('schedule.type = "cosine"', 'names a component is "use"'),
        ("schedule.factor = 0.1", 'needs use = "NAME"'),
        ('schedule.use = "warmup"', 'needs the option "over"'),
        ('run.device = "gpu"', 'must be "auto", "cpu", "mps", "cuda" or "cuda:N", not "gpu"'),
        ("run.length = 5", "write a number and a unit"),
        ("run.epochs = 5", 'write length = "10 epochs" in [run]'),
        ("run.batch_size = 5", "write batch_size in [loader]"),
        ("batch_size = 5", "write batch_size in [loader]"),
        ('run.drop = ["x"]', "at the top of the file"),
        ("run = 5", "must be a table"),
        ("loader.batch_size = 1e3", "write 1000"),
        ("loader.workers = -1", 'must be at least 0 or "auto", not -1'),
        ('loader.augment = ["vision.flip"]', 'write { use = "vision.flip" }'),
        ('loader.augment = [{ use = "flip" }]', 'did you mean "vision.flip"?'),
        ("split.valid = 1.5", "must be a whole number or at most 1.0, not 1.5"),
        ('reporters.use = "progress"', "write [reporters.NAME]"),
        ('reporter.use = "progress"', 'did you mean "reporters"?'),
        ('metrics."a b".use = "mae"', "may hold only"),
        ('metrics.time.use = "mae"', "keep this column's name"),
        ('metrics.loss_x.use = "mae"', "keep this column's name"),
        ('losses.total.use = "mse"', "sum of the losses"),
        ('step.models = ["mian"]', 'there is no [models.mian]; did you mean "main"?'),
        ('run.weights = "C:\\experiments\\new"', "single quotes"),
    ],
)
def test_one_mistake_gives_one_line_in_plain_words(text, expected):
    found = mistake(overlay(text))
    assert found.startswith("p.toml:2: ")
    assert expected in found


def test_the_required_tables_are_asked_for():
    found = mistakes(write("p.toml", ""))
    assert [line.split(": ")[1] for line in found] == ["data", "model", "optimizer", "loss"]


def test_a_custom_step_needs_no_loss():
    write("step.py", "def step(batch, update): ...")
    plan = load_plan(overlay('drop = ["loss"]\nstep.use = "./step.py:step"'))
    assert plan.sections["losses"] == {}


def test_a_misspelt_table_is_not_also_called_missing():
    found = mistake(write("p.toml", BASE.replace("optimizer", "optimiser")))
    assert found == 'p.toml:7: optimiser: a pipeline has no such table; did you mean "optimizer"?'


def test_a_mistake_names_the_layer_that_wrote_it():
    write("parent/base.toml", BASE + "eps = 'small'")
    path = write("p.toml", 'extends = "parent/base.toml"\n[optimizers.main]\nlr = "big"')
    places = [line.partition(": must")[0] for line in mistakes(path, ["run.seed=x"])]
    assert places == [
        "--set: run.seed",
        "p.toml:3: optimizers.main.lr",
        "parent/base.toml:9: optimizer.eps",
    ]


def test_a_plan_locates_a_key_or_its_nearest_written_parent():
    plan = load_plan(overlay("[optimizer]\nlr = 0.1"), ["optimizer.eps=1"])
    assert plan.locate("optimizers.main.lr") == "p.toml:3: optimizer.lr"
    assert plan.locate("optimizers.main.eps") == "--set: optimizer.eps"
    assert plan.locate("optimizers.main.betas") == "base.toml:7: optimizer"
    assert plan.locate("savers.checkpoint.keep") == "p.toml: savers.checkpoint"
