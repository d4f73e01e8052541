"""Finds the assistant's turns in a rendered chat, and makes sure that no text has been dropped.

transformers can mark the turns only for the few templates that have a `generation` block. Here the
chat is rendered a second time with an anchor in each message. Any other rendering is of a few
messages, so the time is linear in a chat's length.
"""

import bisect
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from pipetrain_lm.chat_records import USUAL_KEYS, Chat, InvalidChat, Message, strings_in
from pipetrain_lm.chat_template import ChatTemplate, with_reasoning

# Digits pass through any filter that a template applies. The message's index follows them.
_ANCHOR = "730194658286"
_ANCHORS = re.compile(_ANCHOR + r"([0-9]{5})")
# Templates look for these at the end of a prompt: </tool_response>, /no_think.
_LAST_TAG = re.compile(r"(</\w+>|/\w+)\Z")
_PIECES = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)
_EXCERPT = 200
# Each search takes a pass over the text, and a tool call may have any number of arguments.
_MAX_SEARCHES = 100
_ASKED, _ANSWERED = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": _ANCHOR}

NO_STOP = (
    "the chat template puts no stop token after the assistant's turn, so the model would never "
    "learn to stop; give a `template` that does"
)


class Turns(NamedTuple):
    """Each of `spans` is a trained turn in `text`, and ends with its stop token."""

    text: str
    spans: list[tuple[int, int]]
    stops: set[str]
    """The tokens at which the model is to stop writing."""
    is_restored: bool = False
    """Whether text that the template had dropped was put back."""


class _Rendering:
    """A chat's rendered text, and the offset in it of each message's anchor."""

    def __init__(self, anchored: str) -> None:
        parts = _ANCHORS.split(anchored)
        self.text, self._offsets, offset = "".join(parts[::2]), [0], 0
        self.anchors: dict[int, int] = {}
        for part, number in zip(parts[::2], parts[1::2], strict=False):
            offset += len(part)
            if int(number) not in self.anchors:
                self.anchors[int(number)] = offset
                self._offsets.append(offset)
        self._offsets.append(len(self.text))

    def around(self, number: int) -> tuple[int, int]:
        """The span from the previous message's anchor to the next message's."""
        anchor, offsets = self.anchors[number], self._offsets
        before, after = bisect.bisect_left(offsets, anchor), bisect.bisect_right(offsets, anchor)
        return offsets[max(before - 1, 0)], offsets[min(after, len(offsets) - 1)]


