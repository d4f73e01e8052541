"""Photos that are resized whole, without a crop, and the `Data` made of them and their labels."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from pipetrain import Data, InputError
from pipetrain.builtin.shared import similar_class_notes
from pipetrain.builtin.shared.image_decoding import QUARTER_TURNS, decode, read_header
from pipetrain.builtin.shared.image_files import printable
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.builtin.vision.data.cache.dataset import CachedSplits
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.toolkit import LazyFields, Rule


class PhotoPreprocess(ImagePreprocess):
    """Normalises photos of `shape` (channels, height, width), and reads new ones for `predict`."""

    stretch = True


class PhotoSizes:
    """The sizes and EXIF orientations of the `files` under `root`, from their headers alone."""

    sizes: np.ndarray
    """Each photo's original height and width, upright. Both are 0 if it cannot be read."""
    orientations: np.ndarray
    """Each photo's EXIF orientation. The orientations 5 to 8 swap height and width."""

    def __init__(self, root: Path, files: Sequence[str], faults: Faults) -> None:
        self._files, self._faults = files, faults
        headers = [read_header(root / file) for file in files]
        sizes = [(header["height"], header["width"]) for header in headers]
        self.sizes = np.array(sizes, int).reshape(-1, 2)
        self.orientations = np.array([header["orientation"] for header in headers], int)

    def turns(
        self, labelled_sizes: np.ndarray, exif: Literal["upright", "stored"] | None = None
    ) -> np.ndarray:
        """For each photo, the EXIF orientation that turns its labels upright.

        `labelled_sizes` are the heights and widths that the labels were made for, or 0 if unknown.
        The result is 1 for labels that are upright, and 0 for labels of another size. `exif` says
        how labels were drawn where the sizes cannot tell. Without it, that case raises InputError.
        """
        orientations, is_known = self.orientations, labelled_sizes.all(1)
        fits = (labelled_sizes == self.sizes).all(1)
        fits_turned = (labelled_sizes == self.sizes[:, ::-1]).all(1)
        # Only a photo that is turned by a quarter, and is not square, shows how it was labelled.
        size_decides = np.isin(orientations, QUARTER_TURNS) & (fits != fits_turned) & is_known
        as_stored = size_decides & fits_turned
        is_unknown = (orientations > 1) & ~size_decides & (fits | ~is_known)
        if exif is not None:
            as_stored |= is_unknown & (exif == "stored")
        elif as_stored.any() and not (size_decides & fits).any():
            as_stored |= is_unknown
        elif is_unknown.any() and (as_stored.any() or not size_decides.any()):
            if Rule.EXIF_CHECKS.applies():
                raise InputError(
                    f"EXIF rotates {is_unknown.sum():,} photo(s), such as "
                    f"{printable(self._files[is_unknown.argmax()])}, and nothing shows how they "
                    'were labelled; set exif = "upright" if they stood the right way up in the '
                    'labelling tool, as is usual, or "stored" if they lay on their side or head',
                    option="exif",
                )
            heading = "EXIF rotates these photos, and their labels are taken to be upright"
            self._remark(is_unknown, heading)
        heading = "These labels were drawn before EXIF rotated their photos, and are rotated too"
        self._remark(as_stored, heading)
        return np.where(as_stored, orientations, fits | ~is_known)

    def _remark(self, chosen: np.ndarray, heading: str) -> None:
        for position in np.flatnonzero(chosen).tolist():
            self._faults.remark(self._files[position], heading)


class Photos(PhotoSizes):
    """Decodes the `files` under `root` into the cache, each upright and resized to `shape`.

    Files that cannot be read are added to `faults`.
    """

    def __init__(
        self,
        root: Path,
        files: Sequence[str],
        shape: Sequence[int],
        cache: Path | None,
        faults: Faults,
    ) -> None:
        self._files, self._faults, shape = files, faults, tuple(shape)
        read = partial(decode, shape=shape, keep_depth=True, stretch=True)
        self._store = decode_cached(root.resolve(), files, shape, cache, read, "whole")
        entries = self._store.entries
        self.sizes = np.stack([entries["height"], entries["width"]], axis=1)
        self.orientations = entries["orientation"]
        for position, why in self._store.damaged.items():
            faults.add(files[position], f"it cannot be read: {why}")

    def data(
        self,
        splits: Mapping[str, Sequence[int]],
        targets: Callable[[np.ndarray], Any],
        preprocess: PhotoPreprocess,
        *,
        classes: Sequence[str] | None,
        levels: tuple[float, float] | None = None,
        fields: Callable[[np.ndarray], Mapping[str, Any]] | None = None,
        notes: Sequence[str] = (),
    ) -> Data:
        """The `Data`. `splits` has the positions in `files` of each split's photos.

        Damaged photos are left out. `targets(positions)` returns a tensor, or an object that has
        `get_batch(indices)` and `keys`, an array with one row for each target that changes when the
        target does. `fields(positions)` returns the `sample_fields`. Without `classes`, the task is
        a regression.
        """
        fault_notes, readable = self._faults.notes(), {}
        for split, positions in splits.items():
            if kept := [position for position in positions if position not in self._store.damaged]:
                readable[split] = np.array(kept, np.int64)
        if "train" not in readable:
            message = " ".join(["no photo is left to train on.", *fault_notes])
            raise InputError(message, option="root")
        cached = CachedSplits(self._store, self._files, readable, levels)
        preprocess.levels = cached.levels
        datasets: dict[str, Any] = {}
        for split, chosen in readable.items():
            stated = fields(chosen) if fields else LazyFields(partial(_field, cached.names[split]))
            datasets[split] = cached.dataset(split, targets(chosen), classes or (), stated)
        return Data(
            **datasets,
            task="regression" if classes is None else "classification",
            classes=classes,
            sample_names=cached.names,
            preprocess=preprocess,
            notes=[*notes, *fault_notes, *cached.level_notes, *similar_class_notes(classes or ())],
            after_split=cached.after_split,
        )


def _field(files: Sequence[str], name: str) -> list[str]:
    if name == "folder":
        return [PurePosixPath(file).parent.name for file in files]
    if name == "prefix":
        return [re.sub(r"(?<=.)[_ -][^_ -]*$", "", PurePosixPath(file).stem) for file in files]
    raise InputError(
        f'photos have no "{name}"; group them by "folder", or by "prefix", which is a name up to '
        "its last _, - or space",
        option="split.group",
    )
