"""Micro-batches are cut as the batch is laid out, whatever its sizes happen to be."""

import weakref

import pytest
import torch
from task_kit import Echo, echoing, scores_of
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from training_kit import assert_same_run

import pipetrain
from pipetrain.training.step import micro_outputs


def as_lists(samples):
    images, labels = zip(*samples, strict=True)
    return list(images), torch.stack(labels)


class OnLists(nn.Linear):
    def forward(self, images):
        return super().forward(torch.stack([image.mean((1, 2)) for image in images]))


def time_first(samples):
    return tuple(pad_sequence(list(side), padding_value=0) for side in zip(*samples, strict=True))


class OverTime(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(7, 4), nn.GRU(4, 7)

    def forward(self, tokens):
        return self.rnn(self.embedding(tokens))[0]


def with_shared_table(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return {"x": inputs, "table": torch.eye(6)}, labels


class WithTable(nn.Linear):
    def forward(self, x, table):
        return super().forward(x @ table)


def packed(samples):
    rows, labels = zip(*samples, strict=True)
    owners = torch.arange(len(rows)).repeat_interleave(torch.tensor(list(map(len, rows))))
    return {"rows": torch.cat(rows), "owners": owners}, torch.stack(labels)


class OnPacked(nn.Linear):
    def forward(self, rows, owners):
        return super().forward(torch.zeros(int(owners[-1]) + 1, 2).index_add(0, owners, rows))


def label(number):
    return torch.tensor(number % 3)


# In each, some other size equals the batch's.
LAYOUTS = {
    "three RGB images": (
        3,
        as_lists,
        lambda: OnLists(3, 3),
        lambda index: (torch.randn(3, 4, index + 2), label(index)),
    ),
    "time first": (5, time_first, OverTime, lambda index: tuple(torch.randint(7, (2, 5)))),
    "shared table": (
        6,
        with_shared_table,
        lambda: WithTable(6, 3),
        lambda index: (torch.randn(6), label(index)),
    ),
    "packed": (
        4,
        packed,
        lambda: OnPacked(2, 3),
        lambda index: (torch.randn(index % 3 + 2, 2), label(index)),
    ),
}


@pytest.mark.parametrize("part", [1, 2])
@pytest.mark.parametrize("name", LAYOUTS)
def test_micro_batches_train_as_the_whole_batch(name, part):
    size, collate, model, sample = LAYOUTS[name]

    def run(**loader):
        torch.manual_seed(0)
        samples = [sample(number) for number in range(2 * size + 1)]
        pipeline = {
            "drop": ["reporters.progress"],
            "data": pipetrain.Data(samples, samples, collate=collate),
            "loader": {"batch_size": size} | loader,
            "model": model(),
            "loss": {"use": "cross_entropy"},
            "optimizer": {"use": "sgd", "lr": 0.5},
            "metrics": {"f1": {"use": "f1"}},
        }
        return pipetrain.train(pipeline)

    parts = run(micro_batch_size=part)
    assert_same_run(parts, run(), tolerance=1e-5)
    said = " ".join(parts.attributes["task"]["assumed"])
    assert ("micro_batch_size has no effect" in said) == (name == "packed")


def test_large_outputs_are_scored_by_micro_batch_and_not_kept(monkeypatch):
    torch.manual_seed(0)
    inputs, targets = torch.randn(24, 9, 5), torch.randint(9, (24, 5))
    targets[::3, 2:] = -100
    storages, alive = [], []

    def remember(output):
        alive.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(output.untyped_storage()))
        return output

    def run():
        storages.clear(), alive.clear()
        metrics = ["f1", "perplexity", "auroc"]
        loader = {"batch_size": 24, "micro_batch_size": 2}
        return pipetrain.train(
            echoing(inputs, targets, "cross_entropy", metrics, Echo(remember), loader=loader)
        )

    joined, most_when_joined = run(), max(alive)
    monkeypatch.setattr(micro_outputs, "_MAX_VALUES_KEPT", 100)
    monkeypatch.setattr("pipetrain.training.recording.metrics._MOST_HELD_VALUES", 10)
    in_parts = run()
    assert max(alive) <= 2
    assert most_when_joined >= 11
    assert_same_run(in_parts, joined, tolerance=1e-6)
    true = functional.cross_entropy(inputs, targets).exp().item()
    assert scores_of(in_parts)["perplexity"] == pytest.approx(true, rel=1e-5)
