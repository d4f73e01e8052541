"""Decides which splits get a record of each sample."""

from pipetrain.api.members import members_of
from pipetrain.api.protocols import TransformMethods
from pipetrain.build.builder import Builder
from pipetrain.build.layouts import keeps_order
from pipetrain.data.loading.loader import Loader
from pipetrain.pipeline.merge import DEFAULT_STEP
from pipetrain.training.recording.samples import INSIST, MOST_SAMPLES, SampleRecorder


def sample_recorder(builder: Builder, loader: Loader, training: bool) -> SampleRecorder | str:
    """Or else the reason why there is none. A row of the wrong sample is worse than no row."""
    wanted, is_own_step = builder.plan.run.sample_records, builder.plan.step.use != DEFAULT_STEP
    if wanted is False:
        return "run.sample_records is false"
    if loader.makes_own_batches:
        return "the data's own loaders make the batches"
    if (indexed := loader.by_index) is None:
        return "the samples of a stream have no places"
    if not wanted and len(indexed.samples) > MOST_SAMPLES:
        return f"the split has over {MOST_SAMPLES:,} samples; {INSIST}"
    if training and is_own_step and not wanted:
        return f"the pipeline's own step may blend or reorder its samples. If it does not, {INSIST}"
    if any(members_of(transform, TransformMethods).mixes_samples for transform in indexed.augment):
        return "an augmentation blends the samples, so no loss belongs to a single sample"
    if not keeps_order(indexed.samples):
        return "the collate function or adapter does not give a batch's samples first and in order"
    loss = None
    if not is_own_step:  # The output is that of the last update.
        update = (builder.plan.step.options.get("updates") or [{}])[-1]
        loss = builder.losses[next(iter(update.get("losses", builder.losses)))]
    return SampleRecorder(indexed, builder.task, loss, training, insists=bool(wanted))
