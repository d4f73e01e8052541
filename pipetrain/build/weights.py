"""Loads a checkpoint's weights into built models."""

from collections.abc import Mapping
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.build.parts import RunParts
from pipetrain.checkpoints import frozen
from pipetrain.checkpoints.encoding import decode, map_state_dict
from pipetrain.torch_utils.modes import fit_buffers


def evaluation_weights(parts: RunParts, saved: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A whole state dict for each model that is both in the run and in the checkpoint."""
    return whole_weights(
        parts, saved, {**saved["models"], **saved.get("evaluation_models", {})}, source
    )


def whole_weights(
    parts: RunParts, saved: Mapping[str, Any], weights: Mapping[str, Any], source: str
) -> dict[str, Any]:
    digests, locate = saved.get("frozen_digests", {}), parts.plan.locate
    return {
        name: frozen.put_back(
            weights[name], digests.get(name, {}), model, f"{locate(f'models.{name}')}: {source}"
        )
        for name, model in parts.models.items()
        if name in weights
    }


def load_weights(
    parts: RunParts, weights: Mapping[str, Any], source: str, is_own: bool = True
) -> None:
    """Only the run's own weights may change the size of a buffer."""
    for name, model in parts.models.items():
        if name in weights:
            try:
                decoded = map_state_dict(weights[name], lambda _, item: decode(item, parts.device))
                if is_own:
                    fit_buffers(model, decoded, parts.device)
                model.load_state_dict(decoded)
            except RuntimeError as error:
                place = parts.plan.locate(f"models.{name}")
                raise InputError(
                    f"{place}: it does not fit the weights in {source}. {error}"
                ) from None
