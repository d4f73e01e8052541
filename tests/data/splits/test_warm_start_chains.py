"""However the data changes along a chain of warm starts, no trained sample is held out."""

import numpy as np
import pytest
from changing_data import KINDS, numbers_in, patient, pipeline, saved_as, scored, splits_of

import pipetrain
from pipetrain.records.splits import read_splits

SPLITS = [
    {"valid": 0.2, "test": 0.15},
    {"valid": 0.25, "seed": 3},
    {"valid": 0.2, "test": 0.1, "shuffle": False},
    {"folds": 4, "fold": 2, "test": 0.1},
    {"valid": 0.3, "subset": 0.8},
]


def changed(numbers, removed, unused, random):
    """Drops some, brings back some that were dropped, adds new ones, and may reorder them all."""
    kept = [number for number in numbers if random.random() > random.choice([0, 0.1, 0.4])]
    back = [number for number in removed if random.random() < 0.5]
    added = [unused.pop() for _ in range(random.choice([3, 12, 30]))]
    removed[:] = sorted({*removed, *numbers} - {*kept, *back})
    result = [*kept, *back, *added]
    return random.permutation(result).tolist() if random.random() < 0.6 else result


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), 1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_no_trained_sample_is_ever_scored_as_held_out(kind, seed):
    random = np.random.default_rng([seed, KINDS.index(kind)])
    unused, removed = random.permutation(250).tolist(), []
    numbers = [unused.pop() for _ in range(60)]
    grouped = {"group": "folder" if kind == "folder" else "patient"} if seed % 3 == 2 else {}
    unit = patient if grouped else int
    trained, weights, checked = set(), {}, 0
    data, ever_trained = saved_as(kind, numbers), set()
    for _ in range(4):
        split = SPLITS[random.integers(len(SPLITS))] | {"group": False} | grouped
        run = pipetrain.train(pipeline(data, split=split), overrides=weights)
        splits, weights = splits_of(run, data), {"run.weights": str(run.folder)}
        trained |= set(map(unit, in_train := splits.pop("train")))
        for held in splits.values():
            assert trained.isdisjoint(map(unit, held))
            checked += len(held)
        ever_trained |= in_train

        numbers = changed(numbers, removed, unused, random)
        data = saved_as(kind, numbers)
        for name, held in splits.items():
            chosen = scored(run, name, data)
            found = numbers_in(chosen.samples)
            assert trained.isdisjoint(map(unit, found))
            # What the run held out though it may be an edit of a trained sample can be left out.
            unsure = read_splits(run.folder, run.attributes["run_id"]).samples.unsure
            missing = held & set(numbers) - set(found)
            assert len(missing) <= (0 if unsure is None else unsure.sum())
            # Once trained samples are gone, the new ones could be those, edited.
            if chosen.held_out and not ever_trained <= set(numbers):
                assert set(map(unit, found)) <= set(map(unit, held))
    assert checked > 20
