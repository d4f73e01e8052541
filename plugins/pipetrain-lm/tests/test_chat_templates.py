"""Templates that drop text, lack a feature or print the date."""

import time
from datetime import datetime
from pathlib import Path

import pytest
from chat_kit import (
    CHATS,
    TEMPLATE,
    chat_pipeline,
    read,
    tiny_chat_model,
    trained_text,
    turns,
    whole_text,
    write_chats,
)
from pipeline_kit import in_empty_folder, write  # noqa: F401
from pipetrain_lm.chat_template import DATE, ChatTemplate
from pipetrain_lm.token_cache import tokenize_files
from pipetrain_lm.vocabularies import Pretrained
from training_kit import assert_same_run
from transformers import AutoTokenizer

import pipetrain
from pipetrain import InputError

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "s"}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks."}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "café"}}}
WITH_TOOLS = [
    SYSTEM,
    *turns("q"),
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": 'a "b"'},
    {"role": "tool", "content": "c"},
    {"role": "assistant", "content": "a"},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_chat_model(tmp_path_factory.mktemp("base"), spare=["<|quote|>", "<|call|>"])


def template_with(content):
    return write("own.jinja", TEMPLATE.replace("message.content", content))


@pytest.mark.parametrize(
    "content",
    [
        "message.content if loop.last else message.content.split('</think>')[-1]",
        "message.content.split('</think>')[-1]",
    ],
    ids=["earlier turns", "all turns"],
)
def test_reasoning_that_the_template_strips_is_trained(base, content):
    chat = turns("q", "<think>why</think>a", "r", "<think>how</think>b")
    data = read(base, {"messages": chat}, template=template_with(content))
    assert whole_text(data) == [data.preprocess.tokenizer.apply_chat_template(chat, tokenize=False)]
    assert trained_text(data) == [f"<think>why</think>a{END}<think>how</think>b{END}"]
    assert "put back" in data.notes[0]
    trusted = read(base, template=template_with(content), trust_template=True)
    assert trained_text(trusted)[0].startswith(f"a{END}")


def test_reasoning_content_is_trained_in_the_templates_own_form(base):
    content = "('(' ~ message.thinking ~ ')' if loop.last and message.thinking) ~ message.content"
    chat = [
        message | {"reasoning_content": "why"} if message["content"] in "ab" else message
        for message in turns(*"qa")
    ]
    chat += [chat[1] | {"content": "b"}, *turns("r", "c")]
    data = read(base, {"messages": chat}, template=template_with(content))
    assert trained_text(data) == [f"(why)a{END}(why)b{END}c{END}"]
    assert whole_text(data)[0].count(END) == len(chat)


def test_a_templates_own_tool_calls_are_trained_up_to_their_own_stop(base):
    template = write(
        "own.jinja",
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content | tojson if m.role == 'tool' else m.content }}{% for call in m.tool_calls %}"
        "{{ call.function.name }}<|quote|>{{ call.function.arguments.values() | join }}<|quote|>"
        "{% endfor %}{{ '<|call|>' if m.tool_calls else '<|im_end|>' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}",
    )
    data = read(base, {"messages": WITH_TOOLS, "tools": [TOOLS[0]["function"]]}, template=template)
    assert trained_text(data) == ["look<|quote|>café<|quote|>" * 2 + f"<|call|>a{END}"]
    rendering = {"tools": TOOLS, "chat_template": template.read_text(), "tokenize": False}
    assert whole_text(data) == [
        data.preprocess.tokenizer.apply_chat_template(WITH_TOOLS, **rendering)
    ]
    assert data.preprocess.stops == [1, 3]


