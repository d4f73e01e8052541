"""`predict --out FOLDER`: a file for each sample, for answers that do not fit a table."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.inference.heads import Heads, as_array
from pipetrain.inference.models import TrainedRun
from pipetrain.inference.predict import Answers, answers
from pipetrain.toolkit import OutputGuard
from pipetrain.toolkit.data_paths import is_same_path, is_within


def output_guard(trained: TrainedRun, source: Path | None, out: Path) -> OutputGuard:
    builder, inputs = trained.builder, [] if source is None else [source]
    return OutputGuard(out, builder.folder, builder.plan.resolved, inputs=inputs, only_own=True)


def write_arrays(
    trained: TrainedRun, source: Path | None, samples: Iterable[tuple[str, Heads]], out: Path
) -> Iterator[dict[str, Any]]:
    """A .npy for each sample, or for each part of its answer if that has several."""
    guard, taken = output_guard(trained, source, out), set[str]()
    with guard.folder() as scratch:
        for name, parts in samples:
            for part, value in parts.items():
                path = _free_path(name, ".npy" if len(parts) == 1 else _suffix(part), taken)
                if source is not None and is_same_path(out / path, source):
                    raise InputError(f"--out {out} would overwrite the input")
                guard.check_file(out / path)
                (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                np.save(scratch / path, as_array(value))
                yield {"name": name, "path": out / path}


def write_files(
    trained: TrainedRun, source: Path, model: str | None, out: Path
) -> Iterator[dict[str, Any]]:
    """A mask becomes a PNG of class numbers, and any other array a .npy. Gives a row for each.

    The files move into `out` after the last, so a refusal leaves it as it was.
    """
    guard = output_guard(trained, source, out)
    if is_within(out, source) and not is_within(Path.cwd(), source):
        raise InputError(f"--out {out} lies inside the input; choose another place")
    taken: set[str] = set()
    cropped = 0
    with guard.folder() as scratch:

        def new_file(name: str, suffix: str) -> Path:
            path = _free_path(name, suffix, taken)
            if is_same_path(out / path, source):
                raise InputError(f"--out {out} would overwrite the input")
            guard.check_file(out / path)
            (scratch / path).parent.mkdir(parents=True, exist_ok=True)
            return path

        for name, answer, heads, problem in _arrays(answers(trained, source, model), out):
            if problem:
                yield {"name": name, "path": None, "problem": problem}
                continue
            if answer.ndim == 2 and not answer.is_floating_point():
                photo = source / name if source.is_dir() else source
                mask, is_whole = _mask(as_array(answer), trained, photo)
                mask.save(scratch / (path := new_file(name, ".png")), "PNG")
                cropped += not is_whole
            else:
                np.save(scratch / (path := new_file(name, ".npy")), as_array(answer))
            for head, value in heads.items():
                np.save(scratch / new_file(name, _suffix(head)), as_array(value))
            yield {"name": name, "path": out / path}
    if cropped:
        trained.builder.log.say(
            f"The model sees only the middle of {cropped:,} of the images, as their shape is not "
            "its own. The rest of those masks has the PNG's largest value, such as 255."
        )


def _suffix(part: str) -> str:
    return f".{re.sub(r'[^-0-9A-Za-z_]', '_', part)}.npy"


def _arrays(batches: Iterable[Answers], out: Path) -> Iterator[tuple[str, Tensor, Heads, Any]]:
    for some in batches:
        arrays = some.at_full_size()
        if arrays is None:
            arrays = some.task.prediction_arrays(some.output, len(some.names))
        found = [None] * len(some.names) if arrays is None else arrays
        for name, answer, *rest in zip(some.names, found, some.heads, some.problems, strict=True):
            if not isinstance(answer, Tensor):
                raise InputError(
                    f"--out {out}: the name must end in .csv, since the task is {some.task.name}"
                )
            yield name, answer, *rest  # type: ignore[misc]


def _free_path(name: str, suffix: str, taken: set[str]) -> Path:
    """Under the sample's stem, or its whole name if that is taken, as by a.jpg beside a.png."""
    parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")] or ["sample"]
    path = Path(*parts).with_suffix(suffix)
    while _folded(path) in taken:
        parts[-1] += suffix
        path = Path(*parts)
    taken.add(_folded(path))
    return path


def _folded(path: Path) -> str:
    """macOS takes A.png and a.png for one file, as Windows does, and two spellings of an accent."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _mask(classes: Any, trained: TrainedRun, file: Path) -> tuple[Image.Image, bool]:
    """At the size of the image that it is about, and whether it covers all of that."""
    many = max(trained.builder.view.data.num_classes - 1, classes.max()) > 254
    mask = Image.fromarray(classes.astype(np.uint16 if many else np.uint8))
    preprocess = trained.builder.view.data.preprocess
    placement = getattr(preprocess, "placement", lambda file: None)(file)
    if placement is None:
        return mask, True
    size, (left, top, right, bottom) = placement
    whole = Image.new(mask.mode, size, 65_535 if many else 255)
    whole.paste(mask.resize((right - left, bottom - top), Image.Resampling.NEAREST), (left, top))
    return whole, (right - left, bottom - top) == size
