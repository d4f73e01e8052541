"""Finds the kind of each of a plan's losses, without building it."""

from typing import Any

from pipetrain.api.losses import LossInfo, LossKind
from pipetrain.pipeline.plan import Component, Plan
from pipetrain.pipeline.signature import is_torchs, unwrapped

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
    kinds = {name: _kind(_source(plan, loss)) for name, loss in plan.sections["losses"].items()}
    applied = getattr(_source(plan, plan.step), "applies_losses", False)
    return LossInfo(kinds, applied, plan.task.use)


def _source(plan: Plan, component: Component) -> Any:
    """The live object, or else the class or function that `use` names."""
    return unwrapped(plan.live.get(component.key, component.factory))


def _kind(loss: Any) -> LossKind:
    # The name of a user's own loss proves nothing, and nor does its base class.
    name = getattr(loss, "__name__", type(loss).__name__) if is_torchs(loss) else ""
    return getattr(loss, "loss_kind", _KIND_OF.get(name, "unknown"))
