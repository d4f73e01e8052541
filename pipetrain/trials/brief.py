"""A plan cut down to a few steps over a few samples, for `verify` and `--dry-run`."""

from collections.abc import Mapping
from dataclasses import replace

from pipetrain.api.span import Span
from pipetrain.pipeline.plan import Component, Plan


def briefly(
    plan: Plan, steps: int, epoch_batches: int, **sections: Mapping[str, Component]
) -> Plan:
    """Epochs end in a short batch, and validation comes both inside one and at the end."""
    size = plan.loader.batch_size
    spans = Span(f"{steps} steps"), Span(f"{max(1, steps // 3)} steps")
    return replace(
        plan,
        run=replace(plan.run, length=spans[0], validate_every=spans[1]),
        sections={**plan.sections, **sections},
        trial_samples=epoch_batches * size - (size // 2 if size > 3 else 0),
    )
