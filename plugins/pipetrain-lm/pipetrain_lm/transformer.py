"""A small decoder-only transformer, after the lessons of the modded-nanogpt speed runs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipetrain_lm.preprocess import Tokens

_ROTARY_BASE = 10_000


class GPT(nn.Module):
    """Gives scores for the next token at every position, or only at `positions`."""

    def __init__(self, tokens: Tokens, layers: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self._head_width = tokens, width // heads
        self.embedding = nn.Embedding(tokens.vocabulary.size, width)
        self.blocks = nn.ModuleList(_Block(width, heads, dropout) for _ in range(layers))
        self.head = nn.Linear(width, tokens.vocabulary.size, bias=False)
        # The embedding is normalised, so a small scale only makes it learn as fast as the rest.
        nn.init.normal_(self.embedding.weight, std=0.1)
        nn.init.zeros_(self.head.weight)

    def forward(
        self, input_ids: Tensor, lengths: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Padding comes last, where nothing before it can see it, so `lengths` are not needed."""
        hidden = _normalized(self.embedding(input_ids))
        rotation = _rotation(input_ids.shape[1], self._head_width, input_ids.device)
        for block in self.blocks:
            hidden = block(hidden, rotation)
        if positions is not None:
            hidden = hidden.take_along_dim(positions.clamp(min=0)[..., None], dim=1)
        scores: Tensor = self.head(_normalized(hidden))
        return scores


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self._heads, self.dropout = heads, nn.Dropout(dropout)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.shrink = nn.Linear(4 * width, width, bias=False)
        # Each block starts by passing its input on.
        nn.init.zeros_(self.mix.weight)
        nn.init.zeros_(self.shrink.weight)

    def forward(self, hidden: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        normalized = _normalized(hidden)
        queries, keys, values = (
            layer(normalized).unflatten(2, (self._heads, -1))
            for layer in (self.query, self.key, self.value)
        )
        queries, keys = (
            _rotated(_normalized(tensor), *rotation).type_as(values) for tensor in (queries, keys)
        )
        queries, keys, values = (tensor.transpose(1, 2) for tensor in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        active = self.expand(_normalized(hidden)).relu_()
        return hidden + self.dropout(self.shrink(active * active))  # type: ignore[no-any-return]


def _normalized(values: Tensor) -> Tensor:
    # On a CPU this is one fused operation, where the RMS norm is several.
    return functional.layer_norm(values, values.shape[-1:])


def _rotation(length: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The cosines and sines that turn each pair of a head's halves, laid out for `_rotated`."""
    rates = _ROTARY_BASE ** (torch.arange(0, width, 2, device=device) / -width)
    angles = torch.arange(length, device=device)[:, None, None] * rates
    return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=2)


def _rotated(values: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    return torch.addcmul(values * cosines, values.roll(values.shape[-1] // 2, -1), sines)