class TurnFinder:
    """With `trusts_template`, a chat is whatever the template renders, even if text is lost."""

    def __init__(self, template: ChatTemplate, trusts_template: bool = False) -> None:
        self._template, self._trusts_template = template, trusts_template
        added = template.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | {
            template.tokenizer.eos_token
        }
        longest_first = sorted(filter(None, special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def stop(self) -> str | None:
        """The token that ends a chat's last answer."""
        return next(iter(self._special_after_anchor([_ASKED, _ANSWERED])), None)

    @cached_property
    def _earlier_stop(self) -> list[str]:
        return self._special_after_anchor([_ASKED, _ANSWERED, _ASKED])[:1]

    @cached_property
    def _mid_turn_tokens(self) -> set[str]:
        """gpt-oss ends its reasoning with the token that its template ends earlier answers with."""
        thought = dict.fromkeys(USUAL_KEYS["reasoning"], _ANCHOR)
        text = self._template.probe([_ASKED, _ANSWERED | thought])
        between = text.partition(_ANCHOR)[2].rpartition(_ANCHOR)[0]
        return set(self._special.findall(between)) - {self.stop}

    def _special_after_anchor(self, messages: list[Message]) -> list[str]:
        return self._special.findall(self._template.probe(messages).partition(_ANCHOR)[2])

    def find(self, chat: Chat) -> Turns:
        messages, trained = chat.messages, set(chat.trained)
        text = self._template.render(messages, chat.tools)
        whole = self._anchored(messages, chat.tools)
        if whole.text != text:
            raise InvalidChat(
                "the chat template changes the text around a message by what that holds, so the "
                "assistant's turns cannot be found; give another `template`"
            )
        if self.stop is None:
            raise InvalidChat(NO_STOP)
        if not self._trusts_template:
            _check_context(chat, whole)
        pieces, spans, stops, done, growth = [], [], {self.stop}, 0, 0
        is_restored = False
        for turn, window in _windows(messages):
            message = messages[turn]
            if turn not in whole.anchors or (turn and turn - 1 not in whole.anchors):
                if turn in trained or not self._trusts_template:
                    raise _dropped_error(messages, turn - (turn in whole.anchors), may_trust=False)
                continue
            start, end, stop = self._span(whole, turn, message, window, chat.tools)
            # Templates strip reasoning from all turns but the last, and may end them otherwise.
            after = max(whole.anchors.get(turn - 1, 0), done)
            is_cut = not self._trusts_template and _lacks(text[after:end], _texts(message))
            if is_cut or (
                not self._trusts_template and turn in trained and stop in self._mid_turn_tokens
            ):
                is_restored |= is_cut
                if (last := self._render_as_last(message, window, chat.tools)) is None:
                    raise _dropped_error(messages, turn)
                # The turn before may have been replaced, up to its stop token.
                prompt = last[0].removeprefix(text[whole.anchors[turn - 1] : done])
                pieces += [text[done:after], prompt, last[1]]
                start, done = after + growth + len(prompt), end
                growth += len(prompt) + len(last[1]) - (end - after)
            else:
                start += growth
            if turn in trained:
                spans.append((start, end + growth))
                stops |= {stop} - self._mid_turn_tokens
        return Turns("".join([*pieces, text[done:]]), spans, stops, is_restored)

    def _anchored(
        self, messages: Sequence[Message], tools: Sequence[Any], add_generation_prompt: bool = False
    ) -> _Rendering:
        roles = [
            *(message["role"] for message in messages[1:]),
            "assistant" if add_generation_prompt else "",
        ]
        marked = [
            _with_anchor(message, number, "assistant" in (message["role"], roles[number]))
            for number, message in enumerate(messages)
        ]
        return _Rendering(self._template.render(marked, tools, add_generation_prompt))

    def _span(
        self,
        whole: _Rendering,
        turn: int,
        message: Message,
        window: list[Message],
        tools: list[Any],
    ) -> tuple[int, int, str]:
        """Where a turn starts and ends in `whole`, and its stop token."""
        text, anchor, after = whole.text, whole.anchors[turn], whole.anchors.get(turn - 1, 0)
        if window:
            asked = self._anchored(window, tools[:1], add_generation_prompt=True)
            prompt = asked.text[asked.anchors.get(len(window) - 1, len(asked.text)) :]
        else:
            prompt = self._template.render([message | {"content": _ANCHOR}], tools)
            prompt = prompt.partition(_ANCHOR)[0]
        # The model must also write whatever the template puts between its prompt and the content.
        start = after + _common_prefix_length(prompt, text[after:anchor])
        content = message["content"].strip()
        is_plain = message.keys() == {"role", "content"} and text.endswith(content, after, anchor)
        if start - after < len(prompt) and is_plain:
            start = anchor - len(content)
        matches = list(self._special.finditer(text, anchor, whole.around(turn)[1]))
        if "tool_calls" in message:
            # A tool call may contain special tokens, and may have its own stop token.
            alone = self._anchored([*window, message], tools[:1])
            closing = self._special.findall(alone.text, alone.anchors.get(len(window), 0))
            ends = [self.stop] if self.stop in closing else closing[-1:]
            matches = [match for match in matches if match[0] in ends + self._earlier_stop]
        if not matches:
            raise InvalidChat(NO_STOP)
        return start, matches[0].end(), matches[0][0]

    def _render_as_last(
        self, message: Message, window: list[Message], tools: list[Any]
    ) -> tuple[str, str] | None:
        """The end of a turn's prompt, and the whole turn, as they are when the model writes it."""
        alone, turn = self._anchored([*window, message], tools[:1]), len(window)
        if not window or not {turn - 1, turn} <= alone.anchors.keys():
            return None
        start, end, stop = self._span(alone, turn, message, window, tools)
        prompt, written = alone.text[alone.anchors[turn - 1] : start], alone.text[start:end]
        if not _lacks(prompt + written, _texts(message)):
            return prompt, written
        # DeepSeek-R1's template strips reasoning even from the last turn.
        thinks = "</think>" in with_reasoning(message) and "</think>" in self._template.source()
        if thinks and "tool_calls" not in message and "think>" not in prompt:
            return prompt, with_reasoning(message).strip() + stop
        return None


def _windows(messages: Sequence[Message]) -> Iterator[tuple[int, list[Message]]]:
    """Each of the assistant's turns, with the few messages that decide how it is prompted."""
    opening = [
        _excerpt(message) for message in messages[:1] if message["role"] in ("system", "developer")
    ]
    question: list[Message] = []
    first = len(opening)
    for position, message in enumerate(messages):
        if message["role"] == "user":
            question, first = [], position
        elif message["role"] == "assistant":
            yield position, [*opening, *question, *messages[first:position]]
            if messages[first]["role"] == "user":
                question = [_excerpt(messages[first])]
            first = position


def _excerpt(message: Message) -> Message:
    text = message["content"]
    return message | {"content": text[:_EXCERPT] + text[max(_EXCERPT, len(text) - _EXCERPT) :]}


def _with_anchor(message: Message, number: int, is_needed: bool) -> Message:
    """The anchor goes at the end of the text, before any spaces, which a template may trim."""
    anchor, content = f"{_ANCHOR}{number:05d}", message["content"]
    if calls := message.get("tool_calls"):
        function = calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + anchor}
        return message | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
    kept = content.rstrip()
    if not (kept or is_needed):
        return message
    if message["role"] != "assistant" and (tag := _LAST_TAG.search(kept[-40:])):
        kept = kept.removesuffix(tag[0]).rstrip() or kept
    return message | {"content": kept + anchor + content[len(kept) :]}


def _common_prefix_length(prompt: str, text: str) -> int:
    """Counts only whole words and tags."""
    if text.startswith(prompt):
        return len(prompt)
    pieces = _PIECES.finditer(prompt)
    return next(piece.start() for piece in pieces if not text.startswith(piece[0], piece.start()))


def _check_context(chat: Chat, whole: _Rendering) -> None:
    for number, message in enumerate(chat.messages):
        if message["role"] != "assistant" and message["content"].strip():
            is_shown = number in whole.anchors
            if not is_shown or _lacks(whole.text[slice(*whole.around(number))], _texts(message)):
                raise _dropped_error(chat.messages, number)
    functions = [tool["function"] for tool in chat.tools]
    if _lacks(
        whole.text,
        list(
            strings_in([[function["name"], function.get("description")] for function in functions])
        ),
    ):
        raise InvalidChat(f"the chat template drops some of its tools; {_TRUST}")


def _texts(message: Message) -> list[str]:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [message["content"], message.get("reasoning_content", ""), *strings_in(calls)]


def _lacks(rendered: str, texts: Sequence[str]) -> bool:
    """Whether a text is missing, allowing for changed spaces and for JSON or Python quoting."""
    if not (
        not_verbatim := [text for text in texts[:_MAX_SEARCHES] if text.strip() not in rendered]
    ):
        return False
    squeezed = "".join(rendered.split())

    def forms(text: str) -> Iterator[str]:
        yield text
        for quoted in (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text)):
            yield quoted[1:-1]

    return not all(
        any("".join(form.split()) in squeezed for form in forms(text)) for text in not_verbatim
    )


_TRUST = "give another `template`, or set trust_template = true under [data] to do without that"


def _dropped_error(messages: Sequence[Message], number: int, may_trust: bool = True) -> InvalidChat:
    message = messages[number]
    which = f"the {message['role']}'s message {''.join(_texts(message)).strip()[:30]!r}"
    advice = _TRUST if may_trust else "give another `template`"
    return InvalidChat(f"the chat template drops text from {which}; {advice}")
