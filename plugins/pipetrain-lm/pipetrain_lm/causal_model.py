"""A causal model from transformers, whole or with LoRA, as a module that gives plain scores."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipetrain import InputError, ModelMethods, RunView
from pipetrain_lm import hub
from pipetrain_lm.packing import known_packing, pack, to_device
from pipetrain_lm.preprocess import Tokens, tokens_of
from pipetrain_lm.token_embeddings import TrainableTokens, untrained_tokens
from pipetrain_lm.vocabularies import Pretrained

_DEFAULT_RANK = 8


class CausalModel(nn.Module, ModelMethods):
    """Gives scores for the next token at every position, or only at `positions` (-1 for none)."""

    def __init__(self, model: Any, tokens: Tokens, packs: bool) -> None:
        super().__init__()
        self.model, self.tokens, self.packs = model, tokens, packs
        # Under LoRA, a checkpoint then holds little more than the adapters.
        self.saves_frozen_weights = False
        self.rows: TrainableTokens | None = None

    def forward(
        self,
        input_ids: Tensor,
        lengths: Tensor | None = None,
        positions: Tensor | None = None,
        sizes: np.ndarray | None = None,
    ) -> Tensor:
        """`sizes` has each chat's length and number of `positions`, on the host."""
        if lengths is None or positions is None:
            with known_packing(False):
                return self.model(input_ids=input_ids, use_cache=False).logits  # type: ignore[no-any-return]
        if sizes is None:
            is_wanted = (positions >= 0).cpu().numpy()
        else:
            is_wanted = np.arange(positions.shape[1]) < sizes[:, 1:]
        chat_lengths = (lengths if sizes is None else sizes[:, 0]).tolist()
        if self.packs:
            # transformers keeps packed chats apart only if it has their position_ids, no
            # attention_mask and no cache.
            rows, position_ids, starts = pack(
                input_ids, chat_lengths, self.model.get_input_embeddings().weight.shape[1]
            )
            arguments = {"input_ids": rows, "position_ids": position_ids}
            is_packed = len(chat_lengths) > len(rows) or sum(chat_lengths) < rows.numel()
        else:
            # Padding comes last, where nothing before it can see it, so it needs no mask.
            arguments, is_packed = {"input_ids": input_ids[:, : max(chat_lengths)]}, False
            starts = torch.arange(len(chat_lengths), device=input_ids.device) * max(chat_lengths)
        slots = to_device(np.flatnonzero(is_wanted), input_ids.device)
        wanted = (starts[:, None] + positions).flatten().index_select(0, slots)

        def only_wanted(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0].flatten(0, 1).index_select(0, wanted)[None]

        # The head is a fifth of a small model's work, and most positions have no use for it.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(only_wanted), known_packing(is_packed):
            scores = self.model(**arguments, use_cache=False).logits[0]
        padded: Tensor = scores.new_zeros(positions.numel(), scores.shape[1])
        padded.index_copy_(0, slots, scores)
        return padded.view(*positions.shape, -1)

    def supports_packing(self) -> bool:
        """Whether packed chats cannot see each other. Some layers ignore `position_ids`."""
        size = self.tokens.vocabulary.size
        ids = torch.tensor([[5, 6, 7, 1, 2], [9, 4, 8, 1, 2]], device=self.model.device) % size
        position_ids = torch.tensor([[0, 1, 2, 0, 1]] * 2, device=self.model.device)
        with torch.no_grad():
            first, second = self.model(
                input_ids=ids, position_ids=position_ids, use_cache=False
            ).logits.float()
        before, after = ((first - second)[part].abs().max() for part in (slice(3), slice(3, None)))
        return bool(after <= 1e-4 * before)


def build(
    run: RunView,
    source: str,
    lora: Mapping[str, Any] | None,
    packs: bool,
    checkpointing: bool,
    dtype: str,
) -> CausalModel:
    tokens = tokens_of(run.data)
    if tokens.vocabulary.source != source and tokens.vocabulary.digest != Pretrained(source).digest:
        raise InputError(
            f'the data is in the tokens of "{tokens.vocabulary.source}", which this model does not '
            "know; remove the data's `tokenizer`"
        )
    model, loading_info = hub.load(
        "AutoModelForCausalLM",
        source,
        dtype=getattr(torch, dtype),
        use_kernels=False,  # On a GPU, True would download compiled code from the hub and run it.
        output_loading_info=True,
    )
    if missing := loading_info["missing_keys"]:
        raise InputError(f'"{source}" is not a whole causal model: it has no {min(missing)}')
    if tokens.context > (
        max_positions := getattr(model.config, "max_position_embeddings", tokens.context)
    ):
        key = "max_length" if tokens.is_chat else "context"
        raise InputError(
            f"this model takes {max_positions:,} tokens at most; lower the data's `{key}`"
        )
    vocabulary_size = model.get_input_embeddings().weight.shape[0]
    if beyond := [token for token in tokens.stops if token >= vocabulary_size]:
        raise InputError(
            f"the model does not have the stop token {tokens.vocabulary.decode(beyond[:1])}; "
            "give the data a `template` that uses one of its own"
        )
    if not _is_causal(model):
        raise InputError(f'"{source}" sees the tokens that it is to predict; choose a causal model')
    result = CausalModel(model, tokens, packs and tokens.is_chat)
    if result.packs and not result.supports_packing():
        result.packs = False
        run.log("In this model packed chats would see each other, so they are padded instead.")
    if checkpointing:
        # The method has two names, by the version of transformers.
        enable = getattr(
            model, "activation_checkpointing_enable", model.gradient_checkpointing_enable
        )
        enable({"use_reentrant": False})
    if lora is not None:
        to_learn = sorted({*tokens.new_stops, *untrained_tokens(model, tokens.control_tokens)})
        result.model = _with_adapters(model, lora)
        if to_learn and (rows := TrainableTokens(model, to_learn)).sides:
            result.rows = rows
    return result.train()


def _is_causal(model: Any) -> bool:
    """transformers also loads an encoder such as BERT as a causal model, with only a warning."""
    with torch.no_grad():
        first, second = model(
            input_ids=torch.tensor([[1, 2], [1, 3]]), use_cache=False
        ).logits.float()
    before, after = (first - second).abs().amax(1)
    return bool(before <= 1e-4 * after)


def _with_adapters(model: Any, lora: Mapping[str, Any]) -> Any:
    from peft import LoraConfig, get_peft_model

    rank = lora.get("rank", _DEFAULT_RANK)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=lora.get("alpha", 2 * rank),
        lora_dropout=lora.get("dropout", 0.0),
        target_modules=lora.get("targets", "all-linear"),
        # GPT-2 and similar models store their matrices transposed.
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
    )
    layers = {
        name.rpartition(".")[2] for name, layer in model.named_modules() if hasattr(layer, "weight")
    }
    # peft would accept the list if just one target matched.
    if unknown := [
        target for target in lora.get("targets", ()) if target.rpartition(".")[2] not in layers
    ]:
        known = ", ".join(sorted(layers))
        raise InputError(f'the model has no layer "{unknown[0]}", but {known}', option="lora")
    try:
        with warnings.catch_warnings():
            # The warning is about merging tied weights, which `save-pretrained` unties first.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            return get_peft_model(model, config)
    except ValueError as error:
        raise InputError(str(error)[:400], option="lora") from None
