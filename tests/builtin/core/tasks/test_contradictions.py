"""A loss, outputs and targets that do not agree stop the run before its first update."""

import copy
from pathlib import Path

import pytest
import torch
from pipeline_kit import in_empty_folder, write  # noqa: F401
from task_kit import Echo, echoing, learning, seeded  # noqa: F401
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset
from training_kit import start

import pipetrain
from pipetrain import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


class SigmoidInEvaluation(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.training else super().forward(x).sigmoid()


def ending_in(layer, width=3):
    return nn.Sequential(nn.Linear(4, width), layer)


def cases():
    classes, numbers = torch.arange(24) % 3, torch.linspace(-1, 1, 24)
    tags = (torch.arange(72).view(24, 3) % 5 < 2).float()
    late_tags = functional.one_hot(classes).float()
    late_tags[-1] = 1
    logits, logs, broadcasts = (
        "expects logits",
        "expects log-probabilities",
        "every output with every",
    )
    return {
        "softmax": (classes, ending_in(nn.Softmax(1)), "cross_entropy", logits),
        "softmax, torch's": (classes, ending_in(nn.Softmax(1)), nn.CrossEntropyLoss(), logits),
        "softmax, wrapped": (
            *(classes, ending_in(nn.Softmax(1))),
            *(
                lambda output, target: functional.cross_entropy(
                    output, target, label_smoothing=0.1
                ),
                logits,
            ),
        ),
        "sigmoid": (tags, ending_in(nn.Sigmoid()), "bce", logits),
        "sigmoid, dice": (tags, ending_in(nn.Sigmoid()), "dice", logits),
        "nll": (classes, nn.Linear(4, 3), "nll", logs),
        "nll after a softmax": (classes, ending_in(nn.Softmax(1)), nn.NLLLoss(), logs),
        "broadcast, class": (numbers, nn.Linear(4, 1), nn.L1Loss(), broadcasts),
        "broadcast, function": (numbers, nn.Linear(4, 1), functional.mse_loss, broadcasts),
        "broadcast, by hand": (
            numbers,
            nn.Linear(4, 1),
            lambda output, target: (output - target).abs().mean(),
            broadcasts,
        ),
        "broadcast, hinge": (
            *(numbers.sign().long(), nn.Linear(4, 1)),
            *(lambda output, target: (1 - output * target).relu().mean(), broadcasts),
        ),
        "several labels": (late_tags, nn.Linear(4, 3), "cross_entropy", "several labels"),
        "evaluation": (tags, SigmoidInEvaluation(4, 3), "bce", "else in evaluation mode"),
        "-1 for torch": (2 * tags - 1, nn.Linear(4, 3), nn.BCEWithLogitsLoss(), "some are -1"),
        "beyond 1": (numbers.abs() * 3, nn.Linear(4, 1), "bce", "some targets are 3"),
    }


@pytest.mark.parametrize("name", cases())
def test_a_contradiction_stops_the_run_and_names_the_override(name):
    targets, model, loss, message = cases()[name]
    before = copy.deepcopy(model.state_dict())
    pipeline = learning(torch.randn(24, 4), targets, model, loss, loader={"batch_size": 8})
    pipeline["loader"]["shuffle"], pipeline["run"] = False, {"length": "2 steps"}
    with pytest.raises(InputError, match=rf"{message}.*task\.strict = false"):
        pipetrain.train(pipeline)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert len(pipetrain.train(pipeline | {"task": {"strict": False}}).train) == 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, target: (output[:, 0] - target).square().mean(),
        lambda output, target: (
            ((output - output.T) * (target[:, None] - target).sign()).sigmoid().mean()
        ),
        lambda output, target: (output.mean() - target.mean()).square(),
    ],
    ids=["elementwise", "pairs", "means"],
)
def test_a_loss_that_only_looks_like_broadcasting_trains(loss):
    assert len(pipetrain.train(echoing(torch.randn(12, 1), torch.randn(12), loss)).train) == 1


