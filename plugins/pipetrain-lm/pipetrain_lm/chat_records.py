"""Reads one record of a file as a chat, in any of the layouts that datasets are published in."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pipetrain import InputError
from pipetrain.toolkit import is_date_name, is_group_name

Message = dict[str, Any]

MOST_MESSAGES, MOST_CHARACTERS = 10_000, 20_000_000

# The names that each key of `data.keys` has in published datasets.
USUAL_KEYS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "answer", "response", "solution"),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "role": ("role", "from"),
    "content": ("content", "value"),
    "weight": ("weight", "loss_weight", "train", "training"),
    "tool_calls": ("tool_calls", "function_call"),
}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("reasoning", "thinking")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.+Z-]+)?")
_LONGEST_ID, _MOST_KEYS = 100, 1000


class BadChat(Exception):
    """The message is the cause, and the caller adds the place."""


class NoAnswer(BadChat):
    """A chat that is whole, but has nothing to learn. ShareGPT has many."""


class RepeatsKey(dict[str, Any]):
    """A JSON object that has lost a value, since it gives `key` twice."""

    key = ""


@dataclass
class Chat:
    """Messages and tools as transformers' chat templates take them."""

    messages: list[Message] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)
    """The places of the messages to learn."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    """The record's other keys, for `[split]`."""
    unused: dict[str, None] = field(default_factory=dict)
    """The keys and kinds of part that are not in the messages."""
    unread: dict[str, str] = field(default_factory=dict)
    """Those of them that the user has yet to rule on, each with what it is."""


@dataclass(frozen=True)
class ChatFormat:
    """The data's options. `split_by` has the keys that `[split]` names."""

    keys: Mapping[str, Any] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    split_by: Sequence[str] = ()

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """For each slot of `keys`, the keys that may fill it."""
        stated, ignored = set(map(_folded, texts_in(dict(self.keys)))), map(_folded, self.ignore)
        # A record's "content" may be ignored, but a message's never is.
        taken = stated | (set(ignored) - {*USUAL_KEYS["role"], *USUAL_KEYS["content"]})
        return {
            slot: list(texts_in(self.keys.get(slot))) or [it for it in usual if it not in taken]
            for slot, usual in USUAL_KEYS.items()
        }

    def parse(self, record: Any) -> Chat:
        try:
            return _Parser(self).parse(record)
        except RecursionError:
            raise BadChat("it is nested too deep") from None


def as_columns(fields: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for each in fields for name in each)
    if len(names) > _MOST_KEYS:
        raise InputError(f"the chats have over {_MOST_KEYS:,} different keys beside their messages")
    return {name: [each.get(name) for each in fields] for name in names}


