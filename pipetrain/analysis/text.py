"""Overviews and comparisons as plain text for a terminal."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from pipetrain.analysis.compare import Comparison
from pipetrain.analysis.options import option_text
from pipetrain.analysis.overview import Overview, Score
from pipetrain.analysis.timing import ACTIVITIES
from pipetrain.analysis.wording import duration, number, printable

_WIDTH = 96
_MOST_METRIC_COLUMNS = 4


def one_run(run: Overview) -> str:
    sections = [_table([["run", run.name], *run.facts().items()])]
    if run.metrics:
        rows = [
            [name, number(score.final), *_best(name, score)] for name, score in run.metrics.items()
        ]
        sections.append(_table([["metric", "final", "best", "at step"], *rows]))
    if run.seconds:
        shares = [
            [ACTIVITIES[activity], duration(seconds), f"{seconds / run.seconds:4.0%}"]
            for activity, seconds in run.time_spent.items()
            if seconds
        ]
        sections.append(_table(shares))
    for finding in run.findings:
        paragraphs = map(_indented, (finding.evidence, finding.advice))
        sections.append("\n".join([finding.title, *paragraphs]))
    if run.steps and not run.findings:
        sections.append("Nothing looks wrong.")
    return "\n\n".join(sections)


def many_runs(
    runs: Sequence[Overview], metric: str | None, options: Mapping[str, Sequence[Any]]
) -> str:
    """One line a run. `options` has the values that differ, in the order of `runs`."""
    known = {name for run in runs for name in run.metrics}
    usual = (metric, "valid.loss", "valid.accuracy", "test.accuracy", "test.loss")
    metrics = [name for name in dict.fromkeys(usual) if name in known][:_MOST_METRIC_COLUMNS]
    rows = [["run", "status", "steps", "time", *metrics, *options, "findings"]]
    option_texts = list(map(_brief, options.values()))
    for index, run in enumerate(runs):
        scores = [run.metrics.get(name) for name in metrics]
        rows.append(
            [
                *(run.name, run.status, f"{run.steps:,}", duration(run.seconds)),
                *(number(score.headline if score else None) for score in scores),
                *(texts[index] for texts in option_texts),
                ", ".join(finding.kind for finding in run.findings) or "-",
            ]
        )
    note = f"\n\nSorted by {printable(metric)}. Each metric is the run's best." if metric else ""
    return _table(rows) + note


def comparison(result: Comparison) -> str:
    rows: list[Sequence[str]] = [["", *result.runs]]
    same = []
    for title, differences in (
        ("options", result.options),
        ("versions", result.versions),
        ("data", result.data),
    ):
        if differences:
            rows += [[key, *map(option_text, values)] for key, values in differences.items()]
            rows.append([])
        else:
            same.append(title)
    rows += [[name, *map(_final_and_best, scores)] for name, scores in result.metrics.items()]
    sentences = [f"No difference in: {', '.join(same)}."] if same else []
    sentences += [parting.sentence(result.runs[0]) for parting in result.partings]
    return "\n".join([_table(rows).rstrip(), "", *map(printable, sentences)])


def _brief(values: Sequence[Any]) -> list[str]:
    """Components in an array go by their names, if those tell the runs apart."""
    whole = list(map(option_text, values))
    names = [_names(value) or text for value, text in zip(values, whole, strict=True)]
    return names if len(set(names)) == len(set(whole)) else whole


def _names(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(each, Mapping) for each in value):
        return "+".join(str(each.get("use", each)) for each in value)
    return None


def _best(name: str, score: Score) -> list[str]:
    if score.best is None or name.startswith("test."):
        return []
    return [number(score.best), str(score.best_step)]


def _final_and_best(score: Score | None) -> str:
    if score is None:
        return "-"
    if score.best is None or number(score.best) == number(score.final):
        return number(score.final)
    return f"{number(score.final)} (best {number(score.best)})"


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _indented(paragraph: str) -> str:
    indent = "  "
    return textwrap.fill(
        paragraph, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
