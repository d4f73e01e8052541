"""Whichever byte of a cache is damaged, the data is read as it would be without the cache."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from image_kit import everything, pets
from photo_kit import write_masks
from pipeline_kit import in_empty_folder, write  # noqa: F401

from pipetrain.builtin.core.data.arrays import arrays
from pipetrain.builtin.vision import data as vision
from pipetrain.toolkit import caches, is_intact, store_checksum

CACHE = Path("cache")


def photos():
    pets(Path("pets"), count=3)
    return lambda: vision.folder(root=Path("pets"), size=8, cache=CACHE).train


def masks():
    write_masks(Path("set"), {"train": 3})
    run = SimpleNamespace(pipeline={})
    return lambda: vision.masks(run, root=Path("set"), size=8, cache=CACHE).train


def compressed_arrays():
    rows = np.random.default_rng(0).normal(size=(40, 6)).astype("f4")
    np.savez_compressed("a.npz", x=rows, y=np.arange(40) % 2)
    return lambda: arrays(path=Path("a.npz"), in_memory=False, cache=CACHE).train


def contents(dataset):
    keys = {
        name: torch.tensor(np.array(hashes).view("i8"))
        for name, hashes in dataset.sample_keys.items()
    }
    return dataset.fingerprint, (everything(dataset), keys)


def flip_bit(file, share):
    """Flips one bit at this fraction of the file, and keeps the size and modification time."""
    content, status = bytearray(file.read_bytes()), file.stat()
    content[int(share * (len(content) - 1))] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("source", [photos, masks, compressed_arrays])
def test_a_damaged_cache_is_rebuilt(source, capsys):
    read = source()
    fingerprint, expected = contents(read())
    files = [
        path for path in sorted(CACHE.rglob("[!.]*")) if path.is_file() and path.stat().st_size
    ]
    assert len(files) >= 2
    for file in files:
        for share in (0, 0.13, 0.5, 1):
            flip_bit(file, share)
            found = contents(read())
            assert found[0] == fingerprint, file
            torch.testing.assert_close(found[1], expected, rtol=0, atol=0)
    assert "is damaged" in capsys.readouterr().err
    before = [file.stat().st_mtime_ns for file in files]
    read()
    assert [file.stat().st_mtime_ns for file in files] == before


def test_a_large_file_is_read_again_only_after_a_write(monkeypatch):
    monkeypatch.setattr(caches, "_ALWAYS_READ_BYTES", 2)
    store_checksum(file := Path(write("large", "content")))
    assert is_intact(file)
    assert is_intact(file, pytest.fail)
    flip_bit(file, 0.5)
    os.utime(file, (0, 0))
    assert not is_intact(file)
