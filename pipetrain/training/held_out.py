"""Chooses the samples that `evaluate` scores, also where the data or `[split]` has changed."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pipetrain.api.errors import InputError, choices, first_few
from pipetrain.api.reading import reading_as
from pipetrain.data.audit import shared_id_warnings
from pipetrain.data.prepare import load_late_test
from pipetrain.data.samples import IndexedSplit, Split
from pipetrain.data.splits import overlap
from pipetrain.data.splits.assignment import Assignment
from pipetrain.data.splits.field_leaks import field_leaks
from pipetrain.data.splits.fields import field_times
from pipetrain.data.splits.history import History, SampleMatch, enough_are_unseen
from pipetrain.data.splits.sample_hashes import SampleHashes
from pipetrain.data.splits.split import SplitMaker
from pipetrain.inference.trained_run import TrainedRun
from pipetrain.pipeline.settings import SplitSettings
from pipetrain.records.record import SPLITS
from pipetrain.records.splits import TEST, TRAIN, UNUSED, VALID, Codes, Mask


@dataclass(frozen=True)
class EvaluationSet:
    """The samples to score, and what the user must know about the score."""

    split: str
    samples: Split
    held_out: bool
    """Whether the weights are known to have trained on none of these samples."""
    notes: list[str]


def choose_samples(trained: TrainedRun, asked: str | None) -> EvaluationSet:
    """Takes them from the split `asked` for: by default test, or else valid, or else train."""
    prepared, settings = trained.data.prepared, trained.builder.plan.split
    if (task := trained.saved["data"]["task"]) != prepared.info.task:
        place = trained.builder.plan.locate("data")
        raise InputError(f"{place}: the model was trained for {task}, and this data is not")
    sample_hashes, history = prepared.assignment.sample_hashes, trained.history
    match, same_settings = history.match_samples(sample_hashes), settings == history.settings
    as_trained = same_settings and not match.changes
    with reading_as(trained.attributes):
        codes = (
            prepared.assignment.split if as_trained else SplitMaker(sample_hashes, settings).make()
        )
    if asked in (None, "test") and (late := _late_test(trained, match)) is not None:
        return late
    splits = sample_hashes.apply(codes)
    split = asked or list(splits)[-1]
    if split not in splits:
        raise InputError(f'the data has no "{split}" split; {choices(splits)}')

    notes = []
    if match.changes:
        notes.append(f"The data has changed since training: {'; '.join(match.changes)}.")
    samples, code = splits[split], SPLITS.index(split)
    chosen, trained_on, warning = codes == code, code == TRAIN, match.warning
    if as_trained or not isinstance(samples, IndexedSplit):
        warning = warning or (
            None if trained_on else overlap.leak_warnings(sample_hashes, codes).get(split)
        )
        if not (trained_on or warning) and (chosen & match.maybe_trained(sample_hashes)).any():
            warning = match.why_maybe_trained
        notes += _left_out_by_the_run(sample_hashes, codes, code, settings)
    else:
        splits_are_stored = same_settings and history.stored is not None
        chosen = _respect_earlier_splits(
            chosen, code, match, sample_hashes, splits_are_stored, asked is None
        )
        trained_on = code == TRAIN and bool((match.earlier_split[chosen] == TRAIN).any())
        if not trained_on:
            chosen, uncertain = _never_trained_on(
                chosen, code, match, sample_hashes, history, notes
            )
            if not chosen.any():
                problem = f"No {split} sample is left that the weights never trained on."
                raise InputError(" ".join([*notes, problem]))
            warning = warning or uncertain or overlap.why_not_compared(sample_hashes, split, chosen)
            notes += [] if warning else [_describe_counts(chosen, match)]
        samples = sample_hashes.apply(np.where(chosen, code, UNUSED).astype(np.int8))[split]

    if not (trained_on or warning) and code != TRAIN:
        warning = _shared_id_warning(chosen, code, match, sample_hashes, settings)
    samples = _of_known_classes(trained, split, samples, notes)
    if trained_on:
        notes.append("This is not a held-out score: the weights have trained on these samples.")
    elif warning:
        notes.append(f"This score is not shown to be held out: {warning}.")
    return EvaluationSet(split, samples, not (trained_on or warning), notes)


def _late_test(trained: TrainedRun, match: SampleMatch) -> EvaluationSet | None:
    """A test split that the data loads on demand, checked against the present train split."""
    prepared = trained.data.prepared
    with reading_as(trained.attributes):
        loaded = load_late_test(prepared, trained.builder.plan)
        if loaded is prepared or "test" not in loaded.splits:
            return None
        assignment = loaded.assignment
        warning = match.warning or overlap.leak_warnings(
            assignment.sample_hashes, assignment.split
        ).get("test")
    if match.changes:
        warning = warning or f"the data has changed since training: {'; '.join(match.changes)}"
    notes = list(
        overlap.describe(
            {split: counts for split, counts in assignment.left_out.items() if split == "test"}
        )
    )
    notes += [f"This score is not shown to be held out: {warning}."] if warning else []
    return EvaluationSet("test", loaded.splits["test"], not warning, notes)


def _shared_id_warning(
    chosen: Mask,
    code: int,
    match: SampleMatch,
    sample_hashes: SampleHashes,
    settings: SplitSettings,
) -> str | None:
    """The audit's warning about ids that the chosen samples share with the trained ones."""
    codes = np.select([chosen, match.earlier_split == TRAIN], [code, TRAIN], UNUSED).astype(np.int8)
    if sample_hashes.split_by.time is not None or not (codes == TRAIN).any():
        return None
    return shared_id_warnings(
        field_leaks(Assignment(sample_hashes, codes), settings), settings
    ).get(SPLITS[code])


