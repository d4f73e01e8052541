"""Models as people write them, through training, a resume, `predict` and `export`."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from torch import distributions, nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.data import TensorDataset
from training_kit import assert_resumes_exactly, assert_same_weights, plain_loop, points, small

import pipetrain
from pipetrain import InputError
from pipetrain.diagnostics.dry_run import try_stages
from pipetrain.diagnostics.replay.step import replay
from pipetrain.diagnostics.verify import verify_resume
from pipetrain.inference.export import export
from pipetrain.inference.predict import Predictions
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.pipeline.load import load_plan
from pipetrain.testing import check_device

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(weight_norm|CSR tensor|Sparse invariant|Complex|Validating sparse)"
)

X, Y = points(20).tensors
WORDS = (X.abs() * 3).long().clamp(max=8)
SEQUENCES = [(X[row : row + 1 + row % 3], Y[row]) for row in range(18)]


class Tied(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Embedding(9, 5), nn.Linear(5, 9))
        self[1].weight = self[0].weight


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.LazyLinear(3), nn.LazyLinear(3)

    def forward(self, inputs):
        return self.used(inputs)


class Masked(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))
        self.fixed = nn.Parameter(self.mask.clone(), requires_grad=False)

    def forward(self, inputs):
        return super().forward(inputs @ (self.mask + self.fixed).softmax(1))


class Sampling(Layer):
    def forward(self, inputs):
        return distributions.Normal(super().forward(inputs), 0.1).rsample()


@dataclass
class Scores:
    logits: torch.Tensor


class Named(Layer):
    def forward(self, inputs):
        return Scores(super().forward(inputs))


class Spectral(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, dtype=torch.complex64)

    def forward(self, inputs):
        return super().forward(torch.fft.rfft(inputs)).abs()


class TakesDict(nn.Linear):
    def __init__(self):
        super().__init__(4, 3, dtype=torch.float64)

    def forward(self, batch):
        return super().forward(batch["a"] + batch["b"])


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, packed):
        return super().forward(packed)[1][0]


def packing(items):
    inputs, targets = zip(*items, strict=True)
    return rnn.pack_sequence(inputs, enforce_sorted=False), torch.stack(targets)


class Graph(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", torch.eye(4).flip(0).to_sparse())

    def forward(self, inputs):
        return super().forward(torch.sparse.mm(self.links, inputs.T).T)

    def get_extra_state(self):
        return {"version": 2}

    def set_extra_state(self, state):
        assert state == {"version": 2}


class Remembering(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0, 4))
        self.register_buffer("centre", None)

    def forward(self, inputs):
        if self.training:
            self.seen = torch.cat([self.seen, inputs])
            self.centre = self.seen.mean(0)
        return super().forward(inputs - self.centre)


def pipeline(make, data=None, **tables):
    data = data or TensorDataset(X, Y)
    usual = {"optimizer": {"use": "adam"}, "schedule": {"use": "ema", "decay": 0.5}}
    return small(data={"train": data, "valid": data}, model={"use": make}, **usual | tables)


def trained(tables):
    run = assert_resumes_exactly(tables, length="4 steps", pause="2 steps")
    assert np.isfinite(run.valid["loss"]).all()
    return TrainedRun.open(run.folder, "last", load_plan(tables).live)


COMPLEX = torch.complex(X, X.flip(1))
TRACEABLE = {
    "tied": (pipeline(Tied, TensorDataset(WORDS, WORDS.roll(-1, 1))), WORDS),
    "lazy": (pipeline(lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())), X),
    "weight norm": (pipeline(lambda: nn.utils.weight_norm(Layer())), X),
    "infinite buffer": (pipeline(Masked), X),
    "sampling": (pipeline(Sampling), X),
    "dataclass": (pipeline(Named, loss=lambda out, y: functional.cross_entropy(out.logits, y)), X),
    "complex weights": (pipeline(Spectral), X),
    "complex data": (
        pipeline(
            lambda: nn.Linear(4, 4, dtype=torch.complex64),
            TensorDataset(COMPLEX.cdouble(), COMPLEX),
            loss=lambda output, target: (output - target).abs().mean(),
        ),
        COMPLEX,
    ),
    "float64 dict": (
        pipeline(TakesDict, [{"a": x, "b": x, "label": y} for x, y in zip(X, Y, strict=True)]),
        {"a": X.double(), "b": X.double()},
    ),
    "bfloat16": (pipeline(lambda: Layer().bfloat16()), X.bfloat16()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRACEABLE)
def test_a_model_resumes_exactly_and_its_export_gives_its_outputs(name):
    tables, inputs = TRACEABLE[name]
    run = trained(tables)
    export(run, Path("model.pt2"), None)
    model, program = run.build_model(None), torch.export.load("model.pt2").module()
    torch.manual_seed(0)
    expected = model(inputs)
    torch.manual_seed(0)
    found = program(*inputs.values()) if isinstance(inputs, dict) else program(inputs)
    torch.testing.assert_close(found, vars(expected) if name == "dataclass" else expected)


@pytest.mark.parametrize(
    "tables",
    [
        pipeline(Recurrent, SEQUENCES, loader={"collate": packing}),
        pipeline(WithSpare),
        pipeline(Remembering),
    ],
    ids=["packed", "unused lazy layer", "growing buffers"],
)
def test_a_model_resumes_exactly_and_its_weights_are_exported(tables):
    run = trained(tables)
    export(run, Path("model.safetensors"), None)
    with safetensors.safe_open("model.safetensors", "pt") as file:
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    averages = run.saved["evaluation_models"]["main"]
    torch.testing.assert_close(
        stored, {key: value for key, value in averages.items() if "spare" not in key}
    )


@pytest.mark.slow
def test_packed_sequences_reach_a_gpu_with_their_sizes_on_the_cpu():
    check_device(pipeline(Recurrent, SEQUENCES, loader={"collate": packing}), allow_syncs=True)


def test_a_sparse_buffer_and_extra_state_are_in_the_exported_weights():
    export(trained(pipeline(Graph)), Path("model.safetensors"), None)
    with safetensors.safe_open("model.safetensors", "pt") as file:
        indices, values, shape = (
            file.get_tensor(f"links.{part}") for part in ("indices", "values", "shape")
        )
        assert json.loads(file.metadata()["extra_state"]) == {"_extra_state": {"version": 2}}
    links = torch.sparse_coo_tensor(indices, values, shape.tolist())
    assert links.to_dense().equal(torch.eye(4).flip(0))


@pytest.mark.slow
def test_a_sparse_parameter_is_saved_and_compared():
    def make():
        model = Graph()
        model.links = nn.Parameter(model.links)
        return model

    tables = pipeline(make, optimizer={"use": "sgd", "lr": 0.1})
    assert try_stages(load_plan(tables)).error is None
    assert verify_resume(lambda: load_plan(tables), steps=4).identical


def test_a_step_on_sparse_inputs_is_replayed():
    torch.save((X.relu().to_sparse(), Y), "data.pt")
    code = "def points(): return torch.utils.data.TensorDataset(*torch.load('data.pt'))"
    Path("data.py").write_text(f"import torch\n{code}")
    run = pipetrain.train(small(data={"use": "./data.py:points"}))
    result = replay(run.folder, 2)[0]
    assert result.confirmed
    assert {sample.index: sample.largest_input for sample in result.samples} == {
        row: float(X[row].relu().max()) or None for row in range(8, 16)
    }


def test_an_output_that_is_no_tensor_is_not_traced():
    class Uncertain(Layer):
        def forward(self, inputs):
            return distributions.Categorical(logits=super().forward(inputs))

    run = trained(pipeline(Uncertain, loss=lambda output, y: -output.log_prob(y).mean()))
    with pytest.raises(InputError, match=r"gives a Categorical.* \.safetensors"):
        export(run, Path("model.pt2"), None)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float64, "fp32"), (torch.bfloat16, "fp32"), (torch.bfloat16, "bf16")],
)
def test_new_rows_reach_the_model_in_its_own_type(dtype, precision):
    rows = X.double() / 3
    tables = pipeline(lambda: Layer().to(dtype), TensorDataset(rows, X[:, :3]), loss={"use": "mse"})
    run = trained(tables | {"run": {"precision": precision}})
    np.save("new.npy", rows)
    found = [list(row.values())[1:] for row in Predictions(run, Path("new.npy"), None)]
    assert found == run.build_model(None)(rows.to(dtype)).tolist()


@pytest.mark.parametrize(
    ("layout", "by_item", "micro"),
    [(torch.sparse_coo, False, None), (torch.sparse_csr, False, 3), (torch.sparse_coo, True, 3)],
)
def test_sparse_inputs_stay_sparse_and_train_as_dense_ones(layout, by_item, micro):
    data = TensorDataset(X.relu().to_sparse(layout=layout), Y)
    data = [data[row] for row in range(len(data))] if by_item else data
    model, plain, layouts = Layer(), Layer(), set()
    plain.load_state_dict(model.state_dict())
    model.register_forward_pre_hook(lambda _, inputs: layouts.add(inputs[0].layout))
    pipetrain.train(small(data={"train": data}, model=model, loader={"micro_batch_size": micro}))
    plain_loop(plain, torch.optim.SGD(plain.parameters(), 0.1), TensorDataset(X.relu(), Y))
    assert_same_weights(model, plain, 1e-6)
    assert layouts == {layout}


@pytest.mark.parametrize("target", [0, 1])
def test_sparse_targets_pass_the_dry_run_and_changed_values_are_noticed(target):
    def tables(values):
        data = TensorDataset(values.to_sparse(), values.to_sparse())
        loader = {"target": target}
        return pipeline("mlp", data, loss={"use": "mse"}, loader=loader, schedule=None)

    dry_run = try_stages(load_plan(tables(X.relu())))
    assert (dry_run.error, dry_run.batch["input"]) == (None, "float32 [8, 4], sparse")
    pipetrain.train(tables(X.relu()), out="run", until="1 step")
    with pytest.raises(InputError, match="the data has changed"):
        pipetrain.train(tables(X.relu() * 2), out="run", resume=True)
