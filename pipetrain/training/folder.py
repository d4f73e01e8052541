"""A run's folder: where it is, who may write to it, and its copy of the pipeline."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from pipetrain.api.errors import InputError
from pipetrain.pipeline.plan import Plan
from pipetrain.stats.files import atomic
from pipetrain.stats.reader import has_record, read_record, record_files

PIPELINE_FILE = "pipeline.toml"
LOG_FILE = "log.jsonl"
_LOCK_FILE = ".lock"


def new_folder(name: str) -> Path:
    """`runs/NAME-DATE-TIME`, created at once so that two runs never choose the same."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}").absolute()
        with suppress(FileExistsError):
            _create(folder, exist_ok=False)
            return folder
    raise AssertionError


def _create(folder: Path, exist_ok: bool) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise InputError(f"{folder.parent} is a file, so no run can be written under it") from None
    folder.mkdir(exist_ok=exist_ok)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Be the folder's only writer. The system frees the lock however the process ends."""
    lock = FileLock(folder / _LOCK_FILE, blocking=False)
    try:
        _create(folder, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{folder} is being written by another process; wait, or stop it"
        ) from None
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{folder} is a file, or under one; a run needs a folder") from None
    except PermissionError as error:
        raise InputError(f"{folder} cannot be written: {error.strerror}") from None
    try:
        yield
    finally:
        # A run that was refused before it began leaves nothing behind.
        unused = not has_record(folder)
        if unused:
            with suppress(OSError):
                (folder / _LOCK_FILE).unlink()
        lock.release()
        if unused:
            with suppress(OSError):
                folder.rmdir()


def refuse_to_overwrite(folder: Path) -> None:
    if has_record(folder):
        raise InputError(f"{folder} already holds a run; add --resume, or choose another folder")
    for name in (PIPELINE_FILE, "checkpoints"):
        if (folder / name).exists():
            raise InputError(f"a run would overwrite {folder / name}; choose another folder")


def refuse_to_mix(plan: Plan, folder: Path) -> None:
    for source in edited_since_copied(plan, folder):
        raise InputError(f"{folder} holds another copy of {source.name}; choose another folder")
    if any(isinstance(each, Path) and each == folder for each in plan.data.options.values()):
        raise InputError(f"{folder} holds the data; choose another folder for the run")


def clear_false_start(plan: Plan, folder: Path) -> bool:
    """A run that failed before its first row has only its log to keep, and may start afresh."""
    record = read_record(folder)
    if record.attributes["status"] != "failed" or len(record.tables["train"]):
        return False
    if plan.folder == folder or (folder / "checkpoints").exists():
        return False
    for name, digest in record.attributes["code"].items():
        if (folder / name).exists() and _digest(folder / name) == digest:
            (folder / name).unlink()
    for file in (folder / PIPELINE_FILE, *record_files(folder)):
        file.unlink(missing_ok=True)
    return True


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def copy_code(plan: Plan, folder: Path) -> dict[str, str]:
    """Copies that exist already are kept. Gives a digest of each."""
    digests = {}
    for name, source in plan.code.items():
        copy = folder / name
        if not copy.exists():
            write(copy, source.read_bytes())
        digests[name] = _digest(copy)
    return digests


def edited_since_copied(plan: Plan, folder: Path) -> list[Path]:
    return [
        source
        for name, source in plan.code.items()
        if (folder / name).exists() and (folder / name).read_bytes() != source.read_bytes()
    ]


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(content)
