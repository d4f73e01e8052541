"""How runs from before reading version 3 read their chats. They resume with the same tokens."""

import dataclasses
from contextlib import suppress
from datetime import datetime
from typing import Any

import pipetrain
from pipetrain import InputError, RunView
from pipetrain_lm.chat_records import Chat, ChatFormat, InvalidChat
from pipetrain_lm.chat_turns import NO_STOP, TurnFinder, Turns

_MARKER = "\ue000turn\ue001"
_TEXTS = ("messages", "prompt", "completion")
# Such runs refused these keys, and ignored any other.
_REFUSED_KEYS = ("tools", "tool_calls", "function_call", "reasoning_content")


def first_day(run: RunView) -> datetime | None:
    """The day the run began, since a stored run's template was given the real date."""
    with suppress(InputError, KeyError):
        return datetime.fromisoformat(pipetrain.open_run(run.folder).attributes["started"])
    return None


class StoredFormat(ChatFormat):
    """Ignores all keys but a few."""

    def parse(self, record: Any) -> Chat:
        if not isinstance(record, dict):
            return super().parse(record)
        known = _select_keys(record, *_TEXTS)
        if "messages" in known:
            known = _select_keys(record, "messages")
        for key, value in known.items():
            if key in _TEXTS and isinstance(value, list):
                known[key] = [
                    _select_keys(message, "role", "content", "weight")
                    if isinstance(message, dict)
                    else message
                    for message in value
                ]
        others = {key: value for key, value in record.items() if key.lower() not in _TEXTS}
        fields = {
            key: value for key, value in others.items() if isinstance(value, str | int | float)
        }
        return dataclasses.replace(super().parse(known), fields=fields)


def _select_keys(given: dict[str, Any], *keys: str) -> dict[str, Any]:
    folded = {key.strip().lower(): value for key, value in given.items()}
    if refused := [key for key in _REFUSED_KEYS if folded.get(key)]:
        raise InvalidChat(f'only a new run can read "{refused[0]}"')
    return {key: folded[key] for key in keys if folded.get(key) is not None}


class StoredTurnFinder(TurnFinder):
    """Renders the chat again for each turn, with a marker in its place."""

    def find(self, chat: Chat) -> Turns:
        render, messages = self._template.render, chat.messages
        text, spans, stops = render(messages), [], set()
        for turn in chat.trained:
            marked = [*messages[:turn], messages[turn] | {"content": _MARKER}]
            before, marker, after = render([*marked, *messages[turn + 1 :]]).partition(_MARKER)
            prompt = render(messages[:turn], add_generation_prompt=True) if turn else before
            before = prompt if before.startswith(prompt) else before
            if not (marker and text.startswith(before) and text.endswith(after)):
                raise InvalidChat(f"the chat template changes the text around message {turn + 1}")
            if (stop := self._special.search(text, len(text) - len(after))) is None:
                raise InvalidChat(NO_STOP)
            spans.append((len(before), stop.end()))
            stops.add(stop[0])
        return Turns(text, spans, stops)
