"""The data of the table of a folder's runs, or of a sweep's trials."""

from collections.abc import Sequence
from typing import Any

from pipetrain.analysis.comparison.comparability import comparability_keys
from pipetrain.analysis.comparison.groups import option_columns
from pipetrain.analysis.comparison.intervals import estimate
from pipetrain.analysis.comparison.leaderboard import Leaderboard, leaderboard
from pipetrain.analysis.comparison.ranking import is_healthy, rank
from pipetrain.analysis.formatting import duration, number
from pipetrain.analysis.output.leaderboard import leaderboard_notes, leaderboard_tables
from pipetrain.analysis.overview import metric_names
from pipetrain.analysis.run.options import informative_differences, short_option_texts
from pipetrain.analysis.selection import Selection
from pipetrain.dashboard.charts import column_names
from pipetrain.dashboard.registry import Registry, SweepEntry
from pipetrain.dashboard.run_entry import RunEntry
from pipetrain.records.run import record_of

_MAX_METRICS, _MAX_OPTIONS = 12, 24

Json = dict[str, Any]


def runs_table(registry: Registry, entries: Sequence[RunEntry], sort: str | None) -> Json:
    """The runs in the order of `show`, and with the same figures."""
    readable = _readable(entries)
    runs, overviews = [entry.run for entry in readable], [entry.overview for entry in readable]
    sortable = metric_names(overviews)
    sort = sort if sort in sortable else None
    ranking = rank(runs, sort, overviews)
    metrics, options = ranking.shown_metrics()[:_MAX_METRICS], ranking.options()
    differing = list(informative_differences(options).items())[:_MAX_OPTIONS]
    texts = {key: short_option_texts(values) for key, values in differing}
    records = [record_of(row.run) for row in ranking.rows]
    keys = {name: comparability_keys(records, name) for name in metrics}
    set_numbers: dict[str, int] = {}
    rows = []
    for index, row in enumerate(ranking.rows):
        overview, weights = row.overview, row.weights
        scores = {name: weights.metrics[name] for name in metrics if name in weights.metrics}
        rows.append(
            {
                **{name: getattr(overview, name) for name in ("status", "steps", "tags", "note")},
                "key": overview.name,
                "time": [overview.seconds, duration(overview.seconds)],
                "started": row.run.attributes.get("started", ""),
                "weights": [weights.step, str(weights)],
                "metrics": {name: [score, number(score)] for name, score in scores.items()},
                # Runs with the same number for a metric compete for its highlight.
                "comparable_sets": {
                    name: set_numbers.setdefault(keys[name][index], len(set_numbers))
                    for name in scores
                    if is_healthy(overview)
                },
                "options": {key: [options[index].get(key), texts[key][index]] for key in texts},
                "findings": [finding.title for finding in overview.findings],
            }
        )
    # Grouping many runs takes a while, and finds nothing unless some seeds or folds differ.
    has_repeats = len({(run.get("run.seed"), run.get("split.fold")) for run in options}) > 1
    ranked = leaderboard(Selection(runs), sort) if has_repeats else leaderboard(Selection())
    return _common(readable, entries, ranked) | {
        "rows": rows + [_sweep_row(sweep) for sweep in registry.sweeps.values()],
        "metrics": {
            name: next(
                run.metrics[name].higher_is_better for run in overviews if name in run.metrics
            )
            for name in metrics
        },
        "options": list(texts),
        "ranked_by": ranking.metric,
        "rankings": sortable,
        "order": ranking.describe_order() if ranking.metric and len(runs) > 1 else "",
        "notes": [*registry.notes, *ranking.notes],
    }


def sweep_table(sweep: SweepEntry) -> Json:
    """The trials' scores come from sweep.json, so they show before the runs have been read."""
    readable = _readable(sweep.runs)
    ranked = leaderboard(Selection([entry.run for entry in readable], sweep=sweep.sweep_state))
    texts, trials = option_columns(ranked.groups), []
    for index, group in enumerate(ranked.groups):
        score = estimate(group.run_scores).mean if group.scored else None
        values = {key: [group.options.get(key), column[index]] for key, column in texts.items()}
        stage = ranked.sweep.stage_of(group.trial) if ranked.sweep and group.trial else None
        trials.append({"name": group.name, "score": score, "stage": stage, "options": values})
    return _common(readable, sweep.runs, ranked) | {
        "sweep": _sweep_row(sweep) | {"monitor": ranked.metric},
        "trials": trials,
        "options": list(texts),
    }


def _readable(entries: Sequence[RunEntry]) -> list[RunEntry]:
    return [entry for entry in entries if entry.version and entry.problem is None]


def _common(readable: Sequence[RunEntry], entries: Sequence[RunEntry], ranked: Leaderboard) -> Json:
    keys = {id(entry.run): entry.key for entry in readable}
    columns = [column_names(record_of(entry.run))["learning"] for entry in readable]
    groups = [
        {
            "name": group.name,
            "drawn": [keys[id(run)] for run in group.runs if id(run) in keys],
            "runs": [keys[id(member.run)] for member in group.members if id(member.run) in keys],
        }
        for group in ranked.groups
    ]
    return {
        "groups": groups if ranked.has_repeats else [],
        "leaderboard": leaderboard_tables(ranked, max_rows=None) if ranked.has_repeats else [],
        "leaderboard_notes": leaderboard_notes(ranked, max_rows=None) if ranked.has_repeats else [],
        "columns": list(dict.fromkeys(name for run_columns in columns for name in run_columns)),
        "running": [entry.key for entry in readable if entry.run.status == "running"],
        "damaged": [
            {"key": entry.key, "problem": entry.problem} for entry in entries if entry.problem
        ],
        "unread": sum(not entry.version for entry in entries),
    }


def _sweep_row(sweep: SweepEntry) -> Json:
    sweep_state, summary = sweep.sweep_state, sweep.problem
    if sweep_state is not None:
        summary = f"{len(sweep_state.trials):,} trials"
        if sweep_state.is_incomparable:
            summary += "; their scores cannot be compared"
        elif sweep_state.trials and (leader := sweep_state.leaderboard()[0]).mean is not None:
            verb = "won" if sweep_state.winner == leader.number else "leads"
            summary += (
                f"; trial {leader.number} {verb} with {sweep_state.monitor} {number(leader.mean)}"
            )
    tagged = {"tags": sweep.tagged.tags, "note": sweep.tagged.note}
    status = sweep_state.status if sweep_state else "damaged"
    return {"key": sweep.key, "is_sweep": True, "status": status, "summary": summary, **tagged}
