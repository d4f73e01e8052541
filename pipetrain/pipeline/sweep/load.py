"""Checks [sweep] against the rest of its pipeline, by checking a few of its trials."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError, suggest
from pipetrain.api.members import members_of
from pipetrain.api.monitor import Monitor
from pipetrain.api.protocols import FactoryMethods
from pipetrain.api.reading import Rule
from pipetrain.api.span import Span
from pipetrain.pipeline.load import Draft
from pipetrain.pipeline.merge import plural_key, read_layers
from pipetrain.pipeline.mistakes import Mistakes, Origin
from pipetrain.pipeline.options import INVALID, Checked
from pipetrain.pipeline.overrides import Overrides
from pipetrain.pipeline.plan import Component
from pipetrain.pipeline.signature import read_signature
from pipetrain.pipeline.sweep.monitor import pipeline_monitor, why_incomparable
from pipetrain.pipeline.sweep.settings import Halving, Sweep, SweepSettings
from pipetrain.pipeline.sweep.size import check_size
from pipetrain.pipeline.sweep.values import SweptKey, is_multiple, read_values
from pipetrain.pipeline.tree import Node
from pipetrain.pipeline.validation import describe_value

Source = Path | str | Mapping[str, Any]
Mistake = tuple[Origin, str]

_HINTS = {
    "folds": "write folds in [split], and the sweep trains each of them",
    "metric": 'did you mean "monitor"?',
    "direction": 'each metric knows which way is better, or you can write monitor = "max score"',
}


def load_sweep(source: Source, overrides: Overrides = ()) -> Sweep:
    """Read and check a pipeline and its sweep. Raises PipelineError with every mistake."""
    sweep = check_pipeline(source, overrides)
    if sweep is None:
        raise InputError(
            f"{'the pipeline' if isinstance(source, Mapping) else source} has nothing to sweep; "
            "add a [sweep] table with seeds or values, or folds to [split]"
        )
    return sweep


def check_pipeline(source: Source, overrides: Overrides = ()) -> Sweep | None:
    """The pipeline's sweep, if it has one. Raises PipelineError with all mistakes."""
    mistakes = Mistakes()
    layers = read_layers(source, overrides, mistakes)
    draft = Draft(layers, mistakes)
    table = draft.tree.table.get("sweep")
    shares_monitor = Rule.SWEEP_SHARES_MONITOR.applies()
    default = (pipeline_monitor(draft) if shares_monitor else None) or Sweep.monitor
    if table is None:
        mistakes.raise_any()
        plan = draft.plan()
        return Sweep(plan=plan, monitor=_with_direction(default)) if plan.split.folds else None

    settings = _check_keys(table, "sweep", SweepSettings, draft, mistakes, ["halving", "values"])
    is_stated = "monitor" in table.table
    if not is_stated:
        settings["monitor"] = default
    halving = None
    if node := table.table.get("halving"):
        given = _check_keys(node, "sweep.halving", Halving, draft, mistakes)
        halving = Halving(**given) if given.get("first") and given["factor"] else None
    values = read_values(table.table.get("values", Node({}, table.origin)), mistakes)
    values = [swept for swept in values if _may_be_swept(swept, draft, settings, mistakes)]
    _check_search(table, values, mistakes)
    check_size(draft, values, settings, halving, mistakes)
    if shares_monitor and isinstance(monitor := settings.get("monitor"), Monitor):
        for swept in values:
            if problem := why_incomparable(swept, monitor, draft.tree):
                mistakes.add(swept.node.origin, problem)
    may_differ = is_stated or any(swept.path[0] in ("schedules", "drop") for swept in values)

    typed: dict[Node, Any] = {}
    seen, in_trials = set(mistakes.found), []
    for varied, chosen in _trials_to_check(values, typed):
        found = Mistakes()
        trial = Draft(layers.with_overrides(chosen, found), found, draft.factories)
        typed |= trial.checker.options.typed
        for key, problem in _validation_problems(trial.parts, settings.get("monitor"), halving):
            found.add(table.nearest(key).origin, problem)
        for origin, problem in found.found:
            if (origin, problem) not in seen:
                seen.add((origin, problem))
                in_trials.append((origin, problem + _trial_suffix(varied, chosen, origin)))
    for origin, problem in _merge_per_key(in_trials, values):
        mistakes.add(origin, problem)
    mistakes.raise_any()
    settings["monitor"] = _with_direction(settings["monitor"])
    return Sweep(
        **settings,
        # Afresh, since the trials have added their own code and plugins to the draft's.
        plan=Draft(layers, mistakes).plan() if values else draft.plan(),
        sets_monitor=shares_monitor and may_differ,
        halving=halving,
        values={swept.key: swept.value(typed) for swept in values},
    )