def test_a_custom_step_may_not_broadcast_either():
    model = nn.Linear(4, 1)

    def step(batch, update):
        def objective(part):
            output = model(part.input)
            return pipetrain.Outcome({"main": functional.mse_loss(output, part.target)}, output)

        return update(objective)

    with pytest.raises(InputError, match="every output with every target"):
        pipetrain.train(echoing(torch.randn(12, 4), torch.randn(12), "mse", model=model, step=step))


def test_a_stated_shift_that_the_loss_does_not_apply_is_refused():
    inputs, targets = torch.randn(8, 5, 7), torch.randint(5, (8, 7))
    with pytest.raises(InputError, match="the loss goes by shift = false"):
        pipetrain.train(echoing(inputs, targets, nn.CrossEntropyLoss(), task={"shift": True}))


def test_fewer_outputs_than_named_classes_are_refused():
    samples = TensorDataset(torch.randn(8, 2), torch.arange(8) % 2)
    data = pipetrain.Data(samples, classes=["a", "b", "c"])
    with pytest.raises(InputError, match="2 outputs, but the data has 3 classes"):
        pipetrain.train(echoing(*samples.tensors, "cross_entropy") | {"data": data})


@pytest.mark.parametrize("layer", [nn.Sigmoid(), nn.ReLU(), nn.Softplus()])
def test_a_model_that_is_never_negative_needs_a_target_that_is_not_standardised(layer):
    write(
        "rows.csv",
        "a,b,c,d,y\n" + "".join(f"{row % 7},{row % 5},1,2,{row / 31}\n" for row in range(30)),
    )
    data = {"use": "table", "path": "rows.csv", "target": "y"}
    pipeline = echoing(torch.ones(1), torch.ones(1), "mse", model=ending_in(layer, 1))
    with pytest.raises(InputError, match=r"below 0.*data\.standardize = false"):
        pipetrain.train(pipeline | {"data": data})
    assert len(pipetrain.train(pipeline | {"data": data | {"standardize": False}}).train) == 1


def test_probing_the_model_and_the_loss_changes_nothing():
    class Remembering(nn.Linear):
        carried = 0.0

        def forward(self, x):
            output = super().forward(x) + self.carried + torch.rand(()) * self.training
            self.carried = output.detach().mean()
            return output

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, output, target):
            self.calls += 1
            return functional.cross_entropy(output + torch.rand(3), target) * self.calls.item()

    def run(**tables):
        torch.manual_seed(0)
        inputs, targets = torch.randn(24, 4), torch.arange(24) % 3
        pipeline = learning(inputs, targets, Remembering(4, 3), Counting(), **tables)
        return pipetrain.train(pipeline | {"run": {"length": "3 steps"}}).train

    assert list(run()["loss"]) == list(run(task=pipetrain.Task())["loss"])
    assert "accuracy" in run()


JOB = """
import os, pathlib, pipetrain, torch
from torch import distributed, nn

def exchanging(output, target):
    distributed.all_reduce(torch.ones(1))
    return nn.functional.cross_entropy(output, target)

class Late(torch.utils.data.IterableDataset):
    def __iter__(self):  # Only one of the processes gets the 0.
        return ((torch.ones(4), label) for label in torch.tensor([-1, 1] * 300 + [0]))

def train(out, **tables):
    usual = {"optimizer": {"use": "adam"}, "loader": {"batch_size": 101}}
    return pipetrain.train(usual | tables, out=out)

torch.manual_seed(0)
samples = torch.utils.data.TensorDataset(torch.randn(101, 4), torch.arange(101) % 3)
train("valid_loss", data={"train": samples}, model=nn.Linear(4, 3), loss=exchanging)
try:
    train("late", data={"train": Late()}, model=nn.Linear(4, 1), loss={"use": "bce"})
except pipetrain.InputError as error:
    pathlib.Path(os.environ["RANK"]).write_text(str(error))
"""


@pytest.mark.slow
def test_processes_choose_the_task_and_stop_together():
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = start(*options, write("job.py", JOB), module="torch.distributed.run")
    try:
        output, _ = job.communicate(timeout=300)
    finally:
        job.terminate()
    assert job.returncode == 0, output
    assert "accuracy" in pipetrain.open_run("valid_loss").train
    assert all("has the target 0" in Path(rank).read_text() for rank in "01")
