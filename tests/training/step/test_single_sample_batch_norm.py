"""BatchNorm, where an epoch or a batch leaves one sample over."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from training_kit import assert_resumes_exactly, assert_same_weights, plain_loop, points, small

import pipetrain
from pipetrain import InputError


def normed(**options):
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5, **options), nn.Linear(5, 3))


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(zip(*points(17).tensors, strict=True))


@pytest.mark.parametrize(
    ("data", "loader", "sizes"),
    [
        (points(17), {}, [[8], [8], [1]]),
        (Stream(), {}, [[8], [8], [1]]),
        (points(17), {"batch_size": 9, "micro_batch_size": 4}, [[4, 4, 1], [4, 4]]),
    ],
)
def test_a_single_sample_is_normalised_by_the_running_statistics(data, loader, sizes):
    model = normed()
    plain = copy.deepcopy(model)
    run = pipetrain.train(small(data={"train": data}, model=model, loader=loader))

    sgd, losses = torch.optim.SGD(plain.parameters(), 0.1), []
    flat = [size for batch in sizes for size in batch]
    parts = zip(*(tensor.split(flat) for tensor in points(17).tensors), strict=True)
    for batch in sizes:
        total = 0
        for size, (inputs, targets) in zip(batch, parts, strict=False):
            plain.train(size > 1)
            total = total + functional.cross_entropy(plain(inputs), targets) * size / sum(batch)
        sgd.zero_grad()
        total.backward()
        sgd.step()
        losses.append(total.item())
    assert list(run.train["loss"]) == pytest.approx(losses, rel=1e-5)
    assert_same_weights(model, plain, 1e-5)
    assert model[1].training
    assert "forward" not in vars(model[1])


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_single_sample_with_several_values_a_channel_trains_as_in_torch(batch_size):
    model = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.BatchNorm1d(1), nn.Flatten(), nn.Linear(4, 3))
    plain, data = copy.deepcopy(model), points(9)
    pipetrain.train(small(data={"train": data}, model=model, loader={"batch_size": batch_size}))
    plain_loop(plain, torch.optim.SGD(plain.parameters(), 0.1), data, batch_size)
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    "make",
    [
        lambda: normed(track_running_stats=False),
        lambda: Checkpointed(*normed()),
        lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(3)),
    ],
    ids=["untracked", "checkpointed", "lazy"],
)
def test_other_forms_of_the_layer_train_validate_and_resume(make):
    data = {"train": points(17), "valid": points(9)}
    run = assert_resumes_exactly(small(data=data, model={"use": make}))
    assert run.valid["loss"].notna().all()


@pytest.mark.parametrize("key", ["batch_size", "micro_batch_size"])
def test_batch_norm_is_refused_if_every_pass_has_one_sample(key):
    with pytest.raises(InputError, match=rf"loader\.{key}: .* BatchNorm .* make it 2 or more"):
        pipetrain.train(small(model=normed(), loader={key: 1}), out="run")
    assert pipetrain.open_run("run").train.empty
