"""A tuned model stops, and gives the run's logits, wherever it is loaded."""

import json
from pathlib import Path

import pytest
import torch
from chat_kit import CHATS, TEMPLATE, chat_pipeline, tiny_chat_model, turns, write_chats
from peft import AutoPeftModelForCausalLM
from photo_kit import output_of
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from pipetrain_lm import saving
from training_kit import assert_same_run
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipetrain
from pipetrain.testing import simulated_gpu

pytestmark = pytest.mark.slow

SPARE = ["<|spare|>", "<|stop|>", "<|other|>"]
TOKENS = torch.arange(20)[None]


def base_model(**settings):
    """A model with untrained spare tokens, whose template ends a turn with such a token."""
    template = TEMPLATE.replace("<|im_end|>", "<|stop|>")
    folder = tiny_chat_model(Path("base").resolve(), template, spare=SPARE, **settings)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[2:5] = layer.weight.data[2].clone()
    model.save_pretrained(folder)
    return folder


def adapter_and_merged(capsys):
    output_of(capsys, "save-pretrained", "run")
    output_of(capsys, "save-pretrained", "run", "--merged")
    return [
        AutoPeftModelForCausalLM.from_pretrained("run/adapter"),
        AutoModelForCausalLM.from_pretrained("run/pretrained"),
    ]


@pytest.mark.parametrize("is_tied", [False, True])
def test_lora_teaches_a_stop_token_that_the_base_model_never_trained(is_tied, capsys):
    write(CHATS, json.dumps({"prompt": "the oven", "completion": "rye"}))
    tables = chat_pipeline(base_model(tie_word_embeddings=is_tied), CHATS, split={})
    tables |= {"run": {"length": "25 steps"}, "optimizer": {"use": "adam", "lr": 0.03}}
    pipetrain.train(tables, out="run", overrides={"model.lora": 8})
    generated = output_of(capsys, "generate", "run", "--prompt", "the oven", "--json")
    assert (generated["text"], generated["stopped"]) == ("rye", True)
    models, tokenizer = adapter_and_merged(capsys), AutoTokenizer.from_pretrained("run/adapter")
    inputs = tokenizer.apply_chat_template(
        turns("the oven"), add_generation_prompt=True, return_tensors="pt"
    )
    written = [
        saved.generate(**inputs, max_new_tokens=9)[0, inputs.input_ids.shape[1] :]
        for saved in models
    ]
    # peft takes the base model's generation_config, which lists only the base end token.
    assert list(map(tokenizer.decode, written)) == ["rye<|stop|><|im_end|>", "rye<|stop|>"]


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("kind", "is_tied", "targets"),
    [
        ("Llama", True, ["q_proj", "embed_tokens"]),
        ("Llama", True, ["lm_head"]),
        ("Llama", False, ["lm_head"]),
        ("Gemma", True, ["q_proj"]),
    ],
)
def test_the_adapter_and_the_merged_model_give_the_runs_logits(kind, is_tied, targets, capsys):
    write_chats(CHATS, 4)
    base = base_model(kind=kind, tie_word_embeddings=is_tied, num_key_value_heads=2, head_dim=16)
    tables = chat_pipeline(base, CHATS, split={}, optimizer={"use": "adam", "lr": 0.03})
    pipetrain.train(tables, out="run", overrides={"model.lora": {"targets": targets}})
    expected = pipetrain.load_model("run")(TOKENS)
    for model in adapter_and_merged(capsys):
        torch.testing.assert_close(model(input_ids=TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_merge_that_differs_from_its_adapter_is_not_kept(dtype, capsys, monkeypatch):
    write_chats(CHATS, 4)
    tables = chat_pipeline(base_model(tie_word_embeddings=True), CHATS, split={})
    pipetrain.train(tables, out="run", overrides={"model.dtype": dtype})
    assert adapter_and_merged(capsys)[1].dtype == torch.float32
    monkeypatch.setattr(saving, "_merged", lambda model, rows: model.unload())
    status, _, errors = command(capsys, "save-pretrained", "run", "--merged", "--out", "merged")
    assert (status, "differs from the trained one" in errors) == (1, True)
    assert not list(Path("merged").glob("*"))


def test_the_new_tokens_resume_exactly_and_join_a_warm_start_from_text():
    write_chats(CHATS)
    tables = chat_pipeline(base_model(), CHATS, optimizer={"use": "adamw", "lr": 0.01})
    text = {"use": "lm.text", "path": str(CHATS), "context": 8, "cache": "cache"}
    pipetrain.train(tables | {"data": text, "split": {}, "run": {"length": "1 step"}}, out="parent")
    tables["run"] |= {"weights": "parent", "length": "2 steps"}
    whole = pipetrain.train(tables, out="whole")
    pipetrain.train(tables, out="run", until="1 step")
    assert_same_run(pipetrain.resume("run"), whole, splits=("train", "valid"))
    assert pipetrain.load_model("run").rows.change("output").abs().sum() > 0


@pytest.mark.parametrize("packs", [True, False])
def test_a_step_on_chats_does_not_wait_for_the_gpu(packs):
    write_chats(CHATS)
    tables = chat_pipeline(base_model(), CHATS, run={"length": "3 steps", "device": "cuda"})
    with simulated_gpu():
        pipetrain.train(tables, overrides={"model.pack": packs, "loader.micro_batch_size": 4})


def test_a_step_on_plain_text_does_not_wait_for_the_gpu():
    write_chats(CHATS)
    text = {"use": "lm.text", "path": str(CHATS), "context": 8, "cache": "cache"}
    tables = chat_pipeline(base_model(), CHATS, run={"length": "2 steps", "device": "cuda"})
    with simulated_gpu():
        pipetrain.train(tables | {"data": text, "split": {}})
