"""Tuning a pretrained model on chats."""

import json
import random
from pathlib import Path

import pytest
import torch
from chat_kit import (
    CHATS,
    TEMPLATE,
    chat_pipeline,
    read,
    tiny_chat_model,
    trained_text,
    turns,
    write_chats,
)
from photo_kit import output_of
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from pipetrain_lm.packing import pack
from training_kit import assert_same_run
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipetrain
from pipetrain import InputError
from pipetrain.testing import check_device


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("base"))


def test_only_the_assistant_is_trained_with_its_stop_token(base):
    capitalised = [{"Role": "User", "Content": "a"}, {"ROLE": "Assistant", "content": "b"}]
    data = read(
        base,
        {
            "messages": [
                {"role": "system", "content": "rye"},
                *turns("rye", "rye", "the oven", "café", "x"),
            ]
        },
        "",
        {"prompt": "the", "completion": ""},
        {"prompt": turns("a", "b", "c"), "completion": turns("", " d\n")[1:]},
        {
            "messages": [
                *turns("a"),
                {"role": "assistant", "content": "b", "weight": 0},
                *turns("c", "d"),
            ]
        },
        {"Messages": capitalised},
    )
    assert trained_text(data) == [
        "rye<|im_end|>café<|im_end|>", "<|im_end|>", " d\n<|im_end|>", "d<|im_end|>", "b<|im_end|>",
    ]  # fmt: skip
    assert data.sample_names["train"][1] == "chats.jsonl:3"
    assert "user\nrye<|im_end|>\n<|im_start|>assistant\n[[rye<|im_end|>]]\n" in data.notes[-1]


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (None, "rye <|im_end|>bread<|im_end|>"),
        (TEMPLATE.replace("content }}", "content | trim }} "), "rye <|im_end|>bread <|im_end|>"),
        (
            TEMPLATE.replace(
                "{{ message.content",
                "{{ 'Hm.' if loop.last and message.role == 'assistant' }}{{ message.content",
            ),
            "rye <|im_end|>Hm.bread<|im_end|>",
        ),
    ],
    ids=["none", "trims", "last turn differs"],
)
def test_the_assistants_turns_are_found_under_other_templates(template, trained):
    data = read(
        tiny_chat_model(Path("base"), template), {"messages": turns("a", "rye ", "b", "bread")}
    )
    assert trained_text(data) == [trained]


def test_a_template_without_a_stop_token_is_refused(base):
    template = write(
        "plain.jinja", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    )
    with pytest.raises(InputError, match=r"line 1: .*never learn to stop"):
        read(base, {"messages": turns("a", "b")}, template=template)


@pytest.mark.slow
def test_smollm2s_template_has_no_mask_of_its_own():
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", turns("Hi", "Hello!", "2+2?", "\n4")
    data = read(name, {"messages": chat})
    tokenizer = data.preprocess.tokenizer
    assert tokenizer.pad_token == tokenizer.eos_token
    assert trained_text(data) == ["Hello!<|im_end|>\n4<|im_end|>"]
    assert data.train.tokens[0].tolist() == tokenizer.apply_chat_template(chat)["input_ids"]


def test_a_long_chat_is_truncated_only_if_asked_and_gets_no_stop_token(base):
    chats = [
        {"messages": chat} for chat in (turns("a", "b"), turns("a", "z" * 50), turns("z" * 50, "b"))
    ]
    needed = len(
        AutoTokenizer.from_pretrained(base).apply_chat_template(chats[1]["messages"]).input_ids
    )
    with pytest.raises(InputError, match=rf"2 chat.*line 2.*least {needed - 1}.*truncate = true"):
        read(base, *chats, max_length=40)
    assert len(read(base, *chats, max_length=needed - 1).train) == 3
    data = read(base, *chats, max_length=40, truncate=True)
    kept = trained_text(data)
    assert [kept[0], set(kept[1]), len(kept)] == ["b<|im_end|>", {"z"}, 2]
    lost = 50 - len(kept[1]) + len("<|im_end|>b<|im_end|>")
    assert f"2 are truncated at 40 tokens, from line 2: they lose {lost} char" in data.notes[0]
    assert "1 that lose all" in data.notes[0]


def test_no_more_of_a_long_chat_is_tokenised_than_may_fit(base, monkeypatch):
    chat, given = turns("a", "the oven is warm and " * 200_000), []
    tokenizer = AutoTokenizer.from_pretrained(base)
    call = type(tokenizer).__call__

    def watched(self, text, **options):
        given.append(len(text))
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", watched)
    tokens = read(base, {"messages": chat}, truncate=True).train.tokens[0]
    assert sum(given) < 200_000
    chat[1]["content"] = chat[1]["content"][:21_000]
    assert tokens.tolist() == tokenizer.apply_chat_template(chat).input_ids[:2048]


@pytest.mark.parametrize("seed", range(20))
def test_packing_keeps_each_chat_whole_in_one_row(seed):
    draws = random.Random(seed)
    lengths = [draws.choice([1, 2, 30, 200, 900]) for _ in range(draws.randint(1, 12))]
    ids = torch.arange(len(lengths) * 900).view(-1, 900)
    rows, positions, starts = pack(ids, lengths, 64)
    assert rows.numel() <= len(lengths) * max(lengths)
    for chat_ids, length, start in zip(ids, lengths, starts.tolist(), strict=True):
        row, offset = divmod(start, rows.shape[1])
        assert torch.equal(rows[row, offset : offset + length], chat_ids[:length])
        assert positions[row, offset : offset + length].tolist() == list(range(length))