def _check_keys(
    node: Node, key: str, schema: type, draft: Draft, mistakes: Mistakes, others: Sequence[str] = ()
) -> dict[str, Any]:
    """A table's checked values, with None for invalid ones. `others` are checked elsewhere."""
    if not isinstance(node.value, dict):
        example = ', as in { first = "1 epoch", factor = 3 }' if schema is Halving else ""
        mistakes.add(node.origin, f"must be a table{example}, not {describe_value(node)}")
        return {}
    signature, options, given = read_signature(schema), draft.checker.options, {}
    for name, entry in node.table.items():
        if name == "monitor" and str(entry.value).rpartition(" ")[2].startswith("test."):
            mistakes.add(entry.origin, "the test split may play no part in choosing; use valid")
            given[name] = INVALID
        elif name in signature.options:
            given[name] = options.option(entry, signature.options[name], f"{key}.{name}")
        elif name not in others:
            is_swept = "." in name or isinstance(entry.value, dict | list)
            hint = suggest(name, [*signature.options, *others])
            if is_swept and others and not hint.endswith("?"):
                hint = "a key to vary belongs in [sweep.values]"
            mistakes.add(entry.origin, f"[{key}] has no such key; {_HINTS.get(name, hint)}")
    return dict(options.completed(given, signature, key, node.origin, f"[{key}]").value)


def _with_direction(monitor: Monitor) -> Monitor:
    """A copy of the monitor, in which lower is better if it watches a loss."""
    monitor = Monitor(str(monitor))
    if monitor.higher_is_better is None and monitor.name.partition("_")[0] == "loss":
        monitor.higher_is_better = False
    return monitor


def _may_be_swept(
    swept: SweptKey, draft: Draft, settings: Mapping[str, Any], mistakes: Mistakes
) -> bool:
    leaves, written = swept.leaves, draft.tree.nearest(".".join(swept.path)).origin
    if swept.path[0] == "sweep":
        problem = "a sweep cannot vary its own settings"
    elif leaves & {("split", "fold"), ("split", "folds")}:
        problem = "a sweep trains every fold by itself; write folds in [split], and remove this"
    elif ("run", "seed") in leaves and (settings.get("seeds") or 1) > 1:
        problem = "is set by seeds in [sweep]; keep one of them"
    elif written.source in ("--set", "overrides") and tuple(plural_key(written.key)) in leaves:
        problem = (
            f"is swept, so the override of {written.key} would be lost; to fix its value, write "
            f"--set 'sweep.values.{swept.key}=[VALUE]'"
        )
    else:
        return True
    mistakes.add(swept.node.origin, problem)
    return False


def _check_search(table: Node, values: Sequence[SweptKey], mistakes: Mistakes) -> None:
    """Whether `trials`, `sampler` and `halving` suit the values."""
    keys = table.table
    if not table.nearest("values").table or "values" not in keys:
        for name in ("trials", "sampler", "halving"):
            if name in keys:
                mistakes.add(keys[name].origin, "needs values to choose from; add [sweep.values]")
    elif "trials" not in keys:
        for swept in values:
            if swept.is_range:
                mistakes.add(
                    swept.node.origin, "a range needs trials in [sweep], as in trials = 20"
                )
        if "sampler" in keys and not any(swept.is_range for swept in values):
            mistakes.add(keys["sampler"].origin, "needs trials, or every combination is tried")


