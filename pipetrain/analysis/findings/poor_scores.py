"""Findings about poor scores: near chance, at odds with the loss, or from a lagging EMA."""

import math

import numpy as np

from pipetrain.analysis.findings.advice import underfitting_advice, with_value
from pipetrain.analysis.findings.baselines import baselines, results_by_split
from pipetrain.analysis.findings.chance import Chance, chance_of, class_shares, task_of
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.formatting import number, pluralize
from pipetrain.analysis.run.audit import HELD_OUT
from pipetrain.analysis.run.loss import rows_with_loss, starting_loss, steps_for_mean
from pipetrain.analysis.run.options import components, components_using, first_loss, pipeline_tables
from pipetrain.analysis.run.scores import full_epochs
from pipetrain.api.reading import Rule, stored_version
from pipetrain.records import builtin_names
from pipetrain.records.record import Record, columns_of

# An unfinished run may be at chance for this many steps without a finding.
_EARLY_STEPS = 200


def mismatch(record: Record) -> Finding | None:
    chance = chance_of(record)
    for split, row in _latest_passes(record).items():
        if (
            chance
            and _is_at_chance(row, chance)
            and _loss_beats_chance(record, float(row["loss"]), chance)
        ):
            name, remark = chance.metric, str(chance)
        elif _loss_too_low_for_accuracy(record, row):
            name, remark = "accuracy", "so many mistakes would cost a higher loss"
        elif chance is None and _accuracy_is_stuck(record, row):
            name, remark = "accuracy", "the loss has fallen, but accuracy is where it began"
        else:
            continue
        return Finding(
            "mismatch",
            f"The loss is low, but the {name} is poor",
            f"{split}.loss is {number(row['loss'])} and {split}.{name} is {number(row[name])}; "
            f"{remark}.",
            "The loss and the metric may read the outputs or the targets differently. Check "
            "whether the model gives logits or probabilities, which axis holds the classes, and "
            "which labels are ignored.",
            int(row["step"]),
        )
    return None


def at_chance(record: Record) -> Finding | None:
    compared, steps = baselines(record), len(record.tables["train"])
    judged = results_by_split(compared)
    failed = [split for split, result in judged.items() if result == "no better"]
    if not failed or (record.attributes.get("status") != "finished" and steps < _EARLY_STEPS):
        return None
    poor = [next(baseline for baseline in compared if baseline.split == split) for split in failed]
    first, split = poor[0], failed[0]
    evidence = " ".join(
        f"{baseline.split}.{baseline.measure} is {number(baseline.score)}; "
        f"{baseline.answer} scores about {number(baseline.constant)}."
        for baseline in poor
    )
    epoch = _latest_passes(record).get("train")
    is_known = epoch is not None and first.measure in columns_of(epoch)
    trained = float(epoch[first.measure]) if epoch is not None and is_known else math.nan
    if "better" in judged.values():
        advice = (
            f"The other held-out split scores better. Look at how the {split} samples differ: "
            "their source, their dates or their labels."
        )
    elif 1 >= trained > (1 + first.constant) / 2:
        evidence += f" train.{first.measure} is {number(trained)}."
        advice = (
            f"The model does not generalise. Check that the {split} samples are labelled "
            "and prepared like the others, and that the inputs say something about the targets."
        )
    elif first.measure == "accuracy" and first.constant > 0.8:
        advice = (
            "With classes this uneven, accuracy says little: look at the metric auroc or f1. To "
            "have the rare classes predicted, set loader.balance, the loss's weight or "
            "task.threshold."
        )
    else:
        advice = underfitting_advice(record)
    title = "The model does little or no better than chance"
    return Finding("chance", title, evidence, advice, first.step)


