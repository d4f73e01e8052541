"""torchmetrics' class metrics, taking logits as the losses do."""

import torch
from torch import Tensor
from torchmetrics import classification

from pipetrain.builtin.core.criteria import require_tensors
from pipetrain.builtin.core.tallies import class_numbers


class _FromLogits:
    """Always applies the softmax. torchmetrics guesses, batch by batch, whether one is needed."""

    def update(self, preds: Tensor, target: Tensor) -> None:
        require_tensors(preds, target)
        logits = preds.float().unsqueeze(1) if preds.ndim == 1 else preds.float()
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
            target = target.round().long() if target.is_floating_point() else target
        super().update(logits.softmax(1), class_numbers(logits, target))  # type: ignore[misc]


class F1(_FromLogits, classification.MulticlassF1Score):
    pass


class Precision(_FromLogits, classification.MulticlassPrecision):
    pass


class Recall(_FromLogits, classification.MulticlassRecall):
    pass


class AUROC(_FromLogits, classification.MulticlassAUROC):
    pass


class ConfusionMatrix(_FromLogits, classification.MulticlassConfusionMatrix):
    pass
