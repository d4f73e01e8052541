"""`predict` converts an array of another type, range or shape, or says why it cannot."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from training_kit import small

import pipetrain
from pipetrain import InputError
from pipetrain.data.loading.loader import ToDevice
from pipetrain.inference.inputs import read_inputs
from pipetrain.inference.trained_run import TrainedRun

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(256, size=(12, 6, 5, 3), dtype=np.uint8)
POINTS = RANDOM.integers(-40, 40, size=(12, 4)).astype(np.float32) / 8
TOKENS = RANDOM.integers(9, size=(12, 4))
LABELS = np.arange(12) % 2
CHANNELS_FIRST = PIXELS.transpose(0, 3, 1, 2)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    sources = {
        "floats": {"train": TensorDataset(torch.tensor(CHANNELS_FIRST / 255), torch.tensor(LABELS))}
    }
    for name, inputs in {"images": PIXELS, "points": POINTS, "tokens": TOKENS}.items():
        np.savez(folder / f"{name}.npz", x=inputs, y=LABELS)
        sources[name] = {"use": "arrays", "path": str(folder / f"{name}.npz")}
    opened = {}
    for name, data in sources.items():
        pipetrain.train(small(data=data, run={"length": "1 step"}), out=folder / name)
        opened[name] = TrainedRun.open(folder / name, "last", None)
        opened[name].build_model(None)
    return opened


def read(trained, array=None, file="new.npy"):
    """What the model would be given, and each row's problem."""
    if array is not None:
        np.save(file, array)
    preprocess = ToDevice(torch.device("cpu"), trained.builder.view.data.preprocess)
    inputs, problems = [], []
    for names, stored, found, _ in read_inputs(Path(file), trained):
        inputs.append(preprocess(pipetrain.Batch(stored, None, len(names))).input)
        problems += found
    return torch.cat(inputs), problems


STANDARDISED = (
    CHANNELS_FIRST - CHANNELS_FIRST.mean((0, 2, 3), keepdims=True)
) / CHANNELS_FIRST.std((0, 2, 3), keepdims=True)


@pytest.mark.parametrize(
    ("run", "array", "expected"),
    [
        ("images", PIXELS, STANDARDISED),
        ("images", CHANNELS_FIRST, STANDARDISED),
        ("images", PIXELS.astype("int64"), STANDARDISED),
        ("images", PIXELS.astype(">u2"), STANDARDISED),
        ("images", PIXELS / 255, STANDARDISED),
        ("images", PIXELS[0], STANDARDISED[:1]),
        ("floats", PIXELS / 255, CHANNELS_FIRST / 255),
        ("floats", CHANNELS_FIRST.reshape(12, -1) / 255, CHANNELS_FIRST / 255),
        ("points", POINTS.astype("float16"), POINTS),
        ("points", POINTS.astype(np.longdouble), POINTS),
        ("points", np.asfortranarray(POINTS.astype(">f8")), POINTS),
        ("points", POINTS.astype("int16"), POINTS.astype("int16").astype(float)),
        ("points", POINTS[:, None], POINTS),
        ("points", POINTS[3], POINTS[3:4]),
        ("tokens", TOKENS.astype("uint8"), TOKENS),
        ("tokens", TOKENS.astype(float), TOKENS),
    ],
)
def test_the_same_samples_in_another_form_reach_the_model_alike(runs, run, array, expected):
    inputs, problems = read(runs[run], array)
    assert inputs.dtype == (torch.int64 if run == "tokens" else torch.float32)
    np.testing.assert_allclose(inputs, expected, atol=1e-5)
    assert not any(problems)


@pytest.mark.parametrize(
    ("run", "array", "message"),
    [
        ("images", PIXELS.astype("float32"), "floats from 0 to 1"),
        ("images", PIXELS.astype("uint16") * 257, "integers from 0 to 255"),
        ("images", STANDARDISED, "floats from 0 to 1"),
        ("images", PIXELS[:, :4], r"shape \[4, 5, 3\]"),
        ("images", PIXELS[..., 0], r"shape \[6, 5\]"),
        ("floats", CHANNELS_FIRST, "scale it as the training inputs were"),
        ("floats", CHANNELS_FIRST.swapaxes(2, 3) / 255, r"shape \[3, 5, 6\]"),
        ("points", POINTS * 1000, "scale it as the training inputs were"),
        ("points", POINTS.T, r"shape \[12\]"),
        ("points", POINTS[:0], "no samples"),
        ("points", np.float32(1), "one number"),
        ("points", np.array(["a"]), "holds text"),
        ("points", POINTS * 1j, "complex"),
        ("points", np.array([{}]), "cannot be read as an array"),
        ("tokens", TOKENS + 0.5, "trained on int64"),
    ],
)
def test_an_array_that_cannot_be_converted_is_refused(runs, run, array, message):
    with pytest.raises(InputError, match=message):
        read(runs[run], array)


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_a_bad_value_costs_only_its_own_row(runs, value):
    array = POINTS.astype(float)
    array[9, 3] = value
    inputs, problems = read(runs["points"], array)
    assert f"{value} at [3]" in problems.pop(9)
    assert not any(problems)
    np.testing.assert_array_equal(np.delete(inputs.numpy(), 9, 0), np.delete(POINTS, 9, 0))


def test_every_kind_of_file_that_arrays_trains_on_can_be_given(runs):
    np.savez_compressed("new.npz", x=POINTS, y=LABELS)
    with h5py.File("new.h5", "w") as file:
        file["measured"] = POINTS
    for name in ("new.npz", "new.h5"):
        np.testing.assert_array_equal(read(runs["points"], file=name)[0], POINTS)
    np.savez("two.npz", x_train=POINTS, x_test=POINTS[:2])
    with pytest.raises(InputError, match=r"--set data\.input=NAME"):
        read(runs["points"], file="two.npz")
    chosen = TrainedRun.open(runs["points"].builder.view.folder, "last", ["data.input=x_test"])
    chosen.build_model(None)
    np.testing.assert_array_equal(read(chosen, file="two.npz")[0], POINTS[:2])
