"""Compare pipetrain-lm with the usual ways to train a small language model and to tune one.

Usage: python benchmarks/language_models.py scratch|lora SHAKESPEARE.txt

`scratch` times a plain loop with the settings of nanoGPT's recipe for a CPU, and then a short form
of the plugin's pipeline. Both are timed from the first step to the last, and scored afterwards on
the whole last tenth of the text.

`lora` tunes SmolLM2 on chats of mixed lengths, made of the text's speeches, with pipetrain and with
transformers' Trainer (which needs accelerate). Both get the same batches and train the same tokens.
"""

import json
import math
import random
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import torch
from torch import Tensor, nn
from torch.nn import functional

import pipetrain

PIPELINES = Path(__file__).parents[1] / "plugins" / "pipetrain-lm" / "pipelines"
SHORT = {"run.length": "2.4e5 tokens", "data.context": 64, "model.layers": 3, "optimizer.lr": 0.015}
CONTEXT, WIDTH, STEPS = 64, 128, 2000
MODEL, CHAT_BATCH, CHAT_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 5


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        sizes = ((1, 3), (1, 1), (1, 4), (4, 1))
        self.layers = nn.ModuleList(nn.Linear(a * WIDTH, b * WIDTH, bias=False) for a, b in sizes)
        for layer, std in zip(self.layers, [0.02, 0.02 / math.sqrt(8)] * 2, strict=True):
            nn.init.normal_(layer.weight, std=std)

    def forward(self, x: Tensor) -> Tensor:
        attend, mix, expand, shrink = self.layers
        heads = attend(self.norms[0](x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + mix(seen.transpose(1, 2).flatten(2))
        return x + shrink(functional.gelu(expand(self.norms[1](x))))


class SmallGpt2(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, WIDTH))
        self.places = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.body = nn.Sequential(*(Block() for _ in range(4)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.body(functional.embedding(windows[:, :-1], self.tokens) + self.places)
        return functional.cross_entropy(
            (hidden @ self.tokens.T).flatten(0, 1), windows[:, 1:].flatten()
        )


def recipe(text: str) -> tuple[float, float]:
    """4 layers, 12 windows of 64, AdamW at 1e-3 with a warm-up and a cosine, and clipping."""
    torch.manual_seed(0)
    numbers = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([numbers[character] for character in text]), int(0.9 * len(text))
    model, windows = SmallGpt2(len(numbers)), tokens[:cut].unfold(0, CONTEXT + 1, 1)
    groups = [
        {
            "params": [parameter for parameter in model.parameters() if parameter.ndim == ndim],
            "weight_decay": decay,
        }
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer, start = torch.optim.AdamW(groups, betas=(0.9, 0.99)), perf_counter()
    for step in range(STEPS):
        falling = 1e-4 + 4.5e-4 * (1 + math.cos(math.pi * (step - 100) / (STEPS - 100)))
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * (step + 1) / 101 if step < 100 else falling
        optimizer.zero_grad()
        model(windows[torch.randint(len(windows), (12,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    seconds, held_out = perf_counter() - start, tokens[cut:].unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        total = sum(float(model(batch)) * len(batch) for batch in held_out.split(64))
    return seconds, total / len(held_out)


def scratch(path: Path, folder: Path) -> list[str]:
    their_seconds, their_loss = recipe(path.read_text(encoding="utf-8"))
    overrides = SHORT | {"data.path": str(path), "data.cache": str(folder)}
    run = pipetrain.train(PIPELINES / "shakespeare.toml", out=folder / "run", overrides=overrides)
    seconds, loss = run.train["time"].iloc[-1], run.summary["valid"]["loss"].iloc[-1]
    return [
        f"nanoGPT's recipe: {their_loss:.3f} in {their_seconds:.1f} s",
        f"pipetrain: {loss:.3f} in {seconds:.1f} s, {seconds / their_seconds:.2f} of that time",
    ]


def made_up_chats(text: str) -> list[list[dict[str, str]]]:
    """One speech asks and the next answers. A quarter of the chats go on for a second round."""
    speeches = [paragraph.partition("\n")[2] for paragraph in text.split("\n\n")]
    speeches, draws = [speech for speech in speeches if 10 < len(speech) < 700], random.Random(0)
    chats = []
    for _ in range(CHAT_BATCH * CHAT_STEPS):
        start, turns = draws.randrange(len(speeches) - 4), draws.choice([2, 2, 2, 4])
        said = enumerate(speeches[start : start + turns])
        chats.append(
            [
                {"role": ("user", "assistant")[turn % 2], "content": content}
                for turn, content in said
            ]
        )
    return chats


def with_trainer(chats: list, folder: Path) -> tuple[float, int]:
    """The seconds and the trained tokens of all steps but the first."""
    import peft
    import transformers

    tokenizer, samples, ends = transformers.AutoTokenizer.from_pretrained(MODEL), [], []
    for messages in chats:
        tokens = tokenizer.apply_chat_template(messages)["input_ids"]
        labels = [-100] * len(tokens)
        for turn in range(1, len(messages), 2):
            start = len(
                tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)[
                    "input_ids"
                ]
            )
            end = tokens.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = tokens[start:end]
        samples.append({"input_ids": tokens, "labels": labels})

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(perf_counter())

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_: object) -> range:
            return range(len(samples))

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    adapters = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    settings = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=CHAT_BATCH,
        num_train_epochs=1,
        save_strategy="no",
        use_cpu=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    InOrder(
        peft.get_peft_model(model, adapters), settings, collator, samples, callbacks=[Clock()]
    ).train()
    return ends[-1] - ends[0], sum(
        label != -100 for sample in samples[CHAT_BATCH:] for label in sample["labels"]
    )


def lora(path: Path, folder: Path) -> list[str]:
    chats, file = made_up_chats(path.read_text(encoding="utf-8")), folder / "chats.jsonl"
    file.write_text(
        "".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8"
    )
    their_seconds, their_tokens = with_trainer(chats, folder / "trainer")
    overrides = {"data.path": str(file), "run.length": "1 epoch", "loader.batch_size": CHAT_BATCH}
    overrides |= {"loader.shuffle": False, "reporters.samples.max_tokens": 1}
    run = pipetrain.train(PIPELINES / "chats.toml", out=folder / "run", overrides=overrides)
    tokens, seconds = run.train[["tokens", "t_batch"]].iloc[1:].sum()
    rate, their_rate = tokens / seconds, their_tokens / their_seconds
    return [
        f"Trainer: {their_tokens:,} trained tokens at {their_rate:.1f} a second",
        f"pipetrain: {tokens:,.0f} at {rate:.1f} a second, {rate / their_rate:.2f} times as fast",
        f"A checkpoint: {(run.folder / 'checkpoints' / 'last.pt').stat().st_size / 1e6:.1f} MB",
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_folder:
        work = {"scratch": scratch, "lora": lora}[sys.argv[1]]
        print("\n".join(work(Path(sys.argv[2]).resolve(), Path(scratch_folder))))
