import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli
from pipeline_kit import BASE, mistake, mistakes, overlay, write

from pipetrain import Data
from pipetrain.pipeline.load import dump, load_plan


def stored(plan, folder="run"):
    """The pipeline as a run's folder keeps it."""
    for relative, source in plan.code.files.items():
        Path(folder, relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, Path(folder, relative))
    return write(f"{folder}/pipeline.toml", dump(plan.resolved))


def test_the_resolved_pipeline_stands_alone_and_resolves_to_itself():
    write("lib/net.py", "import layers\ndef net(inner, shape=(1, 2)): return layers.NAME")
    write("lib/layers.py", "NAME = 'lib'")
    write("lib/base.toml", BASE.replace('"mlp"', '"./net.py:net"\ninner = { use = "cnn" }'))
    write("mine/net.py", "def net(peer): return 'mine'")
    write("mine/code/net.py", "def net(): return 'code'")
    path = write(
        "mine/p.toml",
        """
        extends = "../lib/base.toml"
        drop = ["savers.checkpoint", "reporters.progress"]
        run.weights = "start.pt"
        loader.augment = [{ use = "vision.flip" }]
        models.b = { use = "./net.py:net", peer = { ref = "model" } }
        models.a.use = "./code/net.py:net"
        optimizer.groups = [{ match = "*.bias", weight_decay = 0 }]
        schedule = { use = "plateau", monitor = "accuracy", optimizer = "main" }
        reporters.first.use = "progress"
        reporters.progress.use = "progress"
        """,
    )
    plan = load_plan(path, ["model.shape=3,4"])
    copy = stored(plan)
    shutil.rmtree("lib")
    shutil.rmtree("mine")
    again = load_plan(copy)
    assert again.resolved == plan.resolved
    assert dump(again.resolved) == dump(plan.resolved)
    assert again.run.weights == Path("mine/start.pt").absolute()
    assert again.sections["savers"] == {}
    main, b, a = again.sections["models"].values()
    assert (main.factory(None), b.factory(None), a.factory()) == ("lib", "mine", "code")
    assert main.options["shape"] == (3, 4)


def test_accuracy_stays_implicit_and_singular_keys_still_work():
    again = load_plan(stored(load_plan(overlay())), ["optimizer.lr=0.25"])
    assert again.sections["metrics"]["accuracy"].implicit
    assert again.resolved["optimizers"]["main"]["lr"] == 0.25


class Net:
    def __init__(self, width: int = 4):
        self.width = width


SAMPLES = [(np.zeros(2), 0), (np.ones(2), 1)]


@pytest.mark.parametrize(
    "data",
    [Data(SAMPLES), SAMPLES, {"train": SAMPLES}, {"train": [([0.5], 1)]}, {"train": range(3)}],
)
def test_live_data_is_handed_over_untouched(data):
    for plan in (
        load_plan(tomli.loads(BASE) | {"data": data}),
        load_plan(overlay(), {"data": data}),
    ):
        assert plan.data.live
        assert plan.data.factory() is data


def test_an_option_named_train_is_not_live_data():
    assert load_plan(overlay(), {"data": {"train": 7}}).data.options["train"] == 7


def test_live_objects_must_be_passed_again_to_a_stored_pipeline():
    net, flip = Net(), object()
    changes = {"model": net, "loader.augment": [flip], "models.b": {"use": Net, "width": 9}}
    plan = load_plan(overlay(), changes)
    assert plan.live == {"loader.augment.0": flip, "models.main": net, "models.b.use": Net}
    assert plan.resolved["models"]["main"] == {"use": "<live> Net"}

    copy = stored(plan)
    found = mistakes(copy)
    assert len(found) == 3
    assert all("pass the object again in `overrides`" in line for line in found)
    again = load_plan(copy, plan.live)
    assert again.resolved == plan.resolved
    assert again.sections["models"]["main"].factory() is net
    assert again.sections["models"]["b"].options == {"width": 9}


def test_a_live_factorys_options_are_checked():
    assert 'did you mean "width"?' in mistake(overlay(), {"model": {"use": Net, "widht": 1}})
    assert "not a Net object" in mistake(overlay(), {"optimizer.lr": Net()})


def test_numpy_numbers_are_plain_numbers():
    plan = load_plan(overlay(), {"run.seed": np.int64(3), "optimizer.lr": np.float32(0.5)})
    assert tomli.loads(dump(plan.resolved))["run"]["seed"] == 3
    assert plan.live == {}
