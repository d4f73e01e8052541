"""Splits, batch shapes, sampling, streams and the audit."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import IterableDataset, Subset, TensorDataset, get_worker_info
from training_kit import (
    assert_same_run,
    each_batch,
    events,
    points,
    small,
    stop_at,
    train_until_stopped,
)

import pipetrain
from pipetrain import InputError
from pipetrain.data.samples import Collator, IndexedSplit
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.split import SplitMaker
from pipetrain.pipeline.settings import SplitSettings


def numbered(labels):
    """Each sample's input is its own number."""
    return TensorDataset(torch.arange(len(labels)).float()[:, None], torch.as_tensor(labels))


def split_up(labels, **options):
    sample_hashes = SampleHashes(
        {"train": IndexedSplit.of(numbered(labels), Collator())}, labelled=True
    )
    splits = sample_hashes.apply(SplitMaker(sample_hashes, SplitSettings(**options)).make())
    return {name: samples.rows.tolist() for name, samples in splits.items()}


def batches_of(pipeline, split="train", **overrides):
    seen = []

    def keep(run, reported, rows):
        if reported == split:
            seen.append(run.batch)

    pipeline = pipeline | {"optimizer": {"use": "sgd", "lr": 1e-9}}
    pipetrain.train(pipeline, overrides={"reporters.keep": each_batch(keep), **overrides})
    return seen


