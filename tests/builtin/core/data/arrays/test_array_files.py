import shutil

import h5py
import numpy as np
import pytest
import torch

import pipetrain
from pipetrain import Batch, InputError
from pipetrain.builtin.core.data.arrays import arrays, files, load
from pipetrain.inference.predict import Predictions
from pipetrain.inference.trained_run import TrainedRun

X = np.random.default_rng(0).normal(size=(24, 5))
Y = np.arange(24) % 3
FORMS = ["folder", "npz", "compressed", "hdf5"]


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def written(folder, form="npz", **named):
    path = folder / {"folder": "arrays", "hdf5": "data.h5"}.get(form, "data.npz")
    if form == "folder":
        for name, array in named.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(path / name, array)
    elif form == "hdf5":
        with h5py.File(path, "w") as file:
            for name, array in named.items():
                file.create_dataset(name, data=array, compression="gzip")
    else:
        (np.savez if form == "npz" else np.savez_compressed)(path, **named)
    return path


def rows(data, indices, split="train"):
    dataset, indices = getattr(data, split), torch.tensor(indices)
    fields = dataset.get_batch(indices) if hasattr(dataset, "get_batch") else dataset[indices]
    return data.preprocess(Batch(fields[0], fields[1] if fields[1:] else None, len(indices)))


def pipeline(path, **options):
    return {
        "run": {"length": "5 steps", "device": "cpu"},
        "data": {"use": "arrays", "path": str(path), **options},
        "loader": {"batch_size": 8},
        "model": {"use": "mlp", "hidden": [8]},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "adam"},
    }


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_rows_asked_for(tmp_path, form, in_memory):
    awkward = np.asfortranarray(X.astype(">f8"))
    named = {"X_train": awkward, "y_train": Y, "val/x": -X[:4], "val/y": Y[:4]}
    data = arrays(path=written(tmp_path, form, **named), in_memory=in_memory)
    batch = rows(data, [7, 2, 7, 23])
    assert batch.input.equal(torch.tensor(X[[7, 2, 7, 23]]).float())
    assert batch.target.tolist() == [1, 2, 1, 2]
    assert rows(data, [3], "valid").input.equal(torch.tensor(-X[[3]]).float())
    assert (data.task, data.classes, data.test) == ("classification", ["0", "1", "2"], None)


def test_a_npy_file_is_the_input_and_its_neighbours_are_the_rest(tmp_path):
    path = written(tmp_path, "folder", spectra=X, ages=Y, x=-X)
    data = arrays(path=path / "spectra.npy", target="ages", task="regression")
    torch.testing.assert_close(rows(data, [4])[:2], (torch.tensor(X[[4]]).float(), torch.ones(1)))
    assert rows(arrays(path=path / "x.npy", target=False), [4]).target is None


@pytest.mark.parametrize(
    ("form", "labels", "classes"),
    [
        ("npz", np.array([-1, 1, 7]), ["-1", "1", "7"]),
        ("npz", np.array([[1.0], [2.0], [10.0]]), ["1", "2", "10"]),
        ("npz", np.array(["ant", "bee", "éland"]), ["ant", "bee", "éland"]),
        ("hdf5", np.array(["a", "b", "é"], h5py.string_dtype()), ["a", "b", "é"]),
    ],
)
def test_one_label_map_comes_from_train(tmp_path, form, labels, classes):
    path = written(tmp_path, form, x=X, y=labels[Y], x_test=X[:2], y_test=labels[[2, 1]])
    data = arrays(path=path, task="classification")
    assert data.classes == classes
    assert rows(data, [0, 1], "test").target.tolist() == [2, 1]


def test_tokens_and_masks_stay_integers(tmp_path):
    tokens = np.arange(60_000, 60_024, dtype=np.uint16).reshape(6, 4)
    batch = rows(arrays(path=written(tmp_path, x=tokens, y=tokens % 2), in_memory=False), [1])
    assert batch.input.equal(torch.arange(60_004, 60_008)[None])
    assert batch.target.equal(torch.tensor([[0, 1, 0, 1]]))


def test_inputs_without_targets_are_left_out_with_a_note(tmp_path):
    data = arrays(path=written(tmp_path, x_train=X, y_train=Y, x_test=X, extra=np.array([{}])))
    assert (data.test, data.notes) == (None, ['"x_test" has no targets, so it is not used.'])


def with_value(array, row, value):
    array = array.astype(float)
    array[row] = value
    return array


