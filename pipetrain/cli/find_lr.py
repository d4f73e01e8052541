"""`find-lr`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipetrain.api.errors import InputError, RunFailed
from pipetrain.cli.output import (
    JsonFlag,
    PipelineArgument,
    SetOption,
    emit,
    only_result_on_stdout,
    out_option,
    require_suffix,
)
from pipetrain.toolkit import OutputGuard

if TYPE_CHECKING:
    from pipetrain.pipeline.plan import Plan

_SEVERAL_OPTIMIZERS = (
    "The optimizers' rates rose together, and one loss judged them all. That means nothing where "
    "they work against each other, as in a GAN."
)


def find_lr(
    pipeline: PipelineArgument,
    overrides: SetOption = None,
    start: Annotated[float, typer.Option(metavar="RATE", help="The first learning rate.")] = 1e-7,
    end: Annotated[float, typer.Option(metavar="RATE", help="The last learning rate.")] = 10.0,
    steps: Annotated[
        int, typer.Option(min=50, max=10_000, metavar="N", help="Rates to try.")
    ] = 100,
    out: Annotated[
        Path | None, out_option("FILE", "A .png, .svg or .pdf file [default: NAME-lr.png].")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Train briefly while the learning rate rises, plot the loss, and suggest a rate."""
    from pipetrain.pipeline.load import load_plan

    if not 0 < start < end < math.inf:
        raise InputError(f"--start {start:g} must be above 0, and below a finite --end ({end:g})")
    out = out or Path(f"{pipeline.stem}-lr.png")
    suffix = require_suffix(out, ".png", ".svg", ".pdf")
    plan = load_plan(pipeline, overrides or ())
    guard = OutputGuard(out, plan.resolved)

    import numpy as np

    from pipetrain.diagnostics.find_lr.plot import plot
    from pipetrain.diagnostics.find_lr.range_test import range_test
    from pipetrain.diagnostics.find_lr.suggestion import suggest

    with only_result_on_stdout(as_json):
        test = range_test(plan, np.geomspace(start, end, steps).tolist())
    suggestion = suggest(test.rates, test.losses, steps, test.diverged)
    notes = [_SEVERAL_OPTIMIZERS] if test.has_several_optimizers else []
    written: Path | None = out
    try:
        with guard.file() as file:
            plot(test, suggestion).savefig(file, format=suffix.removeprefix("."))
    except (InputError, RunFailed) as error:  # The rate is useful even without the plot.
        written = None
        notes.append(f"{error} For the plot, choose another --out.")

    ending = ", where the loss had diverged" if test.diverged else ""
    lines = [f"Tried {len(test.rates)} rates from {start:g} to {test.rates[-1]:.2g}{ending}."]
    settings = dict(_scaled_rates(plan, suggestion.rate / test.stated)) if suggestion.rate else {}
    if suggestion.rate is None:
        lines.append(f"No rate can be suggested: {suggestion.reason}.")
    else:
        lines.append(
            f"The loss fell fastest at {suggestion.rate:g}; the pipeline has {test.stated:g}."
        )
        flags = " ".join(f"--set {key}={rate:g}" for key, rate in settings.items())
        lines += [f"Try: {flags}"] if flags else []
    result: dict[str, object] = {
        "suggested": suggestion.rate,
        "reason": suggestion.reason,
        "overrides": settings,
    }
    result |= {"diverged": test.diverged, "notes": notes, "plot": written}
    curves = {"rates": test.rates, "losses": test.losses, "smoothed": suggestion.smoothed}
    lines += [*notes, *([f"The plot is {written}"] if written else [])]
    emit(result | curves, as_json, "\n".join(lines))


def _scaled_rates(plan: "Plan", factor: float) -> Iterator[tuple[str, float]]:
    """Every learning rate in the pipeline times `factor`, under its key for `--set`."""
    optimizers = plan.resolved["optimizers"]
    for name, table in optimizers.items():
        key = "optimizer" if list(optimizers) == ["main"] else f"optimizers.{name}"
        groups = {
            f"{key}.groups.{index}": group for index, group in enumerate(table.get("groups", ()))
        }
        for prefix, options in ({key: table} | groups).items():
            if "lr" in options:
                yield f"{prefix}.lr", float(f"{options['lr'] * factor:.3g}")
