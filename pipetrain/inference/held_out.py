"""Which samples `evaluate` scores, when the data or `[split]` is no longer what was trained on."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from pipetrain.api.errors import InputError, choices, first_few
from pipetrain.inference.models import TrainedRun
from pipetrain.stats.record import SPLITS
from pipetrain.stats.splits import TRAIN, UNUSED, Mask
from pipetrain.training.data.history import Recognised
from pipetrain.training.data.identity import Identity, Split
from pipetrain.training.data.samples import IndexedSplit
from pipetrain.training.data.split import Carver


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
    identity, history = prepared.assignment.identity, trained.history
    known, same_settings = history.recognise(identity), settings == history.settings
    codes = Carver(identity, settings).carve() if known.changes else prepared.assignment.split
    splits = identity.apply(codes)
    split = asked or list(splits)[-1]
    if split not in splits:
        raise InputError(f'the data has no "{split}" split; {choices(splits)}')

    notes = []
    if known.changes:
        notes.append(f"The data has changed since training: {'; '.join(known.changes)}.")
    samples, code = splits[split], SPLITS.index(split)
    trained_on = code == TRAIN
    if isinstance(samples, IndexedSplit):
        chosen = codes == code
        related = known.in_groups_of(TRAIN, identity) & (known.was != TRAIN) & (code != TRAIN)
        if known.changes or not same_settings:
            as_stored = same_settings and history.stored is not None
            chosen = _reconsidered(chosen, code, known, identity, as_stored, asked is None)
            left_out = related & (chosen | known.new & (identity.source == TRAIN) & as_stored)
            chosen = chosen & ~related
            notes += _about(chosen, known)
            if left_out.any():
                notes.append(f"Left out: {left_out.sum():,} of groups that were trained on.")
        elif shared := np.count_nonzero(chosen & related):
            notes.append(f"{shared:,} of these are of groups that were trained on.")
        if not chosen.any():
            raise InputError(
                " ".join([*notes, f"No {split} sample is left that the weights never trained on."])
            )
        trained_on = bool((known.was[chosen] == TRAIN).any())
        samples = identity.apply(np.where(chosen, code, UNUSED).astype(np.int8))[split]

    samples = _of_known_classes(trained, split, samples, notes)
    if trained_on:
        notes.append("This is not a held-out score: the weights have trained on these samples.")
    elif known.doubt:
        notes.append(
            "This score may not be held out. It cannot be known whether the weights have "
            f"trained on these samples: {known.doubt}."
        )
    return Scored(split, samples, not (trained_on or known.doubt), notes)


def _reconsidered(
    carved: Mask,
    code: int,
    known: Recognised,
    identity: Identity,
    as_stored: bool,
    implicit: bool,
) -> Mask:
    """`carved` are the samples that `[split]` would now put into the split.

    The split is `implicit` if the user did not name it.
    """
    was, in_pool = known.by_group(identity), identity.source == TRAIN
    if as_stored and in_pool[carved].all():
        chosen: Mask = in_pool & known.new & (was == UNUSED)
        # If the run held nothing out, the new samples alone give an honest score.
        if not (code == TRAIN and implicit and chosen.any()):
            chosen |= in_pool & (was == code)
    else:
        chosen = carved if code == TRAIN else carved & (was != TRAIN)
    return chosen


def _about(chosen: Mask, known: Recognised) -> list[str]:
    count, new = np.count_nonzero(chosen), np.count_nonzero(chosen & known.new)
    if not count or known.doubt or (known.was[chosen] == TRAIN).any():
        return []
    return [
        f"Scoring only samples that the weights never trained on: {count - new:,} from before, "
        f"and {new:,} new."
    ]


def _of_known_classes(trained: TrainedRun, split: str, samples: Split, notes: list[str]) -> Split:
    """Numbered as the weights have them, and without the samples of classes that they lack."""
    prepared, known = trained.data.prepared, list(trained.saved["data"].get("classes", ()))
    samples = replace(samples, collator=prepared.splits["train"].collator)
    if not known or (classes := list(prepared.info.classes)) == known:
        return samples
    can_be_left_out = prepared.assignment.identity.labelled and classes[: len(known)] == known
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
