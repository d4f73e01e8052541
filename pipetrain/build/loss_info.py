"""Finds the kind of each of a plan's losses, without building it."""

from dataclasses import replace
from typing import Any, get_args

from pipetrain.api.data import TaskKind
from pipetrain.api.losses import LossInfo, LossKind
from pipetrain.api.members import members_of
from pipetrain.api.protocols import FactoryMethods, LossMethods
from pipetrain.data.samples import Collator
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.pipeline.signature import is_from_torch, unwrapped

_TORCH_LOSSES: dict[LossKind, str] = {
    "classes": "CrossEntropyLoss NLLLoss cross_entropy nll_loss",
    "binary": "BCELoss BCEWithLogitsLoss MultiLabelSoftMarginLoss binary_cross_entropy "
    "binary_cross_entropy_with_logits multilabel_soft_margin_loss",
    "error": "MSELoss L1Loss HuberLoss SmoothL1Loss mse_loss l1_loss huber_loss smooth_l1_loss",
    "raw": "PoissonNLLLoss poisson_nll_loss",
}
_KIND_OF: dict[str, LossKind] = {
    name: kind for kind, names in _TORCH_LOSSES.items() for name in names.split()
}


def loss_info_of(plan: Plan) -> LossInfo:
    kinds = {name: _kind(_definition(plan, loss)) for name, loss in plan.sections["losses"].items()}
    applied = bool(members_of(_definition(plan, plan.step), FactoryMethods).applies_losses)
    metrics = [metric for metric in plan.sections["metrics"].values() if not metric.implicit]
    tasks = {members_of(metric.factory, FactoryMethods).task for metric in metrics}
    scored = frozenset(task for task in get_args(TaskKind) if task in tasks)
    return LossInfo(kinds, applied, plan.task.use, _ignore_index(plan), scored)


def loss_info_for_data(plan: Plan) -> LossInfo:
    """The losses say nothing about a source's target if the loader replaces that target."""
    loader, info = plan.loader, loss_info_of(plan)
    if loader.target is False or Collator(loader.input, loader.target, None, None).target_is_input:
        return LossInfo()
    return info if loader.adapter is None else replace(info, applied=False)


def _ignore_index(plan: Plan) -> int | None:
    labels = [
        part.options.get(
            "ignore_index", members_of(plan.live.get(part.key), LossMethods).ignore_index
        )
        for part in (plan.task, *plan.sections["losses"].values())
    ]
    # torch's default, -100, gives way to a label that was chosen.
    integers = [label for label in labels if isinstance(label, int)]
    return min(integers, key=lambda label: label == -100, default=None)


def _definition(plan: Plan, component: Component) -> Any:
    """The live object, or else the class or function that `use` names."""
    return unwrapped(plan.live.get(component.key, component.factory))


def _kind(loss: Any) -> LossKind:
    # The name of a user's own loss proves nothing, and nor does its base class.
    name = getattr(loss, "__name__", type(loss).__name__) if is_from_torch(loss) else ""
    return members_of(loss, FactoryMethods).loss_kind or _KIND_OF.get(name, "unknown")
