"""Models are built, then handed to the strategy, and only then given optimizers."""

from pathlib import Path

import pytest
import torch
from pipeline_kit import write
from torch import nn
from torch.nn.parameter import is_lazy
from training_kit import assert_same_run, small

import pipetrain
from pipetrain.distributed.strategy import Strategy
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.training import launch

CODE = """
import torch
from torch import nn
import pipetrain

def points(size):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))

def data():
    return {"train": points(40), "valid": points(9)}

def data_with_ref(other):
    return data()

def data_that_calls_the_model(run: pipetrain.RunView):
    run.models["main"](torch.zeros(1, 4))
    return data()

def model(lazy: bool = False):
    last = nn.LazyLinear(3) if lazy else nn.Linear(8, 3)
    return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), last)

class Regularised(nn.Module):
    def __init__(self, run: pipetrain.RunView):
        super().__init__()
        self.temperature = nn.Parameter(torch.rand(()) + 1)
        self.weights = list(run.models["main"].parameters())

    def forward(self, output, target):
        penalty = sum(weight.square().sum() for weight in self.weights)
        return nn.functional.cross_entropy(output / self.temperature, target) + 0.1 * penalty

class Rate:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __call__(self, output, target):
        return torch.tensor(self.optimizer.param_groups[0]["lr"])

class TaskWithRef(pipetrain.Task):
    def __init__(self, optimizer=None, schedule=None):
        optimizer = optimizer or schedule.scheduler.optimizer
        assert optimizer.param_groups[0]["params"][0].shape == (8, 4)
"""
PIPELINE = """
drop = ["reporters.progress"]
run.length = "7 steps"
data.use = "./parts.py:data"
loader.batch_size = 8
model.use = "./parts.py:model"
loss.use = "torch.nn:CrossEntropyLoss"
optimizer = { use = "adam", lr = 0.05 }
schedule = { use = "torch.optim.lr_scheduler:StepLR", step_size = 1 }
"""
OPTIMIZER, SCHEDULE = {"ref": "optimizers.main"}, {"ref": "schedules.main"}
CASES = {
    "plain": {},
    "groups": {"optimizer.groups": [{"match": ["*.bias"], "lr": 0.2}]},
    "lazy layer": {"model.lazy": True},
    "loss that holds parameters": {"loss.use": "./parts.py:Regularised"},
    "weight average": {"schedules.ema.use": "ema"},
    "data that calls the model": {"data.use": "./parts.py:data_that_calls_the_model"},
    "data with an optimizer": {"data.use": "./parts.py:data_with_ref", "data.other": OPTIMIZER},
    "metric with an optimizer": {
        "metrics.rate": {"use": "./parts.py:Rate", "optimizer": OPTIMIZER}
    },
}


class ReplacingStrategy(Strategy):
    """Gives each module new parameters, as FSDP2 does, and spoils the old ones."""

    def __init__(self):
        self.calls = []

    def place(self, model, device):
        self.calls.append("place")

    def attach(self, modules, plan, device):
        self.calls += modules
        for layer in nn.ModuleList(modules.values()).modules():
            for name, old in list(layer.named_parameters(recurse=False)):
                if not is_lazy(old):
                    setattr(layer, name, nn.Parameter(old.detach().clone(), old.requires_grad))
                    old.data.fill_(torch.nan)


@pytest.fixture
def pipeline():
    write("parts.py", CODE)
    return write("pipeline.toml", PIPELINE)


@pytest.mark.parametrize("overrides", CASES.values(), ids=CASES)
def test_a_strategy_that_replaces_parameters_trains_and_resumes_alike(
    pipeline, overrides, monkeypatch
):
    expected = pipetrain.train(pipeline, out="expected", overrides=overrides)
    strategy = ReplacingStrategy()
    monkeypatch.setattr(launch, "choose_strategy", lambda: strategy)
    pipetrain.train(pipeline, out="replaced", overrides=overrides, until="3 steps")
    assert strategy.calls.count("models.main") == 1
    assert_same_run(pipetrain.resume("replaced"), expected)


def test_models_are_compiled_after_the_strategy_has_had_them(pipeline, monkeypatch):
    strategy = ReplacingStrategy()
    monkeypatch.setattr(launch, "choose_strategy", lambda: strategy)
    monkeypatch.setattr(torch, "compile", lambda call, mode: strategy.calls.append("compile"))
    pipetrain.train(pipeline, out="run", overrides={"run.compile": True})
    assert strategy.calls == ["place", "models.main", "losses.main", "compile"]


@pytest.mark.parametrize("ref", [{"optimizer": OPTIMIZER}, {"schedule": SCHEDULE}], ids=str)
def test_a_model_loads_though_its_task_refers_to_an_optimizer(pipeline, ref):
    task = {"use": "./parts.py:TaskWithRef", **ref}
    run = pipetrain.train(pipeline, out="run", overrides={"task": task})
    saved = torch.load(Path("run/checkpoints/best.pt"), weights_only=True)["models"]["main"]
    torch.testing.assert_close(pipetrain.load_model(run.folder).state_dict(), saved)


@pytest.mark.parametrize("ref", [OPTIMIZER, SCHEDULE], ids=str)
def test_inference_can_rebuild_data_that_refers_to_an_optimizer(pipeline, ref):
    """As it does for an export's example, or for a preprocessor that only the data can make."""
    overrides = {"data.use": "./parts.py:data_with_ref", "data.other": ref}
    pipetrain.train(pipeline, out="run", overrides=overrides)
    assert TrainedRun.open("run", None, None).data.prepared.info.sizes == {"train": 40, "valid": 9}


@pytest.mark.parametrize("table", ["model", "loss"])
def test_a_ref_to_the_optimizer_from_what_it_trains_is_refused(table):
    def factory(optimizer):
        pytest.fail("it cannot have been built")

    with pytest.raises(pipetrain.InputError, match=f"{table}.*cycle of refs"):
        pipetrain.train(small(**{table: {"use": factory, "optimizer": OPTIMIZER}}))
