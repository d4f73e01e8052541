"""Creates and locks a run's folder, guards what is in it, and copies the pipeline's code there."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.pipeline.plan import Plan
from pipetrain.records.paths import (
    CHECKPOINTS_FOLDER,
    LOCK_FILE,
    LOG_FILE,
    PIPELINE_FILE,
    SPLITS_FILE,
)
from pipetrain.records.reader import has_record, read_record, record_files
from pipetrain.records.splits import is_splits_file
from pipetrain.toolkit import OutputGuard, atomic_write
from pipetrain.toolkit.data_paths import Source, is_same_path, is_within, paths_in
from pipetrain.toolkit.disk_errors import (
    CHOOSE_OTHER_OUT,
    DISK_FULL,
    explain_disk_error,
    find_disk_error,
    quoted,
    writing,
)
from pipetrain.toolkit.walk import is_run, is_sweep


def new_folder(name: str) -> Path:
    """`runs/NAME-DATE-TIME`."""
    return numbered_folder(Path("runs"), f"{name}-{datetime.now():%Y%m%d-%H%M%S}")


def numbered_folder(parent: Path, stem: str) -> Path:
    """`stem`, or else `stem-2` and so on. It is created at once, so no two processes pick it."""
    for number in itertools.count(1):
        folder = (parent / (stem if number == 1 else f"{stem}-{number}")).absolute()
        with writing(folder.parent, CHOOSE_OTHER_OUT), suppress(FileExistsError):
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
def locked(folder: Path) -> Iterator[None]:
    """Locks the folder for this process. The system frees the lock however the process ends."""
    lock = FileLock(folder / LOCK_FILE, blocking=False)
    try:
        _create(folder, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{folder} is being written by another process; wait, or stop it"
        ) from None
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{folder} is a file, or under one; a run needs a folder") from None
    except OSError as error:
        has_run = os.path.isfile(folder / PIPELINE_FILE)  # noqa: PTH113  Path's own may raise.
        advice = " To resume it, copy it elsewhere." if has_run else CHOOSE_OTHER_OUT
        raise explain_disk_error(error, folder, advice) from None
    try:
        yield
    finally:
        # A run that was refused before it began leaves nothing behind.
        unused = not has_record(folder)
        if unused:
            with suppress(OSError):  # Windows refuses, but deletes it on release.
                (folder / LOCK_FILE).unlink()
        lock.release()
        if unused:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def explaining_disk_errors(folder: Path) -> Iterator[None]:
    """Explain a disk that has filled up or become read-only, or a file that is in use."""
    try:
        yield
    except (InputError, RunFailed):
        raise
    except Exception as error:
        if (disk_error := find_disk_error(error)) is None:
            raise
        remedy = "make room" if disk_error.errno in DISK_FULL else "fix that"
        advice = (
            f" What was written is intact; {remedy}, then resume with: {resume_command(folder)}"
        )
        if not has_record(folder):
            advice = f" The run has not begun; {remedy}, then start it again."
        raise RunFailed(
            str(explain_disk_error(disk_error, disk_error.filename or folder, advice))
        ) from error


@contextmanager
def evaluating_into(folder: Path) -> Iterator[None]:
    """Locks a folder for an evaluation, and removes a record that a disk error cut short."""
    with locked(folder), writing(folder, CHOOSE_OTHER_OUT):
        if has_record(folder):
            raise InputError(f"{folder} already holds a record; choose another folder")
        refuse_to_overwrite(folder)
        try:
            yield
        except OSError:
            for file in record_files(folder):
                with suppress(OSError):
                    file.unlink()
            raise


def resume_command(folder: Path) -> str:
    return f"pipetrain resume {quoted(folder)}"


def refuse_to_overwrite(folder: Path) -> None:
    if has_record(folder):
        raise InputError(f"{folder} already holds a run; add --resume, or choose another folder")
    for name in (PIPELINE_FILE, CHECKPOINTS_FOLDER):
        if (folder / name).exists():
            raise InputError(f"a run would overwrite {folder / name}; choose another folder")
    # A valid splits file is left by a run that never reached its first step, and may be replaced.
    if (path := folder / SPLITS_FILE).exists() and not is_splits_file(path):
        raise InputError(f"a run would overwrite {path}; choose another folder")


def refuse_to_touch_data(folder: Path, *runs: Source) -> None:
    """Refuse a new folder for a record that lies in the data of `runs`, or that holds it."""
    if is_run(folder) or is_sweep(folder):
        return
    for data in paths_in(runs, "data"):
        # Reporters write into subfolders. A file directly in the folder is not in their way.
        is_beside = data.is_file() and is_same_path(data.parent, folder) and data.name != LOG_FILE
        if is_within(data, folder) and data.exists() and not is_beside:
            raise InputError(f"{folder} holds the data; choose another folder")
    OutputGuard(folder, *runs)


def refuse_conflicting_files(plan: Plan, folder: Path) -> None:
    """Refuse a folder that holds other versions of the pipeline's code, or files in its way."""
    for source in edited_since_copied(plan, folder):
        raise InputError(f"{folder} holds another copy of {source.name}; choose another folder")
    if (folder / LOG_FILE).exists():
        return  # The files there are left from a start that failed.
    # A reporter or saver writes into a subfolder that is named after it, or by one of its options.
    for observer in (*plan.sections["reporters"].values(), *plan.sections["savers"].values()):
        names = {observer.use.partition(".")[0], *map(str, observer.options.values())}
        for path in folder.iterdir():
            if path.name in names and path.is_dir() and any(path.iterdir()):
                raise InputError(f"{observer.key} would overwrite {path}; choose another folder")


def clear_failed_start(plan: Plan, folder: Path) -> bool:
    """If the run failed before its first row, delete all but its log and give True."""
    record = read_record(folder)
    if record.attributes["status"] != "failed" or len(record.tables["train"]):
        return False
    if is_same_path(plan.folder, folder) or (folder / CHECKPOINTS_FOLDER).exists():
        return False
    for name, digest in record.attributes["code"].items():
        if (folder / name).exists() and code_digest(folder / name) == digest:
            (folder / name).unlink()
    for file in (folder / PIPELINE_FILE, *record_files(folder)):
        file.unlink(missing_ok=True)
    return True


def code_digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def copy_code(plan: Plan, folder: Path) -> dict[str, str]:
    """Copies the pipeline's local files, but keeps existing copies. Returns a digest of each."""
    digests = {}
    for name, source in plan.code.files.items():
        copy = folder / name
        if not copy.exists():
            write(copy, source.read_bytes())
        digests[name] = code_digest(copy)
    return digests


def edited_since_copied(plan: Plan, folder: Path) -> list[Path]:
    return [
        source
        for name, source in plan.code.files.items()
        if (folder / name).exists() and (folder / name).read_bytes() != source.read_bytes()
    ]


def write(path: Path, content: bytes) -> None:
    # Windows could not replace it if an editor has it open.
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)
