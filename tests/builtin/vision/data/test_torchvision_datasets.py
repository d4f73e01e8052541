import pickle
import struct
from typing import get_args

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from pipetrain import Batch, InputError
from pipetrain.api.reading import reading_as
from pipetrain.builtin.vision.data import DatasetName, dataset
from pipetrain.builtin.vision.data.torchvision_datasets import CATALOGUE


def write_idx(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape)
    path.write_bytes(header + array.astype(np.uint8).tobytes())


@pytest.fixture
def root(tmp_path):
    random = np.random.default_rng(0)
    for folder, prefix in [("FashionMNIST", ""), ("EMNIST", "emnist-digits-")]:
        for split in ("train", "test" if prefix else "t10k"):
            stem = f"{tmp_path}/{folder}/raw/{prefix}{split}"
            write_idx(
                tmp_path / f"{stem}-images-idx3-ubyte", random.integers(256, size=(4, 28, 28))
            )
            write_idx(tmp_path / f"{stem}-labels-idx1-ubyte", random.integers(10, size=4))
    return tmp_path


def assert_same_samples(loaded, reference):
    assert len(loaded) == len(reference)
    for index, (image, label) in enumerate(reference):
        assert loaded[index][0].equal(torchvision.transforms.functional.pil_to_tensor(image))
        assert loaded[index][1] == label


def test_grey_sets_hold_torchvisions_samples(root):
    data = dataset(name="FashionMNIST", root=root)
    assert_same_samples(data.train, torchvision.datasets.FashionMNIST(root))
    assert_same_samples(data.test, torchvision.datasets.FashionMNIST(root, train=False))
    assert data.classes[-1] == "Ankle boot"


def test_emnist_is_upright_except_for_a_run_that_began_with_it_transposed(root):
    def loaded():
        return dataset(name="EMNIST", root=root, variant="digits").train

    reference = torchvision.datasets.EMNIST(root, "digits")
    upright = [(image.transpose(Image.Transpose.TRANSPOSE), label) for image, label in reference]
    assert_same_samples(loaded(), upright)
    with reading_as({}):
        assert_same_samples(loaded(), reference)


def test_colour_sets_hold_torchvisions_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    folder = tmp_path / "cifar-100-python"
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    for split in ("train", "test"):
        (folder / split).write_bytes(pickle.dumps({"data": pixels, "fine_labels": [1, 0]}))
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bee"]}))
    data = dataset(name="CIFAR100", root=tmp_path)
    assert_same_samples(data.train, torchvision.datasets.CIFAR100(tmp_path))


def test_sets_of_files_come_at_one_size_with_their_targets(tmp_path):
    for number, name in enumerate(["Forest", "River"]):
        folder = tmp_path / "eurosat" / "2750" / name
        folder.mkdir(parents=True)
        Image.new("L", (9 + number, 20), 50 * number).save(folder / "one.png")
    data = dataset(name="EuroSAT", root=tmp_path, size=(4, 6))
    assert (data.classes, data.train.targets.tolist()) == (["Forest", "River"], [0, 1])
    assert data.train[1][0].equal(torch.full((3, 4, 6), 50, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("options", "white"), [({"normalize": False}, 1.0), ({"mean": 0.5, "std": [0.25]}, 2.0)]
)
def test_normalising_can_be_stated_or_turned_off(root, options, white):
    data = dataset(name="FashionMNIST", root=root, size=14, **options)
    images = data.train.tensors[0]
    data.preprocess.fit([Batch(images, None, 4)])
    prepared = data.preprocess(Batch(torch.full_like(images, 255), None, 4)).input
    assert prepared.equal(torch.full((4, 1, 14, 14), white))


def test_a_missing_file_is_named_with_the_remedy(root):
    (root / "FashionMNIST" / "raw" / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(
        InputError, match=r"no \S+/t10k-labels-idx1-ubyte;.*download = true"
    ) as error:
        dataset(name="FashionMNIST", root=root)
    assert str(root) in str(error.value)
    assert error.value.option == "root"


@pytest.mark.parametrize("name", get_args(DatasetName))
def test_every_listed_set_is_looked_for_without_downloading(tmp_path, name):
    assert name in CATALOGUE
    with pytest.raises(InputError, match=f"{name} cannot be read from|install that package"):
        dataset(name=name, root=tmp_path)


def test_check_knows_which_sets_have_a_validation_split():
    for name, spec in CATALOGUE.items():
        assert dataset.has_valid_split({"name": name}) == ("valid" in spec.splits), name
