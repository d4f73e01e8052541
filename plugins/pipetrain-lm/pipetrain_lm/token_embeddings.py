"""Trains a few tokens' embeddings, which LoRA leaves frozen.

A base model's spare tokens have rows that are all but equal. No adapter further down can then make
one of them likelier than the others, and a model whose stop token is among them never stops.

peft's `trainable_token_indices` is the saved form. In training it would copy both matrices, take
their whole gradients and wait for the GPU, in every step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# SmolLM2's stop token has a cosine of 0.9999 with a spare token before tuning, and 0.99 after.
_MAX_COSINE = 0.999
_ROWS_PER_BLOCK = 8192


def untrained_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """The `tokens` whose row in the head is zero, or nearly that of another token."""
    head = model.get_output_embeddings().weight.detach()
    tokens = [token for token in tokens if token < len(head)]
    if not tokens:
        return []
    rows = functional.normalize(head[tokens].float())
    parts = head.split(_ROWS_PER_BLOCK)
    similar = sum(
        (functional.normalize(part.float()) @ rows.T > _MAX_COSINE).sum(0) for part in parts
    )
    # A row is like itself, unless it is zero.
    counts = torch.as_tensor(similar).tolist()
    return [token for token, count in zip(tokens, counts, strict=True) if count != 1]


def has_adapter(layer: nn.Module) -> bool:
    return hasattr(layer, "get_base_layer")


class TrainableTokens(nn.Module):
    """Adds a trained vector to each token's row in the embedding, "input", and the head, "output".

    A layer with a LoRA adapter is skipped, since peft cannot save both for one layer.
    """

    ids: Tensor

    def __init__(self, model: Any, tokens: Sequence[int]) -> None:
        super().__init__()
        embedding, head = layers_of(model).values()
        self.tokens = list(tokens)
        self.register_buffer("ids", torch.tensor(tokens), persistent=False)
        is_shared = embedding.weight is head.weight
        self.is_tied = is_shared and not has_adapter(embedding)
        self.sides, self.hooks = nn.ModuleDict(), []
        if not has_adapter(embedding) and not (is_shared and has_adapter(head)):
            self.sides["input"] = self._zeros(embedding)
            self.hooks.append(embedding.register_forward_hook(self._embed))
        if not has_adapter(head):
            if not self.is_tied:
                self.sides["output"] = self._zeros(head)
            self.hooks.append(head.register_forward_hook(self._score))
        self.register_load_state_dict_pre_hook(_keep_new_rows)  # type: ignore[no-untyped-call]

    def change(self, side: str) -> Tensor:
        rows: Any = self.sides[side]
        return torch.stack([rows[str(token)] for token in self.tokens])

    def _zeros(self, layer: Any) -> nn.ParameterDict:
        width = layer.weight.shape[1]
        return nn.ParameterDict(
            [(str(token), nn.Parameter(torch.zeros(width))) for token in self.tokens]
        )

    def _embed(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = self.change("input")
        added = (inputs[0][..., None] == self.ids).to(rows.dtype) @ rows
        scale = getattr(layer, "embed_scale", 1)  # Gemma's embedding scales its rows.
        return output + (added * scale).to(output.dtype)

    def _score(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        rows = self.change("input" if self.is_tied else "output")
        added = functional.linear(inputs[0].to(rows.dtype), rows)
        return output.index_add(-1, self.ids, added.to(output.dtype))


def layers_of(model: Any) -> dict[str, Any]:
    return {"input": model.get_input_embeddings(), "output": model.get_output_embeddings()}


def _keep_new_rows(rows: TrainableTokens, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The parent of a warm start may not have had these tokens."""
    for name, row in rows.named_parameters():
        state.setdefault(prefix + name, row.detach())
