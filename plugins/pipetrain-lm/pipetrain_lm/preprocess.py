"""What a run keeps about its tokens, so that it can write text without its training data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pipetrain import Batch, DataInfo, InputError, PreprocessMethods, RunView, Task
from pipetrain_lm.next_token import NextToken
from pipetrain_lm.vocabularies import Bytes, Characters, Pretrained, Vocabulary, vocabulary_named

# The checkpoints of stored runs, and of text, lack these.
_OPTIONAL_KEYS = ("date", "control_tokens", "new_stops")


@dataclass
class Tokens(PreprocessMethods):
    """The vocabulary, and how the training samples were framed."""

    vocabulary: Vocabulary = field(default_factory=Bytes)
    context: int = 0
    """The most tokens in a sample. It is 0 until a checkpoint's state has been loaded."""
    is_chat: bool = False
    template: str | None = None
    stops: list[int] = field(default_factory=list)
    """The tokens that end the assistant's turns."""
    first_prompt: str = "\n"
    date: str | None = None
    """The date that the template is told, in ISO form."""
    control_tokens: list[int] = field(default_factory=list)
    """The added tokens that the template writes, which a base model may never have trained."""
    new_stops: list[int] = field(default_factory=list)
    """A stop token that the base model does not stop at, and its end-of-text token."""

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def fit(self, batches: Iterable[Batch]) -> None:
        """There is nothing to fit, but a warm start calls `inherit` only after this."""

    def default_task(self, run: RunView, strict: bool = True) -> Task:
        return NextToken(self.vocabulary, strict)

    def read(self, path: Path) -> NoReturn:
        raise InputError("a language model writes text: use pipetrain generate RUN --prompt TEXT")

    def recipe(self) -> dict[str, Any]:
        how = "Number the text's characters by their places in `characters`, or else its UTF-8 "
        how += (
            "bytes, or tokenise it, as `source` says. The last position's scores are for the next."
        )
        return {
            "kind": "tokens",
            "steps": [{"step": "tokenize", **self._vocabulary_state(), "how": how}],
        }

    def state_dict(self) -> dict[str, Any]:
        state = {
            key: value for key, value in vars(self).items() if value or key not in _OPTIONAL_KEYS
        }
        del state["vocabulary"]
        return state | self._vocabulary_state()

    def _vocabulary_state(self) -> dict[str, Any]:
        vocabulary = self.vocabulary
        characters = vocabulary.characters if isinstance(vocabulary, Characters) else None
        return {"source": vocabulary.source, "digest": vocabulary.digest, "characters": characters}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self.context:  # Otherwise the data has set the tokenizer's current path.
            self.vocabulary = vocabulary_named(state["source"])
            vars(self).update({key: state[key] for key in vars(self) if key in state})
        self.inherit(state)

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Takes over the token ids of trained weights, and refuses another vocabulary."""
        vocabulary = self.vocabulary
        if state.get("digest") != vocabulary.digest:
            trained = state.get("source", "other data")
            now = f'"{vocabulary.source}"' + " as it is now" * (vocabulary.source == trained)
            raise InputError(f'the weights were trained on the tokens of "{trained}", not of {now}')
        # The model must have a row for each token that the weights have learnt.
        self.control_tokens = sorted({*self.control_tokens, *state.get("control_tokens", ())})
        self.new_stops = sorted({*self.new_stops, *state.get("new_stops", ())})
        if isinstance(vocabulary, Characters):
            needed, vocabulary.characters = vocabulary.characters, state["characters"]
            vocabulary.encode(needed)

    @property
    def tokenizer(self) -> Any:
        assert isinstance(self.vocabulary, Pretrained)
        return self.vocabulary.tokenizer


def tokens_of(data: DataInfo) -> Tokens:
    if not isinstance(data.preprocess, Tokens):
        raise InputError('it needs the data "lm.text" or "lm.chats"')
    return data.preprocess
