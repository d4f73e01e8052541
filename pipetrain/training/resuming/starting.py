"""Puts an assembled run where it starts from: the beginning, or its latest sound checkpoint."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError, choices
from pipetrain.stats.record import Record
from pipetrain.training.building import provenance
from pipetrain.training.building.assembly import Assembly
from pipetrain.training.data.audit import audit, in_words
from pipetrain.training.resuming import checkpoints, live, state
from pipetrain.training.resuming.changes import changes_between, moves_the_end, restore_with


@dataclass
class Start:
    record: Record
    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    rows_before_end: dict[str, int] | None = None
    damaged: list[Path] = field(default_factory=list)


def from_the_beginning(run: Assembly) -> Start:
    _take_first_weights(run)
    attributes = provenance.origin(run) | provenance.environment(run)
    events = [("start", {}), *(("note", {"message": note}) for note in run.data.notes)]
    if run.facts.world.leads:
        found = audit(run.data)
        events.append(("audit", found))
        for line in (*run.data.notes, *in_words(found)):
            run.facts.log.say(line)
    return Start(Record(attributes), events)


def from_record(run: Assembly, record: Record, pipeline: str) -> Start:
    say, attributes = run.facts.log.say, record.attributes
    if attributes["data_fingerprint"] != run.data.fingerprint:
        raise InputError(
            f"{run.plan.locate('data')}: the data has changed since the run began (samples then: "
            f"{attributes['data']['sizes']}, now: {dict(run.view.data.sizes)}). Put it back, or "
            "start a new run with run.weights set to this run's folder."
        )
    start = Start(record)
    saved = _latest_checkpoint(run, start)
    changes = changes_between(saved["pipeline"] if saved else attributes["pipeline"], pipeline)
    changes += live.edits(run, attributes)
    counts: dict[str, int] = {}
    if saved is None:
        _refuse_to_start_again(run, record, start)
        _take_first_weights(run)
    else:
        restore_with(run, saved, changes)
        counts, start.rows_before_end = saved["rows"], saved["rows_before_end"]
        if moves_the_end(changes) or attributes.get("reopened_at") == saved["step"]:
            counts = _reopen(run, start) or counts

    step = run.facts.progress.step
    say(f"Resuming {run.view.name} " + (f"after step {step}." if step else "from the beginning."))
    start.record = record.rewound(counts, step)
    start.events.append(("resume", {"previous_status": attributes["status"]}))
    for change in changes:
        say(f"Changed {change}.")
        start.events.append(("change", change._asdict()))
    environment = provenance.environment(run)
    for key, new in environment.items():
        if (old := attributes.get(key)) != new:
            say(f"{key} was {old} and is now {new}, so results may differ in their last bits.")
            start.events.append(("change", {"key": key, "old": old, "new": new}))
    points = attributes.get("resume_points", {})
    start.record.attributes |= environment
    start.record.attributes["resume_points"] = {
        name: at for name, at in points.items() if at <= step
    }
    return start


def _latest_checkpoint(run: Assembly, start: Start) -> dict[str, Any] | None:
    points: dict[str, int] = start.record.attributes.get("resume_points", {})
    latest = _usable(run, start, checkpoints.LAST)
    for name in sorted(points, key=points.__getitem__, reverse=True):
        if name != checkpoints.LAST and (latest is None or points[name] > latest["step"]):
            latest = _usable(run, start, name) or latest
    return latest


def _usable(run: Assembly, start: Start, name: str) -> dict[str, Any] | None:
    path = run.facts.folder / name
    if not path.exists():
        return None
    try:
        saved = checkpoints.read(path)
    except checkpoints.Damaged as error:
        run.facts.log.say(f"{error}. Trying the one before it.", "warning")
        start.events.append(("damaged_checkpoint", {"path": name, "error": str(error)}))
        start.damaged.append(path)
        return None
    if saved.get("run_id") != start.record.attributes["run_id"]:
        run.facts.log.say(f"{path} is another run's. Trying the one before it.", "warning")
        return None
    needed = saved["rows_before_end"] or saved["rows"]
    if all(len(start.record.tables[table]) >= rows for table, rows in needed.items()):
        return saved
    run.facts.log.say(f"{path} is ahead of the records. Trying the one before it.", "warning")
    return None


def _reopen(run: Assembly, start: Start) -> dict[str, int] | None:
    """Undo the closing of a run that now goes on, as if it had never ended."""
    progress = run.facts.progress
    counts = start.rows_before_end
    progress.stop_reason = None
    if counts is None:
        return None
    kept = start.record.tables["valid"][: counts["valid"]]
    progress.validation, progress.validated_step = None, int(kept["step"].max(initial=0))
    for split, recorder in run.recorders.items():
        if split != "train":
            recorder.new_pass()
    start.rows_before_end = None
    start.record.attributes["reopened_at"] = progress.step
    return counts


def _refuse_to_start_again(run: Assembly, record: Record, start: Start) -> None:
    lost = record.attributes["status"] == "finished" and not start.damaged
    if lost or live.have_state(run):
        raise InputError(
            f"{run.facts.folder} has no sound checkpoint to go on from; start a new run instead"
        )


def _take_first_weights(run: Assembly) -> None:
    source = run.plan.run.weights
    if source is None:
        return
    try:
        if not source.exists():
            raise InputError(f"{source} does not exist")
        path = checkpoints.find(source, "last") if source.is_dir() else source
        weights = state.evaluation_weights(checkpoints.read(path))
        shared = [name for name in run.facts.models if name in weights]
        if not shared:
            raise InputError(f"no model here has the name of one in {path}; {choices(weights)}")
    except InputError as error:
        raise InputError(f"{run.plan.locate('run.weights')}: {error}") from None
    state.load_weights(run, weights, str(path))
    run.facts.log.say(f"Starting {', '.join(shared)} from the weights in {path}.")