def _left_out_by_the_run(
    sample_hashes: SampleHashes, codes: Codes, code: int, settings: SplitSettings
) -> list[str]:
    own_codes = codes[sample_hashes.source == code]
    if (
        code == TRAIN
        or settings.subset
        or not ((own_codes == code).any() and (own_codes == UNUSED).any())
    ):
        return []
    return [
        f"Left out, as in the run: {np.count_nonzero(own_codes == UNUSED):,} of the data's "
        f"{len(own_codes):,} {SPLITS[code]} samples, which were not new to the weights."
    ]


def _respect_earlier_splits(
    assigned: Mask,
    code: int,
    match: SampleMatch,
    sample_hashes: SampleHashes,
    splits_are_stored: bool,
    implicit: bool,
) -> Mask:
    """The samples that the run held out in this split, and new ones, in place of `assigned`.

    `assigned` is what `[split]` would choose now. An `implicit` split is one that the user did not
    name.
    """
    earlier, in_pool = match.earlier_split_by_group(sample_hashes), sample_hashes.source == TRAIN
    if not (splits_are_stored and in_pool[assigned].all()):
        return assigned
    # A new sample of the other held-out split's groups belongs there.
    chosen: Mask = in_pool & match.new & (earlier <= TRAIN)
    # If the run held nothing out, the new samples alone give an honest score.
    if not (code == TRAIN and implicit and chosen.any()):
        chosen |= in_pool & (earlier == code)
    return chosen


def _never_trained_on(
    wanted: Mask,
    code: int,
    match: SampleMatch,
    sample_hashes: SampleHashes,
    history: History,
    notes: list[str],
) -> tuple[Mask, str | None]:
    """The wanted samples less the trained ones, and any warning. Adds to `notes` what it drops."""
    chosen, warning = wanted.copy(), None

    def leave_out(samples: Mask, what: str) -> None:
        if count := np.count_nonzero(chosen & samples):
            notes.append(f"Left out: {count:,} {what}.")
            chosen[samples] = False

    trained = match.earlier_split == TRAIN
    copies = overlap.sharing_a_key(overlap.copy_keys(sample_hashes), chosen, trained)
    leave_out(trained | copies, "that were trained on")
    leave_out(match.in_groups_of(TRAIN, sample_hashes), "of groups that were trained on")
    leave_out(_in_the_training_period(match, sample_hashes), "from the period that was trained on")
    if code == TEST and (validated := chosen & (match.earlier_split == VALID)).any():
        if validated[chosen].all():
            warning = "the run validated on these samples"
        else:
            leave_out(validated, "that the run validated on")
    if (uncertain := chosen & match.maybe_trained(sample_hashes)).any():
        held_out_before = history.stored.samples.split == code if history.stored else wanted
        if enough_are_unseen(chosen & ~uncertain, held_out_before):
            leave_out(uncertain, f"new, because {match.why_maybe_trained}")
        else:
            warning = (
                f"{match.why_maybe_trained}. To score a new file, give it as data.test and "
                "leave the training data as it was"
            )
    return chosen, warning


def _in_the_training_period(match: SampleMatch, sample_hashes: SampleHashes) -> Mask:
    """In a split by time, the new samples that are no later than the last trained one."""
    early, pool = np.zeros(len(match.earlier_split), bool), sample_hashes.source == TRAIN
    if (time := sample_hashes.split_by.time) is not None:
        ranks, _ = field_times(sample_hashes.indexed["train"], time)
        early[pool] = ranks <= ranks[match.earlier_split[pool] == TRAIN].max(initial=-1)
    return early & match.new


def _describe_counts(chosen: Mask, match: SampleMatch) -> str:
    count, new = np.count_nonzero(chosen), np.count_nonzero(chosen & match.new)
    return (
        f"Scoring only samples that the weights never trained on: {count - new:,} from before, "
        f"and {new:,} new."
    )


def _of_known_classes(trained: TrainedRun, split: str, samples: Split, notes: list[str]) -> Split:
    """The samples with the checkpoint's class numbers, less those of classes that it lacks."""
    prepared, known = trained.data.prepared, list(trained.saved["data"].get("classes", ()))
    samples = replace(samples, collator=prepared.splits["train"].collator)
    if not known or (classes := list(prepared.info.classes)) == known:
        return samples
    can_be_left_out = prepared.assignment.sample_hashes.labelled and classes[: len(known)] == known
    if can_be_left_out and isinstance(samples, IndexedSplit):
        kept = samples.labels < len(known)
        if not kept.all():
            notes.append(
                f"Left out: {int((~kept).sum()):,} {split} sample(s) of classes that the model has "
                f"no output for ({first_few(classes[len(known) :])})."
            )
        if kept.any():
            return samples.select(torch.nonzero(kept).flatten())
    place = trained.builder.plan.locate("data")
    raise InputError(f"{place}: its classes are not those that the model was trained on")
