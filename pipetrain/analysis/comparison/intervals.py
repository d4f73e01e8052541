"""The statistics of runs that differ only in seed or fold: their mean, and how sure it is."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev, variance
from typing import NamedTuple, TypeVar

from pipetrain.analysis.formatting import join_words

_Key = TypeVar("_Key", bound=Hashable)
_Interval = tuple[float, float]


class RunScore(NamedTuple):
    """One run's score, which must be finite."""

    score: float
    seed: int
    fold: int | None = None


@dataclass(frozen=True)
class Estimate:
    """A group's score. One run has no `sd` and no `interval`."""

    mean: float
    sd: float | None
    """Of the runs' scores."""
    interval: _Interval | None
    """Where the mean lies, with 95% confidence."""


class _Noise(NamedTuple):
    """One independent part of a mean's variance."""

    variance: float
    degrees_of_freedom: float


def estimate(run_scores: Sequence[RunScore]) -> Estimate:
    """Each fold counts equally. Runs with the same seed and fold count as one."""
    cells = _cells(run_scores)
    mean = _mean(cells)
    sd = stdev(cell.score for cell in cells) if len(cells) > 1 else None
    return Estimate(mean, sd, _interval(mean, _noise(cells)))


def difference(first: Sequence[RunScore], second: Sequence[RunScore]) -> _Interval | None:
    """A 95% interval of the first mean less the second, or None with too few runs.

    Runs are paired by seed and fold, or else by fold, so that a hard fold cancels out.
    Groups that share neither get Welch's interval.
    """
    first, second = _cells(first), _cells(second)
    gap = _mean(first) - _mean(second)
    ours, theirs = ({(c.seed, c.fold): c.score for c in cells} for cells in (first, second))
    if ours.keys() == theirs.keys():
        return _interval(gap, _noise([RunScore(ours[key] - theirs[key], *key) for key in ours]))
    our_folds, their_folds = _by_fold(first), _by_fold(second)
    if len(our_folds) > 1 and our_folds.keys() == their_folds.keys():
        gaps = [our_folds[fold] - their_folds[fold] for fold in our_folds]
        return _interval(gap, [_fold_noise(gaps), *_seed_noise(first), *_seed_noise(second)])
    noises = _noise(first), _noise(second)
    return _interval(gap, noises[0] + noises[1]) if all(noises) else None


def differ_significantly(first: Sequence[RunScore], second: Sequence[RunScore]) -> bool:
    """A gap with no spread at all says nothing: two seeds can both be one sample better."""
    low, high = difference(first, second) or (0.0, 0.0)
    return low * high > 0 and not math.isclose(low, high, rel_tol=1e-3)


def significance_notes(
    groups: Mapping[str, Sequence[RunScore]], fresh: bool = False, tried: int = 0
) -> list[str]:
    """What may be said of the first of these groups, which are named and come best first.

    `fresh` scores are from new seeds, which played no part in choosing the groups. `tried` counts
    those that were dropped on the way too. The leader must differ from every other, so among
    equals it is called better about one time in twenty at most.
    """
    if not groups or (tried := max(tried, len(groups))) < 2:
        return []
    (name, leader), *others = groups.items()
    close = [other for other, run_scores in others if not differ_significantly(leader, run_scores)]
    notes = []
    if len(_cells(leader)) == 1:
        notes = [f"{name} has one run, so its lead may be luck. More seeds would tell."]
    elif close:
        notes = [f"{name} cannot be told apart from {join_words(close)}, at 95% confidence."]
    elif others:
        notes = [
            f"{name} is better than {join_words([each for each, _ in others])}, at 95% confidence."
        ]
    if not fresh and (close or tried > len(groups)):
        notes.append(
            f"The score of {name} is the best of {tried}, so expect a worse one on new seeds or "
            "new data."
        )
    return notes


def _means(pairs: Iterable[tuple[_Key, float]]) -> dict[_Key, float]:
    scores = defaultdict(list)
    for key, score in pairs:
        scores[key].append(score)
    return {key: fmean(each) for key, each in scores.items()}


def _cells(run_scores: Sequence[RunScore]) -> list[RunScore]:
    means = _means(((each.seed, each.fold), each.score) for each in run_scores)
    return [RunScore(score, *key) for key, score in means.items()]


def _by_fold(cells: Sequence[RunScore]) -> dict[int | None, float]:
    return _means((cell.fold, cell.score) for cell in cells)


def _mean(cells: Sequence[RunScore]) -> float:
    folds = _by_fold(cells)
    is_even = len(cells) == len(folds) * len({cell.seed for cell in cells})
    # The same but for rounding, and a sweep's own mean is of all runs at once.
    return fmean([cell.score for cell in cells] if is_even else folds.values())


def _noise(cells: Sequence[RunScore]) -> list[_Noise]:
    if len(folds := _by_fold(cells)) > 1:
        return [_fold_noise(list(folds.values())), *_seed_noise(cells)]
    scores = [cell.score for cell in cells]
    return [_Noise(variance(scores) / len(scores), len(scores) - 1)] if len(scores) > 1 else []


def _fold_noise(scores: Sequence[float]) -> _Noise:
    """Folds share most of their training data, so their scores agree more than new data's would.

    The correction is that of Nadeau and Bengio, "Inference for the Generalization Error", 2003.
    """
    folds = len(scores)
    return _Noise(variance(scores) * (1 / folds + 1 / (folds - 1)), folds - 1)


def _seed_noise(cells: Sequence[RunScore]) -> list[_Noise]:
    """A seed that is lucky in every fold does not show in the spread between the folds."""
    folds, seeds = _by_fold(cells), _means((cell.seed, cell.score) for cell in cells)
    if len(seeds) < 2 or len(cells) < len(folds) * len(seeds):
        return []
    mean = fmean(seeds.values())
    squares = sum((c.score - folds[c.fold] - seeds[c.seed] + mean) ** 2 for c in cells)
    residual = squares / ((len(folds) - 1) * (len(seeds) - 1))
    between = max(0.0, variance(seeds.values()) - residual / len(folds))
    return [_Noise(between / len(seeds), len(seeds) - 1)]


def _interval(mean: float, parts: Sequence[_Noise]) -> _Interval | None:
    """Student's, with Satterthwaite's degrees of freedom for a sum of variances."""
    if not parts:
        return None
    total = sum(part.variance for part in parts)
    if not total:
        return mean, mean
    from scipy.special import stdtrit

    freedom = 1 / sum((part.variance / total) ** 2 / part.degrees_of_freedom for part in parts)
    reach = float(stdtrit(freedom, 0.975)) * math.sqrt(total)
    return mean - reach, mean + reach
