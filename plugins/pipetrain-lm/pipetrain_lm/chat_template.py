"""Renders chats deterministically, and extends a template that drops parts of them."""

import json
import random
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any

import jinja2

from pipetrain import InputError
from pipetrain_lm.chat_records import USUAL_KEYS, Chat, InvalidChat, Message

# What a template that prints the date is told, so that a run's tokens do not depend on the day.
DATE = datetime(2026, 1, 1, tzinfo=UTC)
# A model that has no template is given its turns as plain lines.
PLAIN = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)


class ChatTemplate:
    """`text` is None for the tokenizer's own template, and `date` for the real time."""

    def __init__(self, tokenizer: Any, text: str | None, date: datetime | None) -> None:
        self.tokenizer, self.text, self.date = tokenizer, text, date

    def source(self, tools: Sequence[Any] = ()) -> str:
        """Some tokenizers have a second template for chats with tools."""
        return str(self.tokenizer.get_chat_template(self.text, list(tools) or None))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        add_generation_prompt: bool = False,
    ) -> str:
        source = self.source(tools)
        if self.date is not None and "strftime_now" in source:
            source = _fixed_clock_macro(self.date) + source
        # Jinja's `random` and `lipsum` draw from Python's generator.
        draws = self.date == DATE and ("random" in source or "lipsum" in source)
        if state := draws and random.getstate():
            random.seed(0)
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the chat template is not valid Jinja: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InvalidChat(f"the chat template refuses it: {error!s:.300}") from None
        finally:
            if state:
                random.setstate(state)
        return str(text)

    def probe(self, messages: Sequence[Message], tools: Sequence[Any] = ()) -> str:
        """Renders a made-up chat, or gives "" if the template refuses it."""
        # A few templates insist on a system message.
        for opening in ([], [{"role": "system", "content": "Be brief."}]):
            with suppress(InvalidChat):
                return self.render([*opening, *messages], tools)
        return ""

    def extend(self, chats: Iterable[Chat]) -> list[str]:
        """Adds the features that these chats need to the template, and describes each addition.

        The additions are Jinja, so that the saved tokenizer prompts the model as it was trained.
        """
        needed = {feature for chat in chats for feature in _features(chat)}
        tools = [_TOOL] if "tools" in needed else []
        added: dict[str, str] = {}
        original = self.source(tools)
        for feature, (messages, _, description) in _EXTENSIONS.items():
            given = {"tools": [_MARKED_TOOL], "tool_calls": tools, "tool": tools}.get(feature, [])
            if feature in needed and _MARKER not in self.probe(messages, given):
                added[feature] = description
                self.text = _preamble(added) + original
        return list(added.values())


def with_reasoning(message: Message) -> str:
    """The message's content, as a template that is extended by reasoning renders it."""
    reasoning = message.get("reasoning_content")
    return (f"<think>\n{reasoning}\n</think>\n\n" if reasoning else "") + str(message["content"])


@cache
def _fixed_clock_macro(date: datetime) -> str:
    """A macro that hides transformers' `strftime_now`, since a template is handed no functions."""
    codes = {"%%": "\0", "%s": str(int(date.timestamp()))}
    for letter in "aAbBcCdDefFgGhHIjmMnprRStTuUVwWxXyYzZ":
        codes[f"%{letter}"] = text = date.strftime(f"%{letter}")
        codes[f"%-{letter}"] = text.lstrip("0 ") or "0"
    replaced = "".join(
        f" | replace({json.dumps(code)}, {json.dumps(value)})" for code, value in codes.items()
    )
    last = ' | replace("\\u0000", "%")'
    return "{% macro strftime_now(format) %}{{ format" + replaced + last + " }}{% endmacro %}\n"


def _features(chat: Chat) -> set[str]:
    features = {feature for message in chat.messages for feature in (message["role"], *message)}
    features |= {"tools"} if chat.tools else set()
    return features | ({"system"} if features & {"developer", "tools"} else set())


def _preamble(features: Collection[str]) -> str:
    """The Jinja for these features. The system message goes last, since others add to it."""
    ordered = sorted(features, key=lambda feature: feature == "system")
    return "".join(_EXTENSIONS[feature][1] for feature in ordered)


