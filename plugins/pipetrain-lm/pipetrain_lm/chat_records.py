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

MAX_MESSAGES, MAX_CHARACTERS = 10_000, 20_000_000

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
_MAX_ID, _MAX_KEYS = 100, 1000


class InvalidChat(Exception):
    """A record cannot be trained on. The message is the cause, and the caller adds the place."""


class NoAnswer(InvalidChat):
    """A valid chat with no assistant turn to train on. ShareGPT has many."""


class DuplicateKeyObject(dict[str, Any]):
    """A JSON object that has lost a value, since it gives `key` twice."""

    key = ""


@dataclass
class Chat:
    """Messages and tools as transformers' chat templates take them."""

    messages: list[Message] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)
    """The indices of the messages to train on."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)
    """The record's other keys, for `[split]`."""
    unused: dict[str, None] = field(default_factory=dict)
    """The keys and kinds of part that are not in the messages."""
    unread: dict[str, str] = field(default_factory=dict)
    """The unused keys that hold text and are not in `ignore`, each with a description."""


@dataclass(frozen=True)
class ChatFormat:
    """The data's options. `split_by` has the keys that `[split]` names."""

    keys: Mapping[str, Any] = field(default_factory=dict)
    roles: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    split_by: Sequence[str] = ()
    multiline: bool | None = None

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """For each slot of `keys`, the keys that may fill it."""
        stated, ignored = set(map(_folded, strings_in(dict(self.keys)))), map(_folded, self.ignore)
        # A record's "content" may be ignored, but a message's never is.
        taken = stated | (set(ignored) - {*USUAL_KEYS["role"], *USUAL_KEYS["content"]})
        return {
            slot: list(strings_in(self.keys.get(slot)))
            or [name for name in usual if name not in taken]
            for slot, usual in USUAL_KEYS.items()
        }

    def parse(self, record: Any) -> Chat:
        try:
            return _Parser(self).parse(record)
        except RecursionError:
            raise InvalidChat("it is nested too deep") from None


def as_columns(fields: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in fields for name in record)
    if len(names) > _MAX_KEYS:
        raise InputError(f"the chats have over {_MAX_KEYS:,} different keys beside their messages")
    return {name: [record.get(name) for record in fields] for name in names}