def lagging_average(record: Record) -> Finding | None:
    train = rows_with_loss(record)
    if record.attributes.get("status") != "finished" or not len(train):
        return None
    steps = int(train["step"][-1])
    for key, ema in components_using(record, "schedules", builtin_names.EMA_SCHEDULE).items():
        # The average starts as a copy of the weights after step 1. A warm-up soon dilutes that.
        warms_up = ema.get("warmup", Rule.EMA_WARMUP.applies(stored_version(record.attributes)))
        share = 0.0 if warms_up else ema["decay"] ** (steps - 1)
        if share < 0.1:
            continue
        evidence = (
            f"After {pluralize(steps, 'step')}, {share:.0%} of the average is still the first "
            "step's weights. Validation, the test, `predict` and `export` all use the average."
        )
        passes = _latest_passes(record)
        if (split := next(iter(passes), "train")) != "train":
            recent = train["loss"][-max(len(train) // 10, steps_for_mean(train)) :].mean()
            if passes[split]["loss"] <= recent + 0.1 * abs(recent):
                continue
            evidence += (
                f" Its {split}.loss is {number(passes[split]['loss'])}, while the training loss is "
                f"down to {number(recent)}."
            )
        return Finding(
            "lagging_average",
            "The averaged weights lag far behind the trained ones",
            evidence,
            f"Set {key}.warmup = true, or lower {with_value(f'{key}.decay', ema['decay'])} to "
            f"{max(1 - 10 / steps, 0):.3g}.",
        )
    return None


def _latest_passes(record: Record) -> dict[str, np.void]:
    """The last pass of each split that has one, held-out splits first."""
    summaries = {split: record.tables[f"summary/{split}"] for split in HELD_OUT}
    summaries["train"] = full_epochs(record)
    return {split: passes[-1] for split, passes in summaries.items() if len(passes)}


def _is_at_chance(row: np.void, chance: Chance) -> bool:
    has_metric = chance.metric in columns_of(row)
    return has_metric and chance.is_matched_by(float(row[chance.metric]), int(row["size"]))


def _is_plain_cross_entropy(record: Record) -> bool:
    loss = first_loss(record)
    return loss.get(
        "use"
    ) in builtin_names.LOG_LOSSES and not builtin_names.CLASS_WEIGHT_OPTIONS & set(loss)


def _loss_beats_chance(record: Record, loss: float, chance: Chance) -> bool:
    """Whether a model that only guesses could not have this loss."""
    shares, train = class_shares(record), rows_with_loss(record)
    if task_of(record) not in builtin_names.CLASSIFICATION_TASKS or not shares:
        return False  # With rare pixels or labels, or small targets, a guess has a low loss too.
    entropy = -sum(share * math.log(share) for share in shares if share)
    if _is_plain_cross_entropy(record):
        return loss < entropy / 2
    # Another loss has a scale of its own, and a guess makes it low if one class dominates.
    return max(shares) < 0.8 and len(train) > 0 and loss < min(starting_loss(train), entropy) / 3


def _loss_too_low_for_accuracy(record: Record, row: np.void) -> bool:
    """Each mistake gives the true class a probability under 0.5, and so costs ln 2 or more."""
    default = builtin_names.DEFAULT_METRICS["accuracy"]
    metric = components(record, "metrics").get("metrics.accuracy", default)
    if (
        "accuracy" not in columns_of(row)
        or not _is_plain_cross_entropy(record)
        or metric["use"] != default["use"]
        or pipeline_tables(record).get("task", {}).get("threshold", 0.5) != 0.5
    ):
        return False
    wrong = 1 - float(row["accuracy"])
    return wrong > 0.05 and float(row["loss"]) < wrong * math.log(2) / 2


def _accuracy_is_stuck(record: Record, row: np.void) -> bool:
    """Where the chance level is unknown, the untrained model's accuracy takes its place."""
    train = rows_with_loss(record)
    if not len(train) or "accuracy" not in set(columns_of(train)) & set(columns_of(row)):
        return False
    untrained = train["accuracy"][: steps_for_mean(train)].mean()
    has_fallen = 0 <= row["loss"] < starting_loss(train) / 4
    return bool(has_fallen and row["accuracy"] <= min(untrained * 1.1, 0.6))