def texts_in(value: Any) -> Iterator[str]:
    """Every string at any depth, but for the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from texts_in(each)


class _Object:
    """A record or a message. Its keys match in any letter case, and each is taken once."""

    def __init__(self, given: Any, name: str) -> None:
        if not isinstance(given, dict):
            raise BadChat(f"{name} is {_kind(given)}, and not a JSON object")
        self.name, self.given = name, given
        self.left = {_folded(key): key for key in given}
        if isinstance(given, RepeatsKey) or len(self.left) < len(given):
            repeats = (key for key in given if self.left[_folded(key)] != key)
            key = given.key if isinstance(given, RepeatsKey) else next(repeats)
            raise BadChat(f'{name} has the key "{key:.40}" twice')

    def among(self, names: Collection[str]) -> list[str]:
        return [self.left[name] for name in map(_folded, names) if name in self.left]

    def take(self, key: str) -> Any:
        self.left.pop(_folded(key), None)
        return self.given[key]


class _Parser:
    def __init__(self, form: ChatFormat) -> None:
        self._form, self._names, self._chat = form, form.names, Chat()
        self._ignored = set(map(_folded, form.ignore))
        self._roles = _ROLES | {_folded(name): role for name, role in form.roles.items()}
        self._unanswered: list[dict[str, Any]] = []
        self._calls = 0

    def parse(self, given: Any) -> Chat:
        chat, record = self._chat, _Object(given, "it")
        key = self._key(record, "system")
        if system := key and self._text(record.take(key), f'"{key}"'):
            self._add("system", system)
        is_pair = not {"prompt", "completion"}.isdisjoint(self._form.keys)
        if not is_pair and (key := self._key(record, "messages")):
            self._messages(_from_json(record.take(key), f'"{key}"'), key)
        else:
            self._pair(record)
        if key := self._key(record, "tools"):
            chat.tools = [_tool(each) for each in _listed(record.take(key), f'"{key}"')]
        if system and chat.messages[:1] == chat.messages[1:2]:  # It is a message as well as a key.
            del chat.messages[0]
            chat.trained = [at - 1 for at in chat.trained]
        if not chat.trained:
            raise NoAnswer("it has no turn of the assistant to train on")
        _check_text([chat.messages, chat.tools])
        if "label" not in self._ignored and _is_unwanted(record):
            raise BadChat(
                'its "label" is false, which marks an answer to avoid; if it means something '
                'else, set ignore = ["label"] under [data]'
            )
        for key in record.left.values():
            if isinstance(value := given[key], str | int | float):
                chat.fields[key] = value
            self._leave(key, value, f'the key "{key:.40}"', self._repeats_the_chat(key, value))
        return chat

    def _key(self, within: _Object, slot: str) -> str | None:
        """The key that fills a slot, if there is one and it is not null."""
        found = [key for key in within.among(self._names[slot]) if not _is_null(within.given[key])]
        found = [key for key in found if within.given[key] not in ("", [])] or found[:1]
        for other in found[1:]:
            if within.take(other) != within.given[found[0]]:
                raise BadChat(
                    f'{within.name} has both "{found[0]}" and "{other}"; say which to use, as in '
                    f'keys.{slot} = "{found[0]}" under [data]'
                )
        return next(iter(found), None)

    def _lacks(self, within: _Object, slot: str) -> BadChat:
        stated = self._form.keys.get(slot)
        names = self._names[slot]
        if nulls := within.among(names):
            return BadChat(f'{within.name} has null as its "{nulls[0]}"')
        found = ", ".join(map(repr, within.given))[:200] or "no key"
        if stated:
            return BadChat(f'{within.name} lacks "{names[0]}" of keys.{slot}, and has {found}')
        slots = "keys.prompt and keys.completion, or keys.messages"
        slots = f"keys.{slot}" if slot in ("role", "content") else slots
        return BadChat(f'{within.name} has no "{slot}", but {found}; set {slots} under [data]')

    def _pair(self, record: _Object) -> None:
        """A prompt and a completion, each a text or a list of messages."""
        if isinstance(stated := self._form.keys.get("prompt"), list):
            if absent := [name for name in stated if not record.among([name])]:
                raise BadChat(f'it lacks "{absent[0]}" of keys.prompt')
            asked = [key for key in record.among(stated) if not _is_null(record.given[key])]
        else:
            asked = [key] if (key := self._key(record, "prompt")) else []
        is_lacking = not asked and (stated or record.among(self._names["prompt"]))
        if key := self._key(record, "input"):
            asked.append(key)
        if is_lacking or not asked:
            is_null = not stated and record.among(self._names["messages"])
            raise self._lacks(record, "messages" if is_null else "prompt")
        if (answer := self._key(record, "completion")) is None:
            raise self._lacks(record, "completion")
        if key := self._key(record, "history"):
            for pair in _listed(record.take(key), f'"{key}"'):
                if not (isinstance(pair, list) and len(pair) == 2):
                    raise BadChat(f'"{key}" is not a list of pairs of a prompt and its answer')
                self._add("user", self._text(pair[0], f'"{key}"'))
                self._add("assistant", self._text(pair[1], f'"{key}"'))
        if _is_messages(record.given[asked[0]]):
            self._messages(record.take(asked[0]), asked[0], trains=False)
        else:
            texts = (self._text(record.take(key), f'"{key}"') for key in asked)
            self._add("user", "\n\n".join(filter(None, texts)))
        if _is_messages(record.given[answer]):
            self._messages(record.take(answer), answer)
        else:
            self._answer(record.take(answer), f'"{answer}"', record, trains=True)

    def _messages(self, given: Any, key: str, trains: bool = True) -> None:
        if not isinstance(given, list):
            raise BadChat(f'"{key}" is {_kind(given)}, and not a list of messages')
        if len(given) > MOST_MESSAGES:
            raise _too_many()
        for number, each in enumerate(given, 1):
            self._message(_Object(each, f"message {number}"), trains)

    def _message(self, message: _Object, trains: bool) -> None:
        name = message.name
        if (key := self._key(message, "role")) is None:
            raise self._lacks(message, "role")
        written = str(message.take(key))
        if (role := self._roles.get(_folded(written))) is None:
            raise BadChat(
                f"{name} has the role {written!r:.40}; say whose it is under [data], as in "
                f'roles."{written:.40}" = "user"'
            )
        if role == "ignore":
            self._chat.unused[written] = None
            return
        weight = message.take(key) if (key := self._key(message, "weight")) else 1
        if weight not in (0, 1):
            raise BadChat(f'{name} has a "{key}" other than 0 or 1')
        key = self._key(message, "content")
        says_more = message.among([*USUAL_KEYS["tool_calls"], *USUAL_KEYS["reasoning"]])
        if key is None and not (role == "assistant" and any(map(message.given.get, says_more))):
            raise self._lacks(message, "content")
        content = message.take(key) if key else ""
        where, trains = f'the "{key}" of {name}', trains and weight == 1
        if role == "assistant":
            self._answer(content, where, message, trains)
        elif role == "tool_call":
            self._add("assistant", "", trains, tool_calls=self._tool_calls(content, where))
        elif role == "tool":
            self._result(content, where, message)
        else:
            self._add(role, self._text(content, where))
        for key in message.left.values():
            value = message.given[key]
            self._leave(key, value, f'the key "{key:.40}" of {name}', value == content)

    def _answer(self, content: Any, where: str, within: _Object, trains: bool) -> None:
        thoughts: list[str] = []
        calls: list[dict[str, Any]] = []
        text = self._text(content, where, thoughts, calls)
        if key := self._key(within, "reasoning"):
            thoughts.append(self._text(within.take(key), f'"{key}"'))
        if key := self._key(within, "tool_calls"):
            calls += self._tool_calls(within.take(key), f'"{key}" in {within.name}')
        more: dict[str, Any] = {"tool_calls": calls} if calls else {}
        if reasoning := "".join(thoughts):
            more |= dict.fromkeys(USUAL_KEYS["reasoning"], reasoning)  # Templates differ in it.
        ignores_calls = any(map(within.given.get, within.among(USUAL_KEYS["tool_calls"])))
        if text or more or not ignores_calls:  # Or else nothing is left of the message.
            self._add("assistant", text, trains, **more)

    def _tool_calls(self, given: Any, where: str) -> list[dict[str, Any]]:
        calls = []
        for each in _listed(given, where):
            called = each.get("function", each) if isinstance(each, dict) else None
            if not (isinstance(called, dict) and isinstance(called.get("name"), str)):
                raise BadChat(f'{where} is not a tool call, with a "name" and "arguments"')
            stated = next((key for key in ("arguments", "parameters") if key in called), "")
            arguments = _from_json(called.get(stated) or {}, f'the "arguments" of {where}')
            if not isinstance(arguments, dict):
                raise BadChat(f'the "arguments" of {where} are not a JSON object')
            for key, value in (each | called).items():
                if key not in ("id", "type", "function", "name", stated):
                    self._leave(key, value, f'the key "{key:.40}" of a tool call')
            self._calls += 1
            # Mistral's templates want an id, of nine characters.
            number = str(each.get("id") or f"call{self._calls:05d}")
            function = {"name": called["name"], "arguments": arguments}
            calls.append({"id": number, "type": "function", "function": function})
        return calls

    def _result(self, content: Any, where: str, message: _Object) -> None:
        """A result that does not say which call it answers is that of the next one."""
        is_data = isinstance(content, dict | list | float) and not _is_parts(content)
        text = json.dumps(content, ensure_ascii=False) if is_data else self._text(content, where)
        stated = {
            _folded(key): message.take(key) for key in message.among(["tool_call_id", "name"])
        }
        link = {key: str(value) for key, value in stated.items() if value}
        if self._unanswered and "tool_call_id" not in link:
            call = self._unanswered.pop()
            link = {"tool_call_id": call["id"], "name": call["function"]["name"]} | link
        self._add("tool", text, False, **link)

    def _text(
        self,
        content: Any,
        where: str,
        thoughts: list[str] | None = None,
        calls: list[dict[str, Any]] | None = None,
    ) -> str:
        """Of a text or a list of parts. The assistant's may hold `thoughts` and `calls` too."""
        if isinstance(content, str) or (type(content) in (int, float) and not _is_null(content)):
            return str(content)
        if not _is_parts(content):
            raise BadChat(f"{where} is {_kind(content)}, and not text")
        texts = []
        for each in content:
            part = {"type": "text", "text": each} if isinstance(each, str) else dict(each)
            kind = str(part.pop("type", "text"))
            key = next((it for it in ("text", "value", kind) if part.get(it) is not None), "")
            value, is_wanted = part.pop(key, None), _folded(kind) not in self._ignored
            if kind in _TEXT_PARTS:
                texts.append(self._text(value, f"a text part of {where}"))
            elif kind in _REASONING_PARTS and thoughts is not None and is_wanted:
                thoughts.append(self._text(value, f"a {kind} part of {where}"))
            elif kind == "tool_call" and calls is not None and is_wanted:
                calls += self._tool_calls(value, f"a part of {where}")
            else:
                self._leave(kind, kind, f'a part of the type "{kind:.40}"')
                continue
            for key, value in part.items():
                self._leave(key, value, f'the key "{key:.40}" of a part')
        return "".join(texts)

    def _add(self, role: str, content: str, trains: bool = True, **more: Any) -> None:
        chat = self._chat
        if len(chat.messages) == MOST_MESSAGES:
            raise _too_many()
        if role == "assistant":
            self._unanswered = more.get("tool_calls", [])[::-1]
            chat.trained += [len(chat.messages)] * trains
        chat.messages.append({"role": role, "content": content, **more})

    def _leave(self, name: str, value: Any, what: str, is_repeat: bool = False) -> None:
        """Only what holds no text, or none of its own, is left out unasked."""
        if value in (None, "", [], {}):
            return
        self._chat.unused[name] = None
        is_ruled_on = _folded(name) in self._ignored or name in self._form.split_by
        holds_text = any(map(str.strip, texts_in(value)))
        if holds_text and not (is_ruled_on or is_repeat or _is_id_or_date(name, value)):
            self._chat.unread.setdefault(name, what)

    def _repeats_the_chat(self, key: str, value: Any) -> bool:
        """As UltraChat's "prompt" does, and Alpaca's "text", which has its usual preamble too."""
        if not isinstance(value, str) or not value.strip():
            return False
        text = value.strip()
        if key == "text" and text.startswith("Below is an instruction that describes a task"):
            return text.endswith(self._chat.messages[-1]["content"].strip())
        return text in self._first_texts

    @cached_property
    def _first_texts(self) -> set[str]:
        return {each["content"].strip() for each in self._chat.messages[:3]}


