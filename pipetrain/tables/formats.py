"""Opens a table by its format."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipetrain.api.errors import InputError, choices
from pipetrain.tables.delimited import open_delimited
from pipetrain.tables.parquet import open_parquet
from pipetrain.tables.sheet import Problems, Sheet

_TEXT = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOK = (".xlsx", ".xlsm")
_PARQUET = (".parquet", ".pq")
_MAX_BYTES = 2**32


def open_sheet(
    path: Path,
    wanted: Collection[str],
    sheet: str | None,
    encoding: str,
    separator: str | None,
    multiline: bool | None,
    problems: Problems,
) -> Sheet:
    """`separator` is preferred where the header fits several separators."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if suffix not in (known := _TEXT + _WORKBOOK + _PARQUET):
        raise InputError(f"{path}: the name's ending gives a table's format; {choices(known)}")
    if sheet is not None and suffix not in _WORKBOOK:
        raise InputError(f"{path} is not a workbook, so it has no sheets", option="sheet")
    _check_size(path, path.stat().st_size)
    if suffix in _WORKBOOK:
        from pipetrain.tables.workbook import open_workbook  # openpyxl is slow to import.

        with _explaining_damage(path, "a workbook"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles and other things not read.
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(member.file_size for member in archive.infolist()))
                return open_workbook(path, archive, wanted, sheet, problems)
    if suffix in _PARQUET:
        with _explaining_damage(path, "Parquet"):
            return open_parquet(path, wanted)
    return open_delimited(path, wanted, encoding, separator, multiline, problems)


def _check_size(path: Path, size: int) -> None:
    if size > _MAX_BYTES:
        raise InputError(f"{path} holds over 4 GiB, too much for a table; store it as arrays")


@contextmanager
def _explaining_damage(path: Path, format_name: str) -> Iterator[None]:
    """A damaged file fails inside its library, with an exception of almost any type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} cannot be read as {format_name}: {error}") from None
