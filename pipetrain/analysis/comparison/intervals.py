"""Means and confidence intervals of runs that differ only in seed or fold."""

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
    """The standard deviation of the runs' scores."""
    interval: _Interval | None
    """The 95% confidence interval of the mean."""


class _Variance(NamedTuple):
    """One independent component of a mean's variance."""

    variance: float
    degrees_of_freedom: float


def estimate(run_scores: Sequence[RunScore]) -> Estimate:
    """Each fold counts equally. Runs with the same seed and fold count as one."""
    cells = _merge_repeats(run_scores)
    mean = _mean(cells)
    sd = stdev(cell.score for cell in cells) if len(cells) > 1 else None
    return Estimate(mean, sd, _interval(mean, _variances(cells)))


def difference(first: Sequence[RunScore], second: Sequence[RunScore]) -> _Interval | None:
    """A 95% interval of the first mean minus the second, or None with too few runs.

    Runs are paired by seed and fold, or else by fold, so that a hard fold cancels out.
    Groups that share neither get Welch's interval.
    """
    first, second = _merge_repeats(first), _merge_repeats(second)
    gap = _mean(first) - _mean(second)
    ours, theirs = (
        {(cell.seed, cell.fold): cell.score for cell in cells} for cells in (first, second)
    )
    if ours.keys() == theirs.keys():
        return _interval(gap, _variances([RunScore(ours[key] - theirs[key], *key) for key in ours]))
    our_folds, their_folds = _by_fold(first), _by_fold(second)
    if len(our_folds) > 1 and our_folds.keys() == their_folds.keys():
        gaps = [our_folds[fold] - their_folds[fold] for fold in our_folds]
        return _interval(
            gap, [_fold_variance(gaps), *_seed_variance(first), *_seed_variance(second)]
        )
    variances = _variances(first), _variances(second)
    return _interval(gap, variances[0] + variances[1]) if all(variances) else None


def differ_significantly(first: Sequence[RunScore], second: Sequence[RunScore]) -> bool:
    """Whether the means differ at 95% confidence.

    A difference with no variance does not count: two seeds can both be exactly one sample better.
    """
    low, high = difference(first, second) or (0.0, 0.0)
    return low * high > 0 and not math.isclose(low, high, rel_tol=1e-3)


def significance_notes(
    groups: Mapping[str, Sequence[RunScore]], fresh: bool = False, tried: int = 0
) -> list[str]:
    """Sentences on whether the first group is better than the rest. They come best first.

    `fresh` scores are from new seeds, which played no part in choosing the groups. `tried` also
    counts groups that were dropped earlier. The leader must differ from every other group, so among
    equal groups it is called better about one time in twenty at most.
    """
    if not groups or (tried := max(tried, len(groups))) < 2:
        return []
    (name, leader), *others = groups.items()
    close = [other for other, run_scores in others if not differ_significantly(leader, run_scores)]
    notes = []
    if len(_merge_repeats(leader)) == 1:
        notes = [f"{name} has one run, so its lead may be luck. More seeds would tell."]
    elif close:
        notes = [f"{name} cannot be told apart from {join_words(close)}, at 95% confidence."]
    elif others:
        notes = [f"{name} is better than {join_words(list(groups)[1:])}, at 95% confidence."]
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
    return {key: fmean(values) for key, values in scores.items()}


def _merge_repeats(run_scores: Sequence[RunScore]) -> list[RunScore]:
    """One score for each seed and fold: the mean of the runs that share them."""
    means = _means(((run.seed, run.fold), run.score) for run in run_scores)
    return [RunScore(score, *key) for key, score in means.items()]


def _by_fold(cells: Sequence[RunScore]) -> dict[int | None, float]:
    return _means((cell.fold, cell.score) for cell in cells)


def _mean(cells: Sequence[RunScore]) -> float:
    folds = _by_fold(cells)
    is_even = len(cells) == len(folds) * len({cell.seed for cell in cells})
    # In an even grid the two differ only by rounding, and the first matches a sweep's mean.
    return fmean([cell.score for cell in cells] if is_even else folds.values())


def _variances(cells: Sequence[RunScore]) -> list[_Variance]:
    if len(folds := _by_fold(cells)) > 1:
        return [_fold_variance(list(folds.values())), *_seed_variance(cells)]
    scores = [cell.score for cell in cells]
    return [_Variance(variance(scores) / len(scores), len(scores) - 1)] if len(scores) > 1 else []


def _fold_variance(scores: Sequence[float]) -> _Variance:
    """Folds share most of their training data, so their scores agree more than new data's would.

    The correction is that of Nadeau and Bengio, "Inference for the Generalization Error", 2003.
    """
    folds = len(scores)
    return _Variance(variance(scores) * (1 / folds + 1 / (folds - 1)), folds - 1)


def _seed_variance(cells: Sequence[RunScore]) -> list[_Variance]:
    """A seed that is lucky in every fold does not show in the spread between the folds."""
    folds, seeds = _by_fold(cells), _means((cell.seed, cell.score) for cell in cells)
    if len(seeds) < 2 or len(cells) < len(folds) * len(seeds):
        return []
    mean = fmean(seeds.values())
    squares = sum((cell.score - folds[cell.fold] - seeds[cell.seed] + mean) ** 2 for cell in cells)
    residual = squares / ((len(folds) - 1) * (len(seeds) - 1))
    between = max(0.0, variance(seeds.values()) - residual / len(folds))
    return [_Variance(between / len(seeds), len(seeds) - 1)]


def _interval(mean: float, parts: Sequence[_Variance]) -> _Interval | None:
    """Student's interval, with Satterthwaite's degrees of freedom for a sum of variances."""
    if not parts:
        return None
    total = sum(part.variance for part in parts)
    if not total:
        return mean, mean
    from scipy.special import stdtrit

    freedom = 1 / sum((part.variance / total) ** 2 / part.degrees_of_freedom for part in parts)
    half_width = float(stdtrit(freedom, 0.975)) * math.sqrt(total)
    return mean - half_width, mean + half_width
