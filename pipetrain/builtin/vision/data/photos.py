"""Photos that are kept whole, and the data that is made of them and their labels."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
from torch import Tensor

from pipetrain import Data, InputError
from pipetrain.builtin.shared import similar_class_notes
from pipetrain.builtin.shared.image_decoding import QUARTER_TURNS, decode, read_header
from pipetrain.builtin.shared.image_files import printable
from pipetrain.builtin.shared.image_preprocess import ImagePreprocess
from pipetrain.builtin.shared.sample_fields import saved_again, with_originals
from pipetrain.builtin.vision.data.cache.dataset import CachedImages
from pipetrain.builtin.vision.data.cache.levels import fit_levels
from pipetrain.builtin.vision.data.cache.store import decode_cached
from pipetrain.builtin.vision.data.label_files.faults import Faults
from pipetrain.toolkit import LazyFields, Rule


class PhotoPreprocess(ImagePreprocess):
    """Normalises photos of `shape` (channels, height, width), and reads new ones for `predict`."""

    stretch = True


class PhotoSizes:
    """The sizes and EXIF orientations of the `files` under `root`, from their headers alone."""

    sizes: np.ndarray
    """Each photo's own height and width, upright. Both are 0 if it cannot be read."""
    orientations: np.ndarray
    """Each photo's EXIF orientation. Those from 5 up swap its height and width."""

    def __init__(self, root: Path, files: Sequence[str], faults: Faults) -> None:
        self._files, self._faults = files, faults
        headers = [read_header(root / file) for file in files]
        self.sizes = np.array([(it["height"], it["width"]) for it in headers], int).reshape(-1, 2)
        self.orientations = np.array([it["orientation"] for it in headers], int)

    def turns(
        self, labelled_sizes: np.ndarray, exif: Literal["upright", "stored"] | None = None
    ) -> np.ndarray:
        """For each photo, the EXIF orientation that its labels need, to stand upright with it.

        `labelled_sizes` are the heights and widths that the labels were made for, or 0 if not
        known. The result is 1 for "as they are", and 0 where the labels are for another size.
        `exif` says how they were drawn where the sizes cannot tell. Without it, that stops the run.
        """
        orientations, is_known = self.orientations, labelled_sizes.all(1)
        fits, fits_turned = (
            (labelled_sizes == it).all(1) for it in (self.sizes, self.sizes[:, ::-1])
        )
        # Only a photo that is turned by a quarter, and is not square, shows how it was labelled.
        tells = np.isin(orientations, QUARTER_TURNS) & (fits != fits_turned) & is_known
        as_stored = tells & fits_turned
        is_open = (orientations > 1) & ~tells & (fits | ~is_known)
        if exif is not None:
            as_stored |= is_open & (exif == "stored")
        elif as_stored.any() and not (tells & fits).any():
            as_stored |= is_open
        elif is_open.any() and (as_stored.any() or not tells.any()):
            if Rule.EXIF_CHECKS.applies():
                raise InputError(
                    f"EXIF turns {is_open.sum():,} photo(s), such as "
                    f"{printable(self._files[is_open.argmax()])}, and nothing shows how they were "
                    'labelled; set exif = "upright" if they stood the right way up in the '
                    'labelling tool, as is usual, or "stored" if they lay on their side or head',
                    option="exif",
                )
            self._remark(
                is_open, "EXIF turns these photos, and their labels are taken to be upright"
            )
        self._remark(
            as_stored,
            "These labels were drawn before EXIF turned their photos, and are turned with them",
        )
        return np.where(as_stored, orientations, fits | ~is_known)

    def _remark(self, chosen: np.ndarray, heading: str) -> None:
        for position in np.flatnonzero(chosen).tolist():
            self._faults.remark(self._files[position], heading)


class Photos(PhotoSizes):
    """The `files` under `root`, each upright and stretched to `shape`, in the cache.

    Those that cannot be read go to `faults`.
    """

    def __init__(
        self,
        root: Path,
        files: Sequence[str],
        shape: Sequence[int],
        cache: Path | None,
        faults: Faults,
    ) -> None:
        self._files, self._shape, self._faults = files, tuple(shape), faults
        read = partial(decode, shape=self._shape, keep_depth=True, stretch=True)
        self._store = decode_cached(root.resolve(), files, self._shape, cache, read, "whole")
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
        """`splits` has the positions in `files` of each split's photos. Damaged ones are left out.

        `targets(positions)` gives a tensor, or an object with `get_batch(indices)` and with `keys`,
        an array with a row for each target that changes if it does. `fields(positions)` gives
        the `sample_fields`. Without `classes` it is a regression.
        """
        said, store = self._faults.notes(), self._store
        sound = {
            split: np.array([at for at in positions if at not in store.damaged], np.int64)
            for split, positions in splits.items()
        }
        if not len(sound.get("train", ())):
            raise InputError(" ".join(["no photo is left to train on.", *said]), option="root")
        entries = {split: store.entries[kept] for split, kept in sound.items() if len(kept)}
        preprocess.levels, about_levels, after_split = fit_levels(
            store.pixels.array, entries, levels
        )
        datasets: dict[str, Any] = {}
        names = {split: [printable(self._files[at]) for at in sound[split]] for split in entries}
        repeated = saved_again(entries.values())
        for split, own in entries.items():
            wanted = targets(sound[split])
            keys = wanted.numpy() if isinstance(wanted, Tensor) else wanted.keys
            digest = hashlib.sha256(repr((self._shape, list(classes or ()))).encode())
            digest.update(own["content"].tobytes() + keys.tobytes())
            of_names = LazyFields(partial(_field, names[split]))
            stated = with_originals(
                fields(sound[split]) if fields else of_names, names[split], own, repeated
            )
            datasets[split] = CachedImages(
                store.pixels, own, preprocess.levels, wanted, digest.hexdigest(), stated
            )
        return Data(
            **datasets,
            task="regression" if classes is None else "classification",
            classes=classes,
            sample_names=names,
            preprocess=preprocess,
            notes=[*notes, *said, *about_levels, *similar_class_notes(classes or ())],
            after_split=after_split,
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