def test_a_template_is_extended_by_missing_features_and_transformers_renders_it(base):
    strict = (
        "{% for m in messages if m.role != ['user', 'assistant'][messages.index(m) % 2] %}"
        "{{ raise_exception('Roles must alternate') }}{% endfor %}"
    )
    chat = [*WITH_TOOLS[:-1], WITH_TOOLS[-1] | {"reasoning_content": "why"}]
    template = write("own.jinja", strict + TEMPLATE)
    data = read(base, {"messages": chat, "tools": TOOLS}, template=template)
    call = '<tool_call>\n{"name": "look", "arguments": {"at": "café"}}\n</tool_call>'
    expected = turns(
        's\n\n<tools>\n{"type": "function", "function": {"name": "look", "description": "Looks."}}'
        "\n</tools>\n\nq",
        f"{call}\n{call}",
        '<tool_response>\na "b"\n</tool_response>\n<tool_response>\nc\n</tool_response>',
        "<think>\nwhy\n</think>\n\na",
    )
    render = data.preprocess.tokenizer.apply_chat_template
    assert whole_text(data) == [render(expected, tokenize=False)]
    assert trained_text(data) == [END.join(message["content"] for message in expected[1::2]) + END]
    saved = render(chat, tools=TOOLS, chat_template=data.preprocess.template, tokenize=False)
    assert whole_text(data) == [saved]


@pytest.mark.parametrize(
    ("content", "chat", "lost"),
    [
        ("message.content[:40]", turns("q" * 40, "a"), None),
        ("message.content | replace('rye', '')", turns("rye bread", "a"), "user's message 'rye b"),
        ("message.content | replace('rye', '')", turns("q", "rye bread"), "assistant's message"),
        (
            "message.content if loop.first or message.role != 'system'",
            [*turns("q", "a"), SYSTEM, *turns("r", "b")],
            "system's message 's'",
        ),
    ],
)
def test_any_other_text_that_a_template_drops_stops_the_run(base, content, chat, lost):
    with pytest.raises(InputError, match=f"line 1: .*{lost or 'give another `template`'}"):
        read(base, {"messages": chat}, template=template_with(content))
    if lost:
        assert len(read(base, template=template_with(content), trust_template=True).train) == 1


def test_rendering_takes_time_linear_in_the_number_of_messages(base, monkeypatch):
    render, rendered = ChatTemplate.render, []

    def counted(self, messages, *arguments, **options):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    chat = [SYSTEM, *turns(*["q", "<think>why</think>a"] * 50), *WITH_TOOLS[2:] * 25]
    template = template_with(
        "message.content if loop.last else message.content.split('</think>')[-1]"
    )
    data = read(base, {"messages": chat}, template=template, max_length=20_000)
    assert trained_text(data)[0].count("why") == 50
    assert sum(rendered) < 12 * len(chat)


def test_a_template_gets_a_fixed_date(base):
    form = "%d %b %Y, %A the %jth at %H:%M:%S.%f, 100%%d"
    template = ChatTemplate(AutoTokenizer.from_pretrained(base), "", DATE)
    template.text = "\n{% macro a() %}{{ strftime_now('" + form + "') }}{% endmacro %}{{ a() }}"
    assert template.render(turns("q")) == "\n" + datetime(2026, 1, 1).strftime(form)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(time, "tzset"), reason="Windows cannot change its time zone")
def test_a_run_resumes_on_another_day_whatever_its_template_prints(base, monkeypatch):
    write_chats(CHATS)
    printed = "{{ strftime_now('%d %b %Y %H:%M:%S.%f %s') }}{{ range(99) | random }}"
    tables = chat_pipeline(base, CHATS, run={"length": "2 steps"})
    tables["data"]["template"] = str(write("own.jinja", printed + TEMPLATE))
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "AAA+12")
            time.tzset()
            whole = pipetrain.train(tables, out="whole")
            pipetrain.train(tables, out="run", until="1 step")
            patch.setenv("TZ", "BBB-14")
            time.tzset()
            assert_same_run(pipetrain.resume("run"), whole, splits=("train", "valid"))
    finally:
        time.tzset()


def test_the_token_cache_follows_a_change_of_the_tokenizers_rules(base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    for end in (END, "<|call|>"):
        tokenizer.eos_token = end
        tokenizer.save_pretrained("own")
        book = Path("book.txt") if end != END else write("book.txt", "rye bread")
        corpus = tokenize_files([book], Pretrained("own"), "utf-8", Path("cache"))
        assert tokenizer.decode(corpus.tokens) == f"rye bread{end}"
