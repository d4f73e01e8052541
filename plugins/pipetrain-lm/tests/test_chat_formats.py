"""Chats as datasets publish them, and the text that a record has beside its chat."""

import json
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import tomli
from chat_kit import CHATS, read, tiny_chat_model, trained_text, turns, whole_text
from pipeline_kit import command, in_empty_folder, write  # noqa: F401
from pipetrain_lm.chat_files import records
from pipetrain_lm.chat_records import MAX_CHARACTERS, MAX_MESSAGES, ChatFormat, InvalidChat
from pyarrow import parquet

import pipetrain
from pipetrain import InputError
from pipetrain.api.reading import reading_as

SYSTEM = {"role": "system", "content": "s"}
PREAMBLE = "Below is an instruction that describes a task. Write a response."
LOOK = {"name": "look", "arguments": {"at": "rye"}}
CALL = {"id": "call00001", "type": "function", "function": LOOK}
TOOL_TURNS = [
    *turns("q"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "warm", "tool_call_id": "call00001", "name": "look"},
    *turns("", "a")[1:],
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("base"))


def share_gpt(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


LAYOUTS = {
    "GSM8K": ({"question": "q", "answer": "a\n#### 4"}, turns("q", "a\n#### 4")),
    "Alpaca": ({"instruction": "q", "input": "i", "output": "a"}, turns("q\n\ni", "a")),
    "Alpaca on the hub": (
        {"instruction": "q", "input": "", "output": "a", "text": f"{PREAMBLE} q ### Response: a"},
        turns("q", "a"),
    ),
    "history": (
        {"instruction": "q", "output": "a", "system": "s", "history": [["x", "y"]]},
        [SYSTEM, *turns("x", "y", "q", "a")],
    ),
    "OpenOrca": (
        {"id": "t0.12", "system_prompt": "s", "question": "q", "response": "a"},
        [SYSTEM, *turns("q", "a")],
    ),
    "a copy": ({"query": "q", "question": "q", "answer": "a"}, turns("q", "a")),
    "a number": ({"input": "2+2", "output": 4}, turns("2+2", "4")),
    "a fraction": ({"question": "5/2", "answer": 2.5}, turns("5/2", "2.5")),
    "pandas' gap": ({"instruction": "q", "input": float("nan"), "output": "a"}, turns("q", "a")),
    "Bedrock": (
        {"system": [{"text": "s"}], "messages": turns([{"text": "q"}], [{"text": "a"}])},
        [SYSTEM, *turns("q", "a")],
    ),
    "ShareGPT": (
        {"system": "s", "conversations": share_gpt(("system", "s"), ("human", "q"), ("gpt", "a"))},
        [SYSTEM, *turns("q", "a")],
    ),
    "UltraChat": ({"prompt": "q", "messages": turns("q", "a")}, turns("q", "a")),
    "parts": ({"messages": turns(parts("q", " r"), parts("a"))}, turns("q r", "a")),
    "ShareGPT's tools": (
        {
            "conversations": share_gpt(
                ("human", "q"),
                ("function_call", json.dumps(LOOK)),
                ("observation", "warm"),
                ("gpt", "a"),
            )
        },
        TOOL_TURNS,
    ),
    "OpenAI's functions": (
        {
            "messages": [
                *turns("q"),
                {"role": "assistant", "function_call": LOOK | {"arguments": '{"at": "rye"}'}},
                {"role": "function", "name": "look", "content": "warm"},
                {"role": "assistant", "content": "a", "refusal": None},
            ]
        },
        TOOL_TURNS,
    ),
}


@pytest.mark.parametrize(("record", "messages"), LAYOUTS.values(), ids=LAYOUTS)
def test_published_layouts_need_no_option(record, messages):
    chat = ChatFormat().parse(record)
    assert (chat.messages, chat.unread) == (messages, {})
    assert chat.trained == [
        position for position, message in enumerate(messages) if message["role"] == "assistant"
    ]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"training": False}])
def test_a_turn_that_is_flagged_is_not_trained(flag):
    messages = turns("q", "wrong", "again", "a")
    messages[1] |= flag
    assert ChatFormat().parse({"messages": messages}).trained == [3]


def test_a_compressed_file_is_not_blamed_on_its_encoding():
    with pytest.raises(InputError, match="unpack it"):
        records(Path("chats.jsonl.gz"), "utf-8", ChatFormat())


def test_options_map_other_keys_and_roles():
    record = {"story": "x", "Ask": "q", "gold": "a", "answer": 3}
    form = ChatFormat({"prompt": ["story", "ask"], "completion": "gold"})
    assert form.parse(record).messages == turns("x\n\nq", "a")
    log = [{"who": speaker, "says": speaker[0]} for speaker in ("Caller", "note", "agent")]
    keys = {"messages": "log", "role": "who", "content": "says"}
    form = ChatFormat(keys, {"caller": "user", "agent": "assistant", "note": "ignore"})
    assert form.parse({"log": log}).messages == turns("C", "a")


