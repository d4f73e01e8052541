"""Which samples `evaluate` scores, when the data or `[split]` is no longer what was trained on."""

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
class Scored:
    """The samples to score, and what the user must know about the score."""

    split: str
    samples: Split
    held_out: bool
    """Whether it is known that the weights have trained on none of them."""
    notes: list[str]


def choose(trained: TrainedRun, asked: str | None) -> Scored:
    """By default from the test split, or else from valid, or else from train."""
    prepared, settings = trained.data.prepared, trained.builder.plan.split
    if (task := trained.saved["data"]["task"]) != prepared.info.task:
        place = trained.builder.plan.locate("data")
        raise InputError(f"{place}: the model was trained for {task}, and this data is not")
    sample_hashes, history = prepared.assignment.sample_hashes, trained.history
    known, same_settings = history.recognise(sample_hashes), settings == history.settings
    as_trained = same_settings and not known.changes
    with reading_as(trained.attributes):
        codes = (
            prepared.assignment.split if as_trained else SplitMaker(sample_hashes, settings).make()
        )
    if asked in (None, "test") and (late := _late_test(trained, known)) is not None:
        return late
    splits = sample_hashes.apply(codes)
    split = asked or list(splits)[-1]
    if split not in splits:
        raise InputError(f'the data has no "{split}" split; {choices(splits)}')

    notes = []
    if known.changes:
        notes.append(f"The data has changed since training: {'; '.join(known.changes)}.")
    samples, code = splits[split], SPLITS.index(split)
    chosen, trained_on, doubt = codes == code, code == TRAIN, known.warning
    if as_trained or not isinstance(samples, IndexedSplit):
        doubt = doubt or (
            None if trained_on else overlap.leak_warnings(sample_hashes, codes).get(split)
        )
        if not (trained_on or doubt) and (chosen & known.maybe_trained(sample_hashes)).any():
            doubt = known.why_maybe_trained
        notes += _left_out_by_the_run(sample_hashes, codes, code, settings)
    else:
        as_stored = same_settings and history.stored is not None
        chosen = _reconsidered(chosen, code, known, sample_hashes, as_stored, asked is None)
        trained_on = code == TRAIN and bool((known.earlier_split[chosen] == TRAIN).any())
        if not trained_on:
            chosen, unsure = _never_trained_on(chosen, code, known, sample_hashes, history, notes)
            if not chosen.any():
                left = f"No {split} sample is left that the weights never trained on."
                raise InputError(" ".join([*notes, left]))
            doubt = doubt or unsure or overlap.why_not_compared(sample_hashes, split, chosen)
            notes += [] if doubt else [_about(chosen, known)]
        samples = sample_hashes.apply(np.where(chosen, code, UNUSED).astype(np.int8))[split]

    if not (trained_on or doubt) and code != TRAIN:
        doubt = _about_ids(chosen, code, known, sample_hashes, settings)
    samples = _of_known_classes(trained, split, samples, notes)
    if trained_on:
        notes.append("This is not a held-out score: the weights have trained on these samples.")
    elif doubt:
        notes.append(f"This score is not shown to be held out: {doubt}.")
    return Scored(split, samples, not (trained_on or doubt), notes)


def _late_test(trained: TrainedRun, known: SampleMatch) -> Scored | None:
    """A test split that the data loads on demand, compared with its train split as that is now."""
    prepared = trained.data.prepared
    with reading_as(trained.attributes):
        loaded = load_late_test(prepared, trained.builder.plan)
        if loaded is prepared or "test" not in loaded.splits:
            return None
        assignment = loaded.assignment
        doubt = known.warning or overlap.leak_warnings(
            assignment.sample_hashes, assignment.split
        ).get("test")
    if known.changes:
        doubt = doubt or f"the data has changed since training: {'; '.join(known.changes)}"
    notes = list(overlap.describe({k: v for k, v in assignment.left_out.items() if k == "test"}))
    notes += [f"This score is not shown to be held out: {doubt}."] if doubt else []
    return Scored("test", loaded.splits["test"], not doubt, notes)


