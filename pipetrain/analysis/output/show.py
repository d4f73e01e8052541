"""Overviews and comparisons as plain text for a terminal."""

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

_MOST_METRIC_COLUMNS = 12


def show_text(selection: Selection, sort: str | None, separate: bool) -> str:
    ranked, runs = leaderboard(selection, sort), selection.runs
    if ranked.has_repeats and not (separate and runs):
        return leaderboard_text(ranked, () if selection.sweep else overviews(runs))
    if len(runs) == 1 and not selection.unreadable:
        return _run_text(overviews(runs)[0])
    return _ranking_text(rank(runs, _sorted_by(ranked, sort)))


def show_json(selection: Selection, sort: str | None) -> dict[str, Any]:
    ranked, sweep_state = leaderboard(selection, sort), selection.sweep
    ranking = rank(selection.runs, _sorted_by(ranked, sort))
    entries = ranking.entries
    if sweep_state:
        names = (member.name for group in ranked.groups for member in group.members)
        places = {name: place for place, name in enumerate(names)}
        entries = sorted(entries, key=lambda entry: places.get(entry.overview.name, len(places)))
    notes = [] if sweep_state else ranking.notes
    return {
        "runs": [
            asdict(each.overview)
            | {
                "options": options_at(record_of(each.run), each.weights.step or 1),
                "ranked": asdict(each.weights),
            }
            for each in entries
        ],
        "groups": list(map(group_as_json, ranked.groups)),
        "sorted_by": ranked.metric if sweep_state else ranking.metric,
        "notes": list(dict.fromkeys([*notes, *(ranked.notes() if ranked.has_repeats else ())])),
        "unreadable": selection.unreadable,
        "sweep": sweep_state and {"status": sweep_state.status, "winner": sweep_state.winner},
    }


def _sorted_by(ranked: Leaderboard, sort: str | None) -> str | None:
    """A sweep's runs go by its monitor, once one of them has a value for it."""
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
    runs = [entry.overview for entry in ranking.entries]
    weights = [entry.weights for entry in ranking.entries]
    columns = {"run": [run.name for run in runs]}
    if any(run.status != "finished" for run in runs):
        columns["status"] = [run.status for run in runs]
    columns["steps"] = [f"{run.steps:,}" for run in runs]
    columns["time"] = [duration(run.seconds) for run in runs]
    columns["checkpoint"] = [str(each) for each in weights]
    metrics = ranking.shown_metrics()
    for name in metrics[:_MOST_METRIC_COLUMNS]:
        columns[name] = [number(each.metrics.get(name)) for each in weights]
    for key, values in informative_differences(ranking.options()).items():
        columns[key] = short_option_texts(values)
    columns["findings"] = [", ".join(each.kind for each in run.findings) or "-" for run in runs]
    columns |= tag_columns(runs)
    notes = [ranking.describe_order(), *ranking.notes] if ranking.metric else []
    if left_out := metrics[_MOST_METRIC_COLUMNS:]:
        notes.append(f"--json also has {join_words(left_out)}.")
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "\n\n".join([format_table(rows), *map(paragraph, notes)])
