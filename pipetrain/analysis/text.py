"""Overviews and comparisons as plain text for a terminal."""

import textwrap
from collections.abc import Sequence
from typing import Any

from pipetrain.analysis.compare import Comparison
from pipetrain.analysis.credit import options_up_to
from pipetrain.analysis.layout import paragraph, table
from pipetrain.analysis.options import brief_texts, option_text, telling
from pipetrain.analysis.overview import Overview
from pipetrain.analysis.ranking import Ranking
from pipetrain.analysis.timing import ACTIVITIES
from pipetrain.analysis.wording import duration, listed, number
from pipetrain.records.run import record_of

_MOST_METRIC_COLUMNS, _LONGEST_NOTE = 12, 60


def one_run(run: Overview) -> str:
    sections = [table([["run", run.name], *run.facts().items()])]
    sections += [table(rows) for rows in (run.score_table(), run.baseline_table()) if rows[1:]]
    sections += map(paragraph, run.notes)
    if run.seconds:
        shares = [
            [ACTIVITIES[activity], duration(seconds), f"{seconds / run.seconds:4.0%}"]
            for activity, seconds in run.time_spent.items()
            if seconds
        ]
        sections.append(table(shares))
    for finding in run.findings:
        paragraphs = [paragraph(text, "  ") for text in (finding.evidence, finding.advice)]
        sections.append("\n".join([finding.title, *paragraphs]))
    if verdict := run.verdict():
        sections.append(paragraph(verdict))
    return "\n\n".join(sections)


def many_runs(ranking: Ranking) -> str:
    """One row a run, with the options that differ."""
    runs = [entry.overview for entry in ranking.entries]
    weights = [entry.weights for entry in ranking.entries]
    columns = {"run": [run.name for run in runs]}
    if any(run.status != "finished" for run in runs):
        columns["status"] = [run.status for run in runs]
    columns["steps"] = [f"{run.steps:,}" for run in runs]
    columns["time"] = [duration(run.seconds) for run in runs]
    columns["checkpoint"] = [str(each) for each in weights]
    metrics = metrics_to_show(ranking)
    for name in metrics[:_MOST_METRIC_COLUMNS]:
        columns[name] = [number(each.metrics.get(name)) for each in weights]
    for key, values in telling(credited_options(ranking)).items():
        columns[key] = brief_texts(values)
    columns["findings"] = [", ".join(each.kind for each in run.findings) or "-" for run in runs]
    columns |= mark_columns(runs)
    notes = [order_of(ranking), *ranking.notes] if ranking.metric else []
    if left_out := metrics[_MOST_METRIC_COLUMNS:]:
        notes.append(f"--json also has {listed(left_out)}.")
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "\n\n".join([table(rows), *map(paragraph, notes)])


def mark_columns(runs: Sequence[Overview]) -> dict[str, list[str]]:
    """Those that any of the runs has a value for."""
    columns = {
        "tags": [", ".join(run.tags) for run in runs],
        "note": [textwrap.shorten(run.note, _LONGEST_NOTE, placeholder="…") for run in runs],
    }
    return {name: [it or "-" for it in cells] for name, cells in columns.items() if any(cells)}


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
    rows.append(["weights", *map(str, result.weights)])
    for name in result.metrics:
        if any(name in each.metrics for each in result.weights):
            rows.append([name, *(number(each.metrics.get(name)) for each in result.weights)])
    sentences = [f"No difference in: {', '.join(same)}."] if same else []
    sentences += [fork.sentence() for fork in result.forks]
    sentences += [parting.sentence(result.runs[0]) for parting in result.partings]
    return "\n".join([table(rows), "", *map(paragraph, [*sentences, *result.notes])])


def metrics_to_show(ranking: Ranking) -> list[str]:
    """The one sorted by, then the held-out ones. Training's stand in for a run that has none."""
    names = [ranking.metric] if ranking.metric else []
    for entry in ranking.entries:
        held_out = [name for name in entry.weights.metrics if not name.startswith("train.")]
        names += held_out or entry.weights.metrics
    splits = ("valid", "test", "train")
    names.sort(key=lambda name: (name != ranking.metric, splits.index(name.partition(".")[0])))
    return list(dict.fromkeys(names))


def credited_options(ranking: Ranking) -> list[dict[str, Any]]:
    """For each row, the options that earned its scores."""
    return [options_up_to(record_of(it.run), it.weights.step) for it in ranking.entries]


def order_of(ranking: Ranking) -> str:
    order = "highest first" if ranking.higher_is_better else "lowest first"
    if ranking.higher_is_better is None:
        order += ", since nothing says which way is better"
    return (
        f"Sorted by {ranking.metric}, {order}. A row's scores are all of the run's best weights, "
        "or of its last if it has no best."
    )
