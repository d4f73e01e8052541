"""Scores a checkpoint on one split, into a record of its own."""

from dataclasses import replace
from pathlib import Path

from pipetrain.api.errors import InputError
from pipetrain.build.data import BuiltData
from pipetrain.checkpoints.encoding import decode
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.records import run_folder
from pipetrain.records.paths import EVALUATIONS_FOLDER
from pipetrain.records.record import Record
from pipetrain.records.run import Run, open_run
from pipetrain.training import held_out
from pipetrain.training.building.build_run import build_run
from pipetrain.training.reporting import provenance
from pipetrain.training.saving.final_weights import POSITION_FIELDS
from pipetrain.training.saving.resume import StartingPoint
from pipetrain.training.session import Session
from pipetrain.training.state import RunState

_CLASS_KEYS = ("classes", "class_counts", "output_shape")


def evaluate(trained: TrainedRun, split: str | None, out: Path | None) -> tuple[str, Run]:
    """Scores `split`, by default test or else valid. The run's own record is not touched."""
    if "data_fingerprint" not in trained.attributes:
        raise InputError(
            f"the record of {trained.builder.folder} is lost, and with it what the weights were "
            "trained on, so no score can be trusted; predict and export still work"
        )
    if out is not None:
        run_folder.refuse_to_touch_data(out, trained.builder.folder, trained.builder.plan.resolved)
    chosen = held_out.choose_samples(trained, split)
    split, state = chosen.split, _restored(trained, chosen)
    attributes = provenance.origin(state) | provenance.environment(state)
    attributes |= {"pipeline": state.pipeline, "checkpoint": str(trained.path)}
    attributes |= {"held_out": chosen.held_out, "notes": chosen.notes}
    name = f"{split}-{trained.path.stem}"
    folder = out or run_folder.numbered_folder(state.folder / EVALUATIONS_FOLDER, name)
    with run_folder.evaluating_into(folder):
        Session(state, StartingPoint(Record(attributes))).evaluate(split, folder)
    return split, open_run(folder)


def _restored(trained: TrainedRun, chosen: held_out.EvaluationSet) -> RunState:
    """A state with no schedules, since the checkpoint's weights are already the averaged ones."""
    builder, saved, (prepared, loaders) = trained.builder, trained.saved, trained.data
    # The components are built for the classes that they were trained with.
    as_trained = {key: saved["data"][key] for key in _CLASS_KEYS if key in saved["data"]}
    sizes = {**prepared.info.sizes, chosen.split: chosen.samples.size}
    builder.data_info = replace(prepared.info, sizes=sizes, **as_trained)
    splits = {**prepared.splits, chosen.split: chosen.samples}
    prepared = replace(prepared, splits=splits, info=builder.data_info)
    loader = prepared.loader(chosen.split, builder.plan, builder.strategy)
    data = BuiltData(prepared, loaders | {chosen.split: loader})
    state = build_run(builder, data, training=False)
    state.task.restore(saved.get("task"))
    trained.load_weights(state.parts)
    for split, split_loader in state.loaders.items():
        # Training may have set attributes on the datasets of the data's own loaders.
        if split_loader.makes_own_batches and (stored := saved["components"].get(f"data:{split}")):
            split_loader.load_attributes(decode(stored, state.device))
    for component, built in state.parts.components.items():
        if component.section in ("losses", "step", "schedules"):
            trained.restore(component.key, built)
    for name in POSITION_FIELDS:
        setattr(state.progress, name, saved["progress"][name])
    return state
