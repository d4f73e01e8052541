"""`predict --out FOLDER`: a file for each sample, for answers that do not fit a table."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from pipetrain.api.domain import first_answer
from pipetrain.api.errors import InputError
from pipetrain.api.task import AnswerFile
from pipetrain.inference.extra_outputs import NamedValues, as_array
from pipetrain.inference.predict import answer_batches
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.pipeline.plugins import domains_of
from pipetrain.toolkit import OutputGuard
from pipetrain.toolkit.data_paths import is_same_path, is_within


def output_guard(trained: TrainedRun, source: Path | None, out: Path) -> OutputGuard:
    builder, inputs = trained.builder, [] if source is None else [source]
    return OutputGuard(out, builder.folder, builder.plan.resolved, inputs=inputs, only_own=True)


def write_files(
    trained: TrainedRun, source: Path, model: str | None, out: Path
) -> Iterator[dict[str, Any]]:
    """Writes each answer in the format that the task chooses, and yields a row for each sample."""
    guard = output_guard(trained, source, out)
    if is_within(out, source) and not is_within(Path.cwd(), source):
        raise InputError(f"--out {out} lies inside the input; choose another place")
    domains, notes = domains_of(trained.builder.plan), Counter[str]()
    with _writing_into(out, guard, source) as write:
        for answers in answer_batches(trained, source, model):
            data = trained.builder.view.data
            for name, array, extras, problem in zip(
                answers.names, answers.arrays(), answers.extras, answers.problems, strict=True
            ):
                if array is None:
                    raise InputError(
                        f"--out {out}: the name must end in .csv, since the task is "
                        f"{answers.task.name}"
                    )
                if problem:
                    yield {"name": name, "path": None, "problem": problem}
                    continue
                read_from = source / name if source.is_dir() else source
                file = answers.task.answer_file(array, read_from, data) or first_answer(
                    domain.answer_file(array, read_from, data) for domain in domains
                )
                path = write(name, file or _npy(array))
                for part, value in extras.items():
                    write(name, _npy(value, part))
                if file is not None and file.note:
                    notes[file.note] += 1
                yield {"name": name, "path": path}
    for note, count in notes.items():
        trained.builder.log.say(f"For {count:,} of the files: {note}")


def write_arrays(
    trained: TrainedRun, source: Path | None, samples: Iterable[tuple[str, NamedValues]], out: Path
) -> Iterator[dict[str, Any]]:
    """For a step's own predictions: writes a .npy for each part, and yields a row for each file."""
    with _writing_into(out, output_guard(trained, source, out), source) as write:
        for name, parts in samples:
            for part, value in parts.items():
                file = _npy(value, part if len(parts) > 1 else None)
                yield {"name": name, "path": write(name, file)}


@contextmanager
def _writing_into(
    out: Path, guard: OutputGuard, source: Path | None
) -> Iterator[Callable[[str, AnswerFile], Path]]:
    """Gives `write(sample's name, file)`, which returns the path that the file will have.

    The files move into `out` only at the end, so an error leaves that folder as it was.
    """
    taken: set[str] = set()

    def write(name: str, file: AnswerFile) -> Path:
        path = _free_path(name, file.suffix, taken)
        if source is not None and is_same_path(out / path, source):
            raise InputError(f"--out {out} would overwrite the input")
        guard.check_file(out / path)
        (scratch / path).parent.mkdir(parents=True, exist_ok=True)
        (scratch / path).write_bytes(file.content)
        return out / path

    with guard.folder() as scratch:
        yield write


def _npy(value: Any, part: str | None = None) -> AnswerFile:
    """`part` names one of a sample's several arrays, and goes into the file's name."""
    np.save(content := io.BytesIO(), as_array(value))
    infix = "" if part is None else "." + re.sub(r"[^-0-9A-Za-z_]", "_", part)
    return AnswerFile(f"{infix}.npy", content.getvalue())


def _free_path(name: str, suffix: str, taken: set[str]) -> Path:
    """The sample's name with the new suffix, which is appended instead if that path is taken.

    So a.jpg and a.png give a.png and a.png.png.
    """
    parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")] or ["sample"]
    path = Path(*parts).with_suffix(suffix)
    while _casefolded(path) in taken:
        parts[-1] += suffix
        path = Path(*parts)
    taken.add(_casefolded(path))
    return path


def _casefolded(path: Path) -> str:
    """macOS and Windows ignore case in file names, and macOS also how an accent is encoded."""
    return unicodedata.normalize("NFC", str(path)).casefold()
