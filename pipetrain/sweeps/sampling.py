"""Each trial's options, as a function of its number and of the trials before its wave."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipetrain.pipeline.sweep.settings import MAX_TRIALS, Range, Sweep
from pipetrain.records.sweep import Trial
from pipetrain.sweeps.source import as_stored

WAVE = 8
"""TPE draws this many trials from one history, so this many can train at once."""

_TPE_ATTEMPTS = 3


class Sampler:
    """Draws options from a grid, or with Optuna. No two trials get the same options."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._space: dict[str, list[Any] | Range] = {
            key: values if isinstance(values, Range) else _distinct(values)
            for key, values in sweep.values.items()
        }
        # Capped, since the product of a few fine ranges would overflow a float.
        size = math.prod(int(min(_size(values), MAX_TRIALS)) for values in self._space.values())
        self.count = min(sweep.trials or size, size)
        self._uses_tpe = sweep.trials is not None and sweep.sampler == "tpe"

    def waves(self) -> list[range]:
        """The trials' numbers. A wave is drawn once all earlier waves have scores."""
        numbers, size = range(1, self.count + 1), WAVE if self._uses_tpe else self.count
        return [numbers[start : start + size] for start in range(0, self.count, size)]

    def draw(
        self, wave: range, known: Sequence[Trial], objectives: Mapping[int, float]
    ) -> list[dict[str, Any]]:
        """Options for the part of a wave that comes after the `known` trials.

        `objectives` has each trial of the earlier waves by its number. Lower is better.
        """
        numbers = [number for number in wave if number > len(known)]
        if self._sweep.trials is None:
            lists = [values for values in self._space.values() if isinstance(values, list)]
            grid = [dict(zip(self._space, row, strict=True)) for row in itertools.product(*lists)]
            return [grid[number - 1] for number in numbers]

        import optuna

        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            return self._ask(numbers, known, objectives)
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _ask(
        self, numbers: Sequence[int], known: Sequence[Trial], objectives: Mapping[int, float]
    ) -> list[dict[str, Any]]:
        import optuna

        space = {key: _distribution(values) for key, values in self._space.items()}
        study = optuna.create_study()

        def add(options: Mapping[str, Any]) -> optuna.Trial:
            study.enqueue_trial(self._params(options))
            return study.ask(space)

        if self._uses_tpe:
            for trial in known:
                added = add(trial.options)
                # This wave's trials stay running, so TPE's constant liar avoids their values.
                if trial.number in objectives:
                    study.tell(added, objectives[trial.number])
        taken, drawn = {repr(trial.options) for trial in known}, []
        for number in numbers:
            for attempt in itertools.count():
                study.sampler = self._sampler(number, attempt)
                asked = study.ask(space)
                # The trial is added again with rounded values, as a later command will see it.
                study.tell(asked, state=optuna.trial.TrialState.FAIL)
                if repr(options := self._options(asked.params)) not in taken:
                    break
            if self._uses_tpe:
                add(options)
            taken.add(repr(options))
            drawn.append(options)
        return drawn

    def _sampler(self, number: int, attempt: int) -> Any:
        """A new sampler for each draw, since a sampler's state would not survive a kill."""
        from optuna import samplers

        seeds = np.random.SeedSequence([self._sweep.plan.run.seed, number, attempt])
        seed = int(seeds.generate_state(1)[0])
        if self._uses_tpe and number > WAVE and attempt < _TPE_ATTEMPTS:
            return samplers.TPESampler(seed=seed, n_startup_trials=0, constant_liar=True)
        return samplers.RandomSampler(seed)

    def _params(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Optuna's parameters. A choice is its position, as Optuna takes no arrays or tables."""
        return {
            key: options[key]
            if isinstance(values, Range)
            else [*map(repr, values)].index(repr(options[key]))
            for key, values in self._space.items()
        }

    def _options(self, params: Mapping[str, Any]) -> dict[str, Any]:
        options = {}
        for key, values in self._space.items():
            if not isinstance(values, Range):
                options[key] = values[params[key]]
            elif values.whole:
                options[key] = int(params[key])
            else:
                # Short enough to read and to type, which a sum of steps such as 0.1 is not.
                rounded = float(f"{params[key]:.{12 if values.step else _digits(values)}g}")
                options[key] = min(max(rounded, values.low), values.high)
        return options


def _distinct(choices: Sequence[Any]) -> list[Any]:
    return list({repr(choice): choice for choice in as_stored(choices)}.values())


def _digits(values: Range) -> int:
    """Enough digits for 100,000 values, even in a range as narrow as 0.999 to 0.9999."""
    largest, width = max(abs(values.low), abs(values.high)), values.high - values.low
    return min(6 + round(math.log10(largest / width)), 17) if width else 17


def _size(values: list[Any] | Range) -> float:
    if not isinstance(values, Range):
        return len(values)
    if step := values.step or int(values.whole):
        return math.floor(round((values.high - values.low) / step, 9)) + 1
    return math.inf if values.high > values.low else 1


def _distribution(values: list[Any] | Range) -> Any:
    from optuna import distributions

    if not isinstance(values, Range):
        return distributions.CategoricalDistribution(range(len(values)))
    if values.whole:
        low, high, step = int(values.low), int(values.high), int(values.step or 1)
        return distributions.IntDistribution(low, high, values.log, step)
    return distributions.FloatDistribution(values.low, values.high, values.log, values.step)
