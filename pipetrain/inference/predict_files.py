"""`predict --out FOLDER`: a file for each sample, for answers that do not fit a table."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pipetrain.api.errors import InputError
from pipetrain.inference.models import TrainedRun
from pipetrain.inference.predict import answers
from pipetrain.toolkit import atomic_write


def write_files(
    trained: TrainedRun, source: Path, model: str | None, out: Path
) -> Iterator[dict[str, Any]]:
    """A mask becomes a PNG of class numbers, and any other array a .npy. Gives a row for each."""
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise InputError(f"--out {out} lies inside the input, and could overwrite it")
    written: set[str] = set()
    cropped = 0
    for some in answers(trained, source, model):
        arrays = some.at_full_size()
        if arrays is None:
            arrays = some.task.prediction_arrays(some.output, len(some.names))
        found = [None] * len(some.names) if arrays is None else arrays
        for name, answer, problem in zip(some.names, found, some.problems, strict=True):
            if not isinstance(answer, Tensor):
                raise InputError(
                    f"--out {out}: the name must end in .csv, since the task is {some.task.name}"
                )
            array = answer.cpu().numpy()
            is_mask = array.ndim == 2 and not answer.is_floating_point()
            if problem:
                yield {"name": name, "path": None, "problem": problem}
                continue
            path = _free_path(out, name, ".png" if is_mask else ".npy", written, source)
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                if is_mask:
                    mask, is_whole = _mask(
                        array, trained, source / name if source.is_dir() else source
                    )
                    mask.save(file, "PNG")
                    cropped += not is_whole
                else:
                    np.save(file, array)
            yield {"name": name, "path": path}
    if cropped:
        trained.builder.log.say(
            f"The model sees only the middle of {cropped:,} of the images, as their shape is not "
            "its own. The rest of those masks has the PNG's largest value, such as 255."
        )


def _free_path(out: Path, name: str, suffix: str, written: set[str], source: Path) -> Path:
    """Under the sample's stem, or its whole name if that is taken, as by a.jpg beside a.png."""
    parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")] or ["sample"]
    path = out.joinpath(*parts).with_suffix(suffix)
    if path.exists() and path.samefile(source):
        raise InputError(f"--out {out} would overwrite the input")
    while _folded(path) in written:
        parts[-1] += suffix
        path = out.joinpath(*parts)
    written.add(_folded(path))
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
