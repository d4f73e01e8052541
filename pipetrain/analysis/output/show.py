"""What `show` prints for a run, many runs, groups of runs or a sweep."""

from dataclasses import asdict
from typing import Any

from pipetrain.analysis.comparison.leaderboard import Leaderboard, group_as_json, leaderboard
from pipetrain.analysis.comparison.ranking import Ranking, rank
from pipetrain.analysis.formatting import duration, join_words, number
from pipetrain.analysis.output.leaderboard import leaderboard_text, tag_columns
from pipetrain.analysis.output.terminal import format_table, paragraph
from pipetrain.analysis.overview import Overview, overviews
from pipetrain.analysis.run.option_changes import options_at
from pipetrain.analysis.run.options import informative_differences, short_option_texts
from pipetrain.analysis.run.timing import ACTIVITIES
from pipetrain.analysis.selection import Selection
from pipetrain.records.run import record_of

_MAX_METRIC_COLUMNS = 12


def show_text(selection: Selection, sort: str | None, separate: bool) -> str:
    ranked, runs = leaderboard(selection, sort), selection.runs
    if ranked.has_repeats and not (separate and runs):
        return leaderboard_text(ranked, () if selection.sweep else overviews(runs))
    if len(runs) == 1 and not selection.unreadable:
        return _run_text(overviews(runs)[0])
    return _ranking_text(rank(runs, _sort_metric(ranked, sort)))


def show_json(selection: Selection, sort: str | None) -> dict[str, Any]:
    ranked, sweep_state = leaderboard(selection, sort), selection.sweep
    ranking = rank(selection.runs, _sort_metric(ranked, sort))
    rows = ranking.rows
    if sweep_state:
        names = (member.name for group in ranked.groups for member in group.members)
        positions = {name: position for position, name in enumerate(names)}
        rows = sorted(rows, key=lambda row: positions.get(row.overview.name, len(positions)))
    notes = [] if sweep_state else list(ranking.notes)
    if ranked.has_repeats:
        notes += ranked.notes()
    return {
        "runs": [
            asdict(row.overview)
            | {
                "options": options_at(record_of(row.run), row.weights.step or 1),
                "ranked": asdict(row.weights),
            }
            for row in rows
        ],
        "groups": list(map(group_as_json, ranked.groups)),
        "sorted_by": ranked.metric if sweep_state else ranking.metric,
        "notes": list(dict.fromkeys(notes)),
        "unreadable": selection.unreadable,
        "sweep": sweep_state and {"status": sweep_state.status, "winner": sweep_state.winner},
    }


def _sort_metric(ranked: Leaderboard, sort: str | None) -> str | None:
    """A sweep's runs are sorted by its monitor, once one of them has a value for that."""
    has_value = any(member.run for group in ranked.groups for member in group.scored)
    return ranked.metric if ranked.sweep and has_value else sort


def _run_text(run: Overview) -> str:
    sections = [format_table([["run", run.name], *run.facts().items()])]
    sections += [
        format_table(rows) for rows in (run.score_table(), run.baseline_table()) if rows[1:]
    ]
    sections += map(paragraph, run.notes)
    if run.seconds:
        shares = [
            [ACTIVITIES[activity], duration(seconds), f"{seconds / run.seconds:4.0%}"]
            for activity, seconds in run.time_spent.items()
            if seconds
        ]
        sections.append(format_table(shares))
    for finding in run.findings:
        paragraphs = [paragraph(text, "  ") for text in (finding.evidence, finding.advice)]
        sections.append("\n".join([finding.title, *paragraphs]))
    if verdict := run.verdict():
        sections.append(paragraph(verdict))
    return "\n\n".join(sections)


def _ranking_text(ranking: Ranking) -> str:
    """One row a run, with the options that differ."""
    runs = [row.overview for row in ranking.rows]
    weights = [row.weights for row in ranking.rows]
    columns = {"run": [run.name for run in runs]}
    if any(run.status != "finished" for run in runs):
        columns["status"] = [run.status for run in runs]
    columns["steps"] = [f"{run.steps:,}" for run in runs]
    columns["time"] = [duration(run.seconds) for run in runs]
    columns["checkpoint"] = [str(selected) for selected in weights]
    metrics = ranking.shown_metrics()
    for name in metrics[:_MAX_METRIC_COLUMNS]:
        columns[name] = [number(selected.metrics.get(name)) for selected in weights]
    for key, values in informative_differences(ranking.options()).items():
        columns[key] = short_option_texts(values)
    columns["findings"] = [
        ", ".join(finding.kind for finding in run.findings) or "-" for run in runs
    ]
    columns |= tag_columns(runs)
    notes = [ranking.describe_order(), *ranking.notes] if ranking.metric else []
    if left_out := metrics[_MAX_METRIC_COLUMNS:]:
        notes.append(f"--json also has {join_words(left_out)}.")
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "\n\n".join([format_table(rows), *map(paragraph, notes)])
