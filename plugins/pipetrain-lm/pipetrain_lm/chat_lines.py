"""Reads one line of a JSON Lines file as a chat."""

import json
from typing import Any, NamedTuple

Message = dict[str, str]

_ROLES = ("system", "user", "assistant", "tool", "developer")
_KEYS = ("messages", "prompt", "completion")
# Ignoring any of these would train on something other than what the file says.
_UNSUPPORTED = ("tools", "tool_calls", "function_call", "reasoning_content")


class BadChat(Exception):
    """The message is the cause, and the caller adds the place."""


class Chat(NamedTuple):
    """`trained` has the places of the messages to learn, and `fields` the line's other keys."""

    messages: list[Message]
    trained: list[int]
    fields: dict[str, Any]


def parse(line: str) -> Chat:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError) as error:
        is_array = line.lstrip().startswith("[") or line.strip() == "{"
        advice = "; put each chat on one line, with no [ ] around them all" if is_array else ""
        raise BadChat(
            f"it is not valid JSON ({getattr(error, 'msg', 'too deep')}){advice}"
        ) from None
    if not isinstance(entry, dict):
        raise BadChat("it is not a JSON object; put each chat on one line, with no [ ] around them")
    given = _lower_keys(entry)
    if given.get("messages") is not None:
        context, rest = [], _messages(given["messages"], None)
    elif given.get("prompt") is not None and given.get("completion") is not None:
        context, rest = (
            _messages(given["prompt"], "user"),
            _messages(given["completion"], "assistant"),
        )
    else:
        found = ", ".join(map(repr, entry))[:200] or "no key"
        raise BadChat(f'it needs "messages", or "prompt" and "completion", and has {found}')
    trained = [
        at for at, it in enumerate(rest, len(context)) if it["role"] == "assistant" and it["weight"]
    ]
    if not trained:
        raise BadChat("it has no turn of the assistant to train on")
    messages = [{key: each[key] for key in ("role", "content")} for each in context + rest]
    return Chat(
        messages, trained, {key: it for key, it in entry.items() if key.lower() not in _KEYS}
    )


def _lower_keys(entry: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.strip().lower(): value for key, value in entry.items()}
    if unsupported := [key for key in _UNSUPPORTED if lowered.get(key)]:
        raise BadChat(f'"{unsupported[0]}" is not supported; write it into a message\'s content')
    return lowered


def _messages(value: Any, role_of_text: str | None) -> list[dict[str, Any]]:
    if role_of_text is not None and isinstance(value, str):
        value = [{"role": role_of_text, "content": value}]
    if not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise BadChat('messages must be a list of objects with a "role" and a "content"')
    messages = []
    for number, each in enumerate(map(_lower_keys, value), 1):
        role, content = str(each.get("role")).strip().lower(), each.get("content")
        if role not in _ROLES:
            wanted = "system, user or assistant"
            raise BadChat(f"message {number} has the role {each.get('role')!r:.40}, not {wanted}")
        if not isinstance(content, str):
            raise BadChat(f'message {number} has no text as its "content"')
        if each.get("weight", 1) not in (0, 1):
            raise BadChat(f'message {number} has a "weight" other than 0 or 1')
        try:
            content.encode()
        except UnicodeError:
            raise BadChat(f"message {number} has half of a character, such as \\ud83d") from None
        messages.append({"role": role, "content": content, "weight": each.get("weight", 1)})
    return messages
