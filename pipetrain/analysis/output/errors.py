"""A model's errors as titled tables, for the terminal and the browser."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pipetrain.analysis.errors import Errors
from pipetrain.analysis.formatting import number, pluralize
from pipetrain.analysis.output.terminal import format_table, paragraph

_MOST_CLASSES, _MOST_PAIRS, _MOST_VALUES = 40, 10, 6

Entries = Sequence[Mapping[str, Any]]


class Section(NamedTuple):
    """The first row holds the headings."""

    title: str
    rows: list[list[str]]


def errors_text(found: Errors) -> str:
    sections = [*figure_sections(found), *sample_sections(found).values()]
    parts = [f"{paragraph(title)}\n{format_table(rows)}" for title, rows in sections]
    return "\n\n".join([paragraph(errors_headline(found)), *parts, *map(paragraph, found.notes)])


def errors_headline(found: Errors) -> str:
    if found.split is None:
        return "No held-out samples are on record."
    weights = f"the {found.checkpoint} weights, at step {found.step:,}"
    wrong = "" if found.wrong is None else f" {found.wrong:,} of them are wrong."
    return f"{pluralize(found.samples, f'{found.split} sample')} under {weights}.{wrong}"


def figure_sections(found: Errors) -> Iterator[Section]:
    if classes := found.classes:
        title = "Each class, by pixel or position" if "iou" in classes[0] else "Each class"
        if len(classes) > _MOST_CLASSES:
            title = f"The {_MOST_CLASSES} classes with the lowest F1, of {len(classes):,}"
            scored = [each for each in classes if each["f1"] is not None]
            classes = sorted(scored, key=lambda each: each["f1"])[:_MOST_CLASSES]
        yield _section(title, classes, name="class")
    if found.confused:
        yield _section(
            "The commonest mistakes", found.confused[:_MOST_PAIRS], prediction="taken for"
        )
    if found.calibration:
        subject, error = found.calibration["of"], number(found.calibration["error"])
        title = f"Calibration: the probability of {subject} is off by {error} on average"
        yield _section(title, found.calibration["bins"], low="from", high="to")
    if found.thresholds and found.calibration:
        yield _section(f"Thresholds on the probability of {subject}", found.thresholds)
    if found.residuals:
        left_out = {"percentiles", "bins", "count", *["output"] * (len(found.residuals) == 1)}
        outputs = [
            {key: value for key, value in each.items() if key not in left_out}
            | {f"{share}%": value for share, value in each["percentiles"].items()}
            for each in found.residuals
        ]
        yield _section("Residuals: the target less the prediction", outputs)
    if len(found.residuals) == 1:
        yield _section("Residuals by prediction", found.residuals[0]["bins"], low="from", high="to")


def sample_sections(found: Errors) -> dict[str, Section]:
    """Under "worst" and "suspects", with a row for each of those."""
    sections = {}
    if found.worst:
        sections["worst"] = _section(f"The worst {found.split} samples", _brief(found.worst))
    if suspects := found.suspects:
        has_labels = suspects[0]["target"] is not None
        subject = "labels most likely to be wrong" if has_labels else "samples that fit worst"
        # Where the model agrees with a label, it has nothing else to suggest.
        disputed = [
            it | {"prediction": None} if it["prediction"] == it["target"] else it for it in suspects
        ]
        title = f"The training {subject}, by their mean loss over the run"
        sections["suspects"] = _section(title, _brief(disputed), prediction="suggested")
    return sections


def _brief(entries: Entries) -> Entries:
    """Without the columns that say nothing."""
    empty = {key for key in entries[0] if all(each[key] is None for each in entries)}
    if all(each["name"] == f"sample {each['index']}" for each in entries):
        empty.add("name")
    return [{key: it for key, it in each.items() if key not in empty} for each in entries]


def _section(title: str, entries: Entries, **headings: str) -> Section:
    rows = [[_cell(key, value) for key, value in each.items()] for each in entries]
    return Section(title, [[headings.get(key, key) for key in entries[0]], *rows])


def _cell(key: str, value: Any) -> str:
    if isinstance(value, list):
        more = ["…"] * (len(value) > _MOST_VALUES)
        return " ".join([*(_cell(key, each) for each in value[:_MOST_VALUES]), *more])
    if isinstance(value, int):
        return str(value) if key == "index" else f"{value:,}"
    return (value or "(none)") if isinstance(value, str) else number(value)
