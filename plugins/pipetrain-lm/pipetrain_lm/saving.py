"""Writes a tuned model for transformers or peft, and checks what they load from it."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pipetrain import RunFailed
from pipetrain_lm import hub
from pipetrain_lm.causal_model import CausalModel
from pipetrain_lm.token_embeddings import TrainableTokens, has_adapter, layers_of

# Merged weights add in another order. In bfloat16, peft and transformers round some constants too.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}


def save(trained: CausalModel, folder: Path, merged: bool) -> float:
    """Gives the largest error of a reloaded logit, relative to the largest. Destroys `trained`."""
    tokens, model, rows = trained.tokens, trained.model, trained.rows
    dtype, has_adapters = model.dtype, hasattr(model, "merge_and_unload")
    text = tokens.vocabulary.encode(f"{tokens.first_prompt:.200} Two and two make 4.").tolist()
    example = torch.tensor(
        [[*text[:24], *tokens.stops, *(rows.tokens if rows else ()), *text[-4:]]]
    )
    example = example[:, : tokens.context]
    expected = _logits(model, example)
    if rows:
        for hook in rows.hooks:
            hook.remove()
    generation_config = model.generation_config
    known = generation_config.eos_token_id
    known = [known] if isinstance(known, int) else known or []
    generation_config.eos_token_id = list(dict.fromkeys([*known, *tokens.stops])) or None
    if tokens.template is not None:
        tokens.tokenizer.chat_template = tokens.template
    is_adapter = has_adapters and not merged
    with hub.without_progress_bars(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|peft_config)")
        if is_adapter:
            adapter = model if rows is None else _with_trainable_tokens(model, rows)
            adapter.save_pretrained(folder, save_embedding_layers=False)
            generation_config.save_pretrained(folder)
        else:
            (_merged(model, rows) if has_adapters else model).save_pretrained(folder)
        tokens.tokenizer.save_pretrained(folder)
        # The check loads the folder as a user would, and two copies of a model may not fit.
        model.to("meta")
        reloaded = _logits(_loaded(folder, is_adapter, dtype), example)
    difference = float((reloaded - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    if not difference <= _TOLERANCES[dtype]:
        raise RunFailed(
            f"the {'merged' if merged else 'saved'} model differs from the trained one by "
            f"{difference:.3g} of its largest logit, so it was not written"
        )
    return difference


def _logits(model: Any, example: Tensor) -> Tensor:
    """In float32, since bfloat16's own rounding would hide a short tuning."""
    rounded = [
        (module, name)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype == torch.bfloat16 and not isinstance(module, nn.ParameterDict)
    ]
    # Each weight is converted only while it is used, which needs no second copy of the model.
    for module, name in rounded:
        parametrize.register_parametrization(module, name, _ToFloat32(), unsafe=True)
    with torch.no_grad():
        logits: Tensor = model(input_ids=example, use_cache=False).logits
    for module, name in rounded:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)
    return logits


class _ToFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def _loaded(folder: Path, is_adapter: bool, dtype: torch.dtype) -> Any:
    if not is_adapter:
        return hub.load("AutoModelForCausalLM", str(folder), dtype=torch.float32)
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(str(folder), dtype=dtype)


def _merged(model: Any, rows: TrainableTokens | None) -> Any:
    model.float()  # bfloat16 would round away much of a small update.
    embedding, head = layers_of(model).values()
    if embedding.weight is head.weight and any(map(has_adapter, (embedding, head))):
        # An adapter on one tied layer must not reach the other.
        layer = head.get_base_layer() if has_adapter(head) else head
        layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
    model = model.merge_and_unload()
    if rows is not None:
        for side in rows.sides:
            weight = layers_of(model)[side].weight
            weight.data[rows.ids] = _trained_rows(weight, rows, side)
    return model


def _with_trainable_tokens(model: Any, rows: TrainableTokens) -> Any:
    from peft import get_peft_model

    config = model.peft_config["default"]
    adapters = {key: weight for key, weight in model.state_dict().items() if "lora_" in key}
    base = model.unload()
    layers, names = layers_of(base), {module: name for name, module in base.named_modules()}
    values = {
        names[layers[side]]: _trained_rows(layers[side].weight, rows, side) for side in rows.sides
    }
    indices = dict.fromkeys(values, rows.tokens)
    model = get_peft_model(base, dataclasses.replace(config, trainable_token_indices=indices))
    model.load_state_dict(adapters, strict=False)
    for name, value in values.items():
        base.get_submodule(name).token_adapter.trainable_tokens_delta["default"].data = value
    return model


def _trained_rows(weight: Tensor, rows: TrainableTokens, side: str) -> Tensor:
    return (weight[rows.ids].float() + rows.change(side)).detach()
