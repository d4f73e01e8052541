"""Frozen weights that a model's factory gives anew, so that checkpoints hold only their digests."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from pipetrain.api.errors import InputError
from pipetrain.api.members import members_of
from pipetrain.api.protocols import ModelMethods
from pipetrain.checkpoints.copies import is_plain

Digests = Mapping[str, str]

_WORDS = {1: torch.uint8, 2: torch.int16}
_WORDS_AT_ONCE = 2**21
_on_gpus: dict[tuple[int, ...], str] = {}
"""The digests of weights as they were built, by their checksums."""


def digests_as_built(model: nn.Module) -> Digests:
    """Of the parameters that its checkpoints may leave out, by their keys in its state dict."""
    if members_of(model, ModelMethods).saves_frozen_weights in (None, True):
        return {}
    return {
        key: _digest(each, is_as_built=True)
        for key, each in model.state_dict(keep_vars=True).items()
        if type(each) is nn.Parameter and not each.requires_grad and is_plain(each.detach())
    }


def left_out(weights: Any, as_built: Digests) -> Any:
    """A state dict without the weights that are still as built. One that has changed stays."""
    kept = copy.copy(weights)
    for key, digest in as_built.items():
        if key in kept and _digest(kept[key]) == digest:
            del kept[key]
    return kept


def put_back(weights: Any, digests: Digests, model: nn.Module, source: str) -> Any:
    """A whole state dict, with the model's own weights for those that were left out."""
    whole, own = copy.copy(weights), model.state_dict() if digests else {}
    missing = [key for key in digests if key not in weights]
    if changed := [key for key in missing if key not in own or _digest(own[key]) != digests[key]]:
        more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
        raise InputError(
            f"{source} leaves out frozen weights, and the model is now built with other values for "
            f"{changed[0]}{more}. Build it from the same pretrained weights, seed and float type "
            "as when it was trained"
        )
    whole.update({key: own[key] for key in missing})
    return whole


def _digest(tensor: Tensor, is_as_built: bool = False) -> str:
    """It is made on the host, so a weight on a GPU is fetched only if its checksum is new."""
    checksum = _checksum(tensor) if tensor.is_cuda else None
    if checksum in _on_gpus:
        return _on_gpus[checksum]
    content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    digest = xxhash.xxh3_128_hexdigest(content.data)
    if checksum and is_as_built:
        _on_gpus[checksum] = digest
    return digest


def _checksum(tensor: Tensor) -> tuple[int, ...]:
    """Its bits times random factors, added up on its device. In parts, to need little memory."""
    words = tensor.detach().flatten().contiguous().view(_WORDS.get(tensor.itemsize, torch.int32))
    parts, generator = words.split(_WORDS_AT_ONCE), torch.Generator(words.device).manual_seed(0)
    factors = torch.randint(2**63 - 1, parts[0].shape, generator=generator, device=words.device)
    sums = torch.stack([(part * factors[: len(part)]).sum() for part in parts])
    return tensor.itemsize, tensor.numel(), *sums.tolist()  # Or all zeros would look alike.
