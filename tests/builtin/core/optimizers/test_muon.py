import copy

import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from torch import nn
from training_kit import assert_same_run, small

import pipetrain
from pipetrain.builtin.core.optimizers.orthogonal import Muon, hidden_weights, orthogonalized

OPTIONS = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1, "ns_steps": 5}


def muon(model, **options):
    options = OPTIONS | {"nesterov": True, "beta2": 0.95, "eps": 1e-8} | options
    return Muon(model.parameters(), hidden_weights([model]), True, orthogonalize=None, **options)


def descend(model, optimizers, inputs):
    for _ in range(5):
        model.zero_grad()
        (model(inputs) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@pytest.mark.parametrize("nesterov", [True, False])
def test_steps_are_those_of_torchs_muon_and_adamw(nesterov):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 3))
    theirs, inputs = copy.deepcopy(ours), torch.randn(32, 5)
    hidden = [theirs[0].weight, theirs[2].weight]
    others = [theirs[0].bias, theirs[2].bias, *theirs[4].parameters()]
    descend(ours, [muon(ours, nesterov=nesterov)], inputs)
    references = [
        torch.optim.Muon(hidden, nesterov=nesterov, adjust_lr_fn="match_rms_adamw", **OPTIONS),
        torch.optim.AdamW(others, lr=0.02, betas=(0.9, 0.95), weight_decay=0.1),
    ]
    descend(theirs, references, inputs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [(4, 30), (30, 4), (1, 9)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalized(matrix, 5) @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-4, rtol=0)
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_filters_move_as_the_rows_of_a_matrix(layout):
    torch.manual_seed(0)
    convolution = nn.Sequential(nn.Conv2d(3, 6, 4), nn.Flatten(), nn.Linear(6, 2))
    linear = nn.Sequential(nn.Flatten(), nn.Linear(48, 6), copy.deepcopy(convolution[2]))
    linear[1].weight.data = convolution[0].weight.data.flatten(1).clone()
    linear[1].bias.data = convolution[0].bias.data.clone()
    inputs = torch.randn(32, 3, 4, 4)
    for model in (convolution.to(memory_format=layout), linear):
        optimizer = muon(model)
        optimizer._in_bf16 = False
        descend(model, [optimizer], inputs)
    torch.testing.assert_close(
        convolution[0].weight.flatten(1), linear[1].weight, atol=1e-3, rtol=0
    )


def test_embeddings_norms_and_a_tied_head_are_left_to_adamw():
    layers = {
        "words": nn.Embedding(9, 4),
        "norm": nn.LayerNorm((2, 4)),
        "attention": nn.MultiheadAttention(4, 2),
        "head": nn.Linear(4, 9),
    }
    model = nn.ModuleDict(layers)
    model.places = nn.Parameter(torch.zeros(2, 4))
    model.head.weight = model.words.weight
    hidden = hidden_weights([model])
    names = [name for name, parameter in model.named_parameters() if parameter in hidden]
    assert names == ["attention.in_proj_weight", "attention.out_proj.weight"]


def test_a_run_reports_which_tensors_muon_takes_and_resumes_exactly(capsys):
    groups = [{"match": "body.0.weight", "orthogonalize": False}]
    pipeline = small(
        run={"length": "9 epochs"},
        model={"use": "mlp", "hidden": [8, 8]},
        optimizer={"use": "muon", "lr": 0.05, "groups": groups},
        schedule={"use": "one_cycle"},
    )
    whole = pipetrain.train(pipeline, out="whole")
    note = "Muon takes 1 of the 6 tensors, and AdamW the others, with body.0.weight, head.weight."
    assert note in capsys.readouterr().err
    assert whole.train["loss"].iloc[-5:].mean() < 0.7 * whole.train["loss"].iloc[0]
    pipetrain.train(pipeline, out="paused", until="8 steps")
    assert_same_run(whole, pipetrain.train(pipeline, out="paused", resume=True))


def test_sparse_gradients_and_lazy_layers_train():
    def model():
        return nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.LazyLinear(6), nn.Linear(6, 5))

    numbers = torch.arange(50) % 5
    data = {"train": torch.utils.data.TensorDataset(numbers, numbers)}
    tables = {"data": data, "model": {"use": model}, "optimizer": {"use": "muon", "lr": 0.1}}
    run = pipetrain.train(small(run={"length": "3 epochs"}, **tables), out="run")
    assert run.train["accuracy"].iloc[-1] == 1