def plain_loss(model, tokenizer, chats):
    """transformers' mean loss over the assistant's tokens, a chat at a time, and their count."""
    total = count = 0
    for chat in chats:
        tokens = tokenizer.apply_chat_template(chat)["input_ids"]
        labels = [-100] * len(tokens)
        for turn in range(1, len(chat), 2):
            start = len(
                tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)["input_ids"]
            )
            end = tokens.index(tokenizer.eos_token_id, start) + 1
            labels[start:end] = tokens[start:end]
        trained = sum(label >= 0 for label in labels)
        loss = model(input_ids=torch.tensor([tokens]), labels=torch.tensor([labels])).loss
        total, count = total + loss.item() * trained, count + trained
    return total / count, count


def test_packed_padded_and_micro_batches_give_transformers_own_loss(base):
    chats, runs = write_chats(CHATS), []
    for options in [
        {},
        {"model.pack": False},
        {"loader.micro_batch_size": 4},
        {"model.activation_checkpointing": True},
    ]:
        tables = chat_pipeline(base, CHATS, split={"valid": 3, "shuffle": False})
        runs.append(pipetrain.train(tables, overrides=options | {"loader.shuffle": False}))
        assert_same_run(runs[0], runs[-1], tolerance=1e-5, splits=("train", "valid"))
    loss, count = plain_loss(
        AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base), chats[:6]
    )
    assert runs[0].train[["loss", "tokens"]].iloc[0].tolist() == pytest.approx(
        [loss, count], abs=1e-5
    )
    assert pipetrain.load_model(runs[0].folder).packs


def test_a_model_that_cannot_keep_chats_apart_gets_padding():
    base, chats = (
        tiny_chat_model(Path("base").resolve(), kind="Mamba", state_size=2),
        write_chats(CHATS, 4),
    )
    tables = chat_pipeline(base, CHATS, split={}, run={"length": "1 step"})
    run = pipetrain.train(tables, overrides={"model.lora": False})
    loss, _ = plain_loss(
        AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base), chats
    )
    assert run.train["loss"][0] == pytest.approx(loss, abs=1e-5)
    assert "would see each other" in (run.folder / "log.jsonl").read_text(encoding="utf-8")


def test_lora_resumes_bit_for_bit_from_a_checkpoint_of_adapters_alone(base):
    write_chats(CHATS)
    tables = chat_pipeline(
        base, CHATS, optimizer={"use": "adamw", "lr": 0.01}, schedule={"use": "cosine"}
    )
    tables["run"]["length"], tables["model"]["lora"] = "400 tokens", {"rank": 2, "dropout": 0.2}
    whole = pipetrain.train(tables, out="whole")
    assert pipetrain.train(tables, out="run", until="150 tokens").status == "paused"
    assert_same_run(pipetrain.resume("run"), whole, splits=("train", "valid"))
    weights = torch.load("run/checkpoints/last.pt")["models"]["main"]
    assert weights
    assert all("lora_" in key for key in weights)
    check_device(tables)


def test_a_tuned_model_gives_its_answer_and_stops_also_in_plain_transformers(base, capsys):
    taught = {"the oven": "is warm", "café": "tables fill"}
    write(
        CHATS,
        "\n".join(
            json.dumps({"prompt": question, "completion": taught[question]}) for question in taught
        ),
    )
    tables = chat_pipeline(base, CHATS, split={}, optimizer={"use": "adam", "lr": 0.02})
    tables["reporters"] = {"samples": {"use": "lm.samples", "temperature": 0, "every": "never"}}
    pipetrain.train(tables, out="run", overrides={"run.length": "30 steps", "model.lora": False})
    CHATS.unlink()
    assert (
        Path("run/texts/samples-00000030.txt").read_text() == "User: the oven\nAssistant: is warm\n"
    )
    output_of(capsys, "save-pretrained", "run")
    model, tokenizer = (
        auto_class.from_pretrained("run/pretrained")
        for auto_class in (AutoModelForCausalLM, AutoTokenizer)
    )
    for prompt, answer in taught.items():
        generated = output_of(capsys, "generate", "run", "--prompt", prompt, "--json")
        assert generated == {"prompt": prompt, "text": answer, "stopped": True}
        inputs = tokenizer.apply_chat_template(
            turns(prompt), add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(written) == f"{answer}<|im_end|>"

    for _ in range(2):
        output_of(capsys, "save-pretrained", "run", "--out", "model")
    Path("model/config.json").write_text("edited")
    status, _, errors = command(capsys, "save-pretrained", "run", "--out", "model")
    assert (status, Path("model/config.json").read_text()) == (2, "edited"), errors


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.lora": {"targets": ["q_proj", "vproj"]}}, 'no layer "vproj"'),
        ({"data.max_length": 9999}, "2,048 tokens at most"),
        (
            {
                "data": {
                    "use": "lm.text",
                    "path": "chats.jsonl",
                    "tokenizer": "bytes",
                    "cache": "cache",
                }
            },
            "does not know",
        ),
    ],
)
def test_options_that_do_not_fit_the_model_are_refused(base, overrides, message):
    write_chats(CHATS)
    with pytest.raises(InputError, match=message):
        pipetrain.train(chat_pipeline(base, CHATS), overrides=overrides)
