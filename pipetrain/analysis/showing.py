"""What `show` prints for a run, many runs, groups of runs or a sweep."""

from dataclasses import asdict
from typing import Any

from pipetrain.analysis import leaderboard, text
from pipetrain.analysis.credit import options_at
from pipetrain.analysis.leaderboard_text import leaderboard_text
from pipetrain.analysis.opening import Selection
from pipetrain.analysis.overview import overviews
from pipetrain.analysis.ranking import rank
from pipetrain.records.run import record_of


def as_text(selection: Selection, sort: str | None, separate: bool) -> str:
    ranked, runs = leaderboard.leaderboard(selection, sort), selection.runs
    if ranked.has_repeats and not (separate and runs):
        return leaderboard_text(ranked, () if selection.sweep else overviews(runs))
    if len(runs) == 1 and not selection.unreadable:
        return text.one_run(overviews(runs)[0])
    return text.many_runs(rank(runs, _sorted_by(ranked, sort)))


def as_json(selection: Selection, sort: str | None) -> dict[str, Any]:
    ranked, sweep_state = leaderboard.leaderboard(selection, sort), selection.sweep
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
        "groups": list(map(leaderboard.as_json, ranked.groups)),
        "sorted_by": ranked.metric if sweep_state else ranking.metric,
        "notes": list(dict.fromkeys([*notes, *(ranked.notes() if ranked.has_repeats else ())])),
        "unreadable": selection.unreadable,
        "sweep": sweep_state and {"status": sweep_state.status, "winner": sweep_state.winner},
    }


def _sorted_by(ranked: leaderboard.Leaderboard, sort: str | None) -> str | None:
    """A sweep's runs go by its monitor, once one of them has a value for it."""
    has_value = any(member.run for group in ranked.groups for member in group.scored)
    return ranked.metric if ranked.sweep and has_value else sort
