import multiprocessing
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from image_kit import everything, pets, write_images
from PIL import Image

from pipetrain import InputError
from pipetrain.builtin.vision.data import folder
from pipetrain.builtin.vision.data.cache import store
from pipetrain.builtin.vision.data.class_folders import load

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def root(tmp_path):
    return pets(tmp_path / "photos")


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each image that is decoded."""
    calls, decode = [], load.decode

    def counting(content, **options):
        calls.append(1)
        return decode(content, **options)

    monkeypatch.setattr(load, "decode", counting)
    return calls


def opened(root):
    """At the images' own size, so that Pillow alone says what they should be."""
    data = folder(root=root, size=(10, 12), cache=root.parent / "cache")
    expected = np.stack([Image.open(root / name) for name in data.sample_names["train"]])
    np.testing.assert_array_equal(everything(data.train)[0].permute(0, 2, 3, 1), expected)
    return data.train


def cache_file(root, name):
    (file,) = (root.parent / "cache").glob(f"*/{name}")
    return file


def test_only_new_and_changed_files_are_decoded_again(root, decoded):
    opened(root)
    opened(root)
    assert len(decoded) == 16
    write_images(root, "cat/new.png")
    write_images(root, "cat/0.png", size=(12, 10))  # The same bytes again.
    (root / "cat/1.png").rename(root / "dog/moved.png")
    (root / "dog/2.png").unlink()
    Image.new("RGB", (12, 10), "red").save(root / "dog/3.png")
    assert len(opened(root)) == 16
    assert len(decoded) == 18


def test_a_change_that_keeps_the_size_and_date_is_noticed(root):
    file = root / "cat" / "flat.bmp"
    Image.new("RGB", (12, 10), "red").save(file)
    before, status = opened(root), file.stat()
    Image.new("RGB", (12, 10), "blue").save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert opened(root).fingerprint != before.fingerprint


def test_the_fingerprint_follows_content_and_labels_but_not_the_root(root, tmp_path):
    original = opened(root).fingerprint
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert opened(copy).fingerprint == original
    (copy / "cat/7.png").rename(copy / "dog/!.png")  # Its place in the order stays.
    assert opened(copy).fingerprint != original


def test_a_running_dataset_is_not_disturbed_and_stale_images_do_not_pile_up(root):
    running = opened(root)
    before = everything(running)[0].clone()
    for shade in range(8):
        for number, file in enumerate(sorted(root.glob("*/*"))):
            Image.new("RGB", (12, 10), (shade, number, 0)).save(file)
        opened(root)
        assert cache_file(root, "pixels").stat().st_size <= 3 * before.numel()
    assert everything(running)[0].equal(before)


def test_a_kill_loses_only_the_chunk_being_decoded(root, decoded, monkeypatch):
    monkeypatch.setattr(store, "_MAX_CHUNK_IMAGES", 4)

    def killed_at_the_third_sync():
        syncs = iter([False, False, True])
        os.fsync = lambda _: next(syncs) and os.kill(os.getpid(), signal.SIGKILL)
        opened(root)

    (child := FORK.Process(target=killed_at_the_third_sync)).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    opened(root)
    assert len(decoded) == 8


@pytest.mark.parametrize("name", ["index", "pixels"])
@pytest.mark.parametrize("kept", [None, 0, 0.03, 0.51, 0.99])
def test_a_truncated_or_partly_deleted_cache_is_repaired(root, decoded, name, kept):
    opened(root)
    file = cache_file(root, name)
    if kept is None:
        file.unlink()
    else:
        os.truncate(file, int(file.stat().st_size * kept))
    opened(root)
    decoded.clear()
    opened(root)
    assert not decoded


def test_processes_that_start_together_decode_each_image_once(root):
    together = FORK.Barrier(3)
    children = [FORK.Process(target=lambda: (together.wait(), opened(root))) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert cache_file(root, "index").stat().st_size == 16 * store._ENTRY.itemsize


def test_nothing_is_written_beside_the_images(root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "mine"))
    folders = [root, *root.iterdir()]
    for directory in folders:
        directory.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}
    for size in (4, 6):
        assert everything(folder(root=root, size=size).train)[0].shape == (16, 3, size, size)
    assert {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]} == before
    assert len(list((tmp_path / "mine" / "pipetrain").iterdir())) == 2
    for directory in folders:
        directory.chmod(0o755)


def test_an_unwritable_cache_or_a_full_disk_is_reported(root, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="set `cache` to another folder"):
        folder(root=root, cache=tmp_path / "file")
    usage = shutil.disk_usage(root)._replace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"need 4\.8 GB, and the disk has 1\.0 GB free"):
        folder(root=root, size=10_000, cache=tmp_path / "cache")


def test_a_batch_has_the_rows_asked_for_and_may_be_overwritten(root):
    dataset = opened(root)
    images, targets = dataset.get_batch(torch.tensor([9, 0, 9]))
    assert targets.tolist() == [1, 0, 1]
    assert images.equal(everything(dataset)[0][[9, 0, 9]])
    images.zero_()
    assert dataset[9][0].any()