def _rewriting(condition: str, change: str, before: str = "", keeps: str = "new.messages") -> str:
    """Jinja that puts `change` in place of each message that meets `condition`."""
    return (
        "{%- set new = namespace(messages=[], text='') %}\n"
        "{%- for message in messages %}\n"
        f"{{%- if {condition} %}}\n{before}"
        f"{{%- set new.messages = {keeps} + [{change}] %}}\n"
        "{%- else %}{%- set new.messages = new.messages + [message] %}{%- endif %}\n"
        "{%- endfor %}\n"
        "{%- set messages = new.messages %}\n"
    )


def _without(*keys: str) -> str:
    return f"message.items() | rejectattr(0, 'in', {list(keys)}) | list"


_MARKER = "shown_0451"
_USER, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Any."}}}
_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": "look", "description": "Looks.", "parameters": _PARAMETERS},
}
_MARKED_TOOL = {"type": "function", "function": _TOOL["function"] | {"name": _MARKER}}


def _call(argument: str) -> Message:
    function = {"name": "look", "arguments": {"x": argument}}
    call = {"id": "call00001", "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


_RESULT = {"role": "tool", "content": _MARKER, "tool_call_id": "call00001", "name": "look"}
_THOUGHT = dict.fromkeys(USUAL_KEYS["reasoning"], _MARKER)

# For each feature: a chat that tests for the feature, the Jinja that adds it, and a description.
_EXTENSIONS: dict[str, tuple[list[Message], str, str]] = {
    "system": (
        [{"role": "system", "content": _MARKER}, _USER, _ANSWER],
        "{%- if messages[0].role == 'system' %}\n"
        "{%- set asked = messages[1:2] | selectattr('role', 'eq', 'user') | list %}\n"
        "{%- set text = (messages[:1] + asked) | map(attribute='content') | select"
        " | join('\\n\\n') %}\n"
        "{%- set messages = [{'role': 'user', 'content': text}]"
        " + messages[1 + asked | length:] %}\n"
        "{%- endif %}\n",
        "a system message opens the user's first message",
    ),
    "developer": (
        [{"role": "developer", "content": _MARKER}, _USER, _ANSWER],
        _rewriting("message.role == 'developer'", "dict(message, role='system')"),
        "a developer's message is a system message",
    ),
    "tools": (
        [_USER, _ANSWER],
        "{%- if tools %}\n"
        "{%- set stated = messages[:1] | selectattr('role', 'eq', 'system') | list %}\n"
        "{%- set listed = '<tools>\\n' + tools | map('tojson') | join('\\n') + '\\n</tools>' %}\n"
        "{%- set text = (stated | map(attribute='content') | select | list + [listed])"
        " | join('\\n\\n') %}\n"
        "{%- set messages = [{'role': 'system', 'content': text}] + messages[stated | length:] %}\n"
        "{%- set tools = none %}\n"
        "{%- endif %}\n",
        "tools are listed in the system message, in <tools>",
    ),
    "reasoning_content": (
        [_USER, _ANSWER | _THOUGHT],
        _rewriting(
            "message.reasoning_content",
            f"dict({_without(*_THOUGHT)}, content='<think>\\n' + message.reasoning_content"
            " + '\\n</think>\\n\\n' + (message.content or ''))",
        ),
        "reasoning opens an answer, in <think>",
    ),
    "tool_calls": (
        [_USER, _call(_MARKER)],
        _rewriting(
            "message.tool_calls",
            f"dict({_without('tool_calls')}, content=new.text)",
            "{%- set new.text = message.content or '' %}\n"
            "{%- for call in message.tool_calls %}\n"
            "{%- set new.text = new.text + ('\\n' if new.text else '') + '<tool_call>\\n'"
            " + call.function | tojson + '\\n</tool_call>' %}\n"
            "{%- endfor %}\n",
        ),
        "a tool call is JSON, in <tool_call>",
    ),
    "tool": (
        [_USER, _call("a"), _RESULT, _ANSWER],
        _rewriting(
            "message.role == 'tool'",
            "{'role': 'user', 'content': new.text}",
            "{%- set follows = not loop.first and loop.previtem.role == 'tool' %}\n"
            "{%- set new.text = (new.text + '\\n' if follows else '') + '<tool_response>\\n'"
            " + message.content + '\\n</tool_response>' %}\n",
            keeps="(new.messages[:-1] if follows else new.messages)",
        ),
        "a tool's result is a message of the user, in <tool_response>",
    ),
}
