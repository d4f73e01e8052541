import pytest
import torch
from pipeline_kit import in_empty_folder  # noqa: F401
from torch.utils.data import Dataset, IterableDataset, TensorDataset
from training_kit import each_batch, small

import pipetrain

COUNT = 60
# Each image has its number on the left, so a mirrored one has it on the right.
IMAGES = torch.stack([torch.arange(1.0, COUNT + 1), torch.zeros(COUNT)], 1).view(COUNT, 1, 1, 2)
LABELS = torch.arange(COUNT) % 2


class OneByOne(Dataset):
    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return IMAGES[index], LABELS[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


def flipping(data, seen, **options):
    def note(run, split, rows):
        for left, right in run.batch.input.flatten(1).tolist():
            seen.setdefault(max(left, right), []).append(right > left)

    flip = {"use": "vision.flip", "alternate": True, **options}
    return small(
        run={"length": "3 epochs"},
        data={"train": data},
        loader={"shuffle": True, "augment": [flip], "workers": 0},
        optimizer={"use": "sgd", "lr": 1e-5},
        reporters={"note": each_batch(note)},
    )


@pytest.mark.parametrize("data", [TensorDataset(IMAGES, LABELS), OneByOne()])
def test_each_image_is_mirrored_in_every_other_epoch_across_a_pause(data):
    seen = {}
    pipetrain.train(flipping(data, seen), out="run", until="11 steps")
    pipetrain.train(flipping(data, seen), out="run", resume=True)
    ways = [tuple(flips) for flips in seen.values()]
    assert len(ways) == COUNT
    assert set(ways) == {(True, False, True), (False, True, False)}
    assert 15 < ways.count((True, False, True)) < 45


def test_a_stream_and_another_probability_are_refused():
    with pytest.raises(pipetrain.InputError, match="they take neither a stream"):
        pipetrain.train(flipping(Stream(), {}), out="stream")
    with pytest.raises(pipetrain.InputError, match="mirror half of the images"):
        pipetrain.train(flipping(OneByOne(), {}, p=0.2), out="other")
