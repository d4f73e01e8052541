"""A run has one set of weights: its best are tested, loaded, warm-started from and left in memory.

One weight is trained from 0 towards 1, while validation wants 0.5. With SGD at a rate of 0.1 it is
1 - 0.8 ** step, so that the best is at step 3, and every score can be worked out by hand.
"""

import shutil
from pathlib import Path

import pytest
import torch
from pipeline_kit import command, write
from stored_kit import reading_2
from torch import nn
from torch.utils.data import TensorDataset
from training_kit import assert_same_run, checkpoint, stop_at, train_until_stopped

import pipetrain
from pipetrain import InputError, Outcome
from pipetrain.checkpoints import files
from pipetrain.records.reader import read_record

CODE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def data():
    wanted = {"train": 1.0, "valid": 0.5, "test": 0.25}
    inputs = torch.ones(4, 1)
    return {split: TensorDataset(inputs, inputs * target) for split, target in wanted.items()}

def model():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer

def squared(output, target, *, scale: float = 1.0):
    return scale * (output - target).square().mean()

def size(output, target):
    return output.square().mean()

def near(output, target):
    return ((output - target).abs() < 0.2).float().mean()
"""
PIPELINE = """
drop = ["reporters.progress"]
run.length = "8 epochs"
data.use = "./line.py:data"
model.use = "./line.py:model"
losses.fit.use = "./line.py:squared"
optimizer = { use = "sgd", lr = 0.1, momentum = 0.0 }
metrics.output.use = "./line.py:size"
metrics.near.use = "./line.py:near"
"""
FOLDER = Path("run/checkpoints")


@pytest.fixture(autouse=True)
def line(in_empty_folder):
    write("line.py", CODE)
    write("line.toml", PIPELINE)


def train(overrides=None, out="run", **options):
    return pipetrain.train("line.toml", out=out, overrides=overrides, **options)


def after(step):
    return pytest.approx(1 - 0.8**step)


def loaded(folder="run", **options):
    return pipetrain.load_model(folder, **options).weight.item()


def assert_stands_for(run, step, weight=None):
    weight = 1 - 0.8**step if weight is None else weight
    (tested,) = run.summary["test"].itertuples()
    assert (run.weights.step, tested.step, set(run.test["step"])) == (step, step, {step})
    assert tested.size == 4
    assert run.summary["test"]["output"].item() == pytest.approx(weight**2, rel=1e-5)
    assert list(run.samples["test"]["prediction"]) == pytest.approx([weight] * 4, rel=1e-5)
    assert loaded(run.folder) == pytest.approx(weight, rel=1e-5)


def test_the_best_weights_are_tested_evaluated_and_started_from(capsys):
    run = train()
    assert_stands_for(run, 3)
    assert (run.weights.monitor, run.weights.file) == ("valid.loss", "checkpoints/best.pt")
    assert run.weights.value == pytest.approx((0.5 - 0.8**3) ** 2, rel=1e-4)
    assert list(run.samples["best/valid"]["prediction"]) == [after(3)] * 4
    assert loaded(checkpoint="last") == after(8)
    assert "  step 3 " in command(capsys, "evaluate", "run")[1]
    warm = train({"run.weights": "run", "run.length": "1 step"}, out="warm")
    assert loaded(warm.folder) == after(4)


@pytest.mark.parametrize(
    ("overrides", "step"),
    [
        ({"savers.checkpoint.monitor": []}, 8),
        ({"savers.checkpoint.monitor": ["max output", "loss"]}, 8),
        ({"savers.checkpoint.monitor": ["loss", "max output"]}, 3),
        ({"savers.checkpoint.monitor": "max train.loss"}, 1),
        # Steps 2 to 5 are all near, and step 3 has the lowest loss of them.
        ({"savers.checkpoint.monitor": "max near"}, 3),
        ({"schedule": {"use": "early_stop", "monitor": "min output", "patience": 4}}, 1),
        ({"schedule": {"use": "plateau", "monitor": "min output"}}, 1),
        ({"schedule": {"use": "plateau", "monitor": "train.loss"}}, 3),
    ],
)
def test_the_monitor_chooses_the_best_step(overrides, step):
    assert_stands_for(train(overrides), step)


def test_the_default_monitor_is_the_weighted_sum_of_the_losses():
    overrides = {"losses.size.use": "./line.py:size", "step.weights": {"size": 0.5}}
    stop = {"schedule": {"use": "early_stop", "patience": 2}}
    run = train(overrides | stop)
    weights = [0.0]
    for _ in range(4):
        weights.append(weights[-1] - 0.1 * (2 * (weights[-1] - 1) + weights[-1]))
    # The sum is least at 1/3, and the first loss at 1/2, which step 4 is nearest to.
    assert_stands_for(run, 2, weights[2])
    assert (run.weights.monitor, len(run.train)) == ("valid.loss_total", 4)


def test_without_a_finite_score_or_a_saver_the_last_weights_count():
    never = {"metrics.never.use": lambda output, target: torch.tensor(torch.nan)}
    run = train(never | {"savers.checkpoint.monitor": "max never"})
    assert (run.weights.is_best, run.summary["test"]["step"].item()) == (False, 8)
    bare = train({"drop": ["savers.checkpoint"]}, out="bare")
    assert (bare.weights.step, bare.weights.file, bare.summary["test"]["step"].item()) == (
        8,
        None,
        8,
    )


def test_the_average_is_that_of_the_best_step():
    run = train({"schedule": {"use": "ema", "decay": 0.5, "warmup": False}})
    averages = [0.2]
    for step in range(2, 9):
        averages.append(0.5 * averages[-1] + 0.5 * (1 - 0.8**step))
    assert_stands_for(run, 4, averages[3])


@pytest.mark.parametrize("monitor", ["loss", []])
def test_a_live_model_ends_as_it_was_tested_and_still_resumes_exactly(monitor):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    overrides = {"schedule": {"use": "ema", "decay": 0.5}, "savers.checkpoint.monitor": monitor}
    run = train(overrides | {"model": model})
    assert model.weight.item() == run.samples["test"]["prediction"][0] != after(8)
    longer = {"run.length": "10 epochs"}
    resumed = pipetrain.resume("run", overrides=longer)
    assert_same_run(resumed, train(overrides | longer, out="whole"))


def test_a_loss_is_tested_with_the_state_that_it_had_at_the_best():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, output, target):
            self.steps += self.training
            pipetrain.publish("steps", self.steps)
            return (output - target).square().mean()

    assert train({"losses.fit": Counting()}).summary["test"]["steps"].item() == 3


def test_weights_that_were_still_frozen_at_the_best_come_from_the_factory():
    def model():
        layers = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
        nn.init.zeros_(layers[0].weight)
        nn.init.ones_(layers[1].weight).requires_grad_(False)
        layers.saves_frozen_weights = False
        return layers

    class Drift:
        def __init__(self, run: pipetrain.RunView):
            self.run = run

        def after_step(self):
            self.run.models["main"][1].weight.data += self.run.step == 6

    run = train({"model.use": model, "schedule.use": Drift})
    assert "1.weight" not in checkpoint(run, "best")["models"]["main"]
    assert run.samples["test"]["prediction"][0] == after(3)


def test_a_step_with_opposed_optimizers_has_no_best():
    def step(run: pipetrain.RunView):
        def objective(batch):
            output = run.models["main"](batch.input)
            return Outcome({"fit": run.losses["fit"](output, batch.target)}, output)

        return lambda batch, update: update(objective, optimizers=["main"])

    critic = {"use": "sgd", "lr": 0.1, "params": {"ref": "models.critic"}}
    tables = {"models.critic.use": "./line.py:model", "optimizers.critic": critic}
    own = {"optimizers.main.params": {"ref": "models.main"}, "step.use": step}
    run = train(tables | own)
    assert (run.weights.step, (FOLDER / "best.pt").exists()) == (8, False)


def test_a_stop_in_the_test_saves_no_best_weights_as_the_last():
    overrides = {"loader.batch_size": 2}
    train_until_stopped("line.toml", "run", overrides | stop_at(4, "test", batch=1))
    assert loaded(checkpoint="last") == after(16)
    resumed = pipetrain.resume("run", overrides={"drop": ["reporters.stop"]})
    assert_same_run(resumed, train(overrides, out="whole"))


@pytest.mark.parametrize("copies_made", [0, 1])
def test_a_kill_among_a_bests_files_loses_nothing(monkeypatch, copies_made):
    duplicate, made = files.duplicate, []

    def dying(source, path, cancelled):
        if files.peek(source)["step"] == 3:
            if len(made) == copies_made:
                shutil.copytree("run", "killed")
            made.append(path)
        return duplicate(source, path, cancelled)

    with monkeypatch.context() as patch:
        patch.setattr(files, "duplicate", dying)
        train()
    assert loaded("killed") == after(3)
    # At this rate step 3 would not come again.
    assert_stands_for(pipetrain.resume("killed", overrides={"optimizer.lr": 0.4}), 3)


def edit_the_loss():
    write("run/code/line.py", CODE.replace("scale * (", "scale * 1.0 * ("))
    return {}


@pytest.mark.parametrize(
    "change",
    [
        lambda: {"losses.fit.scale": 1.0001},
        lambda: {"step.weights": {"fit": 1.0001}},
        lambda: {"savers.checkpoint.monitor": "min output"},
        edit_the_loss,
    ],
)
def test_a_best_from_before_a_change_no_longer_counts(change):
    train({"run.validate_every": "3 epochs"}, until="4 epochs")
    paused = pipetrain.resume("run", overrides=change(), until="5 epochs")
    assert (paused.weights.step, "best/valid" in paused.samples) == (5, False)
    assert loaded() == pytest.approx(1 - 0.8**5, rel=1e-3)
    assert loaded(checkpoint="former-best-00000003") == after(3)
    assert pipetrain.resume("run").summary["test"]["step"].item() == 6


@pytest.mark.parametrize(("monitor", "step"), [("loss", 3), ("min output", 5)])
def test_a_best_outlives_an_edit_to_a_metric_unless_that_is_its_monitor(monitor, step):
    train({"savers.checkpoint.monitor": monitor}, until="4 epochs")
    edited = CODE.replace("output.square()", "output.abs()").replace("1.0):", "1.0):  # Why not.")
    write("run/code/line.py", edited)
    assert pipetrain.resume("run").weights.step == step


def test_an_edit_to_a_helper_in_another_file_changes_the_loss():
    write("helper.py", "POWER = 2\ndef power(x):\n    return x.abs() ** POWER\n")
    write("own.py", "from helper import power\ndef loss(a, b):\n    return power(a - b).mean()\n")
    train({"losses.fit.use": "./own.py:loss"}, until="4 epochs")
    write("run/code/helper.py", Path("helper.py").read_text().replace("2", "2.1"))
    assert pipetrain.resume("run").weights.step == 5


@pytest.mark.parametrize(("beta", "step"), [(1.0, 3), (1.1, 5)])
def test_a_live_loss_that_is_made_again_is_new_only_with_other_options(beta, step):
    train({"losses.fit": nn.SmoothL1Loss(), "optimizer.lr": 0.2}, until="4 epochs")
    resumed = pipetrain.resume("run", overrides={"losses.fit": nn.SmoothL1Loss(beta=beta)})
    assert resumed.weights.step == step


def test_under_an_annealed_weight_the_best_is_from_after_its_last_change():
    def step(run: pipetrain.RunView):
        def objective(batch):
            output = run.models["main"](batch.input)
            losses = {"fit": run.losses["fit"](output, batch.target), "kl": 1 + 0 * output.sum()}
            return Outcome(losses, output)

        return lambda batch, update: update(objective, weights={"kl": min(run.step / 5, 1)})

    train({"step.use": step}, until="6 epochs")
    assert pipetrain.resume("run").weights.step == 5


def test_early_stopping_starts_again_with_a_new_loss_but_not_with_a_new_rate():
    train({"schedule": {"use": "early_stop", "patience": 3}}, until="5 epochs")
    changes = {"rate": {"optimizer.lr": 0.11}, "loss": {"losses.fit.scale": 1.1}}
    forks = [
        pipetrain.fork("run", step=5, out=name, overrides=value) for name, value in changes.items()
    ]
    assert [(len(fork.train), fork.weights.step) for fork in forks] == [(6, 3), (8, 6)]
    assert_stands_for(forks[0], 3)


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"rubbish")])
def test_a_lost_best_is_never_replaced_by_the_last(harm):
    train({"savers.checkpoint.keep": 1}, until="5 epochs")
    harm(FOLDER / "best.pt")
    for use in (loaded, lambda: train({"run.weights": "run"}, out="warm")):
        with pytest.raises(InputError, match=r"best\.pt is (missing|damaged).*last\.pt"):
            use()
    with pytest.raises(InputError, match=r"best weights, of step 3.*checkpoint\.monitor=\[\]"):
        pipetrain.resume("run")
    assert_stands_for(pipetrain.resume("run", overrides=["savers.checkpoint.monitor=[]"]), 8)


def test_a_lost_best_is_made_again_from_a_checkpoint_of_its_step():
    train(until="5 epochs")
    (FOLDER / "best.pt").unlink()
    assert loaded() == after(3)
    assert_stands_for(pipetrain.resume("run"), 3)


def test_without_the_record_the_checkpoints_say_which_is_best():
    train()
    Path("run/stats.h5").unlink()
    assert loaded() == after(3)
    assert files.read(FOLDER / "last.pt")["reading_version"] == 3


def test_no_two_checkpoints_share_a_file_and_a_resume_breaks_hard_links():
    train(until="3 epochs")
    pipetrain.fork("run", step=3, out="fork", until="4 epochs")
    assert {path.stat().st_nlink for path in Path().glob("*/checkpoints/*")} == {1}
    (FOLDER / "best.pt").unlink()
    (FOLDER / "best.pt").hardlink_to(FOLDER / "step-00000003.pt")
    pipetrain.resume("run", until="4 epochs")
    assert {path.stat().st_nlink for path in FOLDER.iterdir()} == {1}
    assert loaded() == after(3)


def test_a_stored_run_tests_its_last_weights_and_loads_its_best(tmp_path):
    folder, moved = reading_2("grades", tmp_path)
    run = pipetrain.resume(folder, overrides=moved | {"savers.checkpoint.monitor": "max loss"})
    losses = run.summary["valid"].set_index("step")["loss"]
    assert run.weights.step == losses.loc[7:].idxmax() < run.summary["test"]["step"].item()
    assert "best_weights" not in read_record(folder).attributes


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.bfloat16, "fp32"), (torch.float16, "fp32"), (torch.float32, "bf16")],
)
def test_losses_are_computed_in_float32(dtype, precision):
    def similarity(output, target):
        return (output.T @ output).mean() / 3

    model = nn.Linear(1, 1, bias=False).to(dtype)
    nn.init.constant_(model.weight, 1.0625)
    points = TensorDataset(torch.ones(4, 1, dtype=dtype), torch.ones(4, 1, dtype=dtype))
    tables = {"model": model, "data": {"train": points}, "losses.fit": {"use": similarity}}
    run = train(tables | {"run.precision": precision, "run.length": "1 step"})
    assert run.train["loss"][0] == pytest.approx(4 * 1.0625**2 / 3, rel=1e-6)