def test_an_answer_that_is_labelled_as_unwanted_is_not_learnt(base):
    rows = [
        {"prompt": "q", "completion": answer, "label": answer == "good"}
        for answer in ("good", "bad")
    ]
    write(CHATS, "\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match='line 2: its "label" is false'):
        read(base)
    assert len(read(base, skip_faulty=True).train) == 1
    assert len(read(base, ignore=["label"]).train) == 2


def test_every_kind_of_file_gives_the_same_chats(base):
    rows = [
        {"instruction": 'say "NA",\nor not', "input": "", "output": "NA"},
        {"instruction": "café", "input": "007", "output": "  rye;\n  bread\n"},
    ]
    write("array.json", json.dumps(rows, indent=2))
    Path("lines.json").write_text("\n" + "\n".join(map(json.dumps, rows)))
    write("objects.jsonl", "\n".join(json.dumps(row, indent=2) for row in rows))
    pd.DataFrame(rows).to_parquet("table.parquet")
    pd.DataFrame(rows).to_csv("table.CSV", index=False, sep=";", encoding="utf-8-sig")
    files = [Path(name) for name in ("array.json", "lines.json", "objects.jsonl", "table.parquet")]
    data = read(base, path=[*files, Path("table.CSV")])
    expected = [turns(rows[0]["instruction"], "NA"), turns("café\n\n007", "  rye;\n  bread\n")]
    rendered = data.preprocess.tokenizer.apply_chat_template(expected, tokenize=False)
    assert whole_text(data) == rendered * 5
    assert data.sample_names["train"][1:3] == ["array.json:2", "lines.json:2"]


def test_multiline_settles_a_csv_cell_whose_lines_look_like_rows(base):
    write("chats.csv", 'prompt,completion\n"1,2\n3",4\n5,6\n')
    with pytest.raises(InputError, match="multiline = true"):
        read(base, path=Path("chats.csv"))
    for multiline, count in ((True, 2), (False, 3)):
        assert len(read(base, path=Path("chats.csv"), multiline=multiline).train) == count


def test_parquets_nulls_are_not_keys():
    other = {"name": "look", "arguments": {"for": "oats"}}
    calls = [
        {"role": "assistant", "tool_calls": [{"function": function}]} for function in (LOOK, other)
    ]
    rows = [{"messages": [*turns("q"), call]} for call in calls]
    parquet.write_table(pa.Table.from_pylist(rows), "chats.parquet")
    found = records(Path("chats.parquet"), "utf-8", ChatFormat())
    assert [record.parse(ChatFormat()).messages for record in found] == [
        ChatFormat().parse(row).messages for row in rows
    ]


def test_text_that_would_be_left_out_stops_the_run_until_it_is_ignored(base):
    picture = {"type": "image_url", "image_url": {"url": "a.png"}}
    lines = [
        {"prompt": "q", "completion": "a", "id": "x1", "at": "2024-01-31", "score": 0.5},
        {"prompt": "q", "completion": "b", "hint": {"first": ["rye"]}, "shop": "North Street"},
        {"messages": turns([*parts("q"), picture], "c")},
        {"messages": [{"role": "user", "content": "q", "name": "Ann"}, *turns("", "d")[1:]]},
    ]
    with pytest.raises(InputError) as caught:
        read(base, *lines, split={"group": "shop"})
    assert 'line 2: the key "hint"' in str(caught.value)
    assert 'line 3: a part of the type "image_url"' in str(caught.value)
    ignore = json.loads(re.search(r"ignore = (\[.*?\])", str(caught.value))[1])
    assert ignore == ["hint", "image_url", "name"]
    data = read(base, split={"group": "shop"}, ignore=ignore)
    assert trained_text(data) == [f"{letter}<|im_end|>" for letter in "abcd"]
    assert data.train.sample_fields["shop"] == [None, "North Street", None, None]
    assert all(f'"{key}"' in data.notes[0] for key in (*ignore, "id", "at", "score"))


def test_ignoring_tool_calls_leaves_no_empty_turn():
    form = ChatFormat(roles={"tool": "ignore"}, ignore=["tool_calls"])
    chat = form.parse({"messages": TOOL_TURNS})
    assert (chat.messages, chat.trained, chat.unread) == (turns("q", "a"), [1], {})


FAULTS = {
    '{"messages": [': "not valid JSON",
    "[1]": "it is a list, and not a JSON object",
    '{"q": "a"}': "but 'q'; set keys.prompt",
    '{"prompt": null, "completion": "a"}': 'null as its "prompt"',
    '{"prompt": "a", "completion": NaN}': 'null as its "completion"',
    '{"prompt": "a", "answer": ["b", "c"]}': '"answer" is a list',
    '{"prompt": "a", "prompt": "b", "completion": "c"}': 'the key "prompt" twice',
    '{"problem": "a", "solution": "b", "answer": "c"}': 'keys.completion = "answer"',
    json.dumps({"messages": turns("a")}): "no turn of the assistant",
    json.dumps({"messages": [{"role": "bot", "content": "a"}]}): 'roles."bot"',
    json.dumps({"messages": turns("a", None)}): 'message 2 has null as its "content"',
    json.dumps({"messages": turns("a", "b"), "tools": [1]}): 'tools must be a JSON object with a "',
    json.dumps({"messages": share_gpt(("function_call", "{"))}): '"value" of message 1 is text th',
    '{"prompt": "a", "completion": "\\ud83d"}': "half of a character",
    '{"a":' + "[" * 100_000: "too deep",
}


def test_each_faulty_record_is_named_with_its_cause_or_skipped(base):
    with pytest.raises(InputError, match="skip_faulty = true") as caught:
        read(base, {"messages": turns("a", "b")}, *FAULTS)
    error_lines = str(caught.value).splitlines()[1:]
    for number, (line, cause) in enumerate(zip(error_lines, FAULTS.values(), strict=True), 2):
        assert f"line {number}: " in line
        assert cause in line
    data = read(base, skip_faulty=True)
    assert len(data.train) == 1
    assert f"{len(FAULTS)} in all are left out" in data.notes[1]


def test_a_broken_array_is_named_by_its_line():
    write("a.json", '[\n{"prompt": "a", "completion": "b"},\n]')
    with pytest.raises(InputError, match=r"a\.json, line [23], is not valid JSON"):
        read("unused", path=Path("a.json"))


def test_a_chat_past_the_limits_is_refused():
    with pytest.raises(InvalidChat, match="over 10,000 messages"):
        ChatFormat().parse({"messages": turns(*"a" * (MAX_MESSAGES + 1))})
    with pytest.raises(InvalidChat, match="over 20,000,000 characters"):
        ChatFormat().parse({"prompt": "a" * MAX_CHARACTERS, "completion": "b"})


def test_a_stored_run_ignores_other_keys_and_truncates_long_chats(base):
    line = {"system": "s", "prompt": "q", "input": "i", "completion": "z" * 50}
    with reading_as({"reading_version": 2}):
        data = read(base, line, max_length=30)
    tokenizer = data.preprocess.tokenizer
    whole = tokenizer.apply_chat_template(turns("q", "z" * 50)).input_ids
    assert data.train.tokens[0].tolist() == whole[:30]
    assert data.train.sample_fields == {"system": ["s"], "input": ["i"]}
    assert not {"date", "control_tokens", "new_stops"} & data.preprocess.state_dict().keys()


def written_by_init(capsys, *arguments):
    status, _, errors = command(capsys, "init", *arguments)
    assert status == 0, errors
    return tomli.loads(Path("pipeline.toml").read_text(encoding="utf-8"))


@pytest.mark.slow
def test_init_takes_a_folder_from_the_hub_with_its_splits_and_its_pipeline_runs(base, capsys):
    Path("set/data").mkdir(parents=True)
    write("set/README.md", "About.")
    names = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    for name in names:
        rows = [
            {"question": f"{name} {number}", "answer": "a", "source": "a book"}
            for number in range(5)
        ]
        pd.DataFrame(rows).to_parquet(f"set/data/{name}.parquet")
    data = written_by_init(capsys, "--data", "set")["data"]
    assert [*data["path"], data["test"]] == [f"set/data/{name}.parquet" for name in names]
    assert data["ignore"] == ["source"]
    small = {"run.length": "1 step", "model.name": str(base), "reporters.samples.max_tokens": 1}
    run = pipetrain.train("pipeline.toml", overrides=small)
    assert run.attributes["data"]["sizes"] == {"train": 9, "valid": 1, "test": 5}


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_init_recognises_alpaca_and_raises_max_length_for_long_chats(capsys, name):
    table = pd.DataFrame([{"instruction": "q", "input": "", "output": "rye " * 900}])
    write(name, table.to_json(orient="records") if "json" in name else table.to_csv(index=False))
    data = written_by_init(capsys, "--data", name)["data"]
    assert data == {"use": "lm.chats", "path": name, "max_length": 8192}


def test_init_leaves_a_table_of_numbers_alone(capsys):
    write(CHATS.with_suffix(".csv"), "input,output\n1,2\n3,4\n")
    assert "--target" in command(capsys, "init", "--data", "chats.csv")[2]


def test_init_asks_for_keys_that_it_does_not_know(capsys):
    write(CHATS, '{"q": "Why?", "a": "So.", "book": "A to Z"}\n{"q": "How?", "a": []}')
    status, _, errors = command(capsys, "init", "--data", CHATS)
    assert (status, "keys.prompt" in errors) == (2, True)
    keys = ["--set", "data.keys.prompt=q", "--set", "data.keys.completion=a"]
    data = written_by_init(capsys, "--data", CHATS, *keys)["data"]
    assert data["keys"] == {"prompt": "q", "completion": "a"}
    assert (data["ignore"], data["skip_faulty"]) == (["book"], True)
