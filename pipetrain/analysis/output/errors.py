"""A model's errors as titled tables, for the terminal and the browser."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipetrain.analysis.errors import Errors
from pipetrain.analysis.formatting import number, pluralize
from pipetrain.analysis.output.terminal import format_table, paragraph

_MAX_CLASSES, _MAX_PAIRS, _MAX_VALUES = 40, 10, 6

_Entries = Sequence[Mapping[str, Any]]


class Section(NamedTuple):
    """A titled table, whose first row holds the headings."""

    title: str
    rows: list[list[str]]


def errors_text(errors: Errors) -> str:
    sections = [*figure_sections(errors), *sample_sections(errors).values()]
    parts = [f"{paragraph(title)}\n{format_table(rows)}" for title, rows in sections]
    return "\n\n".join([paragraph(errors_headline(errors)), *parts, *map(paragraph, errors.notes)])


def errors_headline(errors: Errors) -> str:
    if errors.split is None:
        return "No held-out samples are on record."
    weights = f"the {errors.checkpoint} weights, at step {errors.step:,}"
    wrong = "" if errors.wrong is None else f" {errors.wrong:,} of them are wrong."
    return f"{pluralize(errors.samples, f'{errors.split} sample')} under {weights}.{wrong}"


def figure_sections(errors: Errors) -> Iterator[Section]:
    if classes := errors.classes:
        title = "Each class, by pixel or position" if "iou" in classes[0] else "Each class"
        if len(classes) > _MAX_CLASSES:
            title = f"The {_MAX_CLASSES} classes with the lowest F1, of {len(classes):,}"
            scored = [entry for entry in classes if entry["f1"] is not None]
            classes = sorted(scored, key=lambda entry: entry["f1"])[:_MAX_CLASSES]
        yield _section(title, classes, name="class")
    if errors.confused:
        yield _section(
            "The most common mistakes", errors.confused[:_MAX_PAIRS], prediction="taken for"
        )
    if errors.calibration:
        subject, error = errors.calibration["of"], number(errors.calibration["error"])
        title = f"Calibration: the probability of {subject} is off by {error} on average"
        yield _section(title, errors.calibration["bins"], low="from", high="to")
    if errors.thresholds and errors.calibration:
        yield _section(f"Thresholds on the probability of {subject}", errors.thresholds)
    if errors.residuals:
        left_out = {"percentiles", "bins", "count"}
        if len(errors.residuals) == 1:
            left_out.add("output")
        outputs = [
            {key: value for key, value in output.items() if key not in left_out}
            | {f"{share}%": value for share, value in output["percentiles"].items()}
            for output in errors.residuals
        ]
        yield _section("Residuals: the target minus the prediction", outputs)
    if len(errors.residuals) == 1:
        yield _section(
            "Residuals by prediction", errors.residuals[0]["bins"], low="from", high="to"
        )


def sample_sections(errors: Errors) -> dict[str, Section]:
    """The tables "worst" and "suspects", each with a row for every sample of that list."""
    sections = {}
    if errors.worst:
        sections["worst"] = _section(
            f"The worst {errors.split} samples", _without_empty_columns(errors.worst)
        )
    if suspects := errors.suspects:
        has_labels = suspects[0]["target"] is not None
        subject = "labels most likely to be wrong" if has_labels else "samples that fit worst"
        # Where the model agrees with a label, it has nothing else to suggest.
        disputed = [
            sample | {"prediction": None} if sample["prediction"] == sample["target"] else sample
            for sample in suspects
        ]
        title = f"The training {subject}, by their mean loss over the run"
        sections["suspects"] = _section(
            title, _without_empty_columns(disputed), prediction="suggested"
        )
    return sections


def _without_empty_columns(entries: _Entries) -> _Entries:
    empty = {key for key in entries[0] if all(entry[key] is None for entry in entries)}
    if all(entry["name"] == f"sample {entry['index']}" for entry in entries):
        empty.add("name")
    return [{key: value for key, value in entry.items() if key not in empty} for entry in entries]


def _section(title: str, entries: _Entries, **headings: str) -> Section:
    rows = [[_cell(key, value) for key, value in entry.items()] for entry in entries]
    return Section(title, [[headings.get(key, key) for key in entries[0]], *rows])


def _cell(key: str, value: Any) -> str:
    if isinstance(value, list):
        more = ["…"] if len(value) > _MAX_VALUES else []
        return " ".join([*(_cell(key, item) for item in value[:_MAX_VALUES]), *more])
    if isinstance(value, int):
        return str(value) if key == "index" else f"{value:,}"
    return (value or "(none)") if isinstance(value, str) else number(value)
