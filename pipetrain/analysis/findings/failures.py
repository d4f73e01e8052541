"""Findings that need no training rows: a crash, a kill, a leak, or a score that is not finite."""

import math

from pipetrain.analysis.findings.advice import stability_advice
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.formatting import join_steps, join_words
from pipetrain.analysis.run.audit import describe_leaks
from pipetrain.analysis.run.loss import first_non_finite_row
from pipetrain.analysis.run.options import components
from pipetrain.analysis.run.scores import history, is_loss, scores
from pipetrain.analysis.run.weights import best_monitor, kept_checkpoints
from pipetrain.records import builtin_names
from pipetrain.records.record import Record


def failure_message(record: Record) -> str | None:
    failures = [event["detail"] for event in record.events_of("failed")]
    if record.attributes.get("status") != "failed" or not failures:
        return None
    return "; ".join(map(str, failures[-1].values()))


def failure(record: Record) -> Finding | None:
    status = record.attributes.get("status")
    # A loss that is not finite is the cause, and has a finding of its own.
    if status not in ("failed", "killed") or first_non_finite_row(record) is not None:
        return None
    step = record.last_step
    saved = kept_checkpoints(record).get("last")
    resume = "`pipetrain resume RUN` " + (
        "starts again, since no checkpoint was saved."
        if saved is None
        else f"continues from step {saved}."
    )
    if status == "killed":
        return Finding(
            "killed",
            "The run was killed",
            f"Its process is gone, and its record ends at step {step}.",
            f"Look for a limit on memory or time, or a restart of the machine. {resume}",
            step,
        )
    return Finding(
        "failure",
        "The run failed",
        f"After step {step}: {failure_message(record) or 'the record does not say why.'}",
        f"The run's log.jsonl has the details. Once the cause is fixed, {resume}",
        step,
    )


def non_finite_loss(record: Record) -> Finding | None:
    bad = _non_finite_scores(record)
    losses = {name: values for name, values in bad.items() if is_loss(name.partition(".")[2])}
    if not losses:
        return None
    step = min(min(values) for values in losses.values())
    split = next(iter(losses)).partition(".")[0]
    # Samples that cannot be scored spoil every pass of their split, and no other.
    if any(map(math.isfinite, history(record, f"{split}.loss").values())) or failure_message(
        record
    ):
        advice = f"The weights may have blown up. {stability_advice(record, step)}"
    else:
        advice = (
            f"Look for a missing or infinite value in the {split} samples, and check that the "
            "step gives a loss for them."
        )
    return Finding(
        "non_finite", "A held-out loss is not a finite number", _describe_steps(bad), advice, step
    )


def undefined_score(record: Record) -> Finding | None:
    bad = _non_finite_scores(record)
    if not bad:
        return None
    advice = (
        "A metric can be undefined on a pass, as auroc is with only one class, or r2 with only "
        "one value. Give that split more samples, or use another metric."
    )
    if (monitor := best_monitor(record)) in bad:
        advice += f" best.pt is chosen by {monitor}, so such a pass is never the best."
    step = min(min(values) for values in bad.values())
    return Finding(
        "undefined", "A score is not a finite number", _describe_steps(bad), advice, step
    )


def leak(record: Record) -> Finding | None:
    if not (leaks := list(describe_leaks(record))):
        return None
    return Finding(
        "leak",
        "The held-out scores may be too good",
        " ".join(leaks),
        "Train a new run in which copies, and samples with one id, share a split (split.group), "
        "and dated rows are split by time (split.time).",
    )


def _non_finite_scores(record: Record) -> dict[str, dict[int, float]]:
    """For each score, its values that are NaN or infinite, by step."""
    metrics = {key.partition(".")[2] for key in components(record, "metrics")}
    metrics |= {*builtin_names.DEFAULT_METRICS, *record.attributes.get("directions", ())}
    has_diverged = first_non_finite_row(record) is not None
    by_name = {}
    for name in scores(record):
        split, _, column = name.partition(".")
        # Training losses are checked batch by batch, and fp16 lets gradients overflow.
        if split == "train" and (has_diverged or is_loss(column) or column == "grad_norm"):
            continue
        values = history(record, name)
        bad = {step: value for step, value in values.items() if not math.isfinite(value)}
        # A column that a component publishes only now and then is NaN in the other passes.
        is_occasional = not (is_loss(column) or column in metrics or len(bad) == len(values))
        if bad := {
            step: value for step, value in bad.items() if not (is_occasional and math.isnan(value))
        }:
            by_name[name] = bad
    return by_name


def _describe_steps(bad: dict[str, dict[int, float]]) -> str:
    names: dict[str, list[str]] = {}
    for name, values in bad.items():
        where = f"{next(iter(values.values()))} at {join_steps(list(values))}"
        names.setdefault(where, []).append(name)
    return " ".join(
        f"{join_words(scores_there)} {'was' if len(scores_there) == 1 else 'were'} {where}."
        for where, scores_there in names.items()
    )