@pytest.mark.parametrize(
    ("named", "options", "message"),
    [
        ({"a": X, "b": Y}, {}, r"no one obvious input array; set `input`.*\(a, b\)"),
        ({"x": X}, {}, "or to false if there is none"),
        ({"x": X, "y": Y}, {"target": "z"}, 'no training array "z"'),
        ({"x": X, "x_train": X, "y": Y}, {}, "would both be the train input"),
        ({"x": X, "y": Y, "y_val": Y}, {}, "no valid inputs"),
        ({"x": X.T, "y": Y}, {}, r"has 5 rows, but .* has 24"),
        ({"x": X[:0], "y": Y[:0]}, {}, "has no samples"),
        ({"x": X, "y": Y, "x_val": X[:, :2], "y_val": Y}, {}, r"shape \(2,\), but"),
        ({"x": X, "y": Y, "x_val": X.astype("u1"), "y_val": Y}, {}, "uint8 values, but"),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y + 1}, {}, "label 3 in row 2"),
        ({"x": X, "y": Y, "x_val": X, "y_val": Y.astype(str)}, {}, "label '0' in row 0"),
        ({"x": with_value(X, 17, np.nan), "y": Y}, {}, "nan in row 17"),
        ({"x": X, "y": with_value(Y, 3, 1e300)}, {"in_memory": False}, r"1e\+300 in row 3"),
        ({"x": X, "y": with_value(Y, 3, 0.5)}, {"task": "classification"}, "0.5 in row 3"),
        ({"x": X.astype(object), "y": Y}, {}, "Python objects"),
        ({"x": X.astype(complex), "y": Y}, {}, "not real numbers"),
        ({"x": X, "y": Y.astype(str)}, {"task": "regression"}, "not real numbers"),
        ({"x": X, "y": Y}, {"images": True}, "images are uint8"),
    ],
)
def test_invalid_arrays_are_refused(tmp_path, monkeypatch, named, options, message):
    monkeypatch.setattr(files, "_BYTES_PER_READ", 200)
    with pytest.raises(InputError, match=message):
        arrays(path=written(tmp_path, **named), **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_file_is_named(tmp_path, form):
    path = written(tmp_path, form, x=X, y=Y)
    file = path / "x.npy" if form == "folder" else path
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(InputError, match=file.name):
        arrays(path=path)


@pytest.mark.parametrize("form", FORMS)
def test_the_fingerprint_follows_content_and_is_computed_once(tmp_path, form, monkeypatch):
    path = written(tmp_path, form, x=X, y=Y)
    original = arrays(path=path, in_memory=False).train.fingerprint
    copy = (shutil.copytree if form == "folder" else shutil.copy)(path, tmp_path / "copy")
    assert arrays(path=copy).train.fingerprint == original
    with monkeypatch.context() as patch:
        patch.delattr(files, "fingerprint")
        assert arrays(path=path, in_memory=False).train.fingerprint == original
    changed = arrays(path=written(tmp_path, form, x=with_value(X, 9, 4), y=Y), in_memory=False)
    assert changed.train.fingerprint != original
    assert rows(changed, [9]).input.tolist() == [[4] * 5]


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_arrays_too_large_for_memory_train_the_same_in_workers(tmp_path, form, monkeypatch):
    path = written(tmp_path, form, x=X, y=Y)
    in_memory_run = pipetrain.train(pipeline(path), out=tmp_path / "held")
    monkeypatch.setattr(load, "_MAX_BYTES_IN_MEMORY", 100)
    dataset = arrays(path=path).train
    dataset.get_batch(torch.arange(3))
    assert dataset.prefers_workers
    assert not h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)
    read = pipetrain.train(pipeline(path), out=tmp_path / "read", overrides={"loader.workers": 2})
    assert read.train["loss"].tolist() == pytest.approx(
        in_memory_run.train["loss"].tolist(), rel=1e-6
    )


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3), (3, 6, 8)])
def test_images_in_any_layout_are_augmented_normalised_and_predicted(tmp_path, shape):
    stored = np.random.default_rng(0).integers(256, size=(24, *shape), dtype=np.uint8)
    tables = pipeline(written(tmp_path, images=stored, labels=Y))
    tables["loader"]["augment"] = [{"use": "vision.color_jitter"}]
    pipetrain.train(tables, out=tmp_path / "run")
    np.save(tmp_path / "new.npy", stored)
    found = Predictions(TrainedRun.open(tmp_path / "run", "last", None), tmp_path / "new.npy", None)
    planes = (stored.transpose(0, 3, 1, 2) if shape[-1] == 3 else stored).reshape(24, -1, 6, 8)
    over = {"axis": (0, 2, 3), "keepdims": True}
    normalised = torch.tensor((planes - planes.mean(**over)) / planes.std(**over)).float()
    expected = pipetrain.load_model(tmp_path / "run")(normalised).softmax(1)[:, 0]
    assert [row["p_0"] for row in found] == pytest.approx(expected.tolist(), abs=1e-5)


def test_predict_refuses_rows_of_another_width(tmp_path):
    pipetrain.train(pipeline(written(tmp_path, x=X, y=Y)), out=tmp_path / "run")
    np.save(tmp_path / "new.npy", X[:, :4])
    with pytest.raises(InputError, match=r"shape \[4\], but the model was trained on \[5\]"):
        list(
            Predictions(TrainedRun.open(tmp_path / "run", "last", None), tmp_path / "new.npy", None)
        )
