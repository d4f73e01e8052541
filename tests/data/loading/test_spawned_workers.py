"""Workers as macOS and Windows start them: new processes, which get the data as a pickle."""

import pickle
import signal
from pathlib import Path

import h5py
import numpy as np
import pytest
from image_kit import pets
from pipeline_kit import write
from training_kit import assert_same_run, hard_pipeline, points, small, train_until_stopped

import pipetrain
from pipetrain.builtin.shared.mapped_array import MappedArray
from pipetrain.data.loading import workers

AUGMENT = ["random_crop", "flip", "cutout", "resized_crop", "color_jitter", "mixup", "cutmix"]
STREAM = """
import os, signal, torch
from hard import Noisy

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        samples = Noisy(20, 0)
        return zip(samples.x, samples.targets)

def send(pid):
    for process in (os.getpid(), pid):
        os.kill(process, signal.SIGTERM)

class Signalling:
    "Has the run and the worker signalled while the worker is still starting."
    def __reduce__(self):
        return send, (os.getpid(),)

def signalled():
    samples = Noisy(20, 0)
    samples.extra = Signalling()
    return samples
"""


def arrays(name, save):
    x = np.random.default_rng(0).normal(size=(40, 5000)).astype("float32")
    save(name, x=x, y=np.arange(40) % 3)
    return {"use": "arrays", "path": name, "in_memory": False, "cache": "cache"}


def save_npy(folder, **named):
    Path(folder).mkdir()
    for name, array in named.items():
        np.save(f"{folder}/{name}.npy", array)


def save_hdf5(path, **named):
    with h5py.File(path, "w") as file:
        file.update(named)


def table():
    write(
        "t.csv",
        "a,kind,y\n"
        + "".join(f"{number / 7},{'uv'[number % 2]},c{number % 3}\n" for number in range(40)),
    )
    return {"use": "table", "path": "t.csv", "target": "y"}


BUILT_IN = {
    "npy": lambda: arrays("arrays", save_npy),
    "npz": lambda: arrays("a.npz", np.savez),
    "compressed": lambda: arrays("a.npz", np.savez_compressed),
    "hdf5": lambda: arrays("a.h5", save_hdf5),
    "folder": lambda: {"use": "vision.folder", "root": pets(Path("p")), "size": 96, "cache": "c"},
    "table": table,
    "random_table": lambda: {"use": "random_table", "train": 40, "valid": 0, "test": 0},
    "random_images": lambda: {"use": "random_images", "train": 16, "valid": 0, "test": 0},
}


def unchanged(sample):
    """A transform of single samples, which brings in workers even for data in memory."""
    return sample


def with_workers(name, count):
    augment = [
        {"use": f"vision.{transform}"}
        for transform in AUGMENT
        if name in ("folder", "random_images")
    ]
    loader = {"workers": count, "augment": [*augment, unchanged]}
    return small(run={"length": "3 steps"}, data=BUILT_IN[name](), loader=loader)


@pytest.fixture
def spawning(monkeypatch):
    monkeypatch.setattr(workers, "CAN_FORK", False)


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_data_survives_pickling_and_what_is_on_disk_stays_there(name, monkeypatch):
    sizes = []

    def through_a_pickle(function, jobs, *_):
        sizes.append(len(pickled := pickle.dumps(function)))
        yield from map(pickle.loads(pickled), jobs)

    monkeypatch.setattr(workers, "map_in_workers", through_a_pickle)
    pipeline = with_workers(name, 1)
    assert_same_run(
        pipetrain.train(pipeline), pipetrain.train(pipeline, overrides={"loader.workers": 0})
    )
    assert 0 < max(sizes) < 100_000  # The arrays have 800 kB, and the folder's pixels 440.


@pytest.mark.slow
def test_a_stream_in_local_code_trains_in_a_spawned_worker(spawning):
    write("stream.py", STREAM)
    changes = {"data.use": "./stream.py:Stream", "run.length": "3 steps"}
    spawned = pipetrain.train(hard_pipeline(), overrides=changes | {"loader.workers": 1})
    assert_same_run(spawned, pipetrain.train("hard.toml", overrides=changes))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="needs POSIX signals")
def test_a_signal_to_every_process_does_not_kill_a_worker_that_is_starting(spawning, monkeypatch):
    monkeypatch.setattr("pipetrain.data.loading.stalls.SECONDS_BEFORE_SAVING", 999)
    write("stream.py", STREAM)
    changes = {"data.use": "./stream.py:signalled", "run.length": "3 steps"}
    stopped = train_until_stopped(hard_pipeline(), "run", changes | {"loader.workers": 1})
    assert len(stopped.train) == 1
    resumed = pipetrain.resume("run", overrides={"loader.workers": 0})
    assert_same_run(resumed, pipetrain.train("hard.toml", overrides=changes))


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_what_cannot_be_pickled_is_refused_with_the_fix(spawning):
    loader = {"workers": 1, "augment": [lambda sample: sample]}
    with pytest.raises(pipetrain.InputError, match=r"loader.workers: .*<lambda>.* workers = 0"):
        pipetrain.train(small(data={"train": points(16)}, loader=loader))


def test_a_worker_does_not_map_another_file_of_the_same_name():
    file = write("pixels", "old")
    mapped = MappedArray(file, np.dtype("uint8"), (3,))
    write("new", "new").replace(file)
    with pytest.raises(pipetrain.RunFailed, match="was replaced"):
        pickle.loads(pickle.dumps(mapped))
