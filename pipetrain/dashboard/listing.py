"""The table of a folder's runs or a sweep's trials, with what may be drawn of them."""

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
from pipetrain.dashboard.entry import Entry
from pipetrain.dashboard.library import Library, SweepEntry
from pipetrain.records.run import record_of

_MOST_METRICS, _MOST_OPTIONS = 12, 24

Json = dict[str, Any]


def of_runs(library: Library, entries: Sequence[Entry], sort: str | None) -> Json:
    """In the order of `show`, and with its figures."""
    readable = [entry for entry in entries if entry.version and entry.problem is None]
    runs, overviews = [it.run for it in readable], [it.overview for it in readable]
    known = metric_names(overviews)
    sort = sort if sort in known else None
    ranking = rank(runs, sort, overviews)
    metrics = ranking.shown_metrics()[:_MOST_METRICS]
    given = ranking.options()
    differing = list(informative_differences(given).items())[:_MOST_OPTIONS]
    texts = {key: short_option_texts(values) for key, values in differing}
    records = [record_of(each.run) for each in ranking.entries]
    keys = {name: comparability_keys(records, name) for name in metrics}
    numbers: dict[str, int] = {}
    rows = []
    for at, each in enumerate(ranking.entries):
        overview, weights = each.overview, each.weights
        rivals = {name: keys[name][at] for name in metrics if name in weights.metrics}
        rows.append(
            {
                **{name: getattr(overview, name) for name in ("status", "steps", "tags", "note")},
                "key": overview.name,
                "time": [overview.seconds, duration(overview.seconds)],
                "started": each.run.attributes.get("started", ""),
                "weights": [weights.step, str(weights)],
                "metrics": {name: _figure(weights.metrics[name]) for name in rivals},
                # Only the sound, finished runs of one league compete for the marks of the best.
                "leagues": {
                    name: numbers.setdefault(it, len(numbers))
                    for name, it in rivals.items()
                    if is_healthy(overview)
                },
                "options": {key: [given[at].get(key), texts[key][at]] for key in texts},
                "findings": [finding.title for finding in overview.findings],
            }
        )
    # Grouping many runs takes a while, and finds nothing unless some seeds or folds differ.
    has_repeats = len({(each.get("run.seed"), each.get("split.fold")) for each in given}) > 1
    ranked = leaderboard(Selection(runs), sort) if has_repeats else leaderboard(Selection())
    return _common(readable, entries, ranked) | {
        "rows": rows + [_sweep_row(each) for each in library.sweeps.values()],
        "metrics": {
            name: next(it.metrics[name].higher_is_better for it in overviews if name in it.metrics)
            for name in metrics
        },
        "options": list(texts),
        "ranked_by": ranking.metric,
        "rankings": known,
        "order": ranking.describe_order() if ranking.metric and len(runs) > 1 else "",
        "notes": [*library.notes, *ranking.notes],
    }


def of_sweep(sweep: SweepEntry) -> Json:
    """Its trials' scores come from its account, and are there before its runs have been read."""
    readable = [entry for entry in sweep.runs if entry.version and entry.problem is None]
    ranked = leaderboard(Selection([entry.run for entry in readable], sweep=sweep.sweep_state))
    texts, trials = option_columns(ranked.groups), []
    for at, group in enumerate(ranked.groups):
        score = estimate(group.run_scores).mean if group.scored else None
        values = {key: [group.options.get(key), column[at]] for key, column in texts.items()}
        stage = ranked.sweep.stage_of(group.trial) if ranked.sweep and group.trial else None
        trials.append({"name": group.name, "score": score, "stage": stage, "options": values})
    return _common(readable, sweep.runs, ranked) | {
        "sweep": _sweep_row(sweep) | {"monitor": ranked.metric},
        "trials": trials,
        "options": list(texts),
    }


def _common(readable: Sequence[Entry], entries: Sequence[Entry], ranked: Leaderboard) -> Json:
    keys = {id(entry.run): entry.key for entry in readable}
    names = [column_names(record_of(entry.run))["learning"] for entry in readable]
    groups = [
        {
            "name": group.name,
            "drawn": [keys[id(run)] for run in group.runs if id(run) in keys],
            "runs": [keys[id(it.run)] for it in group.members if id(it.run) in keys],
        }
        for group in ranked.groups
    ]
    return {
        "groups": groups if ranked.has_repeats else [],
        "standings": leaderboard_tables(ranked, most_rows=None) if ranked.has_repeats else [],
        "verdict": leaderboard_notes(ranked, most_rows=None) if ranked.has_repeats else [],
        "columns": list(dict.fromkeys(name for each in names for name in each)),
        "running": [entry.key for entry in readable if entry.run.status == "running"],
        "damaged": [{"key": it.key, "problem": it.problem} for it in entries if it.problem],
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
    marks = {"tags": sweep.marks.tags, "note": sweep.marks.note}
    status = sweep_state.status if sweep_state else "damaged"
    return {"key": sweep.key, "is_sweep": True, "status": status, "summary": summary, **marks}


def _figure(value: float) -> list[Any]:
    return [value, number(value)]
