"""Closures, sparse gradients, fp16 and parameters that no optimizer holds, against plain torch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from training_kit import (
    assert_resumes_exactly,
    assert_same_weights,
    each_batch,
    plain_loop,
    points,
    small,
)

import pipetrain
from pipetrain import InputError, Outcome
from pipetrain.testing import simulated_gpu

LBFGS = {"use": "torch.optim:LBFGS", "max_iter": 4, "line_search_fn": "strong_wolfe"}


def two_layers():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


class Penalised(nn.Linear):
    def forward(self, inputs):
        pipetrain.publish("passes", 1, reduce="sum")
        pipetrain.add_loss("ridge", self.weight.square().sum())
        return super().forward(inputs)


@pytest.mark.parametrize("micro", [None, 3])
def test_lbfgs_takes_torchs_steps_and_a_batch_is_still_one_row(micro):
    torch.manual_seed(0)
    model = Penalised(4, 3)
    plain = copy.deepcopy(model)
    run = pipetrain.train(small(model=model, optimizer=LBFGS, loader={"micro_batch_size": micro}))

    def loss(output, target):
        return functional.cross_entropy(output, target) + plain.weight.square().sum()

    lbfgs = torch.optim.LBFGS(plain.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    expected = plain_loop(plain, lbfgs, loss=loss)
    assert list(run.train["loss_total"]) == pytest.approx(expected, rel=1e-3)
    assert list(run.train["passes"]) == [3 if micro else 1] * 6 + [1]
    assert_same_weights(model, plain, 1e-3 if micro else 0)


def test_lbfgs_resumes_exactly():
    assert_resumes_exactly(small(optimizer=LBFGS, model={"use": "mlp", "dropout": 0.1}))


def test_lbfgs_leaves_a_layer_alone_once_it_is_frozen():
    model, seen = two_layers(), []
    look = each_batch(lambda *_: seen.append([layer.bias.clone() for layer in model[::2]]))
    freeze = {"use": "freeze", "patterns": "0", "after": "2 steps"}
    tables = {"optimizer": LBFGS, "schedule": freeze, "reporters": {"look": look}}
    pipetrain.train(small(data={"train": points(32)}, model=model, **tables))
    assert [*map(torch.equal, seen[1], seen[-1])] == [True, False]


def test_lbfgs_beside_another_optimizer_sees_the_weights_that_it_left():
    model = two_layers()
    plain = copy.deepcopy(model)
    optimizers = {
        "head": {"use": "torch.optim:LBFGS", "max_iter": 2, "lr": 0.1, "params": "2"},
        "body": {"use": "sgd", "lr": 0.1, "params": "0"},
    }
    data = points(8)
    pipetrain.train(small(data={"train": data}, model=model, optimizer=None, optimizers=optimizers))
    plain_loop(plain, torch.optim.SGD(plain[0].parameters(), 0.1), data)
    plain_loop(plain, torch.optim.LBFGS(plain[2].parameters(), 0.1, max_iter=2), data)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("setting", [{"clip_norm": 1.0}, {"precision": "fp16"}])
def test_lbfgs_is_refused_with_clipped_or_scaled_gradients(setting, tmp_path):
    with pytest.raises(InputError, match=rf"run\.{next(iter(setting))}: LBFGS"):
        pipetrain.train(small(run=setting, optimizer=LBFGS), out="run")
    assert not (tmp_path / "run").exists()


def test_layers_outside_every_optimizer_get_no_backward_pass():
    model, reached = two_layers(), []
    plain = copy.deepcopy(model)
    model[0].weight.register_hook(reached.append)
    pipetrain.train(small(model=model, optimizer={"use": "sgd", "lr": 0.1, "params": "2"}))
    plain_loop(plain, torch.optim.SGD(plain[2].parameters(), 0.1))
    assert (reached, model[0].weight.grad) == ([], None)
    assert_same_weights(model, plain)


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(self[2], self[1](self[0](inputs)), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("body", [{}, {"body": {"use": "sgd", "params": "0"}}])
def test_a_layer_inside_a_reentrant_checkpoint_trains_by_itself(body):
    plain = two_layers()
    model = Checkpointed(*copy.deepcopy(plain))
    optimizers = {"head": {"use": "sgd", "lr": 0.1, "params": "2"}, **body}
    step = {"updates": [{"optimizers": ["head"]}]}
    pipetrain.train(small(model=model, optimizer=None, optimizers=optimizers, step=step))
    plain_loop(plain, torch.optim.SGD(plain[2].parameters(), 0.1))
    assert model[0].weight.grad is None
    assert_same_weights(model, plain)


def test_a_step_that_moves_parameters_by_hand_gets_each_batchs_gradient():
    model = two_layers()
    plain = copy.deepcopy(model)

    def step(batch, update):
        update(
            lambda part: Outcome({"main": functional.cross_entropy(model(part.input), part.target)})
        )
        if model.training:
            for parameter in model[0].parameters():
                parameter.data -= 0.1 * parameter.grad

    optimizer = {"use": "sgd", "lr": 0.1, "params": "2"}
    pipetrain.train(small(model=model, optimizer=optimizer, step=step, drop=["metrics.accuracy"]))
    plain_loop(plain, torch.optim.SGD(plain.parameters(), 0.1))
    assert_same_weights(model, plain, 1e-6)


@pytest.mark.parametrize(
    ("table", "stays_sparse"),
    [
        ({"use": "sgd", "momentum": 0.9}, True),
        ({"use": "adagrad"}, True),
        ({"use": "sgd", "weight_decay": 0.1}, False),
        ({"use": "adamw"}, False),
        ({"use": "torch.optim:RMSprop"}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_train_as_dense_ones_under_any_optimizer(table, stays_sparse):
    words = torch.randint(9, (20, 4), generator=torch.Generator().manual_seed(0))
    dense = nn.Sequential(nn.EmbeddingBag(9, 5), nn.Linear(5, 3))
    sparse = copy.deepcopy(dense)
    sparse[0].sparse = True
    common = {"data": {"train": TensorDataset(words, words[:, 0] % 3)}, "run": {"clip_norm": 0.1}}
    runs = [
        pipetrain.train(small(model=layers, optimizer=table, **common))
        for layers in (dense, sparse)
    ]
    assert sparse[0].weight.grad.is_sparse == stays_sparse
    np.testing.assert_allclose(*(run.train["grad_norm"] for run in runs), rtol=1e-4)
    assert_same_weights(sparse, dense, 1e-5)


class Lookup(nn.Embedding):
    """Its layer does not say that its gradients are sparse."""

    def forward(self, inputs):
        return functional.embedding(inputs.argmax(1), self.weight, sparse=True)


def test_sparse_gradients_of_a_function_are_noticed():
    model = Lookup(4, 3)
    plain = nn.Sequential(nn.Embedding.from_pretrained(model.weight.clone(), freeze=False))
    pipetrain.train(small(model=model, optimizer={"use": "adam", "fused": False}))
    inputs, targets = points(50).tensors
    plain_loop(
        plain, torch.optim.Adam(plain.parameters()), TensorDataset(inputs.argmax(1), targets)
    )
    assert_same_weights(model, plain[0], 1e-6)


def test_sparse_adam_is_told_to_leave_dense_layers_to_another():
    with pytest.raises(InputError, match="the other layers to a second optimizer"):
        pipetrain.train(small(optimizer={"use": "torch.optim:SparseAdam"}))


def overflowing(**tables):
    data = points(48)
    data.tensors[0].mul_(30)
    run = {"precision": "fp16", "length": "3 epochs"} | tables.pop("run", {})
    return small(data={"train": data}, run=run, **tables)


def test_fused_sgd_starts_its_momentum_at_the_first_step_that_does_not_overflow():
    models, had_momentum = [two_layers()], []
    models.append(copy.deepcopy(models[0]))
    look = each_batch(lambda run, *_: had_momentum.append(bool(run.optimizers["main"].state)))
    for model, fused in zip(models, (False, True), strict=True):
        optimizer = {"use": "sgd", "momentum": 0.9, "dampening": 0.5, "fused": fused}
        pipetrain.train(overflowing(model=model, optimizer=optimizer, reporters={"look": look}))
    assert had_momentum[:18] == had_momentum[18:]
    assert (had_momentum[0], had_momentum[-1]) == (False, True)
    assert_same_weights(*models, 1e-4)


def test_a_step_that_overflowed_has_no_norm_and_the_epoch_has_the_mean_of_the_rest():
    run = pipetrain.train(overflowing(run={"clip_norm": 1.0}))
    assert np.isnan(run.train["grad_norm"][0])
    means = run.train.groupby("epoch")["grad_norm"].mean()
    assert np.isfinite(means).all()
    np.testing.assert_allclose(run.summary["train"]["grad_norm"], means, rtol=1e-6)


@pytest.mark.parametrize("use", ["adam", "adamw", "sgd"])
def test_on_mps_a_fused_optimizer_skips_the_steps_that_a_plain_one_does(use):
    models = [two_layers()]
    models.append(copy.deepcopy(models[0]))
    for model, fused in zip(models, (False, True), strict=True):
        with simulated_gpu("mps"):
            pipeline = overflowing(model=model, optimizer={"use": use, "fused": fused})
            pipetrain.train(pipeline, overrides={"run.length": "12 steps"})
    assert_same_weights(*models, 1e-4)


def test_clipping_does_not_spread_one_optimizers_overflow_to_anothers_weights():
    model = two_layers()
    before, overflows = copy.deepcopy(model), iter([torch.nan, torch.inf])
    model[0].bias.register_hook(lambda gradient: gradient * next(overflows))
    optimizers = {name: {"use": "adamw", "params": name} for name in "02"}
    pipeline = small(model=model, run={"precision": "fp16", "clip_norm": 1.0, "length": "2 steps"})
    del pipeline["optimizer"]
    pipetrain.train(
        pipeline | {"optimizers": {f"of_{name}": table for name, table in optimizers.items()}}
    )
    assert_same_weights(model, before)


def test_fp16_refuses_weights_that_are_in_16_bits_already():
    with pytest.raises(InputError, match="build the model in float32"):
        pipetrain.train(overflowing(model=two_layers().half()))


@pytest.mark.parametrize("micro", [None, 3])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("use", ["torch.nn:CrossEntropyLoss", "torch.nn.functional:cross_entropy"])
def test_torchs_losses_give_the_whole_batchs_value_over_micro_batches(use, reduction, micro):
    model, options = two_layers(), {"reduction": reduction, "ignore_index": 1}
    plain = copy.deepcopy(model)
    run = pipetrain.train(
        small(model=model, loss={"use": use, **options}, loader={"micro_batch_size": micro})
    )
    sgd = torch.optim.SGD(plain.parameters(), 0.1)
    expected = plain_loop(plain, sgd, loss=nn.CrossEntropyLoss(**options))
    assert list(run.train["loss"]) == pytest.approx(expected, rel=1e-5)
    assert_same_weights(model, plain, 1e-5)


def test_a_step_that_averages_a_summed_loss_is_right_over_micro_batches():
    model, total = two_layers(), nn.CrossEntropyLoss(reduction="sum")
    plain = copy.deepcopy(model)

    def step(batch, update):
        return update(
            lambda part: Outcome(
                {"main": total(y := model(part.input), part.target) / part.size}, y
            )
        )

    pipetrain.train(small(model=model, loss=total, step=step, loader={"micro_batch_size": 3}))
    plain_loop(plain, torch.optim.SGD(plain.parameters(), 0.1))
    assert_same_weights(model, plain, 1e-5)
