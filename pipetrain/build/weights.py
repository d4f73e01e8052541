"""Loads a checkpoint's weights into built models."""

from collections.abc import Mapping
from typing import Any

from pipetrain.api.errors import InputError
from pipetrain.build.parts import RunParts
from pipetrain.checkpoints import frozen
from pipetrain.checkpoints.encoding import decode, map_state_dict
from pipetrain.torch_utils.modes import fit_buffers


def evaluation_weights(parts: RunParts, saved: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A complete state dict, averaged if it has an average, for each model in the checkpoint."""
    return complete_weights(
        parts, saved, {**saved["models"], **saved.get("evaluation_models", {})}, source
    )


def complete_weights(
    parts: RunParts, saved: Mapping[str, Any], weights: Mapping[str, Any], source: str
) -> dict[str, Any]:
    """Adds the frozen weights that the checkpoint left out."""
    digests, locate = saved.get("frozen_digests", {}), parts.plan.locate
    return {
        name: frozen.with_frozen(
            weights[name], digests.get(name, {}), model, f"{locate(f'models.{name}')}: {source}"
        )
        for name, model in parts.models.items()
        if name in weights
    }


def load_weights(
    parts: RunParts, weights: Mapping[str, Any], source: str, resizes_buffers: bool = True
) -> None:
    """A warm start passes `resizes_buffers=False`, so another run's sizes are an error."""
    for name, model in parts.models.items():
        if name in weights:
            try:
                decoded = map_state_dict(weights[name], lambda _, item: decode(item, parts.device))
                if resizes_buffers:
                    fit_buffers(model, decoded, parts.device)
                model.load_state_dict(decoded)
            except RuntimeError as error:
                place = parts.plan.locate(f"models.{name}")
                raise InputError(
                    f"{place}: it does not fit the weights in {source}. {error}"
                ) from None
