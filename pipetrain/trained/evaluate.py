"""Scores a checkpoint on one split, into a record of its own."""

import itertools
from pathlib import Path

from pipetrain.api.errors import InputError, choices
from pipetrain.pipeline.load import dump
from pipetrain.stats.record import Record
from pipetrain.stats.run import Run, open_run
from pipetrain.stats.system import SystemSampler
from pipetrain.stats.writer import Writer
from pipetrain.trained.models import PREPROCESS_KEY, Trained
from pipetrain.training import folder as files
from pipetrain.training.building import provenance
from pipetrain.training.building.blame import name_culprit
from pipetrain.training.loop import Loop
from pipetrain.training.records import Records
from pipetrain.training.reporters import Reporters
from pipetrain.training.resuming.starting import Start
from pipetrain.training.savers import Savers
from pipetrain.training.schedules import Schedules
from pipetrain.training.stops import Stops


def evaluate(trained: Trained, split: str | None, out: Path | None) -> tuple[str, Run]:
    """By default on the test split, or else on valid. The run's own record is not touched."""
    run, progress = trained.run, trained.run.facts.progress
    run.build_data()
    split = split or list(run.feeds)[-1]
    if split not in run.feeds:
        raise InputError(f'the data has no "{split}" split; {choices(run.feeds)}')
    stored_classes = trained.saved["data"].get("classes")
    if stored_classes and list(run.view.data.classes) != list(stored_classes):
        raise InputError(
            f"{run.plan.locate('data')}: its classes are not those that the model was trained on"
        )
    trained.restore(PREPROCESS_KEY, run.view.data.preprocess)
    run.build_recorders()
    trained.load_models()
    run.build_updater()
    # The checkpoint's weights are the averaged ones already.
    run.schedules = Schedules({}, {}, {}, run.facts.world)
    for key, component in run.stateful().items():
        if key.startswith(("losses.", "step", "schedules.")):
            trained.restore(key, component)
    for name in ("step", "whole_epochs", "batch", "epochs", "samples"):
        setattr(progress, name, trained.saved["progress"][name])
    run.feeds[split] = run.data.feed(split, run.plan, run.facts.world)
    run.recorders[split].training = False

    folder = out or _unused(run.facts.folder / "evaluations", f"{split}-{trained.path.stem}")
    attributes = provenance.origin(run) | provenance.environment(run)
    attributes |= {"pipeline": dump(run.plan.resolved), "checkpoint": str(trained.path)}
    start = Start(Record(attributes))
    with files.claimed(folder):
        files.refuse_to_overwrite(folder)
        records, status = Records(Writer(folder, start.record), run.facts), "failed"
        reporters = Reporters(run, records)
        savers = Savers(run, records, reporters, start)
        try:
            Loop(run, records, reporters, savers, Stops(), SystemSampler(None)).evaluate(split)
            status = "finished"
        except Exception as error:
            name_culprit(run, error)
            raise
        finally:
            records.writer.close(status)
    return split, open_run(folder)


def _unused(parent: Path, stem: str) -> Path:
    names = (stem if number == 1 else f"{stem}-{number}" for number in itertools.count(1))
    return next(parent / name for name in names if not (parent / name).exists())
