"""The preprocessors of images whose targets are numbers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipetrain import Batch
from pipetrain.builtin.vision.data.photos import PhotoPreprocess
from pipetrain.toolkit import check_target_scale


class RegressionPhotoPreprocess(PhotoPreprocess):
    """Also standardises the targets, unless the loss needs them as they are."""

    standardizes = True
    _target: Tensor = torch.tensor([0.0, 1.0])
    """The targets' mean and standard deviation."""

    def fit(self, batches: Iterable[Batch]) -> None:
        targets: list[Tensor] = []

        def collect(batch: Batch) -> Batch:
            targets.append(batch.target.double())
            return batch

        collected = map(collect, batches)
        super().fit(collected)
        for _ in collected:  # The images' statistics may have stopped before the last batch.
            pass
        std, mean = torch.std_mean(torch.cat(targets), dim=0, correction=0)
        if not self.standardizes:
            std, mean = torch.ones_like(std), torch.zeros_like(mean)
        self._target = torch.stack([mean, std.where(std > 0, 1)]).float()

    def inherit(self, state: Mapping[str, Any]) -> list[str]:
        parent = torch.tensor(state.get("target", []))
        if parent.shape == self._target.shape and self.standardizes and _is_standardized(parent):
            self._target = parent
        return super().inherit(state)

    def __call__(self, batch: Batch) -> Batch:
        batch = super().__call__(batch)
        if batch.target is None:
            return batch
        mean, std = self._moments_on(batch.target)
        return batch._replace(target=(batch.target - mean) / std)

    def restore(self, output: Tensor) -> Tensor:
        mean, std = self._moments_on(output)
        return torch.addcmul(mean, output, std)

    def _moments_on(self, values: Tensor) -> Tensor:
        return self._target.to(values.device, non_blocking=values.is_cuda)

    def recipe(self) -> dict[str, Any]:
        mean, std = self._target.tolist()
        how = "The answer in the target's units is output * std + mean."
        return super().recipe() | {"output": {"mean": mean, "std": std, "how": how}}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"target": self._target.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._target = torch.tensor(state["target"])
        check_target_scale(_is_standardized(self._target), self.standardizes)


class RegressionImagePreprocess(RegressionPhotoPreprocess):
    """The same for `vision.folder`, whose images are cropped about their centres."""

    stretch = False


def _is_standardized(moments: Tensor) -> bool:
    return bool((moments[0] != 0).any() or (moments[1] != 1).any())