def numbers_in(batches):
    return torch.cat([batch.input for batch in batches]).flatten().long().tolist()


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(5, 80), min_size=2, max_size=6), st.integers(0, 9))
def test_a_split_shares_out_every_sample_in_the_classes_proportions(sizes, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    rows = split_up(labels, valid=0.2, test=0.1, seed=seed)
    assert sorted(rows["train"] + rows["valid"] + rows["test"]) == list(range(len(labels)))
    assert len(rows["valid"]) == round(0.2 * len(labels))
    for label, size in enumerate(sizes):
        assert abs((labels[rows["valid"]] == label).sum() - 0.2 * size) < 2


def test_a_split_is_seeded_or_in_the_datas_own_order():
    labels = [0, 1] * 10
    assert (
        split_up(labels, valid=4) == split_up(labels, valid=4) != split_up(labels, valid=4, seed=1)
    )
    assert split_up(labels, train=3, valid=2, test=0.1, shuffle=False) == {
        "train": [0, 1, 2],
        "valid": [16, 17],
        "test": [18, 19],
    }
    assert Counter(np.array(labels)[split_up(labels, subset=0.5)["train"]]) == {0: 5, 1: 5}


def test_a_class_of_one_sample_stays_in_train():
    assert 20 in split_up([0] * 20 + [1], valid=0.9)["train"]


def test_shares_that_exceed_the_data_are_refused():
    with pytest.raises(InputError, match=r"split: the data has 50 training samples"):
        pipetrain.train(small(data={"train": points(50)}, split={"valid": 0.5, "test": 0.5}))


def test_preprocessing_is_fitted_on_no_held_out_sample():
    class Remembers:
        def fit(self, batches):
            self.seen = sorted(numbers_in(list(batches)))

        def __call__(self, batch):
            return batch

    data = pipetrain.Data(numbered([0, 1] * 10), preprocess=Remembers())
    pipetrain.train(small(data=data, split={"valid": 5, "shuffle": False}))
    assert data.preprocess.seen == list(range(15))


@pytest.mark.parametrize("wrap", [lambda data: data, list, lambda data: Subset(data, range(50))])
def test_each_epoch_has_every_sample_once_in_a_new_order(wrap):
    pipeline = small(
        run={"length": "2 epochs"},
        data={"train": wrap(numbered([0, 1] * 25))},
        loader={"shuffle": True},
    )
    seen = numbers_in(batches_of(pipeline))
    assert sorted(seen[:50]) == sorted(seen[50:]) == list(range(50))
    assert seen[:50] != seen[50:]


def test_drop_last_leaves_out_only_the_short_training_batch():
    run = pipetrain.train(small(loader={"drop_last": True}))
    assert (list(run.train["size"]), list(run.valid["size"])) == ([8] * 6, [8, 8, 5])


def test_balanced_sampling_gives_each_class_its_share_and_repeats_evenly():
    pipeline = small(data={"train": numbered([0] * 90 + [1] * 10)}, loader={"balance": True})
    counts = Counter(numbers_in(batches_of(pipeline)))
    assert [counts[number] for number in range(90, 100)] == [5] * 10
    assert Counter(counts[number] for number in range(90)) == {1: 50, 0: 40}


@pytest.mark.slow
def test_draws_differ_by_sample_and_epoch_and_repeat_under_one_seed():
    class Draws:
        classes = "ab"

        def __len__(self):
            return 24

        def __getitem__(self, index):
            return torch.tensor([torch.rand(()), np.random.rand()]).float(), 0

    pipeline = small(run={"length": "2 epochs"}, data={"train": Draws()}, loader={"workers": 2})
    first, second = (torch.cat([batch.input for batch in batches_of(pipeline)]) for _ in range(2))
    assert first.unique().numel() == 96
    assert torch.equal(first, second)


@pytest.mark.slow
def test_a_plain_transform_has_a_draw_for_each_sample_and_only_in_training():
    def jitter(image):
        return image + torch.rand(())

    zeros = TensorDataset(torch.zeros(16, 1), torch.arange(16) % 2)
    pipeline = small(data={"train": zeros, "valid": zeros}, loader={"augment": [{"use": jitter}]})
    assert torch.cat([batch.input for batch in batches_of(pipeline)]).unique().numel() == 16
    assert not any(batch.input.any() for batch in batches_of(pipeline, "valid"))


class Halves(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


def adapt(stacked):
    return (stacked["left"], stacked["right"]), stacked["y"]


def collate(items):
    return tuple(torch.stack([item[0][side] for item in items]) for side in (0, 1)), torch.stack(
        [y for _, y in items]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("item", "loader"),
    [
        (lambda a, b, y: ((a, b), y), {}),
        (lambda a, b, y: ({"right": b, "left": a}, y), {}),
        (lambda a, b, y: {"left": a, "right": b, "label": y}, {}),
        (lambda a, b, y: (y, "name", a, b), {"input": [2, 3], "target": 0}),
        (
            lambda a, b, y: {"left": a, "id": "x", "right": b, "y": y},
            {"input": ["left", "right"], "target": "y"},
        ),
        (lambda a, b, y: {"left": a, "right": b, "y": y}, {"adapter": {"use": adapt}}),
        (lambda a, b, y: ((a, b), y), {"collate": {"use": collate}}),
        (lambda a, b, y: ((a.double().numpy(), b.double().numpy()), np.int32(y)), {}),
    ],
)
@pytest.mark.parametrize("micro", [None, 2])
def test_any_batch_shape_trains_as_the_plain_one_does(item, loader, micro):
    sizes = {"in_features": 4, "out_features": 3}
    data = [item(x[:2], x[2:], y) for x, y in points(20)]
    shaped = small(
        data={"train": data},
        loader=loader | {"micro_batch_size": micro},
        model={"use": Halves, **sizes},
    )
    plain = small(data={"train": points(20)}, model={"use": nn.Linear, **sizes})
    assert_same_run(pipetrain.train(shaped), pipetrain.train(plain), tolerance=1e-6)


@pytest.mark.slow
def test_the_target_may_be_the_input_or_nothing():
    own = small(loader={"target": 0}, loss={"use": "mse"})
    assert all(torch.equal(batch.target, batch.input) for batch in batches_of(own))
    energy = small(
        loader={"target": False},
        model=nn.Linear(4, 1),
        loss=lambda output, _: output.square().mean(),
    )
    assert all(batch.target is None for batch in batches_of(energy))
    assert "accuracy" not in pipetrain.train(own).train


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": points(8), "val": points(8)}, 'did you mean "valid"'),
        ({"train": {1, 2}}, "its train split is a set"),
        ({"train": points(0)}, "has no samples"),
        ({"train": [(torch.zeros(size), 0) for size in (2, 3)]}, "cannot be stacked"),
    ],
)
def test_data_of_the_wrong_kind_is_explained(data, message):
    with pytest.raises(InputError, match=message):
        pipetrain.train(small(data={"use": lambda: data}))


class Counting(IterableDataset):
    def __init__(self, end):
        self.end = end

    def __iter__(self):
        return ((torch.tensor([float(number)]), number % 2) for number in self.numbers())

    def numbers(self):
        return range(self.end)


