"""Explains failed writes: a full or read-only disk, a file in use, a URL. Not public."""

import errno
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import sleep
from typing import TypeVar

from pipetrain.api.errors import InputError, RunFailed

Result = TypeVar("Result")

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
CHOOSE_OTHER_OUT = " Choose another place with --out."
_PAUSE_SECONDS = 0.05
# A scheme, a chain of them as in "zip::s3:", or scp's "user@host:". A single letter is a drive.
_REMOTE = re.compile(r"[A-Za-z][\w+.:@-]+:[/\\]")


class FileInUse(PermissionError):
    """Windows, and folders shared from it, will not replace or delete a file that is open."""


def retry_while_in_use(action: Callable[[], Result], seconds: float) -> Result:
    """Retries for `seconds` while a reader or a virus scanner has the file open."""
    for _ in range(round(seconds / _PAUSE_SECONDS)):
        try:
            return action()
        except PermissionError:
            sleep(_PAUSE_SECONDS)
    return action()


def find_disk_error(error: BaseException | None) -> OSError | None:
    """The OSError of a full disk, read-only disk or file in use in an error's chain, if any."""
    if not isinstance(error, Exception):
        return None
    if isinstance(error, OSError):
        if isinstance(error, FileInUse) or error.errno in (*DISK_FULL, errno.EROFS):
            return error
        if str(error.strerror).startswith("No usable temporary directory"):
            return OSError(errno.ENOSPC, "all are full or read-only", "a temporary folder")
    # Libraries wrap the OSError in their own exceptions.
    return find_disk_error(error.__cause__ or error.__context__)


def explain_disk_error(
    fault: OSError, path: object = None, advice: str = ""
) -> InputError | RunFailed:
    """The error to show: RunFailed for a full disk, and otherwise InputError about the path."""
    path = path or fault.filename or "a file"
    if fault.errno in DISK_FULL:
        return RunFailed(f"There is no room left for {path} ({fault.strerror}).{advice}")
    if isinstance(fault, FileInUse):
        return InputError(f"{fault.filename} cannot be replaced: {fault.strerror}.{advice}")
    cause = fault.strerror
    if isinstance(fault, FileExistsError):
        cause = f"{fault.filename} is a file, not a folder"
    return InputError(f"{path} cannot be written: {cause}.{advice}")


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    """Explains a failure to write the file or folder `path`, and adds the `advice`."""
    try:
        yield
    except (InputError, RunFailed):
        raise
    except Exception as error:
        fault = find_disk_error(error)
        if fault is None and isinstance(error, OSError) and isinstance(error.filename, str | Path):
            named, target = Path(error.filename).absolute(), path.absolute()
            fault = error if named.is_relative_to(target) or target.is_relative_to(named) else None
        if fault is None:
            raise
        raise explain_disk_error(fault, path, advice) from error


def quoted(path: Path) -> str:
    """The path, quoted for a command that the user is to type."""
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))


def local_path(out: str | os.PathLike[str], name: str) -> Path:
    """Refuses a URL, which would become a local folder such as "s3:" and be lost with the machine.

    `name` names the argument in the message.
    """
    # Not os.fspath, since for that a cloud library's path downloads what it names.
    if _REMOTE.match(f"{out}/"):
        url = re.sub(r"^([\w+.:-]+:)[/\\]*", r"\1//", str(out))
        raise InputError(
            f"{name} {url}: pipetrain cannot write to a URL or another machine; give a local or "
            "mounted path, and copy the result from there"
        )
    return Path(os.path.expanduser(out))  # noqa: PTH111  Path's own raises for "~nobody".