def strings_in(value: Any) -> Iterator[str]:
    """Every string at any depth, except a dict's keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from strings_in(item)


class _JsonObject:
    """A record or a message. Its keys match in any letter case, and each is taken once."""

    def __init__(self, given: Any, name: str) -> None:
        if not isinstance(given, dict):
            raise InvalidChat(f"{name} is {_type_name(given)}, and not a JSON object")
        self.name, self.given = name, given
        self.remaining = {_folded(key): key for key in given}
        if isinstance(given, DuplicateKeyObject) or len(self.remaining) < len(given):
            repeats = (key for key in given if self.remaining[_folded(key)] != key)
            key = given.key if isinstance(given, DuplicateKeyObject) else next(repeats)
            raise InvalidChat(f'{name} has the key "{key:.40}" twice')

    def keys_among(self, names: Collection[str]) -> list[str]:
        return [self.remaining[name] for name in map(_folded, names) if name in self.remaining]

    def take(self, key: str) -> Any:
        self.remaining.pop(_folded(key), None)
        return self.given[key]


class _Parser:
    def __init__(self, form: ChatFormat) -> None:
        self._form, self._names, self._chat = form, form.names, Chat()
        self._ignored = set(map(_folded, form.ignore))
        self._roles = _ROLES | {_folded(name): role for name, role in form.roles.items()}
        self._unanswered: list[dict[str, Any]] = []
        self._calls = 0

    def parse(self, given: Any) -> Chat:
        chat, record = self._chat, _JsonObject(given, "it")
        key = self._key(record, "system")
        if system := key and self._text(record.take(key), f'"{key}"'):
            self._add("system", system)
        is_pair = not {"prompt", "completion"}.isdisjoint(self._form.keys)
        if not is_pair and (key := self._key(record, "messages")):
            self._messages(_from_json(record.take(key), f'"{key}"'), key)
        else:
            self._pair(record)
        if key := self._key(record, "tools"):
            chat.tools = [_tool(tool) for tool in _as_list(record.take(key), f'"{key}"')]
        if (
            system and chat.messages[:1] == chat.messages[1:2]
        ):  # The value is a message as well as a key.
            del chat.messages[0]
            chat.trained = [turn - 1 for turn in chat.trained]
        if not chat.trained:
            raise NoAnswer("it has no turn of the assistant to train on")
        _check_text([chat.messages, chat.tools])
        if "label" not in self._ignored and _is_unwanted(record):
            raise InvalidChat(
                'its "label" is false, which marks an answer to avoid; if it means something '
                'else, set ignore = ["label"] under [data]'
            )
        for key in record.remaining.values():
            if isinstance(value := given[key], str | int | float):
                chat.fields[key] = value
            self._leave_out(key, value, f'the key "{key:.40}"', self._repeats_the_chat(key, value))
        return chat

    def _key(self, container: _JsonObject, slot: str) -> str | None:
        """The key that fills a slot, if there is one and it is not null."""
        keys = [
            key
            for key in container.keys_among(self._names[slot])
            if not _is_null(container.given[key])
        ]
        keys = [key for key in keys if container.given[key] not in ("", [])] or keys[:1]
        for other in keys[1:]:
            if container.take(other) != container.given[keys[0]]:
                raise InvalidChat(
                    f'{container.name} has both "{keys[0]}" and "{other}"; say which to use, as in '
                    f'keys.{slot} = "{keys[0]}" under [data]'
                )
        return next(iter(keys), None)

    def _missing_error(self, container: _JsonObject, slot: str) -> InvalidChat:
        stated = self._form.keys.get(slot)
        names = self._names[slot]
        if nulls := container.keys_among(names):
            return InvalidChat(f'{container.name} has null as its "{nulls[0]}"')
        present = ", ".join(map(repr, container.given))[:200] or "no key"
        if stated:
            return InvalidChat(
                f'{container.name} lacks "{names[0]}" of keys.{slot}, and has {present}'
            )
        slots = "keys.prompt and keys.completion, or keys.messages"
        slots = f"keys.{slot}" if slot in ("role", "content") else slots
        return InvalidChat(
            f'{container.name} has no "{slot}", but {present}; set {slots} under [data]'
        )

    def _pair(self, record: _JsonObject) -> None:
        """A prompt and a completion, each a text or a list of messages."""
        if isinstance(stated := self._form.keys.get("prompt"), list):
            if absent := [name for name in stated if not record.keys_among([name])]:
                raise InvalidChat(f'it lacks "{absent[0]}" of keys.prompt')
            prompt_keys = [
                key for key in record.keys_among(stated) if not _is_null(record.given[key])
            ]
        else:
            prompt_keys = [key] if (key := self._key(record, "prompt")) else []
        is_lacking = not prompt_keys and (stated or record.keys_among(self._names["prompt"]))
        if key := self._key(record, "input"):
            prompt_keys.append(key)
        if is_lacking or not prompt_keys:
            is_null = not stated and record.keys_among(self._names["messages"])
            raise self._missing_error(record, "messages" if is_null else "prompt")
        if (answer := self._key(record, "completion")) is None:
            raise self._missing_error(record, "completion")
        if key := self._key(record, "history"):
            for pair in _as_list(record.take(key), f'"{key}"'):
                if not (isinstance(pair, list) and len(pair) == 2):
                    raise InvalidChat(f'"{key}" is not a list of pairs of a prompt and its answer')
                self._add("user", self._text(pair[0], f'"{key}"'))
                self._add("assistant", self._text(pair[1], f'"{key}"'))
        if _is_messages(record.given[prompt_keys[0]]):
            self._messages(record.take(prompt_keys[0]), prompt_keys[0], trains=False)
        else:
            texts = (self._text(record.take(key), f'"{key}"') for key in prompt_keys)
            self._add("user", "\n\n".join(filter(None, texts)))
        if _is_messages(record.given[answer]):
            self._messages(record.take(answer), answer)
        else:
            self._answer(record.take(answer), f'"{answer}"', record, trains=True)

    def _messages(self, given: Any, key: str, trains: bool = True) -> None:
        if not isinstance(given, list):
            raise InvalidChat(f'"{key}" is {_type_name(given)}, and not a list of messages')
        if len(given) > MAX_MESSAGES:
            raise _too_many_messages()
        for number, message in enumerate(given, 1):
            self._message(_JsonObject(message, f"message {number}"), trains)

    def _message(self, message: _JsonObject, trains: bool) -> None:
        name = message.name
        if (key := self._key(message, "role")) is None:
            raise self._missing_error(message, "role")
        written = str(message.take(key))
        if (role := self._roles.get(_folded(written))) is None:
            raise InvalidChat(
                f"{name} has the role {written!r:.40}; say whose it is under [data], as in "
                f'roles."{written:.40}" = "user"'
            )
        if role == "ignore":
            self._chat.unused[written] = None
            return
        weight = message.take(key) if (key := self._key(message, "weight")) else 1
        if weight not in (0, 1):
            raise InvalidChat(f'{name} has a "{key}" other than 0 or 1')
        key = self._key(message, "content")
        other_parts = message.keys_among([*USUAL_KEYS["tool_calls"], *USUAL_KEYS["reasoning"]])
        if key is None and not (role == "assistant" and any(map(message.given.get, other_parts))):
            raise self._missing_error(message, "content")
        content = message.take(key) if key else ""
        where, trains = f'the "{key}" of {name}', trains and weight == 1
        if role == "assistant":
            self._answer(content, where, message, trains)
        elif role == "tool_call":
            self._add("assistant", "", trains, tool_calls=self._tool_calls(content, where))
        elif role == "tool":
            self._tool_result(content, where, message)
        else:
            self._add(role, self._text(content, where))
        for key in message.remaining.values():
            value = message.given[key]
            self._leave_out(key, value, f'the key "{key:.40}" of {name}', value == content)

    def _answer(self, content: Any, where: str, container: _JsonObject, trains: bool) -> None:
        thoughts: list[str] = []
        calls: list[dict[str, Any]] = []
        text = self._text(content, where, thoughts, calls)
        if key := self._key(container, "reasoning"):
            thoughts.append(self._text(container.take(key), f'"{key}"'))
        if key := self._key(container, "tool_calls"):
            calls += self._tool_calls(container.take(key), f'"{key}" in {container.name}')
        more: dict[str, Any] = {"tool_calls": calls} if calls else {}
        if reasoning := "".join(thoughts):
            more |= dict.fromkeys(USUAL_KEYS["reasoning"], reasoning)  # Templates' keys differ.
        ignores_calls = any(
            map(container.given.get, container.keys_among(USUAL_KEYS["tool_calls"]))
        )
        if text or more or not ignores_calls:  # Or else nothing is left of the message.
            self._add("assistant", text, trains, **more)

    def _tool_calls(self, given: Any, where: str) -> list[dict[str, Any]]:
        calls = []
        for call in _as_list(given, where):
            called = call.get("function", call) if isinstance(call, dict) else None
            if not (isinstance(called, dict) and isinstance(called.get("name"), str)):
                raise InvalidChat(f'{where} is not a tool call, with a "name" and "arguments"')
            stated = next((key for key in ("arguments", "parameters") if key in called), "")
            arguments = _from_json(called.get(stated) or {}, f'the "arguments" of {where}')
            if not isinstance(arguments, dict):
                raise InvalidChat(f'the "arguments" of {where} are not a JSON object')
            for key, value in (call | called).items():
                if key not in ("id", "type", "function", "name", stated):
                    self._leave_out(key, value, f'the key "{key:.40}" of a tool call')
            self._calls += 1
            # Mistral's templates want an id, of nine characters.
            call_id = str(call.get("id") or f"call{self._calls:05d}")
            function = {"name": called["name"], "arguments": arguments}
            calls.append({"id": call_id, "type": "function", "function": function})
        return calls

    def _tool_result(self, content: Any, where: str, message: _JsonObject) -> None:
        """Adds a tool's result. Without a call's id, it answers the next unanswered call."""
        is_data = isinstance(content, dict | list | float) and not _is_parts(content)
        text = json.dumps(content, ensure_ascii=False) if is_data else self._text(content, where)
        stated = {
            _folded(key): message.take(key) for key in message.keys_among(["tool_call_id", "name"])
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
        """The text of a string or a list of parts. Also fills `thoughts` and `calls`, if given."""
        if isinstance(content, str) or (type(content) in (int, float) and not _is_null(content)):
            return str(content)
        if not _is_parts(content):
            raise InvalidChat(f"{where} is {_type_name(content)}, and not text")
        texts = []
        for item in content:
            part = {"type": "text", "text": item} if isinstance(item, str) else dict(item)
            kind = str(part.pop("type", "text"))
            key = next((name for name in ("text", "value", kind) if part.get(name) is not None), "")
            value, is_wanted = part.pop(key, None), _folded(kind) not in self._ignored
            if kind in _TEXT_PARTS:
                texts.append(self._text(value, f"a text part of {where}"))
            elif kind in _REASONING_PARTS and thoughts is not None and is_wanted:
                thoughts.append(self._text(value, f"a {kind} part of {where}"))
            elif kind == "tool_call" and calls is not None and is_wanted:
                calls += self._tool_calls(value, f"a part of {where}")
            else:
                self._leave_out(kind, kind, f'a part of the type "{kind:.40}"')
                continue
            for key, value in part.items():
                self._leave_out(key, value, f'the key "{key:.40}" of a part')
        return "".join(texts)

    def _add(self, role: str, content: str, trains: bool = True, **more: Any) -> None:
        chat = self._chat
        if len(chat.messages) == MAX_MESSAGES:
            raise _too_many_messages()
        if role == "assistant":
            self._unanswered = more.get("tool_calls", [])[::-1]
            chat.trained += [len(chat.messages)] * trains
        chat.messages.append({"role": role, "content": content, **more})

    def _leave_out(self, name: str, value: Any, what: str, is_repeat: bool = False) -> None:
        """Notes an unused value. Text that the chat lacks must be listed in `ignore`."""
        if value in (None, "", [], {}):
            return
        self._chat.unused[name] = None
        is_ruled_on = _folded(name) in self._ignored or name in self._form.split_by
        holds_text = any(map(str.strip, strings_in(value)))
        if holds_text and not (is_ruled_on or is_repeat or _is_id_or_date(name, value)):
            self._chat.unread.setdefault(name, what)

    def _repeats_the_chat(self, key: str, value: Any) -> bool:
        """Whether a value repeats a message, as UltraChat's "prompt" and Alpaca's "text" do."""
        if not isinstance(value, str) or not value.strip():
            return False
        text = value.strip()
        if key == "text" and text.startswith("Below is an instruction that describes a task"):
            return text.endswith(self._chat.messages[-1]["content"].strip())
        return text in self._first_texts

    @cached_property
    def _first_texts(self) -> set[str]:
        return {message["content"].strip() for message in self._chat.messages[:3]}


def _is_unwanted(record: _JsonObject) -> bool:
    """Whether the label is false, as in data for KTO. A CSV file has the label as text."""
    return any(str(record.given[key]).lower() == "false" for key in record.keys_among(["label"]))


def _is_id_or_date(name: str, value: Any) -> bool:
    if not isinstance(value, str) or len(value) > _MAX_ID:
        return False
    is_id = is_group_name(name) and len(value.split()) == 1
    return is_id or bool(_ISO_DATE.fullmatch(value)) or (is_date_name(name) and value[0].isdigit())


def _check_text(value: Any) -> None:
    texts = list(strings_in(value))
    if sum(map(len, texts)) > MAX_CHARACTERS:
        raise InvalidChat(f"it has over {MAX_CHARACTERS:,} characters; split it")
    try:
        "".join(texts).encode()
    except UnicodeError:
        raise InvalidChat("it has half of a character, such as \\ud83d") from None


def _too_many_messages() -> InvalidChat:
    return InvalidChat(f"it has over {MAX_MESSAGES:,} messages; split it")


def _tool(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InvalidChat('each of its tools must be a JSON object with a "name"')
    return given if "function" in given else {"type": "function", "function": function}


def _is_messages(value: Any) -> bool:
    has_objects = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return has_objects and not (value and _is_parts(value))


def _is_parts(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    # Several plain strings may be alternatives, such as the answers that a quiz accepts.
    is_mixed = len(value) < 2 or not all(isinstance(item, str) for item in value)
    return is_mixed and all(isinstance(item, str) or _is_part(item) for item in value)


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
        raise InvalidChat(f"{where} is text that is not valid JSON") from None


def _as_list(value: Any, where: str) -> list[Any]:
    value = _from_json(value, where)
    return value if isinstance(value, list) else [value]


def _folded(name: str) -> str:
    return name.strip().lower()


def _type_name(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
    kinds |= {
        DuplicateKeyObject: "an object",
        int: "a number",
        float: "a number",
        type(None): "null",
    }
    return kinds.get(type(value), f"of the type {type(value).__name__}")
