"""A tiny chat model with SmolLM2's habits, made without a download, and chats for it."""

import json
import random

import torch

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


def tiny_chat_model(folder, template=TEMPLATE, kind="Llama", **settings):
    """Its padding token is its stop token."""
    import tokenizers
    import transformers

    pieces = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>"]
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
    """Of one or two rounds, and of very different lengths."""
    draws = random.Random(0)
    chats = [
        [
            {"role": role, "content": " ".join(draws.choices(WORDS, k=draws.choice([1, 3, 14])))}
            for role in ["user", "assistant"] * draws.choice([1, 2])
        ]
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps({"messages": it}) + "\n" for it in chats), encoding="utf-8")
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
