"""Checks [sweep] against the rest of its pipeline, by checking a few of its trials."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from pipetrain.api.errors import InputError, suggest
from pipetrain.api.monitor import Monitor
from pipetrain.api.reading import Rule
from pipetrain.pipeline.load import Draft
from pipetrain.pipeline.merge import plural_key, read_layers
from pipetrain.pipeline.mistakes import Mistakes, Origin
from pipetrain.pipeline.options import FAULTY
from pipetrain.pipeline.overrides import Overrides
from pipetrain.pipeline.signature import read_signature
from pipetrain.pipeline.sweep.fit import misfits
from pipetrain.pipeline.sweep.monitor import incomparable, own_monitor
from pipetrain.pipeline.sweep.settings import Halving, Sweep, SweepSettings
from pipetrain.pipeline.sweep.size import check_size
from pipetrain.pipeline.sweep.values import Swept, read_values
from pipetrain.pipeline.tree import Node
from pipetrain.pipeline.validation import shown

Source = Path | str | Mapping[str, Any]
Found = tuple[Origin, str]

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
    """The pipeline's sweep, if it has one. Raises PipelineError with the mistakes of both."""
    mistakes = Mistakes()
    layers = read_layers(source, overrides, mistakes)
    draft = Draft(layers, mistakes)
    table = draft.tree.table.get("sweep")
    is_new = Rule.SWEEP_SHARES_MONITOR.applies()
    default = (own_monitor(draft.tree) if is_new else None) or Sweep.monitor
    if table is None:
        mistakes.raise_any()
        plan = draft.plan()
        return Sweep(plan=plan, monitor=_directed(default)) if plan.split.folds else None

    settings = _keys(table, "sweep", SweepSettings, draft, mistakes, ["halving", "values"])
    is_stated = "monitor" in table.table
    if not is_stated:
        settings["monitor"] = default
    halving = None
    if node := table.table.get("halving"):
        given = _keys(node, "sweep.halving", Halving, draft, mistakes)
        halving = Halving(**given) if given.get("first") and given["factor"] else None
    values = read_values(table.table.get("values", Node({}, table.origin)), mistakes)
    values = [each for each in values if _may_be_swept(each, draft, settings, mistakes)]
    _check_search(table, values, mistakes)
    check_size(draft, values, settings, halving, mistakes)
    if is_new and isinstance(monitor := settings.get("monitor"), Monitor):
        for each in values:
            if problem := incomparable(each, monitor, draft.tree):
                mistakes.add(each.node.origin, problem)
    may_watch_another = is_stated or any(each.path[0] in ("schedules", "drop") for each in values)

    typed: dict[Node, Any] = {}
    seen, in_trials = set(mistakes.found), []
    for varied, chosen in _trials_to_check(values, typed):
        found = Mistakes()
        trial = Draft(layers.with_overrides(chosen, found), found, draft.factories)
        typed |= trial.checker.options.typed
        for key, problem in misfits(trial.parts, settings.get("monitor"), halving):
            found.add(table.nearest(key).origin, problem)
        for origin, problem in found.found:
            if (origin, problem) not in seen:
                seen.add((origin, problem))
                in_trials.append((origin, problem + _with(varied, chosen, origin)))
    for origin, problem in _once_for_a_key(in_trials, values):
        mistakes.add(origin, problem)
    mistakes.raise_any()
    settings["monitor"] = _directed(settings["monitor"])
    return Sweep(
        **settings,
        # Afresh, since the trials have added their own code and plugins to the draft's.
        plan=Draft(layers, mistakes).plan() if values else draft.plan(),
        sets_monitor=is_new and may_watch_another,
        halving=halving,
        values={each.key: each.value(typed) for each in values},
    )


def _keys(
    node: Node, key: str, schema: type, draft: Draft, mistakes: Mistakes, others: Sequence[str] = ()
) -> dict[str, Any]:
    """A table's checked values, with None for those at fault. `others` are not for `schema`."""
    if not isinstance(node.value, dict):
        example = ', as in { first = "1 epoch", factor = 3 }' if schema is Halving else ""
        mistakes.add(node.origin, f"must be a table{example}, not {shown(node)}")
        return {}
    signature, options, given = read_signature(schema), draft.checker.options, {}
    for name, entry in node.table.items():
        if name == "monitor" and str(entry.value).rpartition(" ")[2].startswith("test."):
            mistakes.add(entry.origin, "the test split may play no part in choosing; use valid")
            given[name] = FAULTY
        elif name in signature.options:
            given[name] = options.option(entry, signature.options[name], f"{key}.{name}")
        elif name not in others:
            is_swept = "." in name or isinstance(entry.value, dict | list)
            hint = suggest(name, [*signature.options, *others])
            if is_swept and others and not hint.endswith("?"):
                hint = "a key to vary belongs in [sweep.values]"
            mistakes.add(entry.origin, f"[{key}] has no such key; {_HINTS.get(name, hint)}")
    return dict(options.completed(given, signature, key, node.origin, f"[{key}]").value)