def _is_unwanted(record: _Object) -> bool:
    """As in data for KTO. A CSV file has the label as text."""
    return any(str(record.given[key]).lower() == "false" for key in record.among(["label"]))


def _is_id_or_date(name: str, value: Any) -> bool:
    if not isinstance(value, str) or len(value) > _LONGEST_ID:
        return False
    is_id = is_group_name(name) and len(value.split()) == 1
    return is_id or bool(_ISO_DATE.fullmatch(value)) or (is_date_name(name) and value[0].isdigit())


def _check_text(value: Any) -> None:
    texts = list(texts_in(value))
    if sum(map(len, texts)) > MOST_CHARACTERS:
        raise BadChat(f"it has over {MOST_CHARACTERS:,} characters; split it")
    try:
        "".join(texts).encode()
    except UnicodeError:
        raise BadChat("it has half of a character, such as \\ud83d") from None


def _too_many() -> BadChat:
    return BadChat(f"it has over {MOST_MESSAGES:,} messages; split it")


def _tool(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadChat('each of its tools must be a JSON object with a "name"')
    return given if "function" in given else {"type": "function", "function": function}


def _is_messages(value: Any) -> bool:
    has_objects = isinstance(value, list) and all(isinstance(each, dict) for each in value)
    return has_objects and not (value and _is_parts(value))


def _is_parts(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    # Several plain strings may be alternatives, such as the answers that a quiz accepts.
    is_mixed = len(value) < 2 or not all(isinstance(each, str) for each in value)
    return is_mixed and all(isinstance(each, str) or _is_part(each) for each in value)


def _is_part(value: Any) -> bool:
    """Gemini's and Bedrock's text parts state no type."""
    if not isinstance(value, dict):
        return False
    return value.keys() == {"text"} or ("type" in value and "role" not in value)


def _is_null(value: Any) -> bool:
    """pandas has NaN for an empty cell, and Python writes that into JSON."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _from_json(value: Any, where: str) -> Any:
    """Tables hold lists and objects as JSON text, and so does ShareGPT."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "[]")
    except ValueError:
        raise BadChat(f"{where} is text that is not valid JSON") from None


def _listed(value: Any, where: str) -> list[Any]:
    value = _from_json(value, where)
    return value if isinstance(value, list) else [value]


def _folded(name: str) -> str:
    return name.strip().lower()


def _kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
    kinds |= {RepeatsKey: "an object", int: "a number", float: "a number", type(None): "null"}
    return kinds.get(type(value), f"of the type {type(value).__name__}")