class Dividing(Counting):
    def numbers(self):
        info = get_worker_info()
        return range(info.id, self.end, info.num_workers) if info else range(self.end)


class Declared(Dividing):
    shards_by_worker = True


class Saving(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while self.position < 44:
            self.position += 1
            yield torch.rand(2) + self.position / 44, self.position % 2
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Counting, Dividing, Declared])
@pytest.mark.parametrize("workers", [0, 2])
def test_no_sample_of_a_stream_comes_twice(kind, workers):
    seen = batches_of(small(data={"train": kind(45)}, loader={"workers": workers}))
    assert sorted(numbers_in(seen)) == list(range(45))


def test_an_endless_generator_loses_no_sample_and_the_run_says_how_it_resumes(capsys):
    pipeline = small(run={"length": "40 samples"}, data={"train": iter(Counting(10**12))})
    assert numbers_in(batches_of(pipeline)) == list(range(40))
    assert "a resume reads it again" in capsys.readouterr().err


@pytest.mark.slow
def test_a_stream_that_saves_its_state_resumes_exactly_from_any_step(capsys):
    def data():
        return {"train": Saving(), "valid": Saving()}

    pipeline = small(run={"length": "14 steps"}, data={"use": data})
    for step in range(1, 14):
        train_until_stopped(pipeline, "run", stop_at(step))
    run = pipetrain.train(pipeline, out="run", resume=True)
    assert_same_run(run, pipetrain.train(pipeline))
    assert list(run.summary["train"]["size"]) == [44, 44, 16]
    assert list(run.summary["valid"]["size"]) == [44] * 3
    assert "reads it again" not in capsys.readouterr().err


class Fading:
    """A transform whose strength depends on how often it has been called."""

    calls = 0

    def transform_batch(self, batch, generator):
        self.calls += 1
        pipetrain.publish("calls", self.calls)
        return batch._replace(input=batch.input + 1 / self.calls)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_reading_a_stream_ahead_leaves_a_transforms_state_as_the_step_had_it():
    data, loader = {"use": Saving}, {"augment": [{"use": Fading}]}
    pipeline = small(run={"length": "5 steps"}, data=data, loader=loader)
    pipetrain.train(pipeline, out="run", until="2 steps")
    run = pipetrain.train(pipeline, out="run", resume=True)
    assert list(run.train["calls"]) == [1, 2, 3, 4, 5]
    assert_same_run(run, pipetrain.train(pipeline))


def test_a_validation_resumed_partway_through_a_stream_publishes_each_sample_once():
    class Announcing(Counting):
        def numbers(self):
            for number in super().numbers():
                pipetrain.publish("read", 1, reduce="sum")
                yield number

    pipeline = small(data={"train": Counting(8), "valid": Announcing(30)})
    train_until_stopped(pipeline, "run", stop_at(1, "valid", 2))
    assert list(pipetrain.train(pipeline, out="run", resume=True).valid["read"]) == [8, 8, 8, 6]


def test_the_audit_counts_classes_and_names_samples_that_leak(capsys):
    valid = TensorDataset(torch.tensor([[3.0], [99.0], [7.0]]), torch.tensor([0, 1, 1]))
    names = {
        "train": [f"t{number}.png" for number in range(20)],
        "valid": ["a.png", "b.png", "c.png"],
    }
    data = pipetrain.Data(
        numbered([0] * 16 + [1] * 4), valid, classes=["cat", "dog"], sample_names=names
    )
    [audit] = events(pipetrain.train(small(data=data)), "audit")
    assert audit["sizes"] == {"train": 20, "valid": 1}
    assert audit["class_counts"] == {"cat": 16, "dog": 4}
    assert audit["left_out"]["valid"]["copies of train"]["count"] == 2
    assert "a.png is train's t3.png" in capsys.readouterr().err


@pytest.mark.parametrize("form", [list, np.array, lambda names: {"train": np.array(names)}])
def test_sample_names_may_be_a_plain_list_or_an_array(form):
    names = [f"{number}.wav" for number in range(20)]
    data = pipetrain.Data(list(points(20)), sample_names=form(names))
    assert data.sample_names == {"train": names}
    assert pipetrain.train(small(data=data, split={"valid": 4})).status == "finished"
    with pytest.raises(InputError, match="has 21 samples, but 20 sample_names"):
        pipetrain.train(small(data=pipetrain.Data(points(21), sample_names=form(names))))