def _directed(monitor: Monitor) -> Monitor:
    """A copy that knows that a loss should fall."""
    monitor = Monitor(str(monitor))
    if monitor.higher_is_better is None and monitor.name.partition("_")[0] == "loss":
        monitor.higher_is_better = False
    return monitor


def _may_be_swept(
    swept: Swept, draft: Draft, settings: Mapping[str, Any], mistakes: Mistakes
) -> bool:
    leaves, written = swept.leaves, draft.tree.nearest(".".join(swept.path)).origin
    if swept.path[0] == "sweep":
        problem = "a sweep cannot vary its own settings"
    elif leaves & {("split", "fold"), ("split", "folds")}:
        problem = "a sweep trains every fold by itself; write folds in [split], and remove this"
    elif ("run", "seed") in leaves and (settings.get("seeds") or 1) > 1:
        problem = "is set by seeds in [sweep]; keep one of them"
    elif written.source in ("--set", "overrides") and _is_key(written, swept):
        problem = (
            f"is swept, so the override of {written.key} would be lost; to fix its value, write "
            f"--set 'sweep.values.{swept.key}=[VALUE]'"
        )
    else:
        return True
    mistakes.add(swept.node.origin, problem)
    return False


def _is_key(origin: Origin, swept: Swept) -> bool:
    return tuple(plural_key(origin.key)) in swept.leaves


def _check_search(table: Node, values: Sequence[Swept], mistakes: Mistakes) -> None:
    """Whether `trials`, `sampler` and `halving` suit the values."""
    keys = table.table
    if not table.nearest("values").table or "values" not in keys:
        for name in ("trials", "sampler", "halving"):
            if name in keys:
                mistakes.add(keys[name].origin, "needs values to choose from; add [sweep.values]")
    elif "trials" not in keys:
        for each in values:
            if each.is_range:
                mistakes.add(each.node.origin, "a range needs trials in [sweep], as in trials = 20")
        if "sampler" in keys and not any(each.is_range for each in values):
            mistakes.add(keys["sampler"].origin, "needs trials, or every combination is tried")


def _trials_to_check(
    values: Sequence[Swept], typed: Mapping[Node, Any]
) -> Iterator[tuple[list[str], dict[str, Node]]]:
    """The keys that vary, and all the values, of each trial that might show a new mistake.

    An option's values are tried with each component that may get them, and with nothing else.
    """
    first = {each.key: each.samples[0] for each in values}
    yield [], first
    for swept in values:
        together = swept.with_governors(values)
        for samples in product(*(each.samples for each in together)):
            chosen = first | {each.key: it for each, it in zip(together, samples, strict=True)}
            if chosen != first:
                yield [each.key for each in together], chosen
        # An option such as split.train takes 0.5 and 100, but not what lies between them.
        if swept.is_range and {type(typed.get(each)) for each in swept.samples} == {int, float}:
            low, high = (each.value for each in swept.samples[:2])
            yield [swept.key], first | {swept.key: Node((low + high) / 2, swept.node.origin)}


def _once_for_a_key(found: Sequence[Found], values: Sequence[Swept]) -> list[Found]:
    """A problem that every choice of a key has, such as a misspelt name, is the key's."""
    known = set(found)
    owners: dict[Any, Any] = {}
    for swept in values:
        origins = [each.origin for each in swept.samples]
        for origin, problem in found:
            if origin == origins[0] and all((each, problem) in known for each in origins):
                owners |= {(each, problem): swept.node.origin for each in origins}
    return list(dict.fromkeys((owners.get(each, each[0]), each[1]) for each in found))


def _with(varied: Sequence[str], chosen: Mapping[str, Node], origin: Origin) -> str:
    """Names the trial, unless the mistake is in a value and so speaks for itself."""
    if not varied or origin.key.startswith("sweep.values."):
        return ""
    return f" (with {', '.join(f'{key} = {shown(chosen[key])}' for key in varied)})"
