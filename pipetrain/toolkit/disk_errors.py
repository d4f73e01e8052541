"""What a disk can refuse, and the plain words for it. Not part of the public toolkit."""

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

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
ELSEWHERE = " Choose another place with --out."
_PAUSE_SECONDS = 0.05
# A scheme, a chain of them as in "zip::s3:", or scp's "user@host:". One letter is a drive.
_REMOTE = re.compile(r"[A-Za-z][\w+.:@-]+:[/\\]")


class FileInUse(PermissionError):
    """Windows, and folders shared from it, will not replace or delete a file that is open."""


def patiently(action: Callable[[], Result], seconds: float) -> Result:
    """Outwait whoever has the file open for a moment, such as a reader or a virus scanner."""
    for _ in range(round(seconds / _PAUSE_SECONDS)):
        try:
            return action()
        except PermissionError:
            sleep(_PAUSE_SECONDS)
    return action()


def disk_fault(error: BaseException | None) -> OSError | None:
    """The full disk, read-only disk or file in use that is behind an error, if one is."""
    if not isinstance(error, Exception):
        return None
    if isinstance(error, OSError):
        if isinstance(error, FileInUse) or error.errno in (*NO_ROOM, errno.EROFS):
            return error
        if str(error.strerror).startswith("No usable temporary directory"):
            return OSError(errno.ENOSPC, "all are full or read-only", "a temporary folder")
    # Libraries raise errors of their own over it.
    return disk_fault(error.__cause__ or error.__context__)


def in_words(fault: OSError, path: object = None, advice: str = "") -> InputError | RunFailed:
    """A full disk is a failure. Anything else is a place that the user should not have chosen."""
    path = path or fault.filename or "a file"
    if fault.errno in NO_ROOM:
        return RunFailed(f"There is no room left for {path} ({fault.strerror}).{advice}")
    if isinstance(fault, FileInUse):
        return InputError(f"{fault.filename} cannot be replaced: {fault.strerror}.{advice}")
    cause = fault.strerror
    if isinstance(fault, FileExistsError):
        cause = f"{fault.filename} is a file, not a folder"
    return InputError(f"{path} cannot be written: {cause}.{advice}")


@contextmanager
def writing(path: Path, advice: str = "") -> Iterator[None]:
    """Put a failure to write the file or folder `path` into plain words."""
    try:
        yield
    except (InputError, RunFailed):
        raise
    except Exception as error:
        fault = disk_fault(error)
        if fault is None and isinstance(error, OSError) and isinstance(error.filename, str | Path):
            named, own = Path(error.filename).absolute(), path.absolute()
            fault = error if named.is_relative_to(own) or own.is_relative_to(named) else None
        if fault is None:
            raise
        raise in_words(fault, path, advice) from error


def quoted(path: Path) -> str:
    """For a command that the user is to type."""
    return subprocess.list2cmdline([path]) if sys.platform == "win32" else shlex.quote(str(path))


def local_path(out: str | os.PathLike[str], name: str) -> Path:
    """Refuses a URL, which would become a local folder such as "s3:" and be lost with the machine.

    `name` is the argument's, for the message.
    """
    # Not os.fspath, since for that a cloud library's path downloads what it names.
    if _REMOTE.match(f"{out}/"):
        url = re.sub(r"^([\w+.:-]+:)[/\\]*", r"\1//", str(out))
        raise InputError(
            f"{name} {url}: pipetrain cannot write to a URL or another machine; give a local or "
            "mounted path, and copy the result from there"
        )
    return Path(os.path.expanduser(out))  # noqa: PTH111  Path's own raises for "~nobody".
