"""A leaderboard as tables and sentences, for the terminal and the dashboard."""

import textwrap
from collections.abc import Sequence

from pipetrain.analysis.comparison.groups import Group, option_columns
from pipetrain.analysis.comparison.intervals import Estimate, estimate
from pipetrain.analysis.comparison.leaderboard import Leaderboard, estimates
from pipetrain.analysis.formatting import number
from pipetrain.analysis.output.terminal import format_table, paragraph
from pipetrain.analysis.overview import Overview
from pipetrain.analysis.run.scores import describe_direction, sorted_by_split

_MAX_ROWS, _MAX_NOTE_LENGTH = 50, 60

Table = list[Sequence[str]]


def leaderboard_text(ranked: Leaderboard, runs: Sequence[Overview] = ()) -> str:
    """The tables and notes, after a table of `runs` if any are given."""
    parts = [format_table(_run_table(ranked, runs))] if runs else []
    parts += map(format_table, leaderboard_tables(ranked))
    return "\n\n".join([*parts, *map(paragraph, leaderboard_notes(ranked))])


def leaderboard_tables(ranked: Leaderboard, max_rows: int | None = _MAX_ROWS) -> list[Table]:
    """A table of the groups, and one of the leader's metrics if the scores can be compared."""
    if not ranked.groups:
        return []
    leader = ranked.groups[0]
    figures = {} if ranked.caveats([ranked.metric]) else estimates(leader)
    rows: Table = [[name, *_figures(figures[name])] for name in sorted_by_split(figures)]
    tables = [_group_table(ranked, max_rows), [[leader.name, "mean", "sd", "95% interval"], *rows]]
    return [_without_empty_columns(table) for table in tables if len(table) > 1]


def leaderboard_notes(ranked: Leaderboard, max_rows: int | None = _MAX_ROWS) -> list[str]:
    order = describe_direction(ranked.higher_is_better)
    notes = []
    if any(group.scored for group in ranked.groups):
        lead = f"Sorted by the mean {ranked.metric}, {order}. " if len(ranked.groups) > 1 else ""
        weights = "its best weights, or its last if it has no best"
        if ranked.sweep and ranked.sweep.ranks_last_weights:
            weights = (
                "its last weights, as when this sweep began. `predict` and `export` take those "
                "with --checkpoint last"
            )
        notes.append(f"{lead}Each run counts with {weights}.")
    if max_rows and (more := len(ranked.groups) - max_rows) > 0:
        notes.append(f"`pipetrain show --json` has the other {more:,}.")
    if ranked.sweep and ranked.sweep.winner and ranked.metric != ranked.sweep.monitor:
        notes.append(
            f"The sweep's winner, by {ranked.sweep.monitor}, is trial {ranked.sweep.winner}."
        )
    return [*notes, *ranked.notes()]


def tag_columns(runs: Sequence[Overview]) -> dict[str, list[str]]:
    """The columns "tags" and "note", each only if some run has a value for it."""
    columns = {
        "tags": [", ".join(run.tags) for run in runs],
        "note": [textwrap.shorten(run.note, _MAX_NOTE_LENGTH, placeholder="…") for run in runs],
    }
    return {name: [cell or "-" for cell in cells] for name, cells in columns.items() if any(cells)}


def _group_table(ranked: Leaderboard, max_rows: int | None) -> Table:
    groups = ranked.groups[:max_rows]
    options = option_columns(groups)
    rows: Table = [["", "status", "runs", "steps", ranked.metric, "sd", "95% interval", *options]]
    for index, group in enumerate(groups):
        count = str(len(group.scored) or "-")
        if not ranked.sweep and len(group.scored) < len(group.members):
            count = f"{len(group.scored)} of {len(group.members)}"
        figures = _figures(estimate(group.run_scores)) if group.scored else ["-"] * 3
        cells = [column[index] for column in options.values()]
        rows.append([group.name, group.status, count, _steps(group), *figures, *cells])
    return rows


def _run_table(ranked: Leaderboard, runs: Sequence[Overview]) -> Table:
    named = {run.name: run for run in runs}
    rows: Table = [["run", "seed", "fold", "status", "steps", ranked.metric, "findings"]]
    for member in (member for group in ranked.groups for member in group.members):
        run = named[member.name]
        score = run.weights.metrics.get(ranked.metric)
        cells = [str(member.seed), str(member.fold or "-"), run.status, f"{run.steps:,}"]
        findings = ", ".join(finding.kind for finding in run.findings) or "-"
        rows.append([run.name, *cells, number(score), findings])
    tags = tag_columns([named[row[0]] for row in rows[1:]])
    for heading, column in tags.items():
        rows = [[*row, cell] for row, cell in zip(rows, [heading, *column], strict=True)]
    return _without_empty_columns(rows)


def _figures(score: Estimate) -> list[str]:
    interval = " to ".join(map(number, score.interval)) if score.interval else "-"
    return [
        number(score.mean),
        "-" if score.sd is None else number(float(f"{score.sd:.2g}")),
        interval,
    ]


def _steps(group: Group) -> str:
    steps = sorted({member.step for member in group.scored if member.step is not None})
    return "-".join(f"{step:,}" for step in dict.fromkeys(steps[:1] + steps[-1:])) or "-"


def _without_empty_columns(rows: Table) -> Table:
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return list(zip(*columns, strict=True))
