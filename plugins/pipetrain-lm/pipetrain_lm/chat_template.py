"""Applies a model's chat template, and finds the tokens of the assistant's turns in the result.

transformers can mark those only for the few templates that have a `generation` block. Here each
turn is found by rendering the chat again with a marker in its place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from pipetrain_lm.chat_lines import BadChat, Chat, Message

_MARKER = "\ue000turn\ue001"
# A model that has no template is given its turns as plain lines.
PLAIN = (
    "{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)


class Encoded(NamedTuple):
    """`stops` are the tokens that end the trained turns."""

    tokens: np.ndarray
    is_trained: np.ndarray
    stops: list[int]


def render(
    tokenizer: Any, template: str | None, messages: Sequence[Message], to_answer: bool = False
) -> str:
    try:
        text = tokenizer.apply_chat_template(
            list(messages), chat_template=template, tokenize=False, add_generation_prompt=to_answer
        )
    except jinja2.TemplateError as error:
        raise BadChat(f"the chat template refuses it: {error}") from None
    return str(text)


class ChatEncoder:
    """Tokenises a whole chat at once, as the model will meet it, and marks what is trained."""

    def __init__(self, tokenizer: Any, template: str | None) -> None:
        self._tokenizer, self._template = tokenizer, template
        added = tokenizer.added_tokens_decoder.items()
        self._special = {number for number, token in added if token.special} | {
            tokenizer.eos_token_id
        }

    def encode(self, chat: Chat) -> Encoded:
        text = render(self._tokenizer, self._template, chat.messages)
        found = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens, (starts, ends) = found.input_ids, np.array(found.offset_mapping).reshape(-1, 2).T
        is_trained, stops = np.zeros(len(tokens), bool), []
        for turn in chat.trained:
            start, end = self._span(chat.messages, turn, text)
            stop = int(starts.searchsorted(end))
            while (
                stop < len(tokens)
                and tokens[stop] not in self._special
                and not text[starts[stop] : ends[stop]].strip()
            ):
                stop += 1
            if stop == len(tokens) or tokens[stop] not in self._special:
                raise BadChat(
                    "the chat template puts no stop token after the assistant's turn, so the model "
                    "would never learn to stop; give a `template` that does"
                )
            is_trained[min(ends.searchsorted(start, side="right"), stop) : stop + 1] = True
            stops.append(tokens[stop])
        is_trained[0] = False  # Nothing comes before it to predict it from.
        return Encoded(np.array(tokens, np.int32), is_trained, stops)

    def _span(self, messages: list[Message], turn: int, text: str) -> tuple[int, int]:
        marked = [
            *messages[:turn],
            {"role": "assistant", "content": _MARKER},
            *messages[turn + 1 :],
        ]
        before, marker, after = render(self._tokenizer, self._template, marked).partition(_MARKER)
        # The model must also write whatever the template puts between its prompt and the content.
        prompt = render(self._tokenizer, self._template, messages[:turn], True) if turn else before
        before = prompt if before.startswith(prompt) else before
        if not (marker and text.startswith(before) and text.endswith(after)):
            raise BadChat(f"the chat template changes the text around message {turn + 1}")
        return len(before), len(text) - len(after)
