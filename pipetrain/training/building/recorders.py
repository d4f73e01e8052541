"""Builds one split's recorder, and decides whether it records each sample."""

from pipetrain.api.members import members_of
from pipetrain.api.protocols import TransformMethods
from pipetrain.build.builder import Builder
from pipetrain.build.layouts import keeps_order
from pipetrain.data.loading.loader import Loader
from pipetrain.data.token_counts import TokenCounts
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.training.recording.full_size import FullSizeTargets
from pipetrain.training.recording.metrics import Metrics
from pipetrain.training.recording.recorder import Recorder
from pipetrain.training.recording.samples import HOW_TO_FORCE, MOST_SAMPLES, SampleRecorder


def build_recorder(
    builder: Builder, split: str, loader: Loader, metrics: Metrics, training: bool
) -> Recorder:
    trains = training and split == "train"
    samples = _sample_recorder(builder, loader, trains)
    full_size = None if trains else FullSizeTargets.of(loader)
    if training:
        tokens = builder.token_counts[split]
    else:  # `evaluate` may score only some of a split's samples, through another loader.
        tokens = TokenCounts.of(loader, builder.view.task, builder.plan)
    monitors_total = any(name == "loss_total" for _, name in builder.monitored)
    return Recorder(
        split,
        trains,
        builder.plan,
        metrics,
        samples,
        builder.strategy,
        builder.device,
        monitors_total,
        full_size,
        tokens,
    )


def _sample_recorder(builder: Builder, loader: Loader, training: bool) -> SampleRecorder | str:
    """A string is the reason why there is none. A row of the wrong sample is worse than none."""
    wanted, is_custom_step = builder.plan.run.sample_records, builder.plan.step.use != DEFAULT_STEP
    if wanted is False:
        return "run.sample_records is false"
    if loader.makes_own_batches:
        return "the data's own loaders make the batches"
    if (indexed := loader.by_index) is None:
        return "the samples of a stream have no places"
    if not wanted and len(indexed.samples) > MOST_SAMPLES:
        return f"the split has over {MOST_SAMPLES:,} samples; {HOW_TO_FORCE}"
    if training and is_custom_step and not wanted:
        return (
            "the pipeline's own step may blend or reorder its samples. If it does not, "
            + HOW_TO_FORCE
        )
    if any(members_of(transform, TransformMethods).mixes_samples for transform in indexed.augment):
        return "an augmentation blends the samples, so no loss belongs to a single sample"
    if not keeps_order(indexed.samples):
        return "the collate function or adapter does not give a batch's samples first and in order"
    loss = None
    if not is_custom_step:  # The output is that of the last update.
        update = (builder.plan.step.options.get("updates") or [{}])[-1]
        loss = builder.losses[next(iter(update.get("losses", builder.losses)))]
    return SampleRecorder(indexed, builder.task, loss, training, is_forced=bool(wanted))
