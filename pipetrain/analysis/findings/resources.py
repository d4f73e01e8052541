"""Findings about a run's use of time, memory and cores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipetrain.analysis.findings.advice import with_setting, with_value
from pipetrain.analysis.findings.finding import Finding
from pipetrain.analysis.formatting import duration, join_steps, join_words, memory, pluralize
from pipetrain.analysis.run.options import components, components_using, setting
from pipetrain.analysis.run.timing import time_spent, unprofiled_steps
from pipetrain.analysis.run.weights import best_monitor
from pipetrain.api.protocols import Rows
from pipetrain.records import builtin_names, cpu_contention
from pipetrain.records.record import Record, columns_of

# Less than this is not worth anyone's attention, whatever share of the run it is.
_NOTABLE_WAIT_SECONDS, _NOTABLE_OVERHEAD_SECONDS = 1.0, 5.0
_STALL_SECONDS, _STALL_FACTOR = 0.5, 20
_WARM_UP_STEPS = 3
_STRAGGLER_SHARE = 0.15
# In a quicker step, the casts to bf16 cost as much as they save.
_HEAVY_STEP_SECONDS = 0.015
_NOTABLE_COMPUTE_SECONDS = 60

_NOTABLE_MIB = 50
_MEMORIES = {
    "process_heap_mib": "The process's memory",
    "workers_heap_mib": "The loader workers' memory",
    "gpu_memory_mib": "GPU memory",
}


def slow_data(record: Record) -> Finding | None:
    train = unprofiled_steps(record)
    waits, batches = train["t_data"], train["t_batch"]
    # The longest wait is left out, since one long wait is a start-up or a stall.
    waiting, total = waits.sum() - waits.max(), batches.sum() - waits.max()
    if not waiting > max(_NOTABLE_WAIT_SECONDS, total / 2):
        return None
    return Finding(
        "slow_data",
        "Training mostly waits for data",
        f"Waiting took {duration(waits.sum())} of the {duration(batches.sum())} spent on training "
        f"batches ({waits.sum() / batches.sum():.0%}), or {duration(waits.mean())} a batch.",
        _loading_advice(record),
    )


def straggler(record: Record) -> Finding | None:
    train = unprofiled_steps(record)
    # A run may have been resumed with another number of processes, so take the latest.
    ranks = range(record.attributes.get("processes", 1))
    if len(ranks) < 2 or f"t_rank{ranks[-1]}" not in columns_of(train):
        return None
    rank_times = np.stack([train[f"t_rank{rank}"] for rank in ranks])
    shared = ~np.isnan(rank_times).any(axis=0)
    if not shared.any():
        return None
    typical = np.median(rank_times[:, shared], axis=1)
    slowest = int(typical.argmax())
    others = np.median(np.delete(typical, slowest))
    lost = (typical[slowest] - others) * shared.sum()
    if not lost > max(_NOTABLE_WAIT_SECONDS, _STRAGGLER_SHARE * train["t_batch"][shared].sum()):
        return None
    return Finding(
        "straggler",
        f"Process {slowest} holds the others up",
        f"Its loading and forward pass take {duration(typical[slowest])} a step, and the others' "
        f"{duration(others)}. That has cost about {duration(lost)}.",
        "Look for other work on its machine or GPU, or for a slower disk.",
    )


def slow_validation(record: Record) -> Finding | None:
    count = len(record.tables["summary/valid"])
    share = _describe_large_share(record, "valid", 0.4)
    if share is None or count < 2:
        return None
    return Finding(
        "slow_validation",
        "Validation takes much of the time",
        f"{pluralize(count, 'evaluation')} took {share}.",
        f"Lengthen {with_setting(record, 'run.validate_every')}, or validate on fewer samples.",
    )


def slow_saving(record: Record) -> Finding | None:
    events = record.events_of("checkpoint")
    saves = [event for event in events if not {"copy_of", "link_to"} & event["detail"].keys()]
    share = _describe_large_share(record, "save", 0.3)
    if share is None or len(saves) < 3:
        return None
    return Finding(
        "slow_saving",
        "Saving takes much of the time",
        f"{pluralize(len(saves), 'checkpoint')} took {share}.",
        f"{_background_advice(record)}{_save_frequency_advice(record, saves)}A faster disk for the "
        "run's folder would help.",
    )


def stalls(record: Record) -> Finding | None:
    train = unprofiled_steps(record)
    slow = train[train["t_batch"] > _STALL_SECONDS]
    if not len(slow):
        return None
    usual = float(np.median(train["t_batch"]))
    slow = slow[slow["t_batch"] > _STALL_FACTOR * usual]
    slow = slow[~np.isin(slow["step"], _warm_up_steps(record))]
    # Each epoch may have to start its workers, so its first batch is compared with the others'.
    first_batches = train["t_batch"][train["batch"] == 1]
    if len(first_batches):
        slow = slow[(slow["batch"] != 1) | (slow["t_batch"] > 3 * np.median(first_batches))]
    if not len(slow):
        return None
    worst = slow[slow["t_batch"].argmax()]
    was_waiting = worst["t_data"] > worst["t_batch"] / 2
    evidence = (
        f"Step {worst['step']} took {duration(worst['t_batch'])}, mostly "
        f"{'waiting for data' if was_waiting else 'computing'}; {duration(usual)} is usual."
    )
    if len(slow) > 1:
        total = duration(slow["t_batch"].sum())
        evidence += f" The stalls, {total} in all, are at {join_steps(slow['step'].tolist())}."
    if was_waiting:
        workers = with_setting(record, "loader.workers")
        advice = (
            f"Look for a slow disk or network, or a huge sample. More {workers} hide short waits."
        )
    else:
        advice = "Look for other jobs on the machine, or swapping."
        if setting(record, "run.compile"):
            advice += " With run.compile, each new shape compiles again."
    title = f"Training had {pluralize(len(slow), 'stall')}"
    return Finding("stall", title, evidence, advice, int(worst["step"]))


def growing_memory(record: Record) -> Finding | None:
    attempt = _latest_attempt(record)
    for column, name in _MEMORIES.items():
        if column not in columns_of(attempt):
            continue
        samples = attempt[attempt[column] > 0]  # Workers end before the last sample.
        samples = samples[len(samples) // 4 :]  # Caches and allocators fill up first.
        if len(samples) < 6:
            continue
        # A leak raises the minimum of every quarter. A single rise or a passing peak does not.
        floors = np.array([part.min() for part in np.array_split(samples[column], 4)])
        growth = floors[-1] - floors[0]
        if growth > max(_NOTABLE_MIB, floors[0] / 20) and np.diff(floors).min() > growth / 10:
            first, last = samples[0], samples[-1]
            return Finding(
                "growing_memory",
                f"{name} keeps growing",
                f"It went steadily from {memory(first[column])} at step {first['step']} to "
                f"{memory(last[column])} at step {last['step']}.",
                "Look for a list or cache that grows with each batch, above all one that keeps "
                "tensors without detach().",
                int(first["step"]),
            )
    return None


def contention(record: Record) -> Finding | None:
    samples, threads = record.tables["system"], record.attributes.get("threads", 1)
    if (evidence := cpu_contention.contention(samples, threads)) is None:
        return None
    remedy = cpu_contention.remedy(samples, threads)
    return Finding("contention", "The run had too few CPU cores", evidence, remedy)


def full_precision(record: Record) -> Finding | None:
    if not record.attributes.get("suits_bf16") or setting(record, "run.precision") != "fp32":
        return None
    train = record.tables["train"]
    computing = train["t_batch"] - train["t_data"]
    usual = float(np.median(computing))
    if usual < _HEAVY_STEP_SECONDS or computing.sum() < _NOTABLE_COMPUTE_SECONDS:
        return None
    return Finding(
        "full_precision",
        "bf16 would probably be faster",
        f"Computing in float32 took {duration(usual)} a step and {duration(computing.sum())} in "
        "all, on a device that has instructions for bf16.",
        "Try --set run.precision=bf16, and compare the scores, since outputs then keep only about "
        "three digits.",
    )


def _loading_advice(record: Record) -> str:
    system = record.tables["system"]
    remedies = ["Do costly preprocessing once, beforehand"]
    # More workers are no help once every core is busy.
    if (
        "machine_cpu_percent" in columns_of(system)
        and np.median(system["machine_cpu_percent"]) > 90
    ):
        remedies.append("use a machine with more cores, since these were all busy")
    else:
        remedies.append(f"raise {with_setting(record, 'loader.workers')}")
    if setting(record, "loader.augment"):
        remedies.append("lighten loader.augment")
    return f"{join_words(remedies, 'or')}."


def _background_advice(record: Record) -> str:
    savers = components_using(record, "savers", builtin_names.CHECKPOINT_SAVER)
    off = [f"{key}.background" for key, saver in savers.items() if saver.get("background") is False]
    return f"Set {join_words(off)} = true, so that training does not wait. " if off else ""


def _save_frequency_advice(record: Record, saves: Sequence[Mapping[str, Any]]) -> str:
    """Sentences about whatever caused most of the saves."""
    reasons = Counter(save["detail"].get("reason") for save in saves)
    reason, savers = reasons.most_common(1)[0][0], components(record, "savers")
    default = next(iter(components_using(record, "savers", builtin_names.CHECKPOINT_SAVER)), None)
    if reason == "summary" and default and (metric := best_monitor(record)):
        fewer = f"Lengthen {with_setting(record, 'run.validate_every')}, or keep"
        return (
            f"Most came from a new best {metric}. "
            f"{fewer if metric.startswith('valid.') else 'Keep'} no best with "
            f"{default}.monitor = []. "
        )
    intervals = [
        with_value(f"{key}.every", saver["every"])
        for key, saver in savers.items()
        if saver.get("every", "never") != "never"
    ]
    return f"Lengthen {join_words(intervals, 'or')}. " if reason == "interval" and intervals else ""


def _describe_large_share(record: Record, activity: str, min_share: float) -> str | None:
    spent = time_spent(record)
    seconds, total = spent[activity], sum(spent.values())
    if seconds <= max(_NOTABLE_OVERHEAD_SECONDS, min_share * total):
        return None
    return f"{duration(seconds)} of the run's {duration(total)} ({seconds / total:.0%})"


def _warm_up_steps(record: Record) -> list[int]:
    """Where kernels get compiled or tuned: an attempt's first steps, and its first short batch."""
    train = record.tables["train"]
    short = train["step"][train["size"] != train["size"][0]]
    steps = []
    for start in [0, *(event["step"] for event in record.events_of("resume"))]:
        steps += [*range(start + 1, start + 1 + _WARM_UP_STEPS), *short[short > start][:1]]
    return steps


def _latest_attempt(record: Record) -> Rows:
    """The system samples since the last resume, which began a new process."""
    samples = record.tables["system"]
    went_back = np.flatnonzero(np.diff(samples["step"]) < 0)
    samples = samples[went_back[-1] + 1 :] if len(went_back) else samples
    resumes = [event["time"] for event in record.events_of("resume")]
    return samples[samples["time"] > resumes[-1]] if resumes else samples
