"""Each sample's input has one hash, whatever kind of dataset holds it."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Subset, TensorDataset

from pipetrain.data import input_hashes
from pipetrain.data.samples import Collator, IndexedSplit
from pipetrain.data.splits.sample_hashes import SampleHashes

ORIGINAL = torch.cat([torch.arange(300), torch.arange(0, 300, 10)])
X = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))[ORIGINAL]
Y = torch.arange(330) % 2


class Items(Dataset):
    def __init__(self, item, size=330):
        self.item, self.size = item, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.item(index)


class OwnNoise(Items):
    def __init__(self):
        self.size, self.noise = 330, np.random.default_rng(1)

    def __getitem__(self, index):
        return X[index] + self.noise.normal(), Y[index]


def padded(items):
    return pad_sequence([x for x, _ in items], batch_first=True), torch.stack([y for _, y in items])


def sample_hashes_of(collate=None, **datasets):
    collator = Collator(collate=collate)
    return SampleHashes(
        {name: IndexedSplit.of(dataset, collator) for name, dataset in datasets.items()}, True
    )


def same_partition(first, second):
    return np.array_equal(np.equal.outer(first, first), np.equal.outer(second, second))


def ragged(index):
    return X[index].repeat(1 + ORIGINAL[index] // 100), Y[index]


@pytest.mark.parametrize(
    ("dataset", "collate"),
    [
        (TensorDataset(X, Y), None),
        (TensorDataset(X.to_sparse(), Y), None),
        (list(zip(X, Y, strict=True)), None),
        (Items(lambda row: (X[row].numpy(), int(Y[row]))), None),
        (Items(lambda row: {"x": X[row], "label": Y[row]}), None),
        (Items(lambda row: (f"text {ORIGINAL[row]}", Y[row])), None),
        (Subset(Items(lambda row: (X[row - 5], Y[row - 5]), 335), range(5, 335)), None),
        (Items(ragged), padded),
        (Items(ragged), None),
        (Items(lambda row: (X[row] + torch.randn(4) * random.random(), Y[row])), None),
        (OwnNoise(), None),
    ],
)
def test_copies_and_only_copies_share_a_hash(dataset, collate):
    assert same_partition(sample_hashes_of(collate, train=dataset).copies, ORIGINAL.numpy())


def test_a_list_is_compared_with_tensors():
    sample_hashes = sample_hashes_of(
        train=TensorDataset(X[:300], Y[:300]), test=[(x, 0) for x in X[300:]]
    )
    assert same_partition(sample_hashes.copies, ORIGINAL.numpy())


def test_reading_leaves_every_generator_as_it_was():
    dataset, noisy = OwnNoise(), Items(lambda row: (X[row] + torch.randn(4), Y[row]))
    before = torch.get_rng_state()
    assert sample_hashes_of(train=dataset, valid=noisy).inputs is not None
    assert torch.equal(torch.get_rng_state(), before)
    assert dataset.noise.normal() == np.random.default_rng(1).normal()


def test_a_dataset_with_state_or_too_many_samples_is_not_read():
    stateful, huge = Items(None), Items(None, input_hashes.MAX_SAMPLES + 1)
    stateful.state_dict = lambda: {"count": 0}
    assert "state" in sample_hashes_of(train=stateful).why_no_inputs
    assert "too large" in sample_hashes_of(train=huge).why_no_inputs


def test_a_slow_machine_finds_the_same_copies(monkeypatch):
    hours = itertools.count(step=3600.0)
    with monkeypatch.context() as patched:
        for clock in ("monotonic", "perf_counter", "time"):
            patched.setattr(time, clock, hours.__next__)
        hashes = sample_hashes_of(train=Items(lambda row: (X[row], Y[row]))).inputs
    assert (hashes == hashes[ORIGINAL]).all()
    assert len(set(hashes)) == 300


def test_noise_that_cannot_be_seeded_gives_no_hashes():
    dataset = Items(lambda row: (X[row] + np.random.default_rng().normal(), Y[row]))
    assert sample_hashes_of(train=dataset).inputs is None


def table(kind):
    draw = np.random.default_rng(0)
    categories = draw.integers(0, 4, (1000, 3))
    coins = draw.integers(0, 2, 1000)
    tenfold = np.arange(1000) % 100
    oversampled = np.append(np.arange(500), draw.integers(0, 20, 500))
    return {
        "categories": (categories, coins),
        "categories that decide the target": (categories, categories[:, 0] % 2),
        "one-hot categories": (np.eye(4)[categories].reshape(1000, -1), coins),
        "one-hot that decide the target": (
            np.eye(4)[categories].reshape(1000, -1),
            categories[:, 0],
        ),
        "cities and their countries": (categories[:, :1] // [1, 2], categories[:, 0]),
        "ages": (draw.integers(18, 90, (1000, 1)), coins),
        "equal": (np.ones((8, 2)), np.zeros(8, int)),
        "tenfold": (draw.normal(size=(100, 3))[tenfold], coins[tenfold]),
        "tenfold, one column": (draw.normal(size=(100, 1))[tenfold], coins[tenfold]),
        "tenfold answers": (draw.integers(0, 2, (100, 20))[tenfold], coins[tenfold]),
        "ten labels each": (draw.normal(size=(100, 3))[tenfold], coins),
        "oversampled": (draw.normal(size=(500, 3))[oversampled], coins[oversampled]),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "categories",
        "categories that decide the target",
        "one-hot categories",
        "one-hot that decide the target",
        "cities and their countries",
        "ages",
        "equal",
    ],
)
def test_a_table_of_categories_is_low_cardinality(kind):
    sample_hashes = sample_hashes_of(train=TensorDataset(*map(torch.tensor, table(kind))))
    assert sample_hashes.is_low_cardinality
    assert sample_hashes.copies is None


@pytest.mark.parametrize(
    "kind", ["tenfold", "tenfold, one column", "tenfold answers", "ten labels each", "oversampled"]
)
def test_a_table_with_copies_is_not_low_cardinality(kind):
    assert not sample_hashes_of(
        train=TensorDataset(*map(torch.tensor, table(kind)))
    ).is_low_cardinality
