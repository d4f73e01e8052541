"""Advice that several findings share. It quotes the run's own settings."""

from typing import Any

import numpy as np

from pipetrain.analysis.formatting import join_words, number
from pipetrain.analysis.run.loss import blocks, rows_with_loss, starting_loss, steps_for_mean
from pipetrain.analysis.run.options import components, components_using, option_text, setting
from pipetrain.records import builtin_names
from pipetrain.records.record import Record
from pipetrain.records.weights import run_weights


def with_value(key: str, value: Any) -> str:
    """An option's key with its value, as in "loader.workers (now 2)"."""
    return key if value is None else f"{key} (now {option_text(value)})"


def with_setting(record: Record, key: str) -> str:
    return with_value(key, setting(record, key))


def describe_lr(record: Record) -> str:
    """The key and value of the first optimizer's learning rate, which is the record's `lr`."""
    key, optimizer = next(iter(components(record, "optimizers").items()), ("", {}))
    return with_value(f"{key}.lr", optimizer["lr"]) if "lr" in optimizer else "the learning rate"


def stability_advice(record: Record, step: int) -> str:
    """What to change, when training became unstable at about this step."""
    train = record.tables["train"]
    rates = train["lr"][: step + 1 + len(train) // 10]
    warms_up = components_using(record, "schedules", *builtin_names.WARMUP_SCHEDULES)
    if not warms_up and len(rates) and rates.max() > 2 * rates[0] > 0:
        return (
            f"The learning rate had been raised from {number(rates[0])} to {number(rates.max())} "
            f"by step {train['step'][rates.argmax()]}; keep it lower."
        )
    remedies = [f"Lower {describe_lr(record)}"]
    if not warms_up and step < len(train) / 2:
        remedies.append("add a warmup schedule")
    clips = setting(record, "run.clip_norm") is not None
    remedies.append(f"{'lower' if clips else 'set'} {with_setting(record, 'run.clip_norm')}")
    if setting(record, "run.precision") == "fp16":
        remedies.append('set run.precision to "bf16"')
    return f"{join_words(remedies, 'or')}."


def underfitting_advice(record: Record) -> str:
    """What to change, when the model learns too little."""
    train = rows_with_loss(record)
    if not len(train):
        return "Check that the step gives a loss."
    rates, start = train["lr"], starting_loss(train)
    usual = float(np.median(rates[len(rates) // 4 :]))
    means = blocks(train["loss"], 4 * steps_for_mean(train)).mean(axis=1)
    if len(means) and means.max() > start + abs(start):
        return (
            f"The loss rose as high as {number(means.max())} on the way, so the steps are too "
            f"large. {stability_advice(record, int(means.argmax()) * 4 * steps_for_mean(train))}"
        )
    if usual < rates.max() / 20:
        return (
            f"A schedule held the learning rate at {number(usual)} or less for much of the run, "
            f"down from {number(rates.max())}; decay it later."
        )
    is_adaptive = components_using(record, "optimizers", *builtin_names.ADAPTIVE_OPTIMIZERS)
    if rates.max() >= (0.05 if is_adaptive else 1):
        direction = "lower"
    else:
        direction = "higher" if rates.max() <= 1e-5 else "higher or lower"
    frozen = "".join(
        f" {key} freezes part of the model."
        for key in components_using(record, "schedules", builtin_names.FREEZE_SCHEDULE)
    )
    return (
        f"Make {describe_lr(record)} ten times {direction}, or try a larger model or a longer "
        f"run, and check that the inputs say something about the targets.{frozen}"
    )


def overfitting_advice(record: Record) -> str:
    """Remedies for overfitting, with the values of those that are in use."""
    remedies = ["more data"]
    for section, option in (("optimizers", "weight_decay"), ("models", "dropout")):
        for key, table in components(record, section).items():
            if option in table:
                remedies.append(f"a higher {with_value(f'{key}.{option}', table[option])}")
    input_shape = record.attributes.get("data", {}).get("input_shape") or ()
    if len(input_shape) == builtin_names.AUGMENTED_INPUT_NDIM:
        remedies.append(
            f"{'a stronger ' if setting(record, 'loader.augment') else ''}loader.augment"
        )
    stops = components_using(record, "schedules", builtin_names.EARLY_STOP_SCHEDULE)
    ending = "" if stops else " An early_stop schedule would end the run sooner."
    return f"To overfit less, try {join_words(remedies, 'or')}.{ending}"


def best_weights_note(record: Record) -> str:
    """A sentence and a space, if the run's best weights are earlier than its last."""
    weights = run_weights(record)
    if not weights.is_best or weights.step >= len(record.tables["train"]):
        return ""
    chooser = weights.monitor or "its saver"
    return f"The run's weights are those of step {weights.step}, the best by {chooser}. "
