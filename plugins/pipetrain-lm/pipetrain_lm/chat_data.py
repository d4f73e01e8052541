"""Files of chats as datasets. A sample is one chat, however the model then packs it."""

import hashlib
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipetrain import Batch, Data, DatasetMethods, InputError
from pipetrain.toolkit import hash_rows
from pipetrain_lm import hub, text_files
from pipetrain_lm.chat_files import Faults, LocatedChat, read_chats
from pipetrain_lm.chat_records import ChatFormat, InvalidChat, as_columns
from pipetrain_lm.chat_template import PLAIN, ChatTemplate
from pipetrain_lm.chat_tokens import ChatEncoder
from pipetrain_lm.chat_turns import TurnFinder
from pipetrain_lm.next_token import IGNORED
from pipetrain_lm.preprocess import Tokens
from pipetrain_lm.rules import LanguageModelRule
from pipetrain_lm.stored_chats import StoredTurnFinder
from pipetrain_lm.vocabularies import Pretrained

_MAX_RUN_SHOWN, _MAX_RUNS_SHOWN = 400, 12


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `lm.chats`. `model` names the pretrained model, if the run has no other."""

    form: ChatFormat
    tokenizer: str
    model: str | None
    template: Path | None
    date: datetime | None
    max_length: int
    truncate: bool
    trust_template: bool
    skip_faulty: bool
    encoding: str


@dataclass
class Chats(DatasetMethods):
    """A batch's input has `input_ids`, their `lengths`, and the `positions` that predict a target.

    The target has only the trained tokens, so that no scores need be computed for the others.
    """

    tokens: list[np.ndarray] = field(default_factory=list)
    positions: list[np.ndarray] = field(default_factory=list)
    """The positions of each chat's trained tokens."""
    keys: list[int] = field(default_factory=list)
    fields: list[dict[str, Any]] = field(default_factory=list)
    gives_sizes: bool = False
    """Whether the input also has `sizes`: each chat's length and its number of targets. They are an
    array, which stays on the host, so that the model can pack without waiting for the GPU."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def token_counts(self) -> list[int]:
        return list(map(len, self.positions))

    @property
    def sample_keys(self) -> dict[str, np.ndarray]:
        return {"messages": np.array(self.keys, np.uint64)}

    @property
    def sample_fields(self) -> dict[str, list[Any]]:
        return as_columns(self.fields)

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in itertools.chain(self.tokens, self.positions):
            digest.update(len(part).to_bytes(4) + part.tobytes())
        return digest.hexdigest()

    def get_batch(self, indices: Tensor) -> Batch:
        chats = [(self.tokens[index], self.positions[index]) for index in indices.tolist()]
        # A lone target would be taken for the class of its sample.
        width = max(2, *(len(positions) for _, positions in chats))
        lengths = np.array([positions[-1] for _, positions in chats], np.int64)
        inputs, predicting = (
            np.zeros((len(chats), lengths.max()), np.int64),
            np.full((len(chats), width), -1),
        )
        targets = np.full((len(chats), width), IGNORED)
        for row, (tokens, positions) in enumerate(chats):
            inputs[row, : positions[-1]] = tokens[: positions[-1]]
            predicting[row, : len(positions)], targets[row, : len(positions)] = (
                positions - 1,
                tokens[positions],
            )
        arrays = {"input_ids": inputs, "lengths": lengths, "positions": predicting}
        given: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if self.gives_sizes:
            given["sizes"] = np.stack([lengths, (predicting >= 0).sum(1)], 1)
        return Batch(given, torch.from_numpy(targets), len(chats))


def load(files: Mapping[str, Sequence[Path]], options: Options) -> Data:
    # A faulty file is refused before transformers takes its seconds to load.
    faults = {split: Faults(options.skip_faulty) for split in files}
    chats_by_split, notes = read_chats(files, options.encoding, options.form, faults)
    vocabulary = Pretrained(options.tokenizer)
    template = _template(vocabulary, options, notes)
    # Stored runs trust the template's rendering, and always truncate.
    is_stored = not LanguageModelRule.CHAT_CHECKS.applies()
    chats = (located.chat for split in chats_by_split.values() for located in split)
    if not (is_stored or options.trust_template) and (added := template.extend(chats)):
        notes.append(f"The chat template is extended by what it lacks: {'; '.join(added)}.")
    finder = (StoredTurnFinder if is_stored else TurnFinder)(template, options.trust_template)
    context = min(options.max_length, vocabulary.tokenizer.model_max_length)
    preprocess = Tokens(vocabulary, context, True, template.text)
    end = (
        None if is_stored else _prepare_to_stop(preprocess, template, finder, options.model, notes)
    )
    encoder = ChatEncoder(vocabulary.tokenizer, finder, context, end)
    splits: dict[str, Any] = {}
    names = {}
    for split, split_chats in chats_by_split.items():
        builder = _SplitBuilder(options.truncate or is_stored, options.max_length, faults[split])
        for located in split_chats:
            builder.add(located, encoder)
        notes += builder.finish(files[split], context)
        builder.chats.gives_sizes = options.model is not None
        splits[split], names[split] = builder.chats, builder.names
    # The prompt of a chat that is left out may be far too long. Stored runs accept that.
    first = next(
        located.chat
        for located in chats_by_split["train"]
        if is_stored or located.name == names["train"][0]
    )
    preprocess.first_prompt = first.messages[max(first.trained[0] - 1, 0)]["content"]
    preprocess.stops = sorted(encoder.stops)
    train: Chats = splits["train"]
    shown = _with_trained_marked(train.tokens[0], train.positions[0], vocabulary, end)
    notes.append(f"The model is trained on what [[ ]] marks, as in {names['train'][0]}:\n{shown}")
    return Data(**splits, sample_names=names, preprocess=preprocess, notes=notes)


def _template(vocabulary: Pretrained, options: Options, notes: list[str]) -> ChatTemplate:
    tokenizer, file = vocabulary.tokenizer, options.template
    text = None if file is None else "".join(text_files.read(file, "utf-8"))
    if text is None and not tokenizer.chat_template:
        text = (tokenizer.bos_token if vocabulary.start else "") + PLAIN
        notes.append(
            "The tokenizer has no chat template, so turns are plain lines; see data.template."
        )
    template = ChatTemplate(tokenizer, text, options.date)
    if options.date is not None and "strftime_now" in template.source():
        notes.append(f"The chat template is told that it is {options.date:%Y-%m-%d}, on every day.")
    return template


def _prepare_to_stop(
    preprocess: Tokens,
    template: ChatTemplate,
    finder: TurnFinder,
    model: str | None,
    notes: list[str],
) -> int | None:
    """Records the tokens that the model may have to learn, and gives an end token for each chat.

    A base model's end-of-text token may differ from its template's end-of-turn token. An adapter is
    loaded with the base model's settings, so generation stops only at the end-of-text token.
    """
    tokenizer, source = template.tokenizer, template.source()
    preprocess.date = template.date.isoformat() if template.date else None
    if finder.stop is None:
        return None
    stop = tokenizer.convert_tokens_to_ids(finder.stop)
    added = tokenizer.added_tokens_decoder
    in_template = (
        number
        for number, token in added.items()
        if token.content.strip() and token.content in source
    )
    preprocess.control_tokens = sorted({stop, *in_template})
    ends = [] if model is None else hub.end_tokens(model)
    if stop in ends or not (ends := [token_id for token_id in ends if token_id in added]):
        return None
    end = tokenizer.eos_token_id if tokenizer.eos_token_id in ends else ends[0]
    preprocess.new_stops = sorted([stop, end])
    notes.append(
        f"The model does not know {finder.stop} as an end, so it learns that token, and to follow "
        f"the last of a chat with its own {preprocess.vocabulary.decode([end])}."
    )
    return int(end)


class _SplitBuilder:
    """Collects a split's chats, and counts those that are truncated or left out."""

    def __init__(self, truncates: bool, max_length: int, faults: Faults) -> None:
        self.chats, self.names = Chats(), list[str]()
        self._truncates, self._max_length, self._faults = truncates, max_length, faults
        self._truncated: list[LocatedChat] = []
        self._longest = self._lost = self._empty = self._restored = self._trailing = 0

    def add(self, located: LocatedChat, encoder: ChatEncoder) -> None:
        chat = located.chat
        try:
            encoded = encoder.encode(chat)
        except InvalidChat as error:
            self._faults.add(located.file, located.place, error)
            return
        if encoded.lost:
            self._truncated.append(located)
            self._longest = max(self._longest, encoded.needed_length)
            self._lost += encoded.lost
        if not len(encoded.positions):
            self._empty += 1
            return
        self._restored += encoded.is_restored
        self._trailing += chat.trained[-1] < len(chat.messages) - 1
        self.chats.tokens.append(encoded.tokens)
        self.chats.positions.append(encoded.positions)
        self.chats.keys.append(int(hash_rows([json.dumps(chat.messages + chat.tools)])[0]))
        self.chats.fields.append(chat.fields)
        self.names.append(located.name)

    def finish(self, files: Sequence[Path], context: int) -> list[str]:
        """Raises for faulty or overlong chats unless the options allow them. Gives the notes."""
        self._faults.check()
        chats, cut = self.chats, self._truncated
        truncated = f"None is truncated at {context:,} tokens."
        if cut and not self._truncates:
            more = "Raise max_length, if the model takes that many, or set"
            more = more if context == self._max_length else "The model takes no more, so set"
            raise InputError(
                f"{len(cut):,} chat(s) have over {context:,} tokens, such as {cut[0].file}, "
                f"{cut[0].place}, and the longest has at least {self._longest:,}. {more} "
                "truncate = true under [data] to cut their ends off"
            )
        if cut:
            truncated = (
                f"{len(cut):,} are truncated at {context:,} tokens, from {cut[0].place}: they lose "
                f"{self._lost:,} characters of the assistant's, stop tokens among them, and "
                f"{self._empty:,} that lose all are left out. See data.max_length."
            )
        if not self.names:
            raise InputError(f"{files[0]} has no chat to train on. {truncated * bool(cut)}".strip())
        name = files[0].name + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
        total, trained = sum(map(len, chats.tokens)), sum(chats.token_counts)
        note = (
            f"{name}: {len(chats):,} chats of {total:,} tokens, of which {trained:,} are the "
            f"assistant's. {truncated}"
        )
        if self._restored:
            note += f" In {self._restored:,}, reasoning that the chat template drops is put back."
        if self._trailing:
            note += f" {self._trailing:,} go on after their last trained turn, "
            note += "which teaches nothing."
        return [note, *self._faults.notes()]


def _with_trained_marked(
    tokens: np.ndarray, positions: np.ndarray, vocabulary: Pretrained, end: int | None
) -> str:
    trained, parts = set(map(int, positions)), []
    # The end token is no part of the turn before it.
    runs = itertools.groupby(
        range(len(tokens)), lambda position: (position in trained, tokens[position] == end)
    )
    for (is_trained, _), run in runs:
        text = vocabulary.decode(tokens[list(run)].tolist())
        if len(text) > _MAX_RUN_SHOWN:
            text = f"{text[: _MAX_RUN_SHOWN // 2]} … {text[-_MAX_RUN_SHOWN // 2 :]}"
        text = "".join(
            character if character.isprintable() or character == "\n" else " " for character in text
        )
        parts.append(f"[[{text}]]" if is_trained else text)
    if len(parts) > _MAX_RUNS_SHOWN:
        parts[_MAX_RUNS_SHOWN - 2 : -2] = ["\n…\n"]
    return "".join(parts).rstrip()