def _trials_to_check(
    values: Sequence[SweptKey], typed: Mapping[Node, Any]
) -> Iterator[tuple[list[str], dict[str, Node]]]:
    """The keys that vary, and all the values, of each trial that might show a new mistake.

    An option's values are combined with each component that may get them, and with no other key.
    """
    first = {swept.key: swept.probes[0] for swept in values}
    yield [], first
    for swept in values:
        group = {member.key: member.probes for member in swept.with_choosers(values)}
        for probes in product(*group.values()):
            chosen = first | dict(zip(group, probes, strict=True))
            if chosen != first:
                yield list(group), chosen
        # An option such as split.train takes 0.5 and 100, but not what lies between them.
        if swept.is_range and {type(typed.get(probe)) for probe in swept.probes} == {int, float}:
            low, high = (probe.value for probe in swept.probes[:2])
            yield [swept.key], first | {swept.key: Node((low + high) / 2, swept.node.origin)}


def _merge_per_key(found: Sequence[Mistake], values: Sequence[SweptKey]) -> list[Mistake]:
    """A problem that all choices of a key have, such as a misspelt name, is reported once."""
    known = set(found)
    moved: dict[Mistake, Mistake] = {}
    for swept in values:
        origins = [probe.origin for probe in swept.probes]
        for origin, problem in found:
            if origin != origins[0]:
                continue
            at_each_choice = [(choice, problem) for choice in origins]
            if known.issuperset(at_each_choice):
                moved |= dict.fromkeys(at_each_choice, (swept.node.origin, problem))
    return list(dict.fromkeys(moved.get(mistake, mistake) for mistake in found))


def _trial_suffix(varied: Sequence[str], chosen: Mapping[str, Node], origin: Origin) -> str:
    """Names the trial's values, unless the mistake already points at one of them."""
    if not varied or origin.key.startswith("sweep.values."):
        return ""
    return f" (with {', '.join(f'{key} = {describe_value(chosen[key])}' for key in varied)})"


def _validation_problems(
    parts: Mapping[str, Checked], monitor: Monitor | None, halving: Halving | None
) -> Iterator[tuple[str, str]]:
    """Each problem, with its key in [sweep]. An invalid value arrives here as None."""
    run, split = parts["run"].value, parts["split"].value
    on_valid = monitor is not None and monitor.split == "valid"
    if (
        on_valid
        and not {"valid", "folds"} & split.keys()
        and _lacks_valid_split(parts["data"].value)
    ):
        yield (
            "monitor",
            "the data has no validation split on which to compare trials; add valid = 0.1 or "
            "folds = 5 to [split]",
        )
    if halving is None:
        return
    first, length, every = halving.first, run["length"], run["validate_every"]
    if first.never or first.unit == "seconds":
        yield "halving.first", "must be in epochs, steps or samples, so that a sweep can repeat"
        return
    if length and (length.never or length.unit != first.unit):
        yield "halving.first", f'must be in the same unit as run.length, which is "{length}"'
    elif length and first.count >= length.count:
        yield "halving.first", f'must be less than run.length, which is "{length}"'
    if on_valid and every and not _falls_on(first, every):
        yield (
            "halving.first",
            f'no validation falls there, as run.validate_every is "{every}"; make this a multiple '
            f'of that, or write validate_every = "{first}" in [run]',
        )
    elif monitor and not on_valid and not _falls_on(first, Span("1 epoch")):
        yield "halving.first", "must be whole epochs, since the monitor is on the training split"


def _falls_on(span: Span, every: Span) -> bool:
    return span.unit == every.unit and is_multiple(span.count, every.count)


def _lacks_valid_split(data: Component | None) -> bool:
    """True only if the factory can tell from its options. Otherwise the first run finds out."""
    if data is None:
        return False
    has_valid_split = members_of(data.factory, FactoryMethods).has_valid_split
    return has_valid_split is not None and has_valid_split(data.options) is False