def _about_ids(
    chosen: Mask,
    code: int,
    known: SampleMatch,
    sample_hashes: SampleHashes,
    settings: SplitSettings,
) -> str | None:
    """The audit's doubt about ids that the chosen samples share with the trained ones."""
    codes = np.select([chosen, known.earlier_split == TRAIN], [code, TRAIN], UNUSED).astype(np.int8)
    if sample_hashes.split_by.time is not None or not (codes == TRAIN).any():
        return None
    return shared_id_warnings(
        field_leaks(Assignment(sample_hashes, codes), settings), settings
    ).get(SPLITS[code])


def _left_out_by_the_run(
    sample_hashes: SampleHashes, codes: Codes, code: int, settings: SplitSettings
) -> list[str]:
    own = codes[sample_hashes.source == code]
    if code == TRAIN or settings.subset or not ((own == code).any() and (own == UNUSED).any()):
        return []
    return [
        f"Left out, as in the run: {np.count_nonzero(own == UNUSED):,} of the data's "
        f"{len(own):,} {SPLITS[code]} samples, which were not new to the weights."
    ]


def _reconsidered(
    carved: Mask,
    code: int,
    known: SampleMatch,
    sample_hashes: SampleHashes,
    as_stored: bool,
    implicit: bool,
) -> Mask:
    """`carved` are the samples that `[split]` would now put into the split.

    The split is `implicit` if the user did not name it.
    """
    was, in_pool = known.earlier_split_by_group(sample_hashes), sample_hashes.source == TRAIN
    if not (as_stored and in_pool[carved].all()):
        return carved
    # A new sample of the other held-out split's groups belongs there.
    chosen: Mask = in_pool & known.new & (was <= TRAIN)
    # If the run held nothing out, the new samples alone give an honest score.
    if not (code == TRAIN and implicit and chosen.any()):
        chosen |= in_pool & (was == code)
    return chosen


def _never_trained_on(
    wanted: Mask,
    code: int,
    known: SampleMatch,
    sample_hashes: SampleHashes,
    history: History,
    notes: list[str],
) -> tuple[Mask, str | None]:
    """Those of the wanted samples, and any doubt about them. It notes what it leaves out."""
    chosen, doubt = wanted.copy(), None

    def leave_out(samples: Mask, what: str) -> None:
        if count := np.count_nonzero(chosen & samples):
            notes.append(f"Left out: {count:,} {what}.")
            chosen[samples] = False

    trained = known.earlier_split == TRAIN
    copies = overlap.sharing_a_key(overlap.copy_keys(sample_hashes), chosen, trained)
    leave_out(trained | copies, "that were trained on")
    leave_out(known.in_groups_of(TRAIN, sample_hashes), "of groups that were trained on")
    leave_out(_in_the_training_period(known, sample_hashes), "from the period that was trained on")
    if code == TEST and (validated := chosen & (known.earlier_split == VALID)).any():
        if validated[chosen].all():
            doubt = "the run validated on these samples"
        else:
            leave_out(validated, "that the run validated on")
    if (unsure := chosen & known.maybe_trained(sample_hashes)).any():
        held_then = history.stored.samples.split == code if history.stored else wanted
        if enough_are_unseen(chosen & ~unsure, held_then):
            leave_out(unsure, f"new, because {known.why_maybe_trained}")
        else:
            doubt = (
                f"{known.why_maybe_trained}. To score a new file, give it as data.test and "
                "leave the training data as it was"
            )
    return chosen, doubt


def _in_the_training_period(known: SampleMatch, sample_hashes: SampleHashes) -> Mask:
    """In a split by time, new samples of the data's train split that are not after all trained."""
    early, pool = np.zeros(len(known.earlier_split), bool), sample_hashes.source == TRAIN
    if (time := sample_hashes.split_by.time) is not None:
        ranks, _ = field_times(sample_hashes.indexed["train"], time)
        early[pool] = ranks <= ranks[known.earlier_split[pool] == TRAIN].max(initial=-1)
    return early & known.new


def _about(chosen: Mask, known: SampleMatch) -> str:
    count, new = np.count_nonzero(chosen), np.count_nonzero(chosen & known.new)
    return (
        f"Scoring only samples that the weights never trained on: {count - new:,} from before, "
        f"and {new:,} new."
    )


def _of_known_classes(trained: TrainedRun, split: str, samples: Split, notes: list[str]) -> Split:
    """Numbered as the weights have them, and without the samples of classes that they lack."""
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
