"""Keeps whatever a command writes away from the user's data and from the runs' own files."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, NoReturn

from pipetrain.api.errors import InputError
from pipetrain.toolkit.data_paths import (
    Source,
    is_same_path,
    is_within,
    linked_from,
    paths_in,
    real_path,
)
from pipetrain.toolkit.disk_errors import local_path, writing
from pipetrain.toolkit.files import atomic_files, atomic_write, rename
from pipetrain.toolkit.manifest import WHOLE_FOLDER, add_to_manifest, checksum, read_manifest
from pipetrain.toolkit.walk import is_run, is_sweep, walk_data

_RUN_FILES = ("*.h5", "*.journal", "*.json", "*.toml", "log.jsonl", "checkpoints", "code")


class OutputGuard:
    """A place for a command's output. The constructor raises InputError if `out` is unsafe.

    Each of `runs` is a run's folder, or its stored pipeline. `inputs` are other paths that the
    command reads. With `only_own`, a file is replaced only if it is as pipetrain wrote it.
    """

    def __init__(
        self, out: Path, *runs: Source, inputs: Sequence[Path] = (), only_own: bool = False
    ) -> None:
        self.out = local_path(out, "--out")
        self._project_folders = [Path.cwd(), *(run for run in runs if isinstance(run, Path))]
        self._manifest = cache(read_manifest)
        data, weights = paths_in(runs, "data"), paths_in(runs, "models")
        # Data that has moved may be anywhere, so any file that is there already may be part of it.
        self._moved_data = [path for path in data if not os.path.exists(path)]  # noqa: PTH110
        with writing(self.out):
            for path in inputs:
                if is_same_path(self.out, path):
                    self._refuse("would overwrite the input")
            for path in weights:
                if is_same_path(self.out, path):
                    self._refuse("would overwrite what the run's model is made from")
            for path in data:
                self._check_data(path)
            depth = self._depth_in_run()
            if depth == 1:  # A run's folder is never a data folder, but it may hold a table.
                may_be_users = any(path.suffix == self.out.suffix for path in self._moved_data)
            else:
                is_in_inputs = any(is_within(self.out, path) for path in (*data, *weights, *inputs))
                # In a copy of the project, the run still names the original's data.
                has_data_name = any(path.name in real_path(self.out).parts for path in data)
                may_be_users = depth > 1 or is_in_inputs or has_data_name or bool(self._moved_data)
            self._only_own = only_own or may_be_users
            self.check_file(self.out)

    def check_file(self, path: Path) -> None:
        """Refuse to replace a file that may be the user's."""
        if not (self._only_own and os.path.isfile(path) and path.stat().st_size):  # noqa: PTH113
            return
        listed = self._manifest(path.parent)
        if (path.name, checksum(path)) not in listed:
            was_ours = any(name == path.name for name, _ in listed)
            cause = "you have edited" if was_ours else "is not on record as pipetrain's output"
            what = "a file that" if path == self.out else f"{path}, which"
            self._refuse(f"would replace {what} {cause}", "move it away, or choose another place")

    @contextmanager
    def file(self) -> Iterator[BinaryIO]:
        """As `atomic_write(out)`."""
        with writing(self.out):
            self.out.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.out) as file:
                yield file
                file.flush()
                self._add_to_manifests([(Path(file.name), self.out)])

    @contextmanager
    def files(self) -> Iterator[Path]:
        """As `atomic_files(out.parent)`, for a library that writes `out` by name."""
        self.out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_files(self.out.parent) as scratch:
            yield scratch
            self._add_to_manifests(
                [(file, self.out.with_name(file.name)) for file in scratch.iterdir()]
            )

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """A scratch folder. At the end its files move into the folder `out`, or else none does."""
        out, self._only_own = self.out, True
        with writing(out):
            is_new = not out.exists()
            is_ours = WHOLE_FOLDER in read_manifest(out) or not _holds_files(out)
            if not is_ours and self._moved_data:
                self._refuse("holds other files, which may be the run's data since that has moved")
            scratch = out / f".{uuid.uuid4().hex[:12]}.tmp"
            scratch.mkdir(parents=True)
            try:
                with atomic_files(scratch) as inner:
                    yield inner
                files = sorted(filter(Path.is_file, scratch.rglob("*")))
                moves = [(file, out / file.relative_to(scratch)) for file in files]
                self._add_to_manifests(moves)
                if is_ours and moves:
                    add_to_manifest(out, [WHOLE_FOLDER])
                for file, path in moves:
                    rename(file, path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                if is_new:
                    with suppress(OSError):
                        out.rmdir()  # If nothing was written.

    def _add_to_manifests(self, moves: Sequence[tuple[Path, Path]]) -> None:
        """Lists new files under their final names, after checking that each may be replaced."""
        if not self._only_own:
            return
        self._manifest.cache_clear()
        entries: dict[Path, list[tuple[str, str]]] = {}
        for file, path in moves:
            self.check_file(path)
            entries.setdefault(path.parent, []).append((path.name, checksum(file)))
        for folder in entries:
            if (
                not real_path(folder).is_relative_to(real_path(self.out))
                and folder != self.out.parent
            ):
                self._refuse(f"holds a link, so {folder} lies outside it")
        for folder, listed in entries.items():
            folder.mkdir(parents=True, exist_ok=True)
            add_to_manifest(folder, listed)

    def _check_data(self, data: Path) -> None:
        if is_same_path(self.out, data):
            self._refuse("is the run's data")
        is_inside = is_within(self.out, data)
        links = [target for target in linked_from(data) if is_within(self.out, target)]
        if not (os.path.isdir(data) and (is_inside or links)):  # noqa: PTH112
            return
        # After `init --data .` the data shares its folder with the pipeline and the runs.
        if any(is_within(folder, data) for folder in self._project_folders) or any(
            data.glob("*.toml")
        ):
            out = self.out.absolute()
            nearest = next(folder for folder in (out, *out.parents) if folder.is_dir())
            is_free = is_same_path(nearest, data) or is_same_path(nearest, data / "runs")
            if not any(map(Path.is_file, links)) and (is_free or not _holds_data(nearest)):
                return
        self._refuse(f"lies in the run's data, {data}")

    def _depth_in_run(self) -> int:
        """How deep `out` lies in a run's folder, or 0 outside any. Refuses the run's own files."""
        out = real_path(self.out)
        for folder in (folder for folder in out.parents if is_run(folder) or is_sweep(folder)):
            parts = out.relative_to(folder).parts
            if any(map(Path(parts[0].casefold()).match, _RUN_FILES)):
                self._refuse(f"would change {folder / parts[0]}, which belongs to a run")
            return len(parts)
        return 0

    def _refuse(self, cause: str, advice: str = "choose another place") -> NoReturn:
        raise InputError(f"--out {self.out} {cause}; {advice}")


def _holds_files(folder: Path) -> bool:
    return folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir())


def _holds_data(folder: Path) -> bool:
    for ancestor in (real_path(folder), *real_path(folder).parents):
        if is_run(ancestor) or is_sweep(ancestor) or WHOLE_FOLDER in read_manifest(ancestor):
            return False
    return any(walk_data(folder))
