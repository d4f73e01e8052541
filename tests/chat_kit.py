"""A tiny chat model with SmolLM2's habits, made without a download, and chats for it."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import torch

CHATS = Path("chats.jsonl")
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = [
    "the",
    "oven",
    "is",
    "warm",
    "and",
    "rye",
    "bread",
    "rises",
    "slowly",
    "while",
    "café",
    "tables",
    "fill",
]


def tiny_chat_model(folder, template=TEMPLATE, kind="Llama", spare=(), **settings):
    """Its padding token is its end token. `spare` are more special tokens, from number 2 on."""
    import tokenizers
    import transformers

    pieces = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>", *spare]
    text = [" ".join([*WORDS, "\nuser", "\nassistant"])] * 2
    pieces.train_from_iterator(text, 300, special_tokens=special, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(pieces.to_str()),
        eos_token=special[1],
        pad_token=special[1],
        chat_template=template,
    )
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = getattr(transformers, f"{kind}Config")(
        **sizes | ids | {"initializer_range": 0.2} | settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_chats(path, count=14):
    """Writes chats of one or two rounds, and of very different lengths."""
    draws = random.Random(0)
    chats = [
        [
            {"role": role, "content": " ".join(draws.choices(WORDS, k=draws.choice([1, 3, 14])))}
            for role in ["user", "assistant"] * draws.choice([1, 2])
        ]
        for _ in range(count)
    ]
    path.write_text(
        "".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8"
    )
    return chats


def chat_pipeline(base, path, **tables):
    return {
        "run": {"length": "4 steps", "device": "cpu"},
        "data": {"use": "lm.chats", "path": str(path)},
        "split": {"valid": 3},
        "loader": {"batch_size": 6},
        "model": {"use": "lm.pretrained", "folder": str(base), "lora": 2},
        "loss": {"use": "cross_entropy"},
        "optimizer": {"use": "sgd", "lr": 0.1},
    } | tables


def turns(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [
        {"role": role, "content": content} for role, content in zip(roles, contents, strict=False)
    ]


def read(tokenizer, *lines, path=CHATS, split=None, **options):
    """The data of `lm.chats`. Any `lines` are written first, as Windows' editors would."""
    import pipetrain_lm

    if lines:
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    run = SimpleNamespace(pipeline={"models": {}, "split": split or {}}, folder=Path("run"))
    return pipetrain_lm.chats(run, path=path, tokenizer=str(tokenizer), **options)


def whole_text(data):
    return [data.preprocess.vocabulary.decode(tokens.tolist()) for tokens in data.train.tokens]


def trained_text(data):
    inputs, targets, _ = data.train.get_batch(torch.arange(len(data.train)))
    # Each target but a chat's last is the input at the position after the one that predicts it.
    for ids, positions, row in zip(inputs["input_ids"], inputs["positions"], targets, strict=True):
        assert torch.equal(ids[positions[positions >= 0][:-1] + 1], row[row >= 0][:-1])
    return [data.preprocess.vocabulary.decode(row[row >= 0].tolist()) for row in targets]
